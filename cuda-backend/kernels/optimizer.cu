// Optimiser steps over flat f32 arrays, and the check that comes before them. `count` is in packs.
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
const int ARRAYS_A_LAUNCH = 96, ELEMENTS_A_BLOCK = 4 * 8 * BLOCK_THREADS;

// Each array has the blocks from its `first_block` up to the next one's.
struct Arrays {
    struct {
        Array array;
        long long count, first_block;
    } each[ARRAYS_A_LAUNCH];
};

KERNEL clear(int* found) { *found = 0; }

// `before` arrays went to earlier launches. If `is_float`, then `found` holds a float's bits.
KERNEL find_not_finite(Arrays arrays, int count, int before, int is_float, int* found) {
    int own = 0;
    for (int end = count; end - own > 1;) {
        int middle = (own + end) / 2;
        if (arrays.each[middle].first_block <= blockIdx.x) own = middle;
        else end = middle;
    }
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

// `velocity` is not touched when `momentum` is 0.
template <class Pack>
DEVICE void sgd_pack(Array gradient, Array weight, Array velocity, Sgd step) {
    long long i = thread_index() * Pack::WIDTH;
    float g[Pack::WIDTH], w[Pack::WIDTH], v[Pack::WIDTH] = {};
    Pack::read(gradient, i, g);
    Pack::read(weight, i, w);
    bool has_velocity = step.momentum.value != 0.0f;
    if (has_velocity) Pack::read(velocity, i, v);
    EACH(j) {
        Ieee decayed = g[j] + step.decay * w[j];
        v[j] = (has_velocity ? step.momentum * v[j] + decayed : decayed).value;
        w[j] = (w[j] - step.lr * v[j]).value;
    }
    if (has_velocity) Pack::write(velocity, i, v);
    Pack::write(weight, i, w);
}

KERNEL sgd(Array gradient, Array weight, Array velocity, const int* not_finite, long long count, int is_wide, Sgd step) {
    if (thread_index() >= count || *not_finite) return;
    if (is_wide) sgd_pack<Eight<F32>>(gradient, weight, velocity, step);
    else sgd_pack<Single>(gradient, weight, velocity, step);
}

struct AdamW {
    Ieee lr, m_rate, v_rate, m_correction, v_correction, eps, decay;
    float max_gradient;
};

template <class Pack>
DEVICE void adamw_pack(Array gradient, Array weight, Array first, Array second, AdamW step) {
    long long i = thread_index() * Pack::WIDTH;
    float g[Pack::WIDTH], w[Pack::WIDTH], m[Pack::WIDTH], v[Pack::WIDTH];
    Pack::read(gradient, i, g);
    Pack::read(weight, i, w);
    Pack::read(first, i, m);
    Pack::read(second, i, v);
    EACH(j) {
        Ieee limited = fminf(fmaxf(g[j], -step.max_gradient), step.max_gradient);
        m[j] = (m[j] + step.m_rate * (limited - m[j])).value;
        v[j] = (v[j] + step.v_rate * (limited * limited - v[j])).value;
        Ieee move = step.lr * (m[j] / step.m_correction) / (root(v[j] / step.v_correction) + step.eps);
        w[j] = (w[j] * (1.0f - step.lr * step.decay) - move).value;
    }
    Pack::write(weight, i, w);
    Pack::write(first, i, m);
    Pack::write(second, i, v);
}

KERNEL adamw(Array gradient, Array weight, Array first, Array second, const int* not_finite, long long count,
             int is_wide, AdamW step) {
    if (thread_index() >= count || *not_finite) return;
    if (is_wide) adamw_pack<Eight<F32>>(gradient, weight, first, second, step);
    else adamw_pack<Single>(gradient, weight, first, second, step);
}
