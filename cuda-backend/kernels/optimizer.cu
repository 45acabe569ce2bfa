// Optimiser steps over flat f32 arrays, and the check that comes before them. A launch takes many arrays.
//
// Each step is one function for every size, so that if it cannot be loaded, that shows before any weight has changed.

// A float whose every operation rounds to nearest, as the CPU's do. The compiler never fuses these intrinsics, and
// without `--ftz` they keep denormals.
struct Ieee {
    float value;

    DEVICE Ieee(float value) : value(value) {}
};

DEVICE Ieee operator+(Ieee a, Ieee b) { return __fadd_rn(a.value, b.value); }
DEVICE Ieee operator-(Ieee a, Ieee b) { return __fsub_rn(a.value, b.value); }
DEVICE Ieee operator*(Ieee a, Ieee b) { return __fmul_rn(a.value, b.value); }
DEVICE Ieee operator/(Ieee a, Ieee b) { return __fdiv_rn(a.value, b.value); }
DEVICE Ieee root(Ieee a) { return __fsqrt_rn(a.value); }

// See `optimizer.rs`.
const int ARRAYS_A_LAUNCH = 96, WEIGHTS_A_LAUNCH = 42, ELEMENTS_A_BLOCK = 4 * 8 * BLOCK_THREADS;

// The row of a table that this block works on. Each has the blocks from its `first_block` up to the next one's.
template <class Table>
DEVICE int own_row(const Table& table, int rows) {
    int own = 0;
    for (int end = rows; end - own > 1;) {
        int middle = (own + end) / 2;
        if (table.each[middle].first_block <= blockIdx.x) own = middle;
        else end = middle;
    }
    return own;
}

struct Arrays {
    struct {
        Array array;
        long long count, first_block;
    } each[ARRAYS_A_LAUNCH];
};

KERNEL clear(int* found) { *found = 0; }

// `before` arrays went to earlier launches. If `is_float`, then `found` holds a float's bits.
KERNEL find_not_finite(const __grid_constant__ Arrays arrays, int count, int before, int is_float, int* found) {
    int own = own_row(arrays, count);
    Array array = arrays.each[own].array;
    long long start = (blockIdx.x - arrays.each[own].first_block) * ELEMENTS_A_BLOCK;
    long long end = min(start + ELEMENTS_A_BLOCK, arrays.each[own].count), packs_end = end & -8;
    // Zero times a NaN or an infinity is NaN, and times anything else it is zero.
    float mark = 0.0f;
#pragma unroll 4
    for (long long i = start + 8 * threadIdx.x; i < packs_end; i += 8 * BLOCK_THREADS) {
        float values[8];
        load8(array, i, values);
        UNROLLED(j, 8) mark += 0.0f * values[j];
    }
    if (packs_end + threadIdx.x < end) mark += 0.0f * load(array, packs_end + threadIdx.x);
    int verdict = is_float ? __float_as_int(NAN) : before + own + 1;
    if (__syncthreads_or(mark != 0.0f) && threadIdx.x == 0) atomicMax(found, verdict);
}

struct Sgd {
    Ieee lr, momentum, decay;
};

struct AdamW {
    Ieee lr, m_rate, v_rate, m_correction, v_correction, eps, decay;
    float max_gradient;
};

// One weight's. Each thread takes eight elements.
struct Update {
    void *gradient, *weight, *state[3];
    long long count;
    unsigned long long seed;
    unsigned first_block;
    short gradient_dtype, weight_dtype;
    union {
        Sgd sgd;
        AdamW adamw;
    };

    DEVICE long long first_element() const {
        return 8 * ((long long)(blockIdx.x - first_block) * BLOCK_THREADS + threadIdx.x);
    }
};

struct Updates {
    Update each[WEIGHTS_A_LAUNCH];
};

static_assert(sizeof(Update) == 12 * 8, "`describe` in optimizer.rs writes it");

// Gives `step` each of this thread's elements of the gradient, and those of the weight and of `STATES` arrays of state.
template <int STATES, class Pack, class Step>
DEVICE void update_pack(const Update& update, long long i, Step step) {
    float g[Pack::WIDTH], w[Pack::WIDTH], state[2][Pack::WIDTH] = {};
    Pack::read(Array{update.gradient, F32}, i, g);
    Pack::read(Array{update.weight, F32}, i, w);
    UNROLLED(k, STATES) Pack::read(Array{update.state[k], F32}, i, state[k]);
    EACH(j) step(g[j], w[j], state[0][j], state[1][j]);
    Pack::write(Array{update.weight, F32}, i, w);
    UNROLLED(k, STATES) Pack::write(Array{update.state[k], F32}, i, state[k]);
}

template <int STATES, class Step>
DEVICE void update_elements(const Update& update, Step step) {
    long long i = update.first_element();
    if (i + 8 <= update.count) return update_pack<STATES, Eight<F32>>(update, i, step);
#pragma unroll 1
    for (; i < update.count; i++) update_pack<STATES, Single>(update, i, step);
}

KERNEL sgd(const __grid_constant__ Updates updates, int rows, const int* not_finite) {
    if (*not_finite) return;
    Update update = updates.each[own_row(updates, rows)];
    Sgd step = update.sgd;
    if (step.momentum.value == 0.0f) {
        return update_elements<0>(update, [&](float g, float& w, float&, float&) {
            w = (w - step.lr * (g + step.decay * w)).value;
        });
    }
    update_elements<1>(update, [&](float g, float& w, float& velocity, float&) {
        velocity = (step.momentum * velocity + (g + step.decay * w)).value;
        w = (w - step.lr * velocity).value;
    });
}

