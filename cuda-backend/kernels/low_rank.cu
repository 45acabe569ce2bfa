// Matrix products whose result has a side of at most 16, as LoRA's and its weights' gradients do. Each passes once over an
// activation, from its last rows to its first, since the kernel before has left the last in the L2 cache.

using namespace factors;

// `Outcome` in low_rank.rs: `target = scale * product + addend`. The addend's data may be null, or the target's.
struct Outcome {
    Array target, addend;
    float scale;

    DEVICE void write(long long i, float product) const {
        store(target, i, scale * product + (addend.data ? load(addend, i) : 0.0f));
    }
};

enum { PROJECTING_WARPS = 8, CONTRACTING_WARPS = 16 };

#if __CUDA_ARCH__ >= 800
using namespace warpgroup;

// `x [rows, depth] · small [depth, rank]`. A block makes 64 rows, and its warps share the depth.
template <int DTYPE>
DEVICE void project(const Matrix& x, const Small& small, const Outcome& outcome) {
    const int SQUARES = SIDE / SQUARE;
    int first_row = (gridDim.x - 1 - blockIdx.x) * SIDE, warp = threadIdx.x / 32;
    float sums[SQUARES][8] = {};
#pragma unroll 1
    for (int chunk = warp * CHUNK; chunk < x.width; chunk += PROJECTING_WARPS * CHUNK) {
        int column = chunk + 8 * place_in_quad();
        uint4 words[SQUARES][2];
        unsigned right[8];
        UNROLLED(s, SQUARES) UNROLLED(half, 2) words[s][half] = x.stream(first_row + s * SQUARE + 8 * half + quad(), column);
        small.read_pairs<DTYPE>(right, [&](int i) { return make_int2(column + i / 4 * 4 + i % 2 * 2, i / 2 % 2 * 8 + quad()); });
        UNROLLED(s, SQUARES) {
            uint4 upper = words[s][0], lower = words[s][1];
            unsigned left[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
            UNROLLED(k, 2) multiply_squares<DTYPE>(sums[s], left[k], right + 4 * k);
        }
    }

    // Of each square's eight sums, a warp adds up the one with its number.
    __shared__ float cells[PROJECTING_WARPS][SQUARES][8][32];
    UNROLLED(s, SQUARES) UNROLLED(i, 8) cells[warp][s][i][lane()] = sums[s][i];
    __syncthreads();
    UNROLLED(s, SQUARES) {
        float sum = 0.0f;
        UNROLLED(other, PROJECTING_WARPS) sum += cells[other][s][warp][lane()];
        int row = first_row + s * SQUARE + 8 * half_of(warp) + quad(), rank = column_of(warp);
        if (row < x.rows && rank < small.width) outcome.write((long long)row * small.width + rank, sum);
    }
}

// `low [rows, rank]ᵀ · x [rows, width]`, or its transpose. A block sums 64 columns over a split of the rows, which
// its warps share.
template <int DTYPE>
DEVICE void contract(const Matrix& low, const Matrix& x, const Outcome& outcome, int transposes, float* partials) {
    const int IN_FLIGHT = 2, CELLS = SQUARE * SIDE, BLOCK = 32 * CONTRACTING_WARPS, OWN = CELLS / BLOCK;
    int first_column = blockIdx.x * SIDE, warp = threadIdx.x / 32;
    int step = gridDim.y * CONTRACTING_WARPS * SQUARE, last = (x.rows - 1) / SQUARE * SQUARE;
    float sums[32] = {};
#pragma unroll 1
    for (int square = last - (warp * gridDim.y + blockIdx.y) * SQUARE; square >= 0; square -= IN_FLIGHT * step) {
        // A thread has four rows, and of each two of the rank and eight columns.
        uint4 words[IN_FLIGHT][4];
        unsigned ranks[IN_FLIGHT][4];
        UNROLLED(k, IN_FLIGHT) UNROLLED(i, 4) {
            int row = square < k * step ? x.rows : square - k * step + 4 * i + place_in_quad();
            words[k][i] = x.stream(row, first_column + 8 * quad());
            ranks[k][i] = low.read<unsigned>(row, 2 * quad());
        }
        // The tensor cores want neighbours in depth, which here are two rows, in one word.
        auto pair = [](unsigned upper, unsigned lower, int half) { return __byte_perm(upper, lower, half ? 0x7632 : 0x5410); };
        UNROLLED(k, IN_FLIGHT) {
            unsigned left[4], right[4];
            UNROLLED(i, 4) left[i] = pair(ranks[k][i / 2 * 2], ranks[k][i / 2 * 2 + 1], i % 2);
            UNROLLED(j, 4) {
                UNROLLED(i, 4) right[i] = pair((&words[k][i % 2 * 2].x)[j], (&words[k][i % 2 * 2 + 1].x)[j], i / 2);
                multiply_squares<DTYPE>(sums + 8 * j, left, right);
            }
        }
    }

    extern __shared__ float cells[];
    UNROLLED(i, 32) cells[warp * CELLS + 32 * i + lane()] = sums[i];
    __syncthreads();
    float totals[OWN] = {};
    UNROLLED(other, CONTRACTING_WARPS) UNROLLED(j, OWN) totals[j] += cells[other * CELLS + j * BLOCK + threadIdx.x];
    if (gridDim.y > 1) {
        partials += blockIdx.x * gridDim.y * CELLS + threadIdx.x;
        UNROLLED(j, OWN) partials[blockIdx.y * CELLS + j * BLOCK] = totals[j], totals[j] = 0.0f;
        if (!is_last_split()) return;
        const int AT_ONCE = 16;
        for (int first = 0; first < gridDim.y; first += AT_ONCE) {
            float values[AT_ONCE][OWN] = {};
            UNROLLED(k, AT_ONCE) UNROLLED(j, OWN) {
                if (first + k < gridDim.y) values[k][j] = __ldcg(partials + (first + k) * CELLS + j * BLOCK);
            }
            UNROLLED(k, AT_ONCE) UNROLLED(j, OWN) totals[j] += values[k][j];
        }
    }
    UNROLLED(j, OWN) {
        int i = j * CONTRACTING_WARPS + warp, rank = 2 * quad() + half_of(i);
        long long column = first_column + 16 * place_in_quad() + i % 2 * 8 + i / 4;
        long long place = transposes ? column * low.width + rank : (long long)rank * x.width + column;
        if (rank < low.width && column < x.width) outcome.write(place, totals[j]);
    }
}

#else

template <int DTYPE>
DEVICE void project(const Matrix&, const Small&, const Outcome&) { __trap(); }
template <int DTYPE>
DEVICE void contract(const Matrix&, const Matrix&, const Outcome&, int, float*) { __trap(); }

#endif

#define LOW_RANK(suffix, DTYPE)                                                                           \
    KERNEL __launch_bounds__(32 * PROJECTING_WARPS, 2) VARIANT(                                           \
        project_##suffix, (Matrix x, Small small, Outcome outcome), project<DTYPE>(x, small, outcome))    \
    KERNEL __launch_bounds__(32 * CONTRACTING_WARPS, 1) VARIANT(                                          \
        contract_##suffix, (Matrix low, Matrix x, Outcome outcome, int transposes, float* partials),      \
        contract<DTYPE>(low, x, outcome, transposes, partials))

LOW_RANK(bf16, BF16)
LOW_RANK(f16, F16)
