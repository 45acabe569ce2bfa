// Attention in plain f32, one square tile of scores at a time. No sum uses atomics, so every run gives the same bits.
//
// A block makes a tile of an output: TILE rows, and TILE of a head's columns. Wider heads take more blocks, and each
// of those makes the scores anew. A thread holds a 4×4 patch of each tile.

// The pitch keeps rows 16-byte aligned, and spreads a column over the banks.
enum { TILE = 64, PITCH = TILE + 4 };

typedef float Tile[TILE][PITCH];
typedef float Patch[4][4];

// The factors of a product of tiles. In both, the first index is the one that is summed over.
struct __align__(16) Factors {
    Tile left, right;
};

// The rows of one head. Those from `count` on read as zeros.
template <int DTYPE>
struct Rows {
    void* data;
    long long start, stride, count, size;

    DEVICE float at(long long row, long long column) const {
        return row < count && column < size ? load(Array{data, DTYPE}, start + row * stride + column) : 0.0f;
    }
};

// `[B, heads, S, D]`, with strides in elements.
struct View {
    void* data;
    long long sample_stride, head_stride, row_stride;
};

struct Sizes {
    long long batch, heads, key_heads, queries, keys, size, causal;
    const int* key_lengths;

    DEVICE long long keys_of(long long sample) const {
        return key_lengths ? min((long long)max(key_lengths[sample], 0), keys) : keys;
    }

    DEVICE bool hides(long long query, long long key) const { return causal && key > query; }

    template <int DTYPE>
    DEVICE Rows<DTYPE> rows(const View& view, long long sample, long long head, long long count) const {
        return {view.data, sample * view.sample_stride + head * view.head_stride, view.row_stride, count, size};
    }
};

DEVICE long long tiles(long long length) { return (length + TILE - 1) / TILE; }
DEVICE int patch_row() { return threadIdx.x / 16 * 4; }
DEVICE int patch_column() { return threadIdx.x % 16 * 4; }

// Which tile of an output a block makes.
struct Task {
    long long sample, head, row, column;

    DEVICE Task(long long index, long long heads, long long length, long long size) {
        column = index % tiles(size) * TILE, index /= tiles(size);
        row = index % tiles(length) * TILE, index /= tiles(length);
        head = index % heads, sample = index / heads;
    }
};

#define EACH_TASK(index, sizes, heads, length)                                                                     \
    for (long long index = blockIdx.x, end = sizes.batch * heads * tiles(length) * tiles(sizes.size); index < end; \
         index += gridDim.x)

DEVICE void add_product(Patch& sum, const Factors& factors, int depth) {
    __syncthreads();
#pragma unroll 8
    for (int n = 0; n < depth; n++) {
        float4 a = *(const float4*)&factors.left[n][patch_row()], b = *(const float4*)&factors.right[n][patch_column()];
        float left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
        UNROLLED(i, 4) UNROLLED(j, 4) sum[i][j] = fmaf(left[i], right[j], sum[i][j]);
    }
    __syncthreads();
}

// Adds the dot products of TILE rows of `a` with TILE rows of `b`.
template <class Source>
DEVICE void add_dots(Patch& sum, Factors& factors, Source a, long long a_row, Source b, long long b_row) {
    for (long long first = 0; first < a.size; first += TILE) {
        // A warp takes eight columns of four rows: whole sectors to read, and 32 different banks to write.
        UNROLLED(step, 16) {
            int column = threadIdx.x % 8 + step % 8 * 8, row = threadIdx.x / 8 + step / 8 * 32;
            factors.left[column][row] = a.at(a_row + row, first + column);
            factors.right[column][row] = b.at(b_row + row, first + column);
        }
        add_product(sum, factors, (int)min(a.size - first, (long long)TILE));
    }
}

// Adds the product of a tile of weights with the tile of `b` that starts at this row and column.
template <class Source>
DEVICE void add_mix(Patch& sum, Factors& factors, const Patch& weights, Source b, long long b_row, long long b_column) {
    UNROLLED(j, 4) {
        float4 column = make_float4(weights[0][j], weights[1][j], weights[2][j], weights[3][j]);
        *(float4*)&factors.left[patch_column() + j][patch_row()] = column;
    }
    UNROLLED(step, 16) {
        int column = threadIdx.x % TILE, row = threadIdx.x / TILE + 4 * step;
        factors.right[row][column] = b.at(b_row + row, b_column + column);
    }
    add_product(sum, factors, TILE);
}