DEVICE void adamw_element(float g, float& w, float& m, float& v, const AdamW& step) {
    Ieee limited = fminf(fmaxf(g, -step.max_gradient), step.max_gradient);
    m = (m + step.m_rate * (limited - m)).value;
    v = (v + step.v_rate * (limited * limited - v)).value;
    Ieee move = step.lr * (m / step.m_correction) / (root(v / step.v_correction) + step.eps);
    w = (w * (1.0f - step.lr * step.decay) - move).value;
}

KERNEL adamw(const __grid_constant__ Updates updates, int rows, const int* not_finite) {
    if (*not_finite) return;
    Update update = updates.each[own_row(updates, rows)];
    update_elements<2>(update, [&](float g, float& w, float& m, float& v) { adamw_element(g, w, m, v, update.adamw); });
}

// `CompactAdamWStep` describes the format. Eight lanes of a warp share a block, with eight elements each.
const int BF16_DROPS = 16, M_DROPS = 20, V_DROPS = 19;
const unsigned M_ZERO = 127, NOISE_STRIDE = 0x9e3779b9u;

DEVICE unsigned level(float value, int drops, unsigned noise) {
    return ((__float_as_uint(value) & 0x7fffffffu) + (noise >> (32 - drops))) >> drops;
}

DEVICE unsigned level_below(unsigned top, unsigned down) { return top - min(top, down); }

DEVICE unsigned highest_of_block(unsigned level) {
    UNROLLED(j, 3) level = max(level, __shfl_xor_sync(0xffffffffu, level, 1 << j));
    return level;
}

// To a value that `bf16` holds exactly. Noise could carry a NaN's bits into the sign.
DEVICE float round_to_bf16(float value, unsigned noise) {
    return value != value ? value : __uint_as_float((__float_as_uint(value) + (noise >> 16)) & 0xffff0000u);
}

// Each word of `largest` is a block's two `bf16`. Lanes past the end stay for the shuffles.
KERNEL compact_adamw(const __grid_constant__ Updates updates, int rows, const int* not_finite) {
    if (*not_finite) return;
    Update update = updates.each[own_row(updates, rows)];
    Array gradient{update.gradient, update.gradient_dtype}, weight{update.weight, update.weight_dtype};
    unsigned char *first = (unsigned char*)update.state[0], *second = (unsigned char*)update.state[1];
    unsigned* largest = (unsigned*)update.state[2];
    long long i = update.first_element(), block = i / 64;
    int own = (int)max(0ll, min(update.count - i, 8ll));
    float g[8] = {}, w[8] = {};
    unsigned long long m_bytes = 0, v_bytes = 0;
    unsigned tops = own > 0 ? largest[block] : 0;
    if (own == 8) {
        m_bytes = *(const unsigned long long*)(first + i);
        v_bytes = *(const unsigned long long*)(second + i);
        load8(gradient, i, g);
        load8(weight, i, w);
    } else {
        UNROLLED(j, 7) if (j < own) {
            m_bytes |= (unsigned long long)first[i + j] << 8 * j;
            v_bytes |= (unsigned long long)second[i + j] << 8 * j;
            g[j] = load(gradient, i + j);
            w[j] = load(weight, i + j);
        }
    }

    unsigned m_top = level(detail::low_bf16(tops), M_DROPS, 0), v_top = level(detail::high_bf16(tops), V_DROPS, 0);
    unsigned long long random = random_bits(update.seed, block);
    unsigned w_noise = random >> 32, m_noise = random >> 11, v_noise = random << 10 | random >> 54;
    unsigned signs[8], m_levels[8], v_levels[8], new_m_top = 0, new_v_top = 0;
    UNROLLED(j, 8) {
        unsigned sign = m_bytes >> 8 * j & 128, down = m_bytes >> 8 * j & 127;
        float m = __uint_as_float(sign << 24 | (down == M_ZERO ? 0 : level_below(m_top, down)) << M_DROPS);
        float v = __uint_as_float(level_below(v_top, v_bytes >> 8 * j & 255) << V_DROPS);
        adamw_element(g[j], w[j], m, v, update.adamw);
        unsigned shift = (threadIdx.x % 8 * 8 + j) * NOISE_STRIDE;
        if (weight.dtype == BF16) w[j] = round_to_bf16(w[j], w_noise + shift);
        signs[j] = __float_as_uint(m) >> 24 & 128;
        m_levels[j] = level(m, M_DROPS, m_noise + shift);
        v_levels[j] = level(v, V_DROPS, v_noise + shift);
        if (j < own) new_m_top = max(new_m_top, m_levels[j]), new_v_top = max(new_v_top, v_levels[j]);
    }
    // Orders the lanes' reads of `largest` before its write.
    __syncwarp();
    new_m_top = highest_of_block(new_m_top);
    new_v_top = highest_of_block(new_v_top);

    m_bytes = v_bytes = 0;
    UNROLLED(j, 8) {
        m_bytes |= (unsigned long long)(signs[j] | min(new_m_top - m_levels[j], M_ZERO)) << 8 * j;
        v_bytes |= (unsigned long long)min(new_v_top - v_levels[j], 255u) << 8 * j;
    }
    if (own == 8) {
        *(unsigned long long*)(first + i) = m_bytes;
        *(unsigned long long*)(second + i) = v_bytes;
        store8(weight, i, w);
    } else {
        UNROLLED(j, 7) if (j < own) {
            first[i + j] = m_bytes >> 8 * j;
            second[i + j] = v_bytes >> 8 * j;
            store(weight, i + j, w[j]);
        }
    }
    if (own > 0 && threadIdx.x % 8 == 0) largest[block] = new_m_top << (M_DROPS - BF16_DROPS) | new_v_top << V_DROPS;
}
