// Convolutions and their input gradients in 16 bits, as implicit matrix products on Hopper's `wgmma`.
// A block makes 128 pixels of COLUMNS channels. It walks the taps, and within each the source's channels, 64 at a time.

// `Geometry` in conv.rs. Pairs read height, width. Row `(image, p, q)` of the product reads the source at
// `(p, q) * source_step + source_start + tap * tap_step`, and is written at `(p, q) * target_step + target_start`.
struct Geometry {
    Divisor grid[2];
    long long rows;
    int source[2], source_step[2], source_start[2];
    int target[2], target_step[2], target_start[2];
    int taps[2], tap_step[2];
    // In elements of the weight: its first tap here, the distances between taps, and that between filters.
    int weight_start, weight_tap_step[2], filter_len;
    int source_channels, target_channels;
};

// `target = relu?(product + bias + residual)`, and zero where `gate` is not positive. Each pointer may be null.
struct Epilogue {
    const unsigned short *bias, *residual, *gate;
    int relu;
    // 1 if the residual has half the target's height and width.
    int residual_shift;
};

#ifdef HAS_WGMMA
using namespace warpgroup;

enum { ROWS = 128, DEPTH = 64, LINE_BYTES = 2 * DEPTH, STAGES = 3 };

extern __shared__ __align__(1024) unsigned char stages[];

// A thread copies the same piece of every 32nd line of a stage, which is the left factor's tile and then the right one's.
enum { LINES_AT_ONCE = BLOCK_THREADS / 8 };

// Sums the products of so many pairs of tiles. `fetch(to)` starts this thread's copies of the next pair, the first of
// them to `to`. `meanwhile` runs while the first tiles travel.
template <int DTYPE, int TRANSPOSED, int SUMS, class Fetch, class Meanwhile>
DEVICE void multiply_tiles(float (&sums)[SUMS], int steps, Fetch fetch, Meanwhile meanwhile) {
    const int STAGE_BYTES = (ROWS + 2 * SUMS) * LINE_BYTES;
    int line = threadIdx.x / 8, piece = threadIdx.x % 8;
    unsigned base = __cvta_generic_to_shared(stages), own = base + line * LINE_BYTES + (piece ^ line % 8) * 16;
    auto fetch_step = [&](int step, int stage) {
        if (step < steps) fetch(own + stage * STAGE_BYTES);
        commit_copies();
    };
    UNROLLED(step, STAGES - 1) fetch_step(step, step);
    meanwhile();
    for (int step = 0, stage = 0; step < steps; step++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        // Past this, the step's tiles are whole, and all warps are done with those of the step before.
        await_copies<STAGES - 2>();
        unsigned a = base + stage * STAGE_BYTES + threadIdx.x / 128 * 64 * LINE_BYTES;
        unsigned b = base + stage * STAGE_BYTES + ROWS * LINE_BYTES;
        begin_product();
        UNROLLED(k, DEPTH / 16) {
            auto at = [=](unsigned tile, bool transposed) { return describe_tile(tile + k * 16 * (transposed ? LINE_BYTES : 2)); };
            multiply_async<DTYPE, TRANSPOSED>(sums, at(a, false), at(b, TRANSPOSED));
        }
        end_product();
        fetch_step(step + STAGES - 1, stage == 0 ? STAGES - 1 : stage - 1);
        finish<0>(sums);
    }
}

// Where the `i`th pair of a thread's sums lies in the block's tile.
DEVICE int row_of_pair(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8; }
DEVICE int column_of_pair(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2; }

template <int DTYPE>
DEVICE void unpack(uint4 words, float (&values)[8]) {
    load8(Array{&words, DTYPE}, 0, values);
}