template <int DTYPE>
DEVICE void write_tile(Rows<DTYPE> to, const Task& task, const Patch& values) {
    UNROLLED(i, 4) UNROLLED(j, 4) {
        long long row = task.row + patch_row() + i, column = task.column + patch_column() + j;
        if (row >= to.count || column >= to.size) continue;
        store(Array{to.data, DTYPE}, to.start + row * to.stride + column, values[i][j]);
    }
}

// Heads a function body that uses the constant `DTYPE`, and makes one kernel of it for each float type.
#define FLOAT_KERNEL(name, parameters, arguments)                                                  \
    template <int DTYPE>                                                                           \
    DEVICE void name parameters;                                                                   \
    KERNEL __launch_bounds__(BLOCK_THREADS) VARIANT(name##_f32, parameters, name<F32> arguments)   \
    KERNEL __launch_bounds__(BLOCK_THREADS) VARIANT(name##_bf16, parameters, name<BF16> arguments) \
    KERNEL __launch_bounds__(BLOCK_THREADS) VARIANT(name##_f16, parameters, name<F16> arguments)   \
    template <int DTYPE>                                                                           \
    DEVICE void name parameters

// The softmax is online: what has been summed so far shrinks whenever a row's greatest score grows.
FLOAT_KERNEL(forward, (Sizes s, float scale, View q, View k, View v, View y, float* lse), (s, scale, q, k, v, y, lse)) {
    __shared__ Factors factors;
    EACH_TASK(index, s, s.heads, s.queries) {
        Task task(index, s.heads, s.queries, s.size);
        long long key_head = task.head / (s.heads / s.key_heads), keys = s.keys_of(task.sample);
        if (s.causal) keys = min(keys, task.row + TILE);
        auto qs = s.rows<DTYPE>(q, task.sample, task.head, s.queries);
        auto ks = s.rows<DTYPE>(k, task.sample, key_head, keys), vs = s.rows<DTYPE>(v, task.sample, key_head, keys);
        Patch mixed = {};
        float most[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, total[4] = {};
        for (long long first = 0; first < keys; first += TILE) {
            Patch scores = {};
            add_dots(scores, factors, qs, task.row, ks, first);
            UNROLLED(i, 4) {
                float top = most[i];
                UNROLLED(j, 4) {
                    long long key = first + patch_column() + j;
                    bool is_seen = key < keys && !s.hides(task.row + patch_row() + i, key);
                    scores[i][j] = is_seen ? scores[i][j] * scale : -INFINITY;
                    top = fmaxf(top, scores[i][j]);
                }
                // Half a warp shares a row.
                UNROLLED(bit, 4) top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, 1 << bit));
                float shrink = expf(most[i] - top);
                most[i] = top, total[i] *= shrink;
                UNROLLED(j, 4) mixed[i][j] *= shrink;
                UNROLLED(j, 4) scores[i][j] = expf(scores[i][j] - top), total[i] += scores[i][j];
            }
            add_mix(mixed, factors, scores, vs, first, task.column);
        }
        UNROLLED(i, 4) {
            UNROLLED(bit, 4) total[i] += __shfl_xor_sync(0xffffffffu, total[i], 1 << bit);
            if (keys > 0) UNROLLED(j, 4) mixed[i][j] /= total[i];
            long long query = task.row + patch_row() + i;
            if (task.column + patch_column() == 0 && query < s.queries) {
                long long row = (task.sample * s.heads + task.head) * s.queries + query;
                lse[row] = keys > 0 ? most[i] + logf(total[i]) : 0.0f;
            }
        }
        write_tile(s.rows<DTYPE>(y, task.sample, task.head, s.queries), task, mixed);
    }
}

// FlashAttention's delta: `Σ y · dy` of each row, which is the weighted mean of its weights' gradients. A warp takes a row.
FLOAT_KERNEL(deltas, (Sizes s, View y, View dy, float* means), (s, y, dy, means)) {
    for (long long row = thread_index() / 32; row < s.batch * s.heads * s.queries; row += thread_count() / 32) {
        long long query = row % s.queries, head = row / s.queries % s.heads, sample = row / s.queries / s.heads;
        auto ys = s.rows<DTYPE>(y, sample, head, s.queries), dys = s.rows<DTYPE>(dy, sample, head, s.queries);
        float sum = 0.0f;
        for (long long d = threadIdx.x % 32; d < s.size; d += 32) sum += ys.at(query, d) * dys.at(query, d);
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0) means[row] = sum;
    }
}

// What both gradient kernels read.
struct Saved {
    View q, k, v, dy;
    const float *lse, *means;

    // Turns a dot product into its weight, and that weight's gradient into the dot product's.
    DEVICE void differentiate(float& dot, float& dscore, bool is_seen, long long row, float scale) const {
        dot = is_seen ? expf(dot * scale - lse[row]) : 0.0f;
        dscore = is_seen ? dot * (dscore - means[row]) * scale : 0.0f;
    }
};

FLOAT_KERNEL(query_gradient, (Sizes s, float scale, Saved x, View dq), (s, scale, x, dq)) {
    __shared__ Factors factors;
    EACH_TASK(index, s, s.heads, s.queries) {
        Task task(index, s.heads, s.queries, s.size);
        long long key_head = task.head / (s.heads / s.key_heads), keys = s.keys_of(task.sample);
        if (s.causal) keys = min(keys, task.row + TILE);
        auto of_queries = [&](const View& view) { return s.rows<DTYPE>(view, task.sample, task.head, s.queries); };
        auto ks = s.rows<DTYPE>(x.k, task.sample, key_head, keys), vs = s.rows<DTYPE>(x.v, task.sample, key_head, keys);
        long long rows_before = (task.sample * s.heads + task.head) * s.queries;
        Patch sum = {};
        for (long long first = 0; first < keys; first += TILE) {
            Patch weights = {}, dscores = {};
            add_dots(weights, factors, of_queries(x.q), task.row, ks, first);
            add_dots(dscores, factors, of_queries(x.dy), task.row, vs, first);
            UNROLLED(i, 4) UNROLLED(j, 4) {
                long long query = task.row + patch_row() + i, key = first + patch_column() + j;
                bool is_seen = query < s.queries && key < keys && !s.hides(query, key);
                x.differentiate(weights[i][j], dscores[i][j], is_seen, rows_before + query, scale);
            }
            add_mix(sum, factors, dscores, ks, first, task.column);
        }
        write_tile(of_queries(dq), task, sum);
    }
}

// Here the rows of a tile of scores are keys.
FLOAT_KERNEL(key_gradients, (Sizes s, float scale, Saved x, View dk, View dv), (s, scale, x, dk, dv)) {
    __shared__ Factors factors;
    EACH_TASK(index, s, s.key_heads, s.keys) {
        Task task(index, s.key_heads, s.keys, s.size);
        long long keys = s.keys_of(task.sample), group = s.heads / s.key_heads;
        auto ks = s.rows<DTYPE>(x.k, task.sample, task.head, keys);
        auto vs = s.rows<DTYPE>(x.v, task.sample, task.head, keys);
        Patch dk_sum = {}, dv_sum = {};
        for (long long head = task.head * group; head < (task.head + 1) * group && task.row < keys; head++) {
            auto qs = s.rows<DTYPE>(x.q, task.sample, head, s.queries);
            auto dys = s.rows<DTYPE>(x.dy, task.sample, head, s.queries);
            long long rows_before = (task.sample * s.heads + head) * s.queries;
            for (long long first = s.causal ? task.row : 0; first < s.queries; first += TILE) {
                Patch weights = {}, dscores = {};
                add_dots(weights, factors, ks, task.row, qs, first);
                add_dots(dscores, factors, vs, task.row, dys, first);
                UNROLLED(i, 4) UNROLLED(j, 4) {
                    long long key = task.row + patch_row() + i, query = first + patch_column() + j;
                    bool is_seen = query < s.queries && key < keys && !s.hides(query, key);
                    x.differentiate(weights[i][j], dscores[i][j], is_seen, rows_before + query, scale);
                }
                add_mix(dv_sum, factors, weights, dys, first, task.column);
                add_mix(dk_sum, factors, dscores, qs, first, task.column);
            }
        }
        write_tile(s.rows<DTYPE>(dk, task.sample, task.head, s.keys), task, dk_sum);
        write_tile(s.rows<DTYPE>(dv, task.sample, task.head, s.keys), task, dv_sum);
    }
}
