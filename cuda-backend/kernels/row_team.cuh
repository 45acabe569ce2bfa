// The threads that share one row of a matrix: a power of two of neighbours in a block. See `row_team.rs`.
// A row that is swept more than once comes from memory the first time only, and from the caches after that.

struct RowTeam {
    long long row, start;
    int lane, lanes;
    // A team past the last row sweeps nothing, but still joins in the reductions.
    bool exists;

    DEVICE RowTeam(long long rows, long long width, int lane_bits) {
        row = thread_index() >> lane_bits;
        start = row * width;
        lanes = 1 << lane_bits;
        lane = threadIdx.x & (lanes - 1);
        exists = row < rows;
    }

    DEVICE bool leads() const { return exists && lane == 0; }

    // Every thread of the block must call it. Each gets its team's result, combined in a fixed order.
    template <class Combine>
    DEVICE float reduce(float value, Combine combine) const {
        for (int distance = min(lanes, 32) / 2; distance > 0; distance /= 2) {
            value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
        }
        if (lanes <= 32) return value;
        __shared__ float cells[32];
        __syncthreads();
        if (lane % 32 == 0) cells[threadIdx.x / 32] = value;
        __syncthreads();
        const float* own = cells + (threadIdx.x - lane) / 32;
        value = own[0];
        for (int warp = 1; warp < lanes / 32; warp++) value = combine(value, own[warp]);
        return value;
    }

    DEVICE float total(float value) const {
        return reduce(value, [](float a, float b) { return a + b; });
    }

    // Calls `visit(pack, index, values)` over the row's first `columns`, with `values[n]` read from `arrays[n]`.
    // Packs lie at aligned indices whatever the width, and the few elements around them come singly.
    // Going `BACK` starts with what the sweep before has left in the caches.
    template <class Pack, bool BACK = false, int N, class Visit>
    DEVICE void sweep(const Array (&arrays)[N], long long columns, Visit visit) const {
        const int IN_FLIGHT = N == 1 ? 4 : 2, WIDTH = Pack::WIDTH;
        if (!exists) return;
        long long end = start + columns, head = min((start + WIDTH - 1) & -WIDTH, end), tail = max(end & -WIDTH, head);
        int step = lanes * WIDTH;
        auto at = [&](long long i) { return BACK ? head + tail - WIDTH - i : i; };
        for (long long i = head + lane * WIDTH; i < tail; i += IN_FLIGHT * step) {
            float values[IN_FLIGHT][N][WIDTH];
            // A read past the end repeats the first and is ignored, so that no branch holds up the loads.
            UNROLLED(k, IN_FLIGHT) {
                UNROLLED(n, N) Pack::read(arrays[n], at(i + k * step < tail ? i + k * step : i), values[k][n]);
            }
            UNROLLED(k, IN_FLIGHT) if (i + k * step < tail) visit(Pack(), at(i + k * step), values[k]);
        }
        int before = head - start, edges = before + (end - tail);
#pragma unroll 1
        for (int edge = lane; edge < edges; edge += lanes) {
            long long i = edge < before ? start + edge : tail + (edge - before);
            float values[N][1];
            UNROLLED(n, N) Single::read(arrays[n], i, values[n]);
            visit(Single(), i, values);
        }
    }
};

// Over the elements of the pack that a sweep hands out.
#define EACH_OF(pack, j) UNROLLED(j, decltype(pack)::WIDTH)
