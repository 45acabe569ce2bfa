// Layer and RMS norm. A row of whole packs that fits a block is *held*: each thread has one pack of it in registers, so
// memory is passed over once. Any other row is *swept*, and its parameters' gradients take a pass of their own.

enum { MAX_HOLDERS = 512 };
// The rows that a team holds at once, and forward's blocks on a multiprocessor.
enum { FORWARD_ROWS = 2, BACKWARD_ROWS = 3, FORWARD_BLOCKS = 2 };

// The threads that hold the same few rows: a power of two of them within a warp, or else whole warps. A thread keeps to
// one column of packs, and the teams of all blocks take turns over the rows.
template <class Pack, int ROWS>
struct Holders {
    long long rows, width, first;
    int lanes, team, teams, column, round = 0;

    DEVICE Holders(long long rows, long long width, int lanes) : rows(rows), width(width), lanes(lanes) {
        team = threadIdx.x / lanes, teams = blockDim.x / lanes, column = threadIdx.x % lanes * Pack::WIDTH;
        first = ((long long)blockIdx.x * teams + team) * ROWS;
    }

    // The same for the whole block, since its teams share barriers.
    DEVICE bool block_has_rows() const { return first - team * ROWS < rows; }
    DEVICE void advance() { first += (long long)gridDim.x * teams * ROWS; }
    DEVICE bool has(int k) const { return column < width && first + k < rows; }
    DEVICE long long at(int k) const { return (first + k) * width + column; }

    // What lies outside reads as zeros.
    DEVICE void fetch(Array a, typename Pack::Bits (&bits)[ROWS], bool is_wanted = true) const {
        UNROLLED(k, ROWS) {
            bits[k] = {};
            if (is_wanted && has(k)) bits[k] = Pack::fetch(a, at(k));
        }
    }

    DEVICE void read_vector(const float* vector, float (&values)[Pack::WIDTH]) const {
        EACH(j) values[j] = 0.0f;
        if (vector && column < width) read_columns(vector, column, values);
    }

    // Turns each value into its sum over the row. Every thread of the block must call it.
    template <int N>
    DEVICE void add_up(float (&values)[N]) {
        UNROLLED(bit, 5) if ((16 >> bit) < lanes) {
            UNROLLED(n, N) values[n] += __shfl_xor_sync(0xffffffffu, values[n], 16 >> bit);
        }
        if (lanes > 32) {
            // Two sets take turns, so that one barrier a round is enough.
            __shared__ __align__(16) float sets[2][MAX_HOLDERS / 32][N];
            auto& cells = sets[round ^= 1];
            if (threadIdx.x % 32 == 0) UNROLLED(n, N) cells[threadIdx.x / 32][n] = values[n];
            __syncthreads();
            UNROLLED(n, N) values[n] = 0.0f;
            for (int warp = team * lanes / 32; warp < (team + 1) * lanes / 32; warp++) {
                UNROLLED(n, N) values[n] += cells[warp][n];
            }
        }
    }

    // Adds up the teams' sums of each column, into this block's row of `partials`. Every thread must call it.
    DEVICE void leave_sums(const float (&sums)[Pack::WIDTH], float* partials) const {
        __shared__ __align__(16) float cells[MAX_HOLDERS * Pack::WIDTH];
        __syncthreads();
        EACH(j) cells[threadIdx.x * Pack::WIDTH + j] = sums[j];
        __syncthreads();
        for (int i = threadIdx.x; i < width; i += blockDim.x) {
            float total = 0.0f;
            for (int other = 0; other < teams; other++) total += cells[other * lanes * Pack::WIDTH + i];
            partials[blockIdx.x * width + i] = total;
        }
    }
};

