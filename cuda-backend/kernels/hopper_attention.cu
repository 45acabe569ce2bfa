// Attention on Hopper's tensor cores, for 16-bit heads of 64 (after Dao 2023, "FlashAttention-2").
//
// A block is one warpgroup. It owns 64 queries or keys, and the tiles of the other side stream past in shared memory.
// Backward is two such kernels, which both make the scores again. That takes seven products where five would do, but
// each gradient is summed in registers and written once: there is no atomic, and no pass before or after.
//
// Each kernel has a general variant, for a window, the extras or dropout. It looks at every score of every tile.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace scoring;
using namespace warpgroup;

// The blocks on a multiprocessor, and the steps whose tiles are in flight.
enum { BLOCKS = 3, GENERAL_BLOCKS = 2, STAGES = 3 };
constexpr float LOG2_E = 1.44269504f;

// `[B, heads, S, 64]`, with strides in elements.
struct View {
    unsigned short* data;
    long long sample_stride, head_stride, row_stride;

    DEVICE Rows rows(int sample, int head, int count) const {
        return {(char*)(data + sample * sample_stride + head * head_stride), 2 * (unsigned)row_stride, count};
    }
};

DEVICE int heads_per_key_head(const Sizes& s) { return (unsigned)s.heads / (unsigned)s.key_heads; }
DEVICE int tiles(int length) { return (length + SIDE - 1) / SIDE; }

DEVICE float power_of_two(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// The grid's x and z count the heads of all samples, and its y a head's rows. See `hopper_attention.rs`.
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

// Pairs of tiles in turn, each copied while the steps before it are worked on. `fill(pair, stage)` starts the copies of
// the next step.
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
        if (unfetched-- > 0) fill(stages + 2 * to, to);
        commit_copies();
        to = to + 1 == STAGES ? 0 : to + 1;
    }

    // Waits for the next step, and gives its stage.
    DEVICE int next() {
        await_copies<STAGES - 2>();
        int stage = from;
        from = from + 1 == STAGES ? 0 : from + 1;
        return stage;
    }
};

// For the general variants: turns a tile's dot products into scores, which are minus infinity where a key is not seen.
// With BY_KEY, its rows are keys.
template <bool BY_KEY>
DEVICE void make_scores(Sums& dots, const Sizes& s, float scale, int sample, int head, int first_query, int first_key, int keys) {
    auto query = [&](int i) { return first_query + (BY_KEY ? column_of(i) : row_of(i)); };
    auto key = [&](int i) { return first_key + (BY_KEY ? row_of(i) : column_of(i)); };
    int queries = s.queries, first = s.first, last = s.last, distance = first_key - first_query;
    UNROLLED(i, 32) dots[i] = __fmul_rn(dots[i], scale);
    if (s.has_extras()) UNROLLED(i, 32) dots[i] = s.with_extras(dots[i], sample, head, min(query(i), queries - 1), min(key(i), keys - 1));
    if (first_query + SIDE <= queries && first_key + SIDE <= keys && distance - SIDE >= first && distance + SIDE <= last) return;
    UNROLLED(i, 32) {
        bool is_seen = query(i) < queries && key(i) < keys && key(i) - query(i) >= first && key(i) - query(i) <= last;
        dots[i] = is_seen ? dots[i] : -INFINITY;
    }
}

// Dropout for a tile of queries.
struct Draws {
    const Dropout& dropout;
    unsigned starts[2];

    DEVICE Draws(const Sizes& s, const Task& task) : dropout(s.dropout) {
        UNROLLED(half, 2) starts[half] = dropout.start(s.row(task.sample, task.head, task.tile * SIDE + row_of(2 * half)));
    }

    DEVICE void apply(Sums& weights, int first_key) const {
        if (dropout.is_on) UNROLLED(i, 32) weights[i] *= dropout.factor(starts[half_of(i)], first_key + column_of(i));
    }
};

// The keys and values that a block of queries sees, from `start` on.
template <bool IS_GENERAL>
struct Keys {
    Rows k, v;
    int causal, own_tile, start = 0, steps;

    DEVICE Keys(const Sizes& s, const Task& task, const View& keys, const View& values) {
        int head = task.head / heads_per_key_head(s), count = s.keys_of(task.sample);
        k = keys.rows(task.sample, head, count), v = values.rows(task.sample, head, count);
        causal = !IS_GENERAL && s.causal, own_tile = task.tile;
        steps = causal ? min(tiles(count), task.tile + 1) : tiles(count);
        if (IS_GENERAL) {
            start = max(task.tile * SIDE + (int)s.first, 0);
            steps = tiles(max(min(count, (task.tile + 1) * SIDE + (int)s.last) - start, 0));
        }
    }