// TRANSPOSED: the weight's filters run along the source's channels, as for an input gradient.
template <int DTYPE, int COLUMNS, int TRANSPOSED>
DEVICE void convolve(const unsigned short* source, const unsigned short* weight, unsigned short* target,
                     const Geometry& g, const Epilogue& epilogue) {
    // For each row: its first tap in the source, as a pixel and as a position, and its pixel in the target and in the
    // residual. The target's is -1 past the last row.
    struct Row { int pixel, y, x, target, residual; };
    Row* rows = (Row*)(stages + STAGES * (ROWS + COLUMNS) * LINE_BYTES);

    // Blocks that share rows are neighbours, so the cache serves all but one of them.
    int across = g.target_channels / COLUMNS, first_column = blockIdx.x % across * COLUMNS;
    if (threadIdx.x < ROWS) {
        long long image = (long long)(blockIdx.x / across) * ROWS + threadIdx.x;
        bool exists = image < g.rows;
        int q = g.grid[1].split(image), p = g.grid[0].split(image), shift = epilogue.residual_shift;
        int y = p * g.source_step[0] + g.source_start[0], x = q * g.source_step[1] + g.source_start[1];
        int to_y = p * g.target_step[0] + g.target_start[0], to_x = q * g.target_step[1] + g.target_start[1];
        int to = (image * g.target[0] + to_y) * g.target[1] + to_x;
        int residual = ((image * g.target[0] + to_y) >> shift) * (g.target[1] >> shift) + (to_x >> shift);
        int pixel = (image * g.source[0] + y) * g.source[1] + x;
        rows[threadIdx.x] = exists ? Row{pixel, y, x, to, residual} : Row{0, -(1 << 30), 0, -1, 0};
    }
    __syncthreads();

    int line = threadIdx.x / 8, piece = threadIdx.x % 8, tap_y = 0, tap_x = 0, channel = 0;
    const unsigned short *from[ROWS / LINES_AT_ONCE], *filters;
    bool inside[ROWS / LINES_AT_ONCE];
    auto fetch = [&](unsigned to) {
        if (channel == 0) {
            int dy = tap_y * g.tap_step[0], dx = tap_x * g.tap_step[1];
            UNROLLED(i, ROWS / LINES_AT_ONCE) {
                const Row& row = rows[line + i * LINES_AT_ONCE];
                inside[i] = (unsigned)(row.y + dy) < g.source[0] && (unsigned)(row.x + dx) < g.source[1];
                long long pixel = inside[i] ? row.pixel + dy * g.source[1] + dx : 0;
                from[i] = source + pixel * g.source_channels + piece * 8;
            }
            filters = weight + (g.weight_start + tap_y * g.weight_tap_step[0] + tap_x * g.weight_tap_step[1] +
                                line * g.filter_len + piece * 8 + first_column * (TRANSPOSED ? 1 : g.filter_len));
        }
        UNROLLED(i, ROWS / LINES_AT_ONCE) copy_chunk(to + i * LINES_AT_ONCE * LINE_BYTES, from[i] + channel, inside[i]);
        UNROLLED(i, COLUMNS / LINES_AT_ONCE) {
            int first = i * LINES_AT_ONCE;
            int offset = TRANSPOSED ? (channel + first % DEPTH) * g.filter_len + first / DEPTH * DEPTH
                                    : first * g.filter_len + channel;
            copy_chunk(to + (ROWS + first) * LINE_BYTES, filters + offset, true);
        }
        if ((channel += DEPTH) == g.source_channels) {
            channel = 0;
            if (++tap_x == g.taps[1]) tap_x = 0, tap_y++;
        }
    };
    auto prefetch_epilogue = [&] {
        if (threadIdx.x >= ROWS * COLUMNS / DEPTH) return;
        const Row& row = rows[threadIdx.x / (COLUMNS / DEPTH)];
        int column = first_column + threadIdx.x % (COLUMNS / DEPTH) * DEPTH;
        auto prefetch = [&](const unsigned short* map, long long pixel) {
            if (!map || row.target < 0) return;
            asm volatile("prefetch.global.L2 [%0];" ::"l"(map + pixel * g.target_channels + column));
        };
        prefetch(epilogue.residual, row.residual), prefetch(epilogue.gate, row.target);
    };
    float sums[COLUMNS / 2] = {};
    int steps = g.taps[0] * g.taps[1] * (g.source_channels / DEPTH);
    multiply_tiles<DTYPE, TRANSPOSED>(sums, steps, fetch, prefetch_epilogue);
    __syncthreads();

    // Each warp passes its 16 rows through shared memory, so that a lane has eight neighbouring channels.
    const int PITCH = COLUMNS + 8, LANES_A_ROW = COLUMNS / 8, ROWS_AT_ONCE = 32 / LANES_A_ROW, TURNS = 16 / ROWS_AT_ONCE;
    int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16;
    float* tile = (float*)stages;
    UNROLLED(i, COLUMNS / 4) {
        *(float2*)&tile[row_of_pair(i) * PITCH + column_of_pair(i)] = make_float2(sums[2 * i], sums[2 * i + 1]);
    }
    __syncwarp();

    int column = lane % LANES_A_ROW * 8;
    auto offset = [&](int pixel) { return (long long)pixel * g.target_channels + first_column + column; };
    uint4 residuals[TURNS] = {}, gates[TURNS] = {};
    UNROLLED(turn, TURNS) {
        const Row& row = rows[first_row + turn * ROWS_AT_ONCE + lane / LANES_A_ROW];
        if (epilogue.residual && row.target >= 0) residuals[turn] = *(const uint4*)(epilogue.residual + offset(row.residual));
        if (epilogue.gate && row.target >= 0) gates[turn] = *(const uint4*)(epilogue.gate + offset(row.target));
    }
    float bias[8] = {};
    if (epilogue.bias) unpack<DTYPE>(*(const uint4*)(epilogue.bias + first_column + column), bias);
    UNROLLED(turn, TURNS) {
        int row = first_row + turn * ROWS_AT_ONCE + lane / LANES_A_ROW, pixel = rows[row].target;
        float values[8], residual[8], gate[8];
        load8(Array{tile, F32}, row * PITCH + column, values);
        unpack<DTYPE>(residuals[turn], residual), unpack<DTYPE>(gates[turn], gate);
        UNROLLED(j, 8) {
            float value = values[j] + residual[j] + bias[j];
            bool is_shut = (epilogue.relu && value < 0.0f) || (epilogue.gate && !(gate[j] > 0.0f));
            values[j] = is_shut ? 0.0f : value;
        }
        if (pixel >= 0) store8(Array{target, DTYPE}, offset(pixel), values);
    }
}