// `bias` may be null.
BOUNDED_KERNEL(__launch_bounds__(MAX_HOLDERS, FORWARD_BLOCKS), held_forward,
               (Array x, const float* weight, const float* bias, Array y, Statistics* statistics, int centred, float eps,
                long long rows, long long width, int lanes),
               (x, weight, bias, y, statistics, centred, eps, rows, width, lanes)) {
    const int ROWS = FORWARD_ROWS;
    Holders<Pack, ROWS> team(rows, width, lanes);
    float weights[Pack::WIDTH], biases[Pack::WIDTH], share = 1.0f / (int)width;
    team.read_vector(weight, weights), team.read_vector(bias, biases);
    for (; team.block_has_rows(); team.advance()) {
        typename Pack::Bits bits[ROWS];
        team.fetch(x, bits);
        float values[ROWS][Pack::WIDTH], means[ROWS] = {}, squares[ROWS] = {};
        UNROLLED(k, ROWS) Pack::widen(bits[k], values[k]);
        if (centred) {
            UNROLLED(k, ROWS) EACH(j) means[k] += values[k][j];
            team.add_up(means);
            // A true division, so that a row of equal values is centred to exactly 0.
            UNROLLED(k, ROWS) means[k] /= (int)width;
            if (team.column < width) UNROLLED(k, ROWS) EACH(j) values[k][j] -= means[k];
        }
        UNROLLED(k, ROWS) EACH(j) squares[k] += values[k][j] * values[k][j];
        team.add_up(squares);
        UNROLLED(k, ROWS) if (team.has(k)) {
            float gain = rsqrtf(squares[k] * share + eps);
            if (team.column == 0) statistics[team.first + k] = {means[k], gain};
            EACH(j) values[k][j] = values[k][j] * gain * weights[j] + biases[j];
            Pack::write(y, team.at(k), values[k]);
        }
    }
}

// Block `b` writes the `b`th set of `products` and `sums`, which are parts of the weight's and the bias's gradients.
// Either may be null.
BOUNDED_KERNEL(__launch_bounds__(MAX_HOLDERS), held_backward,
               (Array dy, Array x, const Statistics* statistics, const float* weight, Array dx, int centred,
                int accumulate, float* products, float* sums, long long rows, long long width, int lanes),
               (dy, x, statistics, weight, dx, centred, accumulate, products, sums, rows, width, lanes)) {
    const int ROWS = sizeof(typename Pack::Bits) > 16 ? 2 : BACKWARD_ROWS;
    Holders<Pack, ROWS> team(rows, width, lanes);
    float weights[Pack::WIDTH], dweights[Pack::WIDTH] = {}, dbiases[Pack::WIDTH] = {}, share = 1.0f / (int)width;
    team.read_vector(weight, weights);
    for (; team.block_has_rows(); team.advance()) {
        typename Pack::Bits of_dy[ROWS], of_x[ROWS], of_dx[ROWS];
        team.fetch(dy, of_dy), team.fetch(x, of_x), team.fetch(dx, of_dx, accumulate);
        Statistics own[ROWS] = {};
        UNROLLED(k, ROWS) if (team.has(k)) own[k] = statistics[team.first + k];
        // Each row's level and then its slope.
        float grads[ROWS][Pack::WIDTH], values[ROWS][Pack::WIDTH], pulls[2 * ROWS] = {};
        UNROLLED(k, ROWS) {
            Pack::widen(of_dy[k], grads[k]), Pack::widen(of_x[k], values[k]);
            EACH(j) {
                values[k][j] = own[k].normalise(values[k][j]);
                dweights[j] += grads[k][j] * values[k][j], dbiases[j] += grads[k][j];
                grads[k][j] *= weights[j];
                pulls[2 * k] += grads[k][j], pulls[2 * k + 1] += grads[k][j] * values[k][j];
            }
        }
        team.add_up(pulls);
        UNROLLED(k, ROWS) {
            float totals[Pack::WIDTH], level = centred ? pulls[2 * k] * share : 0.0f, slope = pulls[2 * k + 1] * share;
            Pack::widen(of_dx[k], totals);
            EACH(j) totals[j] += own[k].gain * (grads[k][j] - level - values[k][j] * slope);
            if (team.has(k)) Pack::write(dx, team.at(k), totals);
        }
    }
    if (products) team.leave_sums(dweights, products);
    if (sums) team.leave_sums(dbiases, sums);
}