    DEVICE auto stream(Tile stages) const {
        return Stream(stages, steps, [this, first = start](Tile pair, int) mutable {
            pair.fill(k, first), (pair + 1).fill(v, first);
            first += SIDE;
        });
    }

    // Only the last step has keys that a query does not see.
    DEVICE void hide(Sums& scores, int step) const {
        if (step + 1 < steps) return;
        int seen[2];
        UNROLLED(half, 2) {
            int end = causal ? min(k.count, own_tile * SIDE + row_of(2 * half) + 1) : k.count;
            seen[half] = end - step * SIDE - column_of(0);
        }
        UNROLLED(i, 32) scores[i] = column_of(i) - column_of(0) < seen[half_of(i)] ? scores[i] : -INFINITY;
    }
};

// Heads a function body that uses `s`, `scale` and the constants `DTYPE` and `IS_GENERAL`.
#define HALF_KERNEL(name, parameters, arguments)                                                                 \
    template <int DTYPE, bool IS_GENERAL>                                                                        \
    DEVICE void name(const Sizes& s, float scale, LIST parameters);                                              \
    ATTENTION_VARIANT((THREADS, BLOCKS), name##_bf16, (name<BF16, false>), parameters, arguments)                \
    ATTENTION_VARIANT((THREADS, BLOCKS), name##_f16, (name<F16, false>), parameters, arguments)                  \
    ATTENTION_VARIANT((THREADS, GENERAL_BLOCKS), name##_general_bf16, (name<BF16, true>), parameters, arguments) \
    ATTENTION_VARIANT((THREADS, GENERAL_BLOCKS), name##_general_f16, (name<F16, true>), parameters, arguments)   \
    template <int DTYPE, bool IS_GENERAL>                                                                        \
    DEVICE void name(const Sizes& s, float scale, LIST parameters)

HALF_KERNEL(forward, (View q, View k, View v, View y, float* lse), (q, k, v, y, lse)) {
    // Later queries see more keys, so they start first.
    Task task(s.heads, gridDim.y - 1 - blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE;
    Tile own = shared_tiles(), stages = own + 1;
    own.fill(q.rows(task.sample, task.head, s.queries), first);
    Keys<IS_GENERAL> keys(s, task, k, v);
    auto stream = keys.stream(stages);

    Sums mixed = {};
    Draws draws(s, task);
    // The factor that the scores still lack.
    float peaks[2] = {LOWEST, LOWEST}, totals[2] = {}, unit = IS_GENERAL ? 1.0f : scale, rate = unit * LOG2_E;
    for (int step = 0; step < keys.steps; step++) {
        Tile pair = stages + 2 * stream.next();
        Sums scores;
        start_dots<DTYPE>(scores, own, pair);
        stream.fetch();
        finish<0>(scores);
        int first_key = keys.start + step * SIDE;
        if (IS_GENERAL) make_scores<false>(scores, s, scale, task.sample, task.head, first, first_key, keys.k.count);
        else keys.hide(scores, step);
        float before[2] = {peaks[0], peaks[1]}, decays[2];
        UNROLLED(i, 32) peaks[half_of(i)] = fmaxf(peaks[half_of(i)], scores[i]);
        UNROLLED(half, 2) {
            peaks[half] = row_max(peaks[half]);
            decays[half] = power_of_two((before[half] - peaks[half]) * rate);
            totals[half] *= decays[half];
        }
        UNROLLED(i, 32) {
            float peak = peaks[half_of(i)];
            scores[i] = power_of_two(IS_GENERAL ? (scores[i] - peak) * rate : fmaf(scores[i], rate, -peak * rate));
            totals[half_of(i)] += scores[i];
            mixed[i] *= decays[half_of(i)];
        }
        if (IS_GENERAL) draws.apply(scores, first_key);
        Factors weights;
        narrow<DTYPE>(scores, weights);
        start_mix<DTYPE>(mixed, weights, pair + 1);
        finish<0>(mixed);
    }

    float shares[2];
    UNROLLED(half, 2) {
        float total = row_sum(totals[half]);
        shares[half] = total != 0.0f ? 1.0f / total : 0.0f;
        int row = first + row_of(2 * half);
        if (lane() % 4 == 0 && row < s.queries) {
            s.write(lse, s.row(task.sample, task.head, row), total != 0.0f ? LogTotal{peaks[half] * unit, logf(total)} : LogTotal{});
        }
    }
    UNROLLED(i, 32) mixed[i] *= shares[half_of(i)];
    Factors result;
    narrow<DTYPE>(mixed, result);
    own.pass_on(result, y.rows(task.sample, task.head, s.queries), first);
}

// What `query_gradient` leaves for `key_gradients`, about one tile of queries. Past the last query it holds zeros.
struct Notes {
    float log2_totals[SIDE], deltas[SIDE];
    // Only for the general variants, whose `log2_totals` leave out the peaks.
    float peaks[SIDE];
    unsigned starts[SIDE];
};

// From a score if IS_GENERAL, or else from a dot product.
template <bool IS_GENERAL>
DEVICE float weight_of(float score, float rate, float peak, float log2_total) {
    return power_of_two(IS_GENERAL ? fmaf(score - peak, LOG2_E, -log2_total) : fmaf(score, rate, -log2_total));
}

struct Saved {
    View q, k, v, dy;
    const float* lse;
    Notes* notes;

    DEVICE Notes* notes_of(const Sizes& s, int sample, int head, int tile) const {
        return notes + (sample * s.heads + head) * tiles(s.queries) + tile;
    }
};

HALF_KERNEL(query_gradient, (Saved x, View y, View dq), (x, y, dq)) {
    Task task(s.heads, gridDim.y - 1 - blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE;
    auto of_queries = [&](const View& view) { return view.rows(task.sample, task.head, s.queries); };
    Tile own = shared_tiles(), stages = own + 2;
    // The last stage is free until the first step.
    Tile outputs = stages + 2 * (STAGES - 1);
    own.fill(of_queries(x.q), first);
    (own + 1).fill(of_queries(x.dy), first);
    outputs.fill(of_queries(y), first);
    float log2_totals[2], peaks[2], deltas[2] = {}, rate = scale * LOG2_E;
    UNROLLED(half, 2) {
        int row = first + row_of(2 * half);
        LogTotal total = row < s.queries ? s.read(x.lse, s.row(task.sample, task.head, row)) : LogTotal{};
        peaks[half] = total.peak, log2_totals[half] = IS_GENERAL ? total.rest : total.peak;
    }
    Draws draws(s, task);
    Keys<IS_GENERAL> keys(s, task, x.k, x.v);
    auto stream = keys.stream(stages);

    Factors dys, ys;
    (own + 1).read(dys), outputs.read(ys);
    UNROLLED(i, 32) deltas[half_of(i)] += element<DTYPE>(dys, i) * element<DTYPE>(ys, i);
    UNROLLED(half, 2) {
        deltas[half] = row_sum(deltas[half]), log2_totals[half] *= LOG2_E;
        if (lane() % 4 == 0 && first < s.queries) {
            Notes* notes = x.notes_of(s, task.sample, task.head, task.tile);
            notes->log2_totals[row_of(2 * half)] = log2_totals[half], notes->deltas[row_of(2 * half)] = deltas[half];
            if (IS_GENERAL) notes->peaks[row_of(2 * half)] = peaks[half], notes->starts[row_of(2 * half)] = draws.starts[half];
        }
    }
    Tile queries = own, grads = own + 1;

    Sums sums = {};
    for (int step = 0; step < keys.steps; step++) {
        Tile pair = stages + 2 * stream.next();
        Sums weights, dweights;
        start_dots<DTYPE>(weights, queries, pair);
        start_dots<DTYPE>(dweights, grads, pair + 1);
        stream.fetch();
        finish<1>(weights);
        int first_key = keys.start + step * SIDE;
        if (IS_GENERAL) make_scores<false>(weights, s, scale, task.sample, task.head, first, first_key, keys.k.count);
        else keys.hide(weights, step);
        UNROLLED(i, 32) weights[i] = weight_of<IS_GENERAL>(weights[i], rate, peaks[half_of(i)], log2_totals[half_of(i)]);
        finish<0>(dweights);
        if (IS_GENERAL) draws.apply(dweights, first_key);
        UNROLLED(i, 32) weights[i] *= dweights[i] - deltas[half_of(i)];
        Factors dscores;
        narrow<DTYPE>(weights, dscores);
        start_mix<DTYPE>(sums, dscores, pair);
        finish<0>(sums);
    }

    UNROLLED(i, 32) sums[i] *= scale;
    Factors result;
    narrow<DTYPE>(sums, result);
    own.pass_on(result, of_queries(dq), first);
}

// Its scores are transposed: a row is a key. So a key past the sample's last spoils only its own row, and a query past
// the last adds zeros.
HALF_KERNEL(key_gradients, (Saved x, View dk, View dv), (x, dk, dv)) {
    Task task(s.key_heads, blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE, count = s.keys_of(task.sample), members = heads_per_key_head(s);
    Tile own = shared_tiles(), stages = own + 2;
    Tile notes = stages + 2 * STAGES;
    own.fill(x.k.rows(task.sample, task.head, count), first);
    (own + 1).fill(x.v.rows(task.sample, task.head, count), first);

    // From the last queries down, so that a head's blocks read the same ones at about the same time.
    int end = IS_GENERAL ? tiles(max(min(s.queries, (task.tile + 1) * SIDE - s.first), 0ll)) : tiles(s.queries);
    int begin = IS_GENERAL ? max(first - (int)s.last, 0) / SIDE : s.causal ? task.tile : 0;
    int steps = first < count ? max(end - begin, 0) * members : 0;
    int plain_steps = s.causal ? steps - members : steps;
    Stream stream(stages, steps, [&, tile = end - 1, member = 0](Tile pair, int stage) mutable {
        int head = task.head * members + member;
        pair.fill(x.q.rows(task.sample, head, s.queries), tile * SIDE);
        (pair + 1).fill(x.dy.rows(task.sample, head, s.queries), tile * SIDE);
        if (threadIdx.x < sizeof(Notes) / (IS_GENERAL ? 16 : 32)) {
            const char* from = (const char*)x.notes_of(s, task.sample, head, tile);
            copy_chunk(notes.address + stage * sizeof(Notes) + 16 * threadIdx.x, from + 16 * threadIdx.x, true);
        }
        if (++member == members) member = 0, tile--;
    });
    Tile keys = own, values = own + 1;

    Sums key_sums = {}, value_sums = {};
    float rate = scale * LOG2_E;
    for (int step = 0; step < steps; step++) {
        int stage = stream.next();
        Tile pair = stages + 2 * stage;
        const Notes* of_queries = (const Notes*)__cvta_shared_to_generic(notes.address) + stage;
        auto noted = [&](const float* values, int i) {
            float2 both = *(const float2*)(values + column_of(i & ~1));
            return i % 2 ? both.y : both.x;
        };
        Sums weights, dweights;
        start_dots<DTYPE>(weights, keys, pair);
        start_dots<DTYPE>(dweights, values, pair + 1);
        stream.fetch();
        finish<1>(weights);
        if (IS_GENERAL) {
            int head = task.head * members + step % members, first_query = (end - 1 - step / members) * SIDE;
            make_scores<true>(weights, s, scale, task.sample, head, first_query, first, count);
        } else if (step >= plain_steps) {
            UNROLLED(i, 32) weights[i] = column_of(i) >= row_of(i) ? weights[i] : -INFINITY;
        }
        UNROLLED(i, 32) {
            weights[i] = weight_of<IS_GENERAL>(weights[i], rate, noted(of_queries->peaks, i), noted(of_queries->log2_totals, i));
        }
        Sums kept;
        UNROLLED(i, 32) kept[i] = 1.0f;
        if (IS_GENERAL && s.dropout.is_on) UNROLLED(i, 32) kept[i] = s.dropout.factor(of_queries->starts[column_of(i)], first + row_of(i));
        Sums dropped;
        UNROLLED(i, 32) dropped[i] = weights[i] * kept[i];
        Factors rounded, dscores;
        narrow<DTYPE>(dropped, rounded);
        start_mix<DTYPE>(value_sums, rounded, pair + 1);
        finish<1>(dweights);
        UNROLLED(i, 32) weights[i] *= dweights[i] * kept[i] - noted(of_queries->deltas, i);
        narrow<DTYPE>(weights, dscores);
        start_mix<DTYPE>(key_sums, dscores, pair);
        finish<0>(key_sums);
        pin(value_sums);
    }

    auto write = [&](Sums& sums, float factor, Tile through, const View& to) {
        UNROLLED(i, 32) sums[i] = first + row_of(i) < count ? sums[i] * factor : 0.0f;
        Factors result;
        narrow<DTYPE>(sums, result);
        through.pass_on(result, to.rows(task.sample, task.head, s.keys), first);
    };
    write(key_sums, scale, own, dk);
    write(value_sums, 1.0f, own + 1, dv);
}
#endif
