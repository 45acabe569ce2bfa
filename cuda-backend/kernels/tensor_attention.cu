// 16-bit attention on the tensor cores (after Dao 2023, "FlashAttention-2").
//
// A block is one warpgroup. It owns 64 queries or keys, and the tiles of the other side stream past in shared memory.
// Backward is two such kernels, which both make the scores again. That takes seven products where five would do, but
// each gradient is summed in registers and written once: there is no atomic, and no pass before or after.

// `Form` in tensor_attention.rs defines these, so that a kernel pays only for the options that it has.
#ifndef HAS_FORM
enum { DTYPE = BF16, KEY_SIZE = 64, VALUE_SIZE = 72, STAGES = 2, BLOCKS = 2 };
enum { IS_GENERAL = 1, HAS_SEGMENTS = 1, HAS_MASK = 1, HAS_DROPOUT = 1, HAS_BIAS = 1, BIAS_DTYPE = BF16, BIAS_IS_TILED = 1 };
#endif

#if __CUDA_ARCH__ >= 800
using namespace scoring;
using namespace warpgroup;

// A stage has the tiles of 64 keys and their values, or of 64 queries and their outputs' gradients.
enum { KEY_TILES = (KEY_SIZE + SIDE - 1) / SIDE, VALUE_TILES = (VALUE_SIZE + SIDE - 1) / SIDE };
enum { PAIR_TILES = KEY_TILES + VALUE_TILES };
static_assert(!BIAS_IS_TILED || STAGES == 2, "the bias has one tile, after the stages, which is filled a step ahead");
constexpr float LOG2_E = 1.44269504f;

// `[B, heads, S, WIDTH]`, with strides in elements.
template <int WIDTH>
struct View {
    static const int TILES = (WIDTH + SIDE - 1) / SIDE;
    unsigned short* data;
    long long sample_stride, head_stride, row_stride;

    DEVICE Rows rows(int sample, int head, int count) const {
        return {(char*)(data + sample * sample_stride + head * head_stride), 2 * (unsigned)row_stride, count, WIDTH};
    }

    // Writes the sums of a tile of rows, by way of as many tiles.
    DEVICE void write(const Sums (&sums)[TILES], Tile through, int sample, int head, int count, int first) const {
        UNROLLED(t, TILES) {
            Factors rounded;
            narrow<DTYPE>(sums[t], rounded);
            (through + t).pass_on(rounded, rows(sample, head, count), first, t * SIDE);
        }
    }
};
typedef View<KEY_SIZE> LikeKeys;
typedef View<VALUE_SIZE> LikeValues;

DEVICE void fill_pair(Tile pair, const Rows& like_keys, const Rows& like_values, int first) {
    pair.fill<KEY_TILES>(like_keys, first), (pair + KEY_TILES).fill<VALUE_TILES>(like_values, first);
}

// Starts the dot products of queries and keys, and then those of the outputs' gradients and the values.
DEVICE void start_both_dots(Sums& dots, Sums& dweights, Tile rows, Tile columns) {
    start_dots<DTYPE, KEY_SIZE>(dots, rows, columns);
    start_dots<DTYPE, VALUE_SIZE>(dweights, rows + KEY_TILES, columns + KEY_TILES);
}

DEVICE int heads_per_key_head(const Sizes& s) { return (unsigned)s.heads / (unsigned)s.key_heads; }
DEVICE int tiles(int length) { return (length + SIDE - 1) / SIDE; }
// Of the weights that dropout keeps. It is applied to their sums.
DEVICE float gain(const Sizes& s) { return HAS_DROPOUT ? s.dropout.gain : 1.0f; }