// `bias` may be null.
PACKED_KERNEL(swept_forward,
              (Array x, const float* weight, const float* bias, Array y, Statistics* statistics, int centred, float eps,
               long long rows, long long width, int lane_bits),
              (x, weight, bias, y, statistics, centred, eps, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    float mean = 0.0f, squares = 0.0f;
    if (centred) {
        team.sweep<Pack>({x}, width, [&](auto pack, long long, auto& values) {
            EACH_OF(pack, j) mean += values[0][j];
        });
        mean = team.total(mean) / width;
    }
    team.sweep<Pack>({x}, width, [&](auto pack, long long, auto& values) {
        EACH_OF(pack, j) squares += (values[0][j] - mean) * (values[0][j] - mean);
    });
    Statistics own = {mean, rsqrtf(team.total(squares) / width + eps)};
    if (team.leads()) statistics[team.row] = own;
    team.sweep<Pack>({x}, width, [&](auto pack, long long i, auto& values) {
        float weights[decltype(pack)::WIDTH], biases[decltype(pack)::WIDTH] = {};
        read_columns(weight, i - team.start, weights);
        if (bias) read_columns(bias, i - team.start, biases);
        EACH_OF(pack, j) values[0][j] = own.normalise(values[0][j]) * weights[j] + biases[j];
        pack.write(y, i, values[0]);
    });
}

PACKED_KERNEL(swept_backward,
              (Array dy, Array x, const Statistics* statistics, const float* weight, Array dx, int centred,
               int accumulate, long long rows, long long width, int lane_bits),
              (dy, x, statistics, weight, dx, centred, accumulate, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    Statistics own = statistics[min(team.row, rows - 1)];
    float level = 0.0f, slope = 0.0f;
    team.sweep<Pack>({dy, x}, width, [&](auto pack, long long i, auto& values) {
        float weights[decltype(pack)::WIDTH];
        read_columns(weight, i - team.start, weights);
        EACH_OF(pack, j) {
            float g = values[0][j] * weights[j];
            level += g;
            slope += g * own.normalise(values[1][j]);
        }
    });
    level = centred ? team.total(level) / width : 0.0f;
    slope = team.total(slope) / width;
    // With nothing to add to, `x` is read in the place of `dx` and ignored.
    team.sweep<Pack>({dy, x, accumulate ? dx : x}, width, [&](auto pack, long long i, auto& values) {
        float weights[decltype(pack)::WIDTH];
        read_columns(weight, i - team.start, weights);
        EACH_OF(pack, j) {
            float gradient = own.gain * (values[0][j] * weights[j] - level - own.normalise(values[1][j]) * slope);
            values[0][j] = accumulate ? values[2][j] + gradient : gradient;
        }
        pack.write(dx, i, values[0]);
    });
}

WAVE_KERNEL(param_grads, (Array dy, Array x, const Statistics* statistics, float* products, float* sums, Tiling tiling),
            (dy, x, statistics, products, sums, tiling)) {
    auto factors = [&](long long row, auto& values, auto& a, auto& b) {
        Statistics own = statistics[row];
        EACH(j) a[j] = values[0][j], b[j] = own.normalise(values[1][j]);
    };
    sum_products<Pack>({dy, x}, products, sums, tiling, Column(tiling), factors);
}

// Adds up `sets` rows of partial sums, with the grid's y choosing between the two gradients. A block has eight columns.
ANY_KERNEL(finish_param_grads, (const float* products, const float* sums, float* dweight, float* dbias, long long sets,
                                long long width),
           (products, sums, dweight, dbias, sets, width)) {
    __shared__ float cells[BLOCK_THREADS / 32][8];
    const float* partials = blockIdx.y ? sums : products;
    long long column = blockIdx.x * 8ll + threadIdx.x % 8;
    float total = 0.0f;
#pragma unroll 8
    for (int set = threadIdx.x / 8; set < (column < width ? sets : 0); set += BLOCK_THREADS / 8) {
        total += partials[set * width + column];
    }
    total += __shfl_xor_sync(0xffffffffu, total, 8);
    total += __shfl_xor_sync(0xffffffffu, total, 16);
    if (threadIdx.x % 32 < 8) cells[threadIdx.x / 32][threadIdx.x % 8] = total;
    __syncthreads();
    if (threadIdx.x >= 8 || column >= width) return;
    UNROLLED(warp, BLOCK_THREADS / 32) if (warp > 0) total += cells[warp][threadIdx.x];
    (blockIdx.y ? dbias : dweight)[column] = total;
}