#else

template <int DTYPE, int COLUMNS, int TRANSPOSED>
DEVICE void convolve(const unsigned short*, const unsigned short*, unsigned short*, const Geometry&, const Epilogue&) {
    __trap();
}

#endif

#define CONVOLVE(name, DTYPE, COLUMNS, TRANSPOSED)                                                            \
    KERNEL __launch_bounds__(BLOCK_THREADS, COLUMNS == 64 ? 3 : 2) VARIANT(                                   \
        name,                                                                                                 \
        (const unsigned short* source, const unsigned short* weight, unsigned short* target,                  \
         const __grid_constant__ Geometry geometry, const __grid_constant__ Epilogue epilogue),               \
        (convolve<DTYPE, COLUMNS, TRANSPOSED>(source, weight, target, geometry, epilogue)))

CONVOLVE(forward_64_bf16, BF16, 64, 0)
CONVOLVE(forward_128_bf16, BF16, 128, 0)
CONVOLVE(data_grad_64_bf16, BF16, 64, 1)
CONVOLVE(data_grad_128_bf16, BF16, 128, 1)
CONVOLVE(forward_64_f16, F16, 64, 0)
CONVOLVE(forward_128_f16, F16, 128, 0)
CONVOLVE(data_grad_64_f16, F16, 64, 1)
CONVOLVE(data_grad_128_f16, F16, 128, 1)
