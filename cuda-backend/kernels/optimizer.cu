// Optimiser steps over flat f32 arrays. `count` is in packs.

// `velocity` is not touched when `momentum` is 0.
PACKED_KERNEL(sgd,
              (Array gradient, Array weight, Array velocity, long long count, float lr, float momentum, float decay),
              (gradient, weight, velocity, count, lr, momentum, decay)) {
    if (thread_index() >= count) return;
    long long i = thread_index() * Pack::WIDTH;
    float g[Pack::WIDTH], w[Pack::WIDTH], v[Pack::WIDTH] = {};
    Pack::read(gradient, i, g);
    Pack::read(weight, i, w);
    if (momentum != 0.0f) Pack::read(velocity, i, v);
    EACH(j) {
        v[j] = momentum * v[j] + (g[j] + decay * w[j]);
        w[j] -= lr * v[j];
    }
    if (momentum != 0.0f) Pack::write(velocity, i, v);
    Pack::write(weight, i, w);
}

struct AdamW {
    float lr, m_rate, v_rate, m_correction, v_correction, eps, decay;
};

PACKED_KERNEL(adamw, (Array gradient, Array weight, Array first, Array second, long long count, AdamW step),
              (gradient, weight, first, second, count, step)) {
    if (thread_index() >= count) return;
    long long i = thread_index() * Pack::WIDTH;
    float g[Pack::WIDTH], w[Pack::WIDTH], m[Pack::WIDTH], v[Pack::WIDTH];
    Pack::read(gradient, i, g);
    Pack::read(weight, i, w);
    Pack::read(first, i, m);
    Pack::read(second, i, v);
    EACH(j) {
        m[j] += step.m_rate * (g[j] - m[j]);
        v[j] += step.v_rate * (g[j] * g[j] - v[j]);
        float move = step.lr * (m[j] / step.m_correction) / (sqrtf(v[j] / step.v_correction) + step.eps);
        w[j] = w[j] * (1.0f - step.lr * step.decay) - move;
    }
    Pack::write(weight, i, w);
    Pack::write(first, i, m);
    Pack::write(second, i, v);
}