DEVICE float power_of_two(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// The grid's x and z count the heads of all samples, and its y a head's rows. See `tensor_attention.rs`.
struct Task {
    int sample, head, tile;

    DEVICE Task(unsigned heads, int tile) : tile(tile) {
        unsigned flat = blockIdx.z * gridDim.x + blockIdx.x;
        sample = flat / heads, head = flat % heads;
    }
};

DEVICE Tile shared_tiles() {
    extern __shared__ __align__(1024) char shared[];
    return {(unsigned)__cvta_generic_to_shared(shared)};
}

// A tile of scores. With BY_KEY, its rows are keys.
template <bool BY_KEY>
struct Place {
    int sample, head, first_query, first_key;

    DEVICE int query(int i) const { return first_query + (BY_KEY ? column_of(i) : row_of(i)); }
    DEVICE int key(int i) const { return first_key + (BY_KEY ? row_of(i) : column_of(i)); }

    // Past the last query or key, it repeats that.
    DEVICE long long within(const Extra& extra, const Sizes& s, int i) const {
        return extra.place(sample, head, 0, 0) + (long long)min(query(i), (int)s.queries - 1) * (int)extra.query_stride +
               (long long)min(key(i), (int)s.keys - 1) * (int)extra.key_stride;
    }

    DEVICE void fill_bias(Tile to, const Sizes& s) const {
        if (!BIAS_IS_TILED) return;
        char* data = (char*)s.bias.array.data + 2 * (s.bias.place(sample, head, 0, 0) + first_key);
        to.fill<1>({data, 2 * (unsigned)s.bias.query_stride, (int)s.queries, (int)s.keys - first_key}, first_query);
    }
};

// What the extras do to a tile's scores. It is read while the tensor cores make their dot products.
template <bool BY_KEY>
struct Extras {
    Place<BY_KEY> place;
    Factors tiled_bias;
    Sums bias;
    // A bit for each score.
    unsigned hidden = 0;

    DEVICE Extras(const Sizes& s, Place<BY_KEY> place, Tile bias_tile) : place(place) {
        if (BIAS_IS_TILED) bias_tile.read<BY_KEY>(tiled_bias);
        else if (HAS_BIAS) UNROLLED(i, 32) bias[i] = load(Array{s.bias.array.data, BIAS_DTYPE}, place.within(s.bias, s, i));
        if (HAS_MASK) UNROLLED(i, 32) hidden |= unsigned(!((const char*)s.mask.array.data)[place.within(s.mask, s, i)]) << i;
        if (HAS_SEGMENTS) {
            auto segment = [&](int position) { return (s.segments + place.sample * s.keys)[min(position, (int)s.keys - 1)]; };
            UNROLLED(i, 32) hidden |= unsigned(segment(place.query(i)) != segment(place.key(i))) << i;
        }
    }

    // Turns dot products into scores, which are minus infinity where a key is not seen. The scale is not fused with the
    // bias, so that every kernel gets the same bits.
    DEVICE void score(Sums& dots, const Sizes& s, float scale, int keys) const {
        UNROLLED(i, 32) {
            float score = __fmul_rn(dots[i], scale);
            if (HAS_BIAS) score = __fadd_rn(score, BIAS_IS_TILED ? element<DTYPE>(tiled_bias, i) : bias[i]);
            dots[i] = hidden >> i & 1 ? -INFINITY : score;
        }
        int queries = s.queries, first = s.first, last = s.last, distance = place.first_key - place.first_query;
        bool is_whole = place.first_query + SIDE <= queries && place.first_key + SIDE <= keys;
        if (is_whole && distance - SIDE >= first && distance + SIDE <= last) return;
        UNROLLED(i, 32) {
            int query = place.query(i), key = place.key(i);
            dots[i] = query < queries && key < keys && key - query >= first && key - query <= last ? dots[i] : -INFINITY;
        }
    }
};

DEVICE Tile bias_after(Tile stages) { return stages + PAIR_TILES * STAGES; }

// Stages in turn, each copied while the steps before it are worked on. `fill(tiles, stage)` starts the copies of the
// next step.
template <class Fill>
struct Stream {
    Tile stages;
    int unfetched, to = 0, from = 0;
    Fill fill;

    // The copies that were started before it have arrived when it returns.
    DEVICE Stream(Tile stages, int steps, Fill fill) : stages(stages), unfetched(steps), fill(fill) {
        commit_copies();
        UNROLLED(k, STAGES - 1) fetch();
        await_copies<STAGES - 1>();
    }

    // Once in each step. It overwrites the step before.
    DEVICE void fetch() {
        if (unfetched-- > 0) fill(stages + PAIR_TILES * to, to);
        commit_copies();
        to = to + 1 == STAGES ? 0 : to + 1;
    }

    // The same, with the step's extras. All warps read the bias's tile before it is overwritten.
    template <bool BY_KEY>
    DEVICE Extras<BY_KEY> fetch_with_extras(const Sizes& s, Place<BY_KEY> place) {
        if (!BIAS_IS_TILED) fetch();
        Extras<BY_KEY> extras(s, place, bias_after(stages));
        if (BIAS_IS_TILED) __syncthreads(), fetch();
        return extras;
    }

    // Waits for the next step, and gives its stage.
    DEVICE int next() {
        await_copies<STAGES - 2>();
        int stage = from;
        from = from + 1 == STAGES ? 0 : from + 1;
        return stage;
    }
};

// Dropout for a tile of queries.
struct Draws {
    const Dropout& dropout;
    unsigned starts[2];

    DEVICE Draws(const Sizes& s, int sample, int head, int first) : dropout(s.dropout) {
        UNROLLED(half, 2) starts[half] = HAS_DROPOUT ? dropout.start(s.row(sample, head, first + row_of(2 * half))) : 0;
    }

    DEVICE float kept(float weight, int i, int first_key) const {
        return !HAS_DROPOUT || dropout.keeps(starts[half_of(i)], first_key + column_of(i)) ? weight : 0.0f;
    }
};

// The keys and values that a block of queries sees, from `start` on.
struct Keys {
    const Sizes& s;
    Task task;
    Rows k, v;
    int causal, start = 0, steps;

    DEVICE Keys(const Sizes& s, Task task, const LikeKeys& keys, const LikeValues& values) : s(s), task(task) {
        int head = task.head / heads_per_key_head(s), count = s.keys_of(task.sample);
        k = keys.rows(task.sample, head, count), v = values.rows(task.sample, head, count);
        causal = !IS_GENERAL && s.causal;
        steps = causal ? min(tiles(count), task.tile + 1) : tiles(count);
        if (IS_GENERAL) {
            // A tile of the bias starts at a whole chunk.
            start = max(task.tile * SIDE + (int)s.first, 0) / 8 * 8;
            steps = tiles(max(min(count, (task.tile + 1) * SIDE + (int)s.last) - start, 0));
        }
    }

    DEVICE Place<false> place(int step) const { return {task.sample, task.head, task.tile * SIDE, start + step * SIDE}; }

    DEVICE auto stream(Tile stages) const {
        return Stream(stages, steps, [this, stages, step = 0](Tile stage, int) mutable {
            Place<false> next = place(step++);
            fill_pair(stage, k, v, next.first_key), next.fill_bias(bias_after(stages), s);
        });
    }

    // A plain attention leaves them unscaled, and only its last step has keys that a query does not see.
    DEVICE void score(Sums& dots, const Extras<false>& extras, float scale, int step) const {
        if (IS_GENERAL) return extras.score(dots, s, scale, k.count);
        if (step + 1 < steps) return;
        int seen[2];
        UNROLLED(half, 2) {
            int end = causal ? min(k.count, task.tile * SIDE + row_of(2 * half) + 1) : k.count;
            seen[half] = end - step * SIDE - column_of(0);
        }
        UNROLLED(i, 32) dots[i] = column_of(i) - column_of(0) < seen[half_of(i)] ? dots[i] : -INFINITY;
    }
};

// Heads a function body that uses `s` and `scale`.
#define TENSOR_KERNEL(name, blocks, parameters, arguments)                        \
    DEVICE void name(const Sizes& s, float scale, LIST parameters);               \
    ATTENTION_VARIANT((THREADS, blocks), name##_any, name, parameters, arguments) \
    DEVICE void name(const Sizes& s, float scale, LIST parameters)

TENSOR_KERNEL(attend, BLOCKS, (LikeKeys q, LikeKeys k, LikeValues v, LikeValues y, float* lse), (q, k, v, y, lse)) {
    // Later queries see more keys, so they start first.
    Task task(s.heads, gridDim.y - 1 - blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE;
    Tile own = shared_tiles(), stages = own + max(KEY_TILES, VALUE_TILES);
    own.fill<KEY_TILES>(q.rows(task.sample, task.head, s.queries), first);
    Keys keys(s, task, k, v);
    auto stream = keys.stream(stages);

    Sums mixed[VALUE_TILES] = {};
    Draws draws(s, task.sample, task.head, first);
    // The factor that the scores still lack.
    float peaks[2] = {LOWEST, LOWEST}, totals[2] = {}, unit = IS_GENERAL ? 1.0f : scale, rate = unit * LOG2_E;
    for (int step = 0; step < keys.steps; step++) {
        Tile stage = stages + PAIR_TILES * stream.next();
        Sums scores;
        start_dots<DTYPE, KEY_SIZE>(scores, own, stage);
        auto extras = stream.fetch_with_extras(s, keys.place(step));
        finish<0>(scores);
        keys.score(scores, extras, scale, step);
        float before[2] = {peaks[0], peaks[1]}, decays[2];
        UNROLLED(i, 32) peaks[half_of(i)] = fmaxf(peaks[half_of(i)], scores[i]);
        UNROLLED(half, 2) {
            peaks[half] = row_max(peaks[half]);
            decays[half] = power_of_two((before[half] - peaks[half]) * rate);
            totals[half] *= decays[half];
        }
        UNROLLED(i, 32) {
            float peak = peaks[half_of(i)];
            float weight = power_of_two(IS_GENERAL ? (scores[i] - peak) * rate : fmaf(scores[i], rate, -peak * rate));
            totals[half_of(i)] += weight;
            scores[i] = draws.kept(weight, i, extras.place.first_key);
            UNROLLED(t, VALUE_TILES) mixed[t][i] *= decays[half_of(i)];
        }
        Factors weights;
        narrow<DTYPE>(scores, weights);
        start_mix<DTYPE>(mixed, weights, stage + KEY_TILES);
        finish<0>(mixed);
    }

    float shares[2];
    UNROLLED(half, 2) {
        float total = row_sum(totals[half]);
        shares[half] = total != 0.0f ? gain(s) / total : 0.0f;
        int row = first + row_of(2 * half);
        if (lane() % 4 == 0 && row < s.queries) {
            s.write(lse, s.row(task.sample, task.head, row), total != 0.0f ? LogTotal{peaks[half] * unit, logf(total)} : LogTotal{});
        }
    }
    UNROLLED(t, VALUE_TILES) UNROLLED(i, 32) mixed[t][i] *= shares[half_of(i)];
    y.write(mixed, own, task.sample, task.head, s.queries, first);
}

// What `query_gradient` leaves for `key_gradients`, about one tile of queries. Past the last query it holds zeros.
struct Notes {
    float log2_totals[SIDE], deltas[SIDE];
    // Only if IS_GENERAL, when `log2_totals` leave out the peaks.
    float peaks[SIDE];
    unsigned starts[SIDE];
};

// From a score if IS_GENERAL, or else from a dot product.
DEVICE float weight_of(float score, float rate, float peak, float log2_total) {
    return power_of_two(IS_GENERAL ? fmaf(score - peak, LOG2_E, -log2_total) : fmaf(score, rate, -log2_total));
}

struct Saved {
    LikeKeys q, k;
    LikeValues v, dy;
    const float* lse;
    // The notes, or for the bias's gradient each row's delta.
    void* workspace;

    DEVICE Notes* notes_of(const Sizes& s, int sample, int head, int tile) const {
        return (Notes*)workspace + (sample * s.heads + head) * tiles(s.queries) + tile;
    }

    DEVICE void fill_queries(Tile pair, const Sizes& s, int sample, int head, int first) const {
        fill_pair(pair, q.rows(sample, head, s.queries), dy.rows(sample, head, s.queries), first);
    }

    DEVICE void fill_keys(Tile pair, int sample, int key_head, int count, int first) const {
        fill_pair(pair, k.rows(sample, key_head, count), v.rows(sample, key_head, count), first);
    }
};

// What backward knows of a thread's two queries.
struct Queries {
    Draws draws;
    float peaks[2], log2_totals[2], deltas[2] = {};

    DEVICE Queries(const Sizes& s, const float* lse, int sample, int head, int first) : draws(s, sample, head, first) {
        UNROLLED(half, 2) {
            int row = first + row_of(2 * half);
            LogTotal total = row < s.queries ? s.read(lse, s.row(sample, head, row)) : LogTotal{};
            peaks[half] = total.peak, log2_totals[half] = (IS_GENERAL ? total.rest : total.peak) * LOG2_E;
        }
    }

    // Turns scores into their gradients, once the product into `dweights` has finished.
    DEVICE void differentiate(Sums& scores, Sums& dweights, const Sizes& s, float scale, int first_key) const {
        UNROLLED(i, 32) scores[i] = weight_of(scores[i], scale * LOG2_E, peaks[half_of(i)], log2_totals[half_of(i)]);
        finish<0>(dweights);
        UNROLLED(i, 32) scores[i] *= draws.kept(dweights[i], i, first_key) * gain(s) - deltas[half_of(i)];
    }
};

TENSOR_KERNEL(query_gradient, BLOCKS, (Saved x, LikeValues y, LikeKeys dq), (x, y, dq)) {
    Task task(s.heads, gridDim.y - 1 - blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE;
    Tile own = shared_tiles(), stages = own + PAIR_TILES;
    // The last stage is free until the first step.
    Tile outputs = stages + PAIR_TILES * (STAGES - 1);
    x.fill_queries(own, s, task.sample, task.head, first);
    outputs.fill<VALUE_TILES>(y.rows(task.sample, task.head, s.queries), first);
    Queries queries(s, x.lse, task.sample, task.head, first);
    Keys keys(s, task, x.k, x.v);
    auto stream = keys.stream(stages);

    UNROLLED(t, VALUE_TILES) {
        Factors dys, ys;
        (own + KEY_TILES + t).read(dys), (outputs + t).read(ys);
        UNROLLED(i, 32) queries.deltas[half_of(i)] += element<DTYPE>(dys, i) * element<DTYPE>(ys, i);
    }
    UNROLLED(half, 2) {
        queries.deltas[half] = row_sum(queries.deltas[half]);
        if (lane() % 4 != 0) continue;
        Notes* notes = x.notes_of(s, task.sample, task.head, task.tile);
        int row = row_of(2 * half);
        notes->log2_totals[row] = queries.log2_totals[half], notes->deltas[row] = queries.deltas[half];
        if (IS_GENERAL) notes->peaks[row] = queries.peaks[half], notes->starts[row] = queries.draws.starts[half];
    }

    Sums sums[KEY_TILES] = {};
    for (int step = 0; step < keys.steps; step++) {
        Tile stage = stages + PAIR_TILES * stream.next();
        Sums scores, dweights;
        start_both_dots(scores, dweights, own, stage);
        auto extras = stream.fetch_with_extras(s, keys.place(step));
        finish<1>(scores);
        keys.score(scores, extras, scale, step);
        queries.differentiate(scores, dweights, s, scale, extras.place.first_key);
        Factors dscores;
        narrow<DTYPE>(scores, dscores);
        start_mix<DTYPE>(sums, dscores, stage);
        finish<0>(sums);
    }

    UNROLLED(t, KEY_TILES) UNROLLED(i, 32) sums[t][i] *= scale;
    dq.write(sums, own, task.sample, task.head, s.queries, first);
}

// Its scores are transposed: a row is a key. So a key past the sample's last spoils only its own row, and a query past
// the last adds zeros.
TENSOR_KERNEL(key_gradients, BLOCKS, (Saved x, LikeKeys dk, LikeValues dv), (x, dk, dv)) {
    Task task(s.key_heads, blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE, count = s.keys_of(task.sample), members = heads_per_key_head(s);
    Tile own = shared_tiles(), stages = own + PAIR_TILES, notes = bias_after(stages) + BIAS_IS_TILED;
    x.fill_keys(own, task.sample, task.head, count, first);

    // From the last queries down, so that a head's blocks read the same ones at about the same time.
    int end = IS_GENERAL ? tiles(max(min(s.queries, (task.tile + 1) * SIDE - s.first), 0ll)) : tiles(s.queries);
    int begin = IS_GENERAL ? max(first - (int)s.last, 0) / SIDE : s.causal ? task.tile : 0;
    int steps = first < count ? max(end - begin, 0) * members : 0;
    int plain_steps = s.causal ? steps - members : steps;
    Place<true> place = {task.sample, task.head * members, (end - 1) * SIDE, first};
    auto advance = [&](Place<true>& at) {
        if (++at.head == (task.head + 1) * members) at.head -= members, at.first_query -= SIDE;
    };
    Stream stream(stages, steps, [&, next = place](Tile to, int stage) mutable {
        x.fill_queries(to, s, next.sample, next.head, next.first_query), next.fill_bias(bias_after(stages), s);
        if (threadIdx.x < sizeof(Notes) / (IS_GENERAL ? 16 : 32)) {
            const char* from = (const char*)x.notes_of(s, next.sample, next.head, (unsigned)next.first_query / SIDE);
            copy_chunk(notes.address + stage * sizeof(Notes) + 16 * threadIdx.x, from + 16 * threadIdx.x, true);
        }
        advance(next);
    });

    Sums key_sums[KEY_TILES] = {}, value_sums[VALUE_TILES] = {};
    for (int step = 0; step < steps; step++, advance(place)) {
        int number = stream.next();
        Tile stage = stages + PAIR_TILES * number;
        const Notes* of_queries = (const Notes*)__cvta_shared_to_generic(notes.address) + number;
        auto noted = [&](const void* values, int i) {
            float2 both = *(const float2*)((const float*)values + column_of(i & ~1));
            return i % 2 ? both.y : both.x;
        };
        Sums weights, dweights, kept;
        start_both_dots(weights, dweights, own, stage);
        auto extras = stream.fetch_with_extras(s, place);
        finish<1>(weights);
        if (IS_GENERAL) extras.score(weights, s, scale, count);
        else if (step >= plain_steps) UNROLLED(i, 32) weights[i] = column_of(i) >= row_of(i) ? weights[i] : -INFINITY;
        UNROLLED(i, 32) {
            weights[i] = weight_of(weights[i], scale * LOG2_E, noted(of_queries->peaks, i), noted(of_queries->log2_totals, i));
            bool stays = !HAS_DROPOUT || s.dropout.keeps(__float_as_uint(noted(of_queries->starts, i)), place.key(i));
            // The sign remembers the draw, which spares a register.
            kept[i] = stays ? weights[i] : 0.0f, weights[i] = stays ? weights[i] : -weights[i];
        }
        Factors rounded, dscores;
        narrow<DTYPE>(kept, rounded);
        start_mix<DTYPE>(value_sums, rounded, stage + KEY_TILES);
        finish<1>(dweights);
        UNROLLED(i, 32) {
            float delta = noted(of_queries->deltas, i);
            weights[i] *= HAS_DROPOUT && weights[i] < 0.0f ? delta : dweights[i] * gain(s) - delta;
        }
        narrow<DTYPE>(weights, dscores);
        start_mix<DTYPE>(key_sums, dscores, stage);
        finish<0>(key_sums, value_sums);
    }

    auto finish_sums = [&](Sums& sums, float factor) { UNROLLED(i, 32) sums[i] = first + row_of(i) < count ? sums[i] * factor : 0.0f; };
    UNROLLED(t, KEY_TILES) finish_sums(key_sums[t], scale);
    UNROLLED(t, VALUE_TILES) finish_sums(value_sums[t], gain(s));
    dk.write(key_sums, own, task.sample, task.head, s.keys, first);
    dv.write(value_sums, own + KEY_TILES, task.sample, task.head, s.keys, first);
}

// Of the bias's gradient, whose rows and columns are those of the scores.
struct Shape {
    long long samples, heads, rows, columns;
};

// A block adds up the tiles of scores that one tile of the bias is broadcast to. That is often one or two, so it has no
// stages, and more blocks hide its waits. The grid's x, y and z count keys, queries and heads.
TENSOR_KERNEL(bias_gradient, 3, (Saved x, Array dbias, Shape shape), (x, dbias, shape)) {
    Tile of_queries = shared_tiles(), of_keys = of_queries + PAIR_TILES, bias = of_keys + PAIR_TILES;
    int own_sample = blockIdx.z / (unsigned)shape.heads, own_head = blockIdx.z % (unsigned)shape.heads;
    Place<false> place = {own_sample, own_head, (int)blockIdx.y * SIDE, (int)blockIdx.x * SIDE};
    int distance = place.first_key - place.first_query;
    bool is_in_band = distance + SIDE > s.first && distance - SIDE < s.last;
    Sums sums = {};
    for (; is_in_band && place.sample < s.batch; place.sample += shape.samples) {
        int count = s.keys_of(place.sample);
        for (place.head = own_head; place.first_key < count && place.head < s.heads; place.head += shape.heads) {
            x.fill_queries(of_queries, s, place.sample, place.head, place.first_query);
            x.fill_keys(of_keys, place.sample, place.head / heads_per_key_head(s), count, place.first_key);
            place.fill_bias(bias, s);
            commit_copies();
            Queries queries(s, x.lse, place.sample, place.head, place.first_query);
            UNROLLED(half, 2) {
                int row = min(place.query(2 * half), (int)s.queries - 1);
                queries.deltas[half] = ((const float*)x.workspace)[s.row(place.sample, place.head, row)];
            }
            await_copies<0>();
            Sums scores, dweights;
            start_both_dots(scores, dweights, of_queries, of_keys);
            Extras<false> extras(s, place, bias);
            finish<1>(scores);
            extras.score(scores, s, scale, count);
            queries.differentiate(scores, dweights, s, scale, place.first_key);
            UNROLLED(i, 32) sums[i] += scores[i];
            __syncthreads();
        }
    }

    long long start = blockIdx.z * s.queries * s.keys;
    if (BIAS_IS_TILED && dbias.dtype == DTYPE) {
        Factors rounded;
        narrow<DTYPE>(sums, rounded);
        Rows rows = {(char*)dbias.data + 2 * start, 2 * (unsigned)s.keys, (int)s.queries, (int)s.keys};
        return of_queries.pass_on(rounded, rows, place.first_query, place.first_key);
    }
    UNROLLED(i, 32) {
        if (place.query(i) < s.queries && place.key(i) < s.keys) store(dbias, start + place.query(i) * s.keys + place.key(i), sums[i]);
    }
}
#endif
