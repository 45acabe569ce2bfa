// Attention on Hopper's tensor cores, for 16-bit heads of 64 (after Dao 2023, "FlashAttention-2").
//
// A warpgroup owns a tile of 64 queries or keys, and the tiles of the other side stream past it through shared memory.
// Backward is two such kernels, which both make the scores again. That takes seven products where five would do, but
// each gradient is summed in registers and written once: there is no atomic, and no pass before or after.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace warpgroup;

#ifndef GROUPS
#define GROUPS 1
#define BLOCKS 3
#define STAGES 3
#define HELD 0
#endif
constexpr float LOG2_E = 1.44269504f;

// `[B, heads, S, 64]`, with strides in elements.
struct View {
    unsigned short* data;
    long long sample_stride, head_stride, row_stride;

    DEVICE Rows rows(int sample, int head, int count) const {
        return {(char*)(data + sample * sample_stride + head * head_stride), 2 * (unsigned)row_stride, count};
    }
};

struct Sizes {
    long long batch, heads, key_heads, queries, keys, size, causal;
    const int* key_lengths;

    DEVICE int keys_of(int sample) const { return key_lengths ? min(max(key_lengths[sample], 0), (int)keys) : keys; }
    DEVICE int heads_per_key_head() const { return (unsigned)heads / (unsigned)key_heads; }
};

DEVICE int tiles(int length) { return (length + SIDE - 1) / SIDE; }

