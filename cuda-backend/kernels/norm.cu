// Batch norm over a map read as `[pixels, channels]`. A reduction with several splits leaves its partial results as
// `[channels, splits]`, and a second kernel gives each channel a warp to finish it.

// A count, a mean, and the sum of squared distances from that mean.
struct Moments {
    float count, mean, squares;
};

// The moments of two sets together (Chan, Golub and LeVeque 1979).
DEVICE Moments operator+(Moments a, Moments b) {
    float count = a.count + b.count, share = b.count / fmaxf(count, 1.0f), gap = b.mean - a.mean;
    return {count, a.mean + gap * share, a.squares + b.squares + gap * gap * a.count * share};
}

// Moments are taken about each channel's first value, so that a large mean does not use up the digits.
DEVICE void write_moments(Moments moments, float origin, float* mean, float* variance) {
    *mean = origin + moments.mean;
    *variance = moments.squares / fmaxf(moments.count, 1.0f);
}

WAVE_KERNEL(moments, (Array x, float* mean, float* variance, Moments* partials, Tiling tiling),
            (x, mean, variance, partials, tiling)) {
    Column column(tiling);
    long long channel = column.pack * Pack::WIDTH;
    float origins[Pack::WIDTH] = {}, means[Pack::WIDTH] = {}, squares[Pack::WIDTH] = {}, count = 0.0f;
    if (column.exists && tiling.rows > 0) Pack::read(x, channel, origins);
    walk_column<Pack, UPWARDS>(tiling, column, {x}, [&](long long, long long, auto& values) {
        float share = __fdividef(1.0f, ++count);
        EACH(j) {
            float gap = values[0][j] - origins[j] - means[j];
            means[j] += gap * share;
            squares[j] += gap * gap * (1.0f - share);
        }
    });
    Moments totals[Pack::WIDTH];
    EACH(j) totals[j] = {count, means[j], squares[j]};
    add_across_slots(tiling, column, totals);
    if (!column.exists || column.slot != 0) return;
    EACH(j) {
        if (gridDim.y == 1) write_moments(totals[j], origins[j], mean + channel + j, variance + channel + j);
        else partials[(channel + j) * gridDim.y + blockIdx.y] = totals[j];
    }
}

ANY_KERNEL(finish_moments, (Array x, float* mean, float* variance, const Moments* partials, long long channels,
                            long long splits),
           (x, mean, variance, partials, channels, splits)) {
    long long channel = thread_index() / 32;
    if (channel >= channels) return;
    Moments own = {};
#pragma unroll 4
    for (int split = threadIdx.x % 32; split < splits; split += 32) own = own + partials[channel * splits + split];
    Moments total;
    total.count = warp_sum(own.count);
    total.mean = warp_sum(own.mean * (own.count / total.count));
    float gap = own.mean - total.mean;
    total.squares = warp_sum(own.squares + own.count * gap * gap);
    if (threadIdx.x % 32 == 0) write_moments(total, load(x, channel), mean + channel, variance + channel);
}

// One block, so that all channels agree on whether the batch counts.
ANY_KERNEL(running_moments, (const float* old_mean, const float* old_variance, const float* mean, const float* variance,
                             float* new_mean, float* new_variance, long long channels, float momentum,
                             float correction),
           (old_mean, old_variance, mean, variance, new_mean, new_variance, channels, momentum, correction)) {
    bool is_finite = true;
    for (long long i = threadIdx.x; i < channels; i += blockDim.x) {
        is_finite &= isfinite(mean[i]) && isfinite(variance[i] * correction);
    }
    is_finite = __syncthreads_and(is_finite);
    auto moved = [&](float old, float latest) { return is_finite ? old + (latest - old) * momentum : old; };
    for (long long i = threadIdx.x; i < channels; i += blockDim.x) {
        new_mean[i] = moved(old_mean[i], mean[i]);
        new_variance[i] = moved(old_variance[i], variance[i] * correction);
    }
}

ANY_KERNEL(fold_norm, (const float* weight, const float* bias, const float* mean, const float* variance, float* scale,
                       float* shift, long long channels, float eps),
           (weight, bias, mean, variance, scale, shift, channels, eps)) {
    long long i = thread_index();
    if (i >= channels) return;
    float factor = weight[i] / sqrtf(variance[i] + eps);
    scale[i] = factor;
    shift[i] = bias[i] - mean[i] * factor;
}

struct Vectors {
    const float *weight, *bias, *mean, *variance;
};

// One channel's `x̂ * weight + bias`. Forward and backward share it, so they agree on what a ReLU let through.
struct Affine {
    float mean, inverse_std, gain, bias;

    DEVICE float at(float x) const { return fmaf(x - mean, gain, bias); }
    DEVICE float gradient(float dy, float x, int relu) const { return !relu || at(x) > 0.0f ? dy : 0.0f; }
};

DEVICE Affine affine_of(const Vectors& vectors, long long channel, float eps) {
    float inverse_std = rsqrtf(vectors.variance[channel] + eps);
    return {vectors.mean[channel], inverse_std, vectors.weight[channel] * inverse_std, vectors.bias[channel]};
}

// A thread keeps to one column, so that it works out each channel's factors once.
template <int WIDTH>
DEVICE void read_affines(const Vectors& vectors, const Column& column, float eps, Affine (&affines)[WIDTH]) {
    UNROLLED(j, WIDTH) affines[j] = affine_of(vectors, (column.exists ? column.pack * WIDTH : 0) + j, eps);
}

