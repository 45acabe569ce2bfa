// Attention in plain f32, one square tile of scores at a time. No sum uses atomics, so every run gives the same bits.
//
// A block makes a tile of an output: TILE rows, and TILE of a head's columns. Wider heads take more blocks, and each
// of those makes the scores anew. A thread holds a 4×4 patch of each tile.

using namespace scoring;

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

    template <int DTYPE>
    DEVICE Rows<DTYPE> rows(long long sample, long long head, long long count, long long size) const {
        return {data, sample * sample_stride + head * head_stride, row_stride, count, size};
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

#define EACH_TASK(task, batch, heads, length, size)                                                                  \
    for (long long index = blockIdx.x; index < batch * heads * tiles(length) * tiles(size); index += gridDim.x) \
        if (Task task(index, heads, length, size); true)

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

// Heads a function body that uses `s`, `scale` and the constant `DTYPE`, and makes one kernel of it for each float type.
#define FLOAT_KERNEL(name, parameters, arguments)                                              \
    template <int DTYPE>                                                                       \
    DEVICE void name(const Sizes& s, float scale, LIST parameters);                            \
    ATTENTION_VARIANT((BLOCK_THREADS, 2), name##_f32, name<F32>, parameters, arguments)   \
    ATTENTION_VARIANT((BLOCK_THREADS, 2), name##_bf16, name<BF16>, parameters, arguments) \
    ATTENTION_VARIANT((BLOCK_THREADS, 2), name##_f16, name<F16>, parameters, arguments)   \
    template <int DTYPE>                                                                       \
    DEVICE void name(const Sizes& s, float scale, LIST parameters)

// Sixteen copies of these would crowd the registers of the plain case.
static __device__ __noinline__ float with_extras(const Sizes& s, float score, long long sample, long long head,
                                                 long long query, long long key) {
    return s.with_extras(score, sample, head, query, key);
}

static __device__ __noinline__ float dropout_factor(const Sizes& s, long long sample, long long head, long long query,
                                                    long long key) {
    return s.dropout.factor(s.dropout.start(s.row(sample, head, query)), key);
}

// One head's queries, and the keys that it may see.
template <int DTYPE>
struct Head {
    const Sizes& s;
    long long sample, head, keys;

    DEVICE Head(const Sizes& s, long long sample, long long head) : s(s), sample(sample), head(head), keys(s.keys_of(sample)) {}

    DEVICE Rows<DTYPE> of_queries(const View& view, long long size) const { return view.rows<DTYPE>(sample, head, s.queries, size); }
    DEVICE Rows<DTYPE> of_keys(const View& view, long long size) const {
        return view.rows<DTYPE>(sample, head / (s.heads / s.key_heads), keys, size);
    }

    // Leaves out the keys past the band of a tile of queries, and gives the first key in it.
    DEVICE long long narrow_to(long long first_query) {
        keys = min(keys, first_query + TILE + s.last);
        return max(first_query + s.first, 0ll);
    }

    // Minus infinity if the query does not see the key.
    DEVICE float score(float scaled_dot, long long query, long long key) const {
        bool is_in_band = query < s.queries && key < keys && key - query >= s.first && key - query <= s.last;
        if (!is_in_band) return -INFINITY;
        return s.has_extras() ? with_extras(s, scaled_dot, sample, head, query, key) : scaled_dot;
    }

    DEVICE float dropout(long long query, long long key) const {
        return s.dropout.is_on ? dropout_factor(s, sample, head, query, key) : 1.0f;
    }
};

// The softmax is online: what has been summed so far shrinks whenever a row's greatest score grows.
FLOAT_KERNEL(forward, (View q, View k, View v, View y, float* lse), (q, k, v, y, lse)) {
    __shared__ Factors factors;
    EACH_TASK(task, s.batch, s.heads, s.queries, max(s.value_size, 1ll)) {
        Head<DTYPE> head(s, task.sample, task.head);
        Patch mixed = {};
        float peaks[4] = {LOWEST, LOWEST, LOWEST, LOWEST}, total[4] = {};
        for (long long first = head.narrow_to(task.row); first < head.keys; first += TILE) {
            Patch scores = {};
            add_dots(scores, factors, head.of_queries(q, s.size), task.row, head.of_keys(k, s.size), first);
            UNROLLED(i, 4) {
                long long query = task.row + patch_row() + i, key = first + patch_column();
                float top = peaks[i];
                UNROLLED(j, 4) scores[i][j] = head.score(__fmul_rn(scores[i][j], scale), query, key + j), top = fmaxf(top, scores[i][j]);
                // Half a warp shares a row.
                UNROLLED(bit, 4) top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, 1 << bit));
                float shrink = expf(peaks[i] - top);
                peaks[i] = top, total[i] *= shrink;
                UNROLLED(j, 4) {
                    float weight = expf(scores[i][j] - top);
                    mixed[i][j] *= shrink, total[i] += weight;
                    scores[i][j] = weight * head.dropout(query, key + j);
                }
            }
            add_mix(mixed, factors, scores, head.of_keys(v, s.value_size), first, task.column);
        }
        UNROLLED(i, 4) {
            UNROLLED(bit, 4) total[i] += __shfl_xor_sync(0xffffffffu, total[i], 1 << bit);
            bool sees_any = total[i] != 0.0f;
            if (sees_any) UNROLLED(j, 4) mixed[i][j] /= total[i];
            long long query = task.row + patch_row() + i;
            if (task.column + patch_column() == 0 && query < s.queries) {
                s.write(lse, s.row(task.sample, task.head, query), sees_any ? LogTotal{peaks[i], logf(total[i])} : LogTotal{});
            }
        }
        write_tile(head.of_queries(y, s.value_size), task, mixed);
    }
}

// FlashAttention's delta: `Σ y · dy` of each row, which is the weighted mean of its weights' gradients. A warp takes a row.
FLOAT_KERNEL(deltas, (View y, View dy, float* means), (y, dy, means)) {
    for (long long row = thread_index() / 32; row < s.batch * s.heads * s.queries; row += thread_count() / 32) {
        long long query = row % s.queries, head = row / s.queries % s.heads, sample = row / s.queries / s.heads;
        auto ys = y.rows<DTYPE>(sample, head, s.queries, s.value_size), dys = dy.rows<DTYPE>(sample, head, s.queries, s.value_size);
        float sum = 0.0f;
        for (long long d = threadIdx.x % 32; d < s.value_size; d += 32) sum += ys.at(query, d) * dys.at(query, d);
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0) means[row] = sum;
    }
}

// What the gradients' kernels read.
struct Saved {
    View q, k, v, dy;
    const float *lse, *means;

    // Gives a tile's weights after dropout, and `gain` times its scores' gradients. With BY_KEY, the tile's rows are keys.
    template <bool BY_KEY, int DTYPE>
    DEVICE void differentiate(Patch& weights, Patch& dscores, Factors& factors, const Head<DTYPE>& head, long long first_query,
                              long long first_key, float scale, float gain) const {
        const Sizes& s = head.s;
        auto dots = [&](Patch& sum, const View& by_query, const View& by_key, long long size) {
            UNROLLED(i, 4) UNROLLED(j, 4) sum[i][j] = 0.0f;
            if (BY_KEY) add_dots(sum, factors, head.of_keys(by_key, size), first_key, head.of_queries(by_query, size), first_query);
            else add_dots(sum, factors, head.of_queries(by_query, size), first_query, head.of_keys(by_key, size), first_key);
        };
        dots(weights, q, k, s.size), dots(dscores, dy, v, s.value_size);
        UNROLLED(i, 4) UNROLLED(j, 4) {
            int row = patch_row() + i, column = patch_column() + j;
            long long query = first_query + (BY_KEY ? column : row), key = first_key + (BY_KEY ? row : column);
            float score = head.score(__fmul_rn(weights[i][j], scale), query, key), dweight = dscores[i][j];
            weights[i][j] = dscores[i][j] = 0.0f;
            if (score == -INFINITY) continue;
            long long place = s.row(head.sample, head.head, query);
            LogTotal total = s.read(lse, place);
            float weight = expf(score - total.peak - total.rest), kept = head.dropout(query, key);
            weights[i][j] = weight * kept, dscores[i][j] = weight * (dweight * kept - means[place]) * gain;
        }
    }
};

FLOAT_KERNEL(query_gradient, (Saved x, View dq), (x, dq)) {
    __shared__ Factors factors;
    EACH_TASK(task, s.batch, s.heads, s.queries, s.size) {
        Head<DTYPE> head(s, task.sample, task.head);
        Patch sum = {}, weights, ddots;
        for (long long first = head.narrow_to(task.row); first < head.keys; first += TILE) {
            x.differentiate<false>(weights, ddots, factors, head, task.row, first, scale, scale);
            add_mix(sum, factors, ddots, head.of_keys(x.k, s.size), first, task.column);
        }
        write_tile(head.of_queries(dq, s.size), task, sum);
    }
}

FLOAT_KERNEL(key_gradients, (Saved x, View dk, View dv), (x, dk, dv)) {
    __shared__ Factors factors;
    EACH_TASK(task, s.batch, s.key_heads, s.keys, max(s.size, s.value_size)) {
        long long group = s.heads / s.key_heads, end = min(s.queries, task.row + TILE - s.first);
        Patch dk_sum = {}, dv_sum = {}, weights, ddots;
        for (long long member = 0; member < group; member++) {
            Head<DTYPE> head(s, task.sample, task.head * group + member);
            for (long long first = max(task.row - s.last, 0ll); first < end && task.row < head.keys; first += TILE) {
                x.differentiate<true>(weights, ddots, factors, head, first, task.row, scale, scale);
                add_mix(dv_sum, factors, weights, head.of_queries(x.dy, s.value_size), first, task.column);
                add_mix(dk_sum, factors, ddots, head.of_queries(x.q, s.size), first, task.column);
            }
        }
        write_tile(dk.rows<DTYPE>(task.sample, task.head, s.keys, s.size), task, dk_sum);
        write_tile(dv.rows<DTYPE>(task.sample, task.head, s.keys, s.value_size), task, dv_sum);
    }
}

struct Shape {
    long long samples, heads, rows, columns;
};

// A block adds up all the tiles of scores that one tile of the bias is broadcast to. Along an axis that is not broadcast,
// each loop has one turn.
FLOAT_KERNEL(bias_gradient, (Saved x, Array dbias, Shape own), (x, dbias, own)) {
    __shared__ Factors factors;
    EACH_TASK(task, own.samples, own.heads, own.rows, own.columns) {
        Patch sum = {}, weights, dscores;
        for (long long sample = task.sample; sample < s.batch; sample += own.samples)
            for (long long number = task.head; number < s.heads; number += own.heads)
                for (long long query = task.row; query < s.queries; query += max(own.rows, (long long)TILE))
                    for (long long key = task.column; key < s.keys; key += max(own.columns, (long long)TILE)) {
                        Head<DTYPE> head(s, sample, number);
                        if (key + TILE <= head.narrow_to(query) || key >= head.keys) continue;
                        x.differentiate<false>(weights, dscores, factors, head, query, key, scale, 1.0f);
                        UNROLLED(i, 4) UNROLLED(j, 4) sum[i][j] += dscores[i][j];
                    }
        UNROLLED(i, 4) UNROLLED(j, 4) factors.left[patch_row() + i][patch_column() + j] = sum[i][j];
        __syncthreads();
        for (int cell = threadIdx.x; cell < TILE * TILE; cell += BLOCK_THREADS) {
            long long row = task.row + cell / TILE, column = task.column + cell % TILE;
            if (row >= own.rows || column >= own.columns) continue;
            float total = 0.0f;
            for (int i = cell / TILE; i < TILE; i += own.rows == 1 ? 1 : TILE)
                for (int j = cell % TILE; j < TILE; j += own.columns == 1 ? 1 : TILE) total += factors.left[i][j];
            store(dbias, ((task.sample * own.heads + task.head) * own.rows + row) * own.columns + column, total);
        }
        __syncthreads();
    }
}