DEVICE float power_of_two(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// The grid's x and z count the heads of all samples, and its y a head's rows. See `hopper_attention.rs`.
struct Task {
    int sample, head, first_tile, tile;

    DEVICE Task(unsigned heads, int block) {
        unsigned flat = blockIdx.z * gridDim.x + blockIdx.x;
        sample = flat / heads, head = flat % heads;
        first_tile = block * GROUPS, tile = first_tile + index();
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

// The keys and values that a block of queries sees.
struct Keys {
    Rows k, v;
    int causal, own_tile, block_steps, own_steps;

    DEVICE Keys(const Sizes& s, const Task& task, const View& keys, const View& values) {
        int head = task.head / s.heads_per_key_head(), count = s.keys_of(task.sample);
        k = keys.rows(task.sample, head, count), v = values.rows(task.sample, head, count);
        causal = s.causal, own_tile = task.tile;
        block_steps = causal ? min(tiles(count), task.first_tile + GROUPS) : tiles(count);
        own_steps = own_tile >= tiles(s.queries) ? 0 : causal ? min(block_steps, own_tile + 1) : block_steps;
    }

    DEVICE auto stream(Tile stages) const {
        return Stream(stages, block_steps, [this, first = 0](Tile pair, int) mutable {
            pair.fill<GROUPS * THREADS>(k, first), (pair + 1).fill<GROUPS * THREADS>(v, first);
            first += SIDE;
        });
    }

    // Only the last step has keys that a query does not see.
    DEVICE void hide(Sums& scores, int step) const {
        if (step + 1 < own_steps) return;
        int seen[2];
        UNROLLED(half, 2) {
            int end = causal ? min(k.count, own_tile * SIDE + row_of(2 * half) + 1) : k.count;
            seen[half] = end - step * SIDE - column_of(0);
        }
        UNROLLED(i, 32) scores[i] = column_of(i) - column_of(0) < seen[half_of(i)] ? scores[i] : -INFINITY;
    }
};

#define HALF_KERNEL(name, parameters, arguments)                                                          \
    template <int DTYPE>                                                                                  \
    DEVICE void name parameters;                                                                          \
    KERNEL __launch_bounds__(GROUPS * THREADS, BLOCKS) VARIANT(name##_bf16, parameters, name<BF16> arguments) \
    KERNEL __launch_bounds__(GROUPS * THREADS, BLOCKS) VARIANT(name##_f16, parameters, name<F16> arguments)   \
    template <int DTYPE>                                                                                  \
    DEVICE void name parameters

HALF_KERNEL(forward, (Sizes s, float scale, View q, View k, View v, View y, float* lse), (s, scale, q, k, v, y, lse)) {
    // Later queries see more keys, so they start first.
    Task task(s.heads, gridDim.y - 1 - blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE;
    Tile own = shared_tiles() + index(), stages = shared_tiles() + GROUPS;
    own.fill<THREADS>(q.rows(task.sample, task.head, s.queries), first);
    Keys keys(s, task, k, v);
    auto stream = keys.stream(stages);
#if HELD
    Factors queries;
    own.read(queries);
#else
    Tile queries = own;
#endif

    Sums mixed = {};
    float peaks[2] = {-3.402823466e38f, -3.402823466e38f}, totals[2] = {}, rate = scale * LOG2_E;
    for (int step = 0; step < keys.own_steps; step++) {
        Tile pair = stages + 2 * stream.next();
        Sums scores;
        start_dots<DTYPE>(scores, queries, pair);
        stream.fetch();
        finish<0>(scores);
        keys.hide(scores, step);
        float before[2] = {peaks[0], peaks[1]}, decays[2];
        UNROLLED(i, 32) peaks[half_of(i)] = fmaxf(peaks[half_of(i)], scores[i]);
        UNROLLED(half, 2) {
            peaks[half] = row_max(peaks[half]);
            decays[half] = power_of_two((before[half] - peaks[half]) * rate);
            totals[half] *= decays[half];
        }
        UNROLLED(i, 32) {
            scores[i] = power_of_two(fmaf(scores[i], rate, -peaks[half_of(i)] * rate));
            totals[half_of(i)] += scores[i];
            mixed[i] *= decays[half_of(i)];
        }
        Factors weights;
        narrow<DTYPE>(scores, weights);
        start_mix<DTYPE>(mixed, weights, pair + 1);
        finish<0>(mixed);
    }
    for (int step = keys.own_steps; step < keys.block_steps; step++) stream.next(), stream.fetch();

    float shares[2];
    UNROLLED(half, 2) {
        float total = row_sum(totals[half]);
        shares[half] = keys.own_steps > 0 ? 1.0f / total : 0.0f;
        int row = first + row_of(2 * half);
        if (lane() % 4 == 0 && row < s.queries) {
            lse[(task.sample * s.heads + task.head) * s.queries + row] = peaks[half] * scale + logf(total);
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
};

struct Saved {
    View q, k, v, dy;
    const float* lse;
    Notes* notes;

    DEVICE Notes* notes_of(const Sizes& s, int sample, int head, int tile) const {
        return notes + (sample * s.heads + head) * tiles(s.queries) + tile;
    }
};

HALF_KERNEL(query_gradient, (Sizes s, float scale, Saved x, View y, View dq), (s, scale, x, y, dq)) {
    Task task(s.heads, gridDim.y - 1 - blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE;
    auto of_queries = [&](const View& view) { return view.rows(task.sample, task.head, s.queries); };
    Tile own = shared_tiles() + 2 * index(), stages = shared_tiles() + 2 * GROUPS;
    // The last stage is free until the first step.
    Tile outputs = stages + (2 * (STAGES - 1) + index());
    own.fill<THREADS>(of_queries(x.q), first);
    (own + 1).fill<THREADS>(of_queries(x.dy), first);
    outputs.fill<THREADS>(of_queries(y), first);
    float log2_totals[2], deltas[2] = {}, rate = scale * LOG2_E;
    UNROLLED(half, 2) {
        int row = first + row_of(2 * half);
        log2_totals[half] = row < s.queries ? x.lse[(task.sample * s.heads + task.head) * s.queries + row] : 0.0f;
    }
    Keys keys(s, task, x.k, x.v);
    auto stream = keys.stream(stages);

    Factors dys, ys;
    (own + 1).read(dys), outputs.read(ys);
    UNROLLED(i, 32) deltas[half_of(i)] += element<DTYPE>(dys, i) * element<DTYPE>(ys, i);
    UNROLLED(half, 2) {
        deltas[half] = row_sum(deltas[half]), log2_totals[half] *= LOG2_E;
        if (lane() % 4 == 0 && first < s.queries) {
            Notes* notes = x.notes_of(s, task.sample, task.head, task.tile);
            notes->log2_totals[row_of(2 * half)] = log2_totals[half], notes->deltas[row_of(2 * half)] = deltas[half];
        }
    }
#if HELD
    Factors queries;
    own.read(queries);
    Factors& grads = dys;
#else
    Tile queries = own, grads = own + 1;
#endif

    Sums sums = {};
    for (int step = 0; step < keys.own_steps; step++) {
        Tile pair = stages + 2 * stream.next();
        Sums weights, dweights;
        start_dots<DTYPE>(weights, queries, pair);
        start_dots<DTYPE>(dweights, grads, pair + 1);
        stream.fetch();
        finish<1>(weights);
        keys.hide(weights, step);
        UNROLLED(i, 32) weights[i] = power_of_two(fmaf(weights[i], rate, -log2_totals[half_of(i)]));
        finish<0>(dweights);
        UNROLLED(i, 32) weights[i] *= dweights[i] - deltas[half_of(i)];
        Factors dscores;
        narrow<DTYPE>(weights, dscores);
        start_mix<DTYPE>(sums, dscores, pair);
        finish<0>(sums);
    }
    for (int step = keys.own_steps; step < keys.block_steps; step++) stream.next(), stream.fetch();

    UNROLLED(i, 32) sums[i] *= scale;
    Factors result;
    narrow<DTYPE>(sums, result);
    own.pass_on(result, of_queries(dq), first);
}

// Its scores are transposed: a row is a key. So a key past the sample's last spoils only its own row, and a query past
// the last adds zeros.
HALF_KERNEL(key_gradients, (Sizes s, float scale, Saved x, View dk, View dv), (s, scale, x, dk, dv)) {
    Task task(s.key_heads, blockIdx.y);
    if (task.sample >= s.batch) return;
    int first = task.tile * SIDE, count = s.keys_of(task.sample), members = s.heads_per_key_head();
    Tile own = shared_tiles() + 2 * index(), stages = shared_tiles() + 2 * GROUPS;
    Tile notes = stages + 2 * STAGES;
    own.fill<THREADS>(x.k.rows(task.sample, task.head, count), first);
    (own + 1).fill<THREADS>(x.v.rows(task.sample, task.head, count), first);

    // From the last queries down, so that a head's blocks read the same ones at about the same time.
    auto steps_of = [&](int tile) {
        return tile * SIDE < count ? max(tiles(s.queries) - (s.causal ? tile : 0), 0) * members : 0;
    };
    int block_steps = steps_of(task.first_tile), own_steps = steps_of(task.tile);
    int plain_steps = s.causal ? own_steps - members : own_steps;
    Stream stream(stages, block_steps, [&, tile = tiles(s.queries) - 1, member = 0](Tile pair, int stage) mutable {
        int head = task.head * members + member;
        pair.fill<GROUPS * THREADS>(x.q.rows(task.sample, head, s.queries), tile * SIDE);
        (pair + 1).fill<GROUPS * THREADS>(x.dy.rows(task.sample, head, s.queries), tile * SIDE);
        if (threadIdx.x < sizeof(Notes) / 16) {
            const char* from = (const char*)x.notes_of(s, task.sample, head, tile);
            copy_chunk(notes.address + stage * sizeof(Notes) + 16 * threadIdx.x, from + 16 * threadIdx.x, true);
        }
        if (++member == members) member = 0, tile--;
    });
#if HELD
    Factors keys, values;
    own.read(keys), (own + 1).read(values);
#else
    Tile keys = own, values = own + 1;
#endif

    Sums key_sums = {}, value_sums = {};
    float rate = scale * LOG2_E;
    for (int step = 0; step < own_steps; step++) {
        int stage = stream.next();
        Tile pair = stages + 2 * stage;
        const Notes* of_queries = (const Notes*)__cvta_shared_to_generic(notes.address) + stage;
        auto noted = [&](const float* values, int i) {
            float2 both = *(const float2*)(values + column_of(i & ~1));
            return i % 2 ? both.y : both.x;
        };
        Sums weights, dweights;
        start_dots<DTYPE>(weights, keys, pair);
#if HELD != 2
        start_dots<DTYPE>(dweights, values, pair + 1);
#endif
        stream.fetch();
        finish<HELD != 2>(weights);
        if (step >= plain_steps) UNROLLED(i, 32) weights[i] = column_of(i) >= row_of(i) ? weights[i] : -INFINITY;
        UNROLLED(i, 32) weights[i] = power_of_two(fmaf(weights[i], rate, -noted(of_queries->log2_totals, i)));
        Factors rounded, dscores;
        narrow<DTYPE>(weights, rounded);
#if HELD == 2
        pin(rounded);
        start_dots<DTYPE>(dweights, values, pair + 1);
#endif
        start_mix<DTYPE>(value_sums, rounded, pair + 1);
        finish<1>(dweights);
#if HELD == 2
        UNROLLED(i, 32) weights[i] = element<DTYPE>(rounded, i);
#endif
        UNROLLED(i, 32) weights[i] *= dweights[i] - noted(of_queries->deltas, i);
        narrow<DTYPE>(weights, dscores);
        start_mix<DTYPE>(key_sums, dscores, pair);
        finish<0>(key_sums);
        pin(value_sums);
    }
    for (int step = own_steps; step < block_steps; step++) stream.next(), stream.fetch();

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