// `residual.data` may be null.
WAVE_KERNEL(normalize, (Array x, Vectors vectors, Array residual, Array y, Tiling tiling, float eps, int relu),
            (x, vectors, residual, y, tiling, eps, relu)) {
    Column column(tiling);
    Affine affine[Pack::WIDTH];
    read_affines(vectors, column, eps, affine);
    auto write = [&](long long, long long i, auto& values) {
        EACH(j) {
            float value = affine[j].at(values[0][j]);
            if constexpr (sizeof(values) > sizeof(values[0])) value += values[1][j];
            values[0][j] = relu && value < 0.0f ? 0.0f : value;
        }
        Pack::write(y, i, values[0]);
    };
    if (residual.data) walk_column<Pack, DOWNWARDS>(tiling, column, {x, residual}, write);
    else walk_column<Pack, DOWNWARDS>(tiling, column, {x}, write);
}

// Σ dy * (x - mean), and Σ dy.
struct GradSums {
    float centred, plain;
};

DEVICE GradSums operator+(GradSums a, GradSums b) { return {a.centred + b.centred, a.plain + b.plain}; }

DEVICE void write_param_grads(GradSums sums, float variance, float eps, float* dweight, float* dbias) {
    *dweight = sums.centred / sqrtf(variance + eps);
    *dbias = sums.plain;
}

// Every thread of the block must call it.
template <int WIDTH>
DEVICE void leave_sums(GradSums (&totals)[WIDTH], const Vectors& vectors, float eps, float* dweight, float* dbias,
                       GradSums* partials, const Tiling& tiling, const Column& column) {
    add_across_slots(tiling, column, totals);
    if (!column.exists || column.slot != 0) return;
    UNROLLED(j, WIDTH) {
        long long c = column.pack * WIDTH + j;
        if (gridDim.y == 1) write_param_grads(totals[j], vectors.variance[c], eps, dweight + c, dbias + c);
        else partials[c * gridDim.y + blockIdx.y] = totals[j];
    }
}

WAVE_KERNEL(param_grads,
            (Array dy, Array x, int relu, Vectors vectors, float* dweight, float* dbias, GradSums* partials,
             Tiling tiling, float eps),
            (dy, x, relu, vectors, dweight, dbias, partials, tiling, eps)) {
    Column column(tiling);
    Affine affine[Pack::WIDTH];
    read_affines(vectors, column, eps, affine);
    GradSums totals[Pack::WIDTH] = {};
    walk_column<Pack, UPWARDS>(tiling, column, {dy, x}, [&](long long, long long, auto& values) {
        EACH(j) {
            float grad = affine[j].gradient(values[0][j], values[1][j], relu);
            totals[j] = totals[j] + GradSums{grad * (values[1][j] - affine[j].mean), grad};
        }
    });
    leave_sums(totals, vectors, eps, dweight, dbias, partials, tiling, column);
}

// `passed` may be `dy` or `y`.
WAVE_KERNEL(relu_and_param_grads,
            (Array dy, Array y, Array x, Array passed, Vectors vectors, float* dweight, float* dbias,
             GradSums* partials, Tiling tiling, float eps),
            (dy, y, x, passed, vectors, dweight, dbias, partials, tiling, eps)) {
    Column column(tiling);
    Affine affine[Pack::WIDTH];
    read_affines(vectors, column, eps, affine);
    GradSums totals[Pack::WIDTH] = {};
    walk_column<Pack, UPWARDS>(tiling, column, {dy, y, x}, [&](long long, long long i, auto& values) {
        EACH(j) {
            float grad = values[0][j] = values[1][j] > 0.0f ? values[0][j] : 0.0f;
            totals[j] = totals[j] + GradSums{grad * (values[2][j] - affine[j].mean), grad};
        }
        Pack::write(passed, i, values[0]);
    });
    leave_sums(totals, vectors, eps, dweight, dbias, partials, tiling, column);
}

ANY_KERNEL(finish_param_grads, (const float* variance, float* dweight, float* dbias, const GradSums* partials,
                                long long channels, long long splits, float eps),
           (variance, dweight, dbias, partials, channels, splits, eps)) {
    long long channel = thread_index() / 32;
    if (channel >= channels) return;
    GradSums own = {};
#pragma unroll 4
    for (int split = threadIdx.x % 32; split < splits; split += 32) own = own + partials[channel * splits + split];
    GradSums total = {warp_sum(own.centred), warp_sum(own.plain)};
    if (threadIdx.x % 32 == 0) write_param_grads(total, variance[channel], eps, dweight + channel, dbias + channel);
}

// `dx` may be `dy` or `x`.
WAVE_KERNEL(input_grad,
            (Array dy, Array x, Vectors vectors, const float* dweight, const float* dbias, Array dx, Tiling tiling,
             float eps, int relu),
            (dy, x, vectors, dweight, dbias, dx, tiling, eps, relu)) {
    Column column(tiling);
    if (!column.exists) return;
    long long channel = column.pack * Pack::WIDTH;
    Affine affine[Pack::WIDTH];
    read_affines(vectors, column, eps, affine);
    float slopes[Pack::WIDTH], offsets[Pack::WIDTH], share = 1.0f / tiling.rows;
    EACH(j) {
        slopes[j] = dweight[channel + j] * affine[j].inverse_std * share;
        offsets[j] = dbias[channel + j] * share;
    }
    walk_column<Pack, DOWNWARDS>(tiling, column, {dy, x}, [&](long long, long long i, auto& values) {
        EACH(j) {
            float shared = offsets[j] + (values[1][j] - affine[j].mean) * slopes[j];
            values[0][j] = affine[j].gain * (affine[j].gradient(values[0][j], values[1][j], relu) - shared);
        }
        Pack::write(dx, i, values[0]);
    });
}
