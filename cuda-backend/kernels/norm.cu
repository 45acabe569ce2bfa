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

PACKED_KERNEL(moments, (Array x, float* mean, float* variance, Moments* partials, Tiling tiling),
              (x, mean, variance, partials, tiling)) {
    const int IN_FLIGHT = 4;
    Column column(tiling);
    long long channel = column.pack * Pack::WIDTH, channels = tiling.packs * Pack::WIDTH;
    float origins[Pack::WIDTH] = {}, means[Pack::WIDTH] = {}, squares[Pack::WIDTH] = {}, count = 0.0f;
    if (column.exists && tiling.rows > 0) {
        Pack::read(x, channel, origins);
        for (long long row = column.first_row; row < tiling.rows; row += IN_FLIGHT * column.step) {
            float values[IN_FLIGHT][Pack::WIDTH];
            // A read past the end repeats the last row and is ignored, so that no branch holds up the loads.
            UNROLLED(k, IN_FLIGHT) {
                Pack::read(x, min(row + k * column.step, tiling.rows - 1) * channels + channel, values[k]);
            }
            UNROLLED(k, IN_FLIGHT) {
                bool inside = row + k * column.step < tiling.rows;
                count += inside;
                float share = __fdividef(1.0f, count);
                EACH(j) {
                    float gap = inside ? values[k][j] - origins[j] - means[j] : 0.0f;
                    means[j] += gap * share;
                    squares[j] += gap * gap * (1.0f - share);
                }
            }
        }
    }
    Moments totals[Pack::WIDTH];
    EACH(j) totals[j] = {count, means[j], squares[j]};
    add_across_slots(tiling, column, totals);
    if (!column.exists || column.slot != 0) return;
    EACH(j) {
        if (gridDim.y == 1) write_moments(totals[j], origins[j], mean + channel + j, variance + channel + j);
        else partials[(channel + j) * gridDim.y + blockIdx.y] = totals[j];
    }
}

KERNEL finish_moments(Array x, float* mean, float* variance, const Moments* partials, long long channels,
                      long long splits) {
    long long channel = thread_index() / 32;
    if (channel >= channels) return;
    Moments own = {};
    for (int split = threadIdx.x % 32; split < splits; split += 32) own = own + partials[channel * splits + split];
    Moments total;
    total.count = warp_sum(own.count);
    total.mean = warp_sum(own.mean * (own.count / total.count));
    float gap = own.mean - total.mean;
    total.squares = warp_sum(own.squares + own.count * gap * gap);
    if (threadIdx.x % 32 == 0) write_moments(total, load(x, channel), mean + channel, variance + channel);
}

// One block, so that all channels agree on whether the batch counts.
KERNEL running_moments(const float* old_mean, const float* old_variance, const float* mean, const float* variance,
                       float* new_mean, float* new_variance, long long channels, float momentum, float correction) {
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

KERNEL fold_norm(const float* weight, const float* bias, const float* mean, const float* variance, float* scale,
                 float* shift, long long channels, float eps) {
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

// A thread keeps to one column, so that it works out each channel's factors once. `residual.data` may be null.
PACKED_KERNEL(normalize, (Array x, Vectors vectors, Array residual, Array y, Tiling tiling, float eps, int relu),
              (x, vectors, residual, y, tiling, eps, relu)) {
    const int IN_FLIGHT = 2;
    Column column(tiling);
    if (!column.exists) return;
    long long channel = column.pack * Pack::WIDTH, channels = tiling.packs * Pack::WIDTH;
    Affine affine[Pack::WIDTH];
    EACH(j) affine[j] = affine_of(vectors, channel + j, eps);
    for (long long row = column.first_row; row < tiling.rows; row += IN_FLIGHT * column.step) {
        float values[IN_FLIGHT][Pack::WIDTH], added[IN_FLIGHT][Pack::WIDTH] = {};
        auto at = [&](int k) { return min(row + k * column.step, tiling.rows - 1) * channels + channel; };
        UNROLLED(k, IN_FLIGHT) Pack::read(x, at(k), values[k]);
        if (residual.data) UNROLLED(k, IN_FLIGHT) Pack::read(residual, at(k), added[k]);
        UNROLLED(k, IN_FLIGHT) {
            EACH(j) {
                float value = affine[j].at(values[k][j]) + added[k][j];
                values[k][j] = relu && value < 0.0f ? 0.0f : value;
            }
            if (row + k * column.step < tiling.rows) Pack::write(y, at(k), values[k]);
        }
    }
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

PACKED_KERNEL(param_grads,
              (Array dy, Array x, Vectors vectors, float* dweight, float* dbias, GradSums* partials, Tiling tiling,
               float eps, int relu),
              (dy, x, vectors, dweight, dbias, partials, tiling, eps, relu)) {
    Column column(tiling);
    long long channel = column.pack * Pack::WIDTH, channels = tiling.packs * Pack::WIDTH;
    GradSums totals[Pack::WIDTH] = {};
    if (column.exists) {
        Affine affine[Pack::WIDTH];
        EACH(j) affine[j] = affine_of(vectors, channel + j, eps);
        for (long long row = column.first_row; row < tiling.rows; row += column.step) {
            float grads[Pack::WIDTH], values[Pack::WIDTH];
            Pack::read(dy, row * channels + channel, grads);
            Pack::read(x, row * channels + channel, values);
            EACH(j) {
                float grad = affine[j].gradient(grads[j], values[j], relu);
                totals[j] = totals[j] + GradSums{grad * (values[j] - affine[j].mean), grad};
            }
        }
    }
    add_across_slots(tiling, column, totals);
    if (!column.exists || column.slot != 0) return;
    EACH(j) {
        long long c = channel + j;
        if (gridDim.y == 1) write_param_grads(totals[j], vectors.variance[c], eps, dweight + c, dbias + c);
        else partials[c * gridDim.y + blockIdx.y] = totals[j];
    }
}

KERNEL finish_param_grads(const float* variance, float* dweight, float* dbias, const GradSums* partials,
                          long long channels, long long splits, float eps) {
    long long channel = thread_index() / 32;
    if (channel >= channels) return;
    GradSums own = {};
    for (int split = threadIdx.x % 32; split < splits; split += 32) own = own + partials[channel * splits + split];
    GradSums total = {warp_sum(own.centred), warp_sum(own.plain)};
    if (threadIdx.x % 32 == 0) write_param_grads(total, variance[channel], eps, dweight + channel, dbias + channel);
}

// `dx` may be `dy` or `x`.
PACKED_KERNEL(input_grad,
              (Array dy, Array x, Vectors vectors, const float* dweight, const float* dbias, Array dx, Tiling tiling,
               float eps, int relu),
              (dy, x, vectors, dweight, dbias, dx, tiling, eps, relu)) {
    Column column(tiling);
    if (!column.exists) return;
    long long channel = column.pack * Pack::WIDTH, channels = tiling.packs * Pack::WIDTH;
    Affine affine[Pack::WIDTH];
    float slopes[Pack::WIDTH], offsets[Pack::WIDTH], share = 1.0f / tiling.rows;
    EACH(j) {
        affine[j] = affine_of(vectors, channel + j, eps);
        slopes[j] = dweight[channel + j] * affine[j].inverse_std * share;
        offsets[j] = dbias[channel + j] * share;
    }
    for (long long row = column.first_row; row < tiling.rows; row += column.step) {
        float grads[Pack::WIDTH], values[Pack::WIDTH];
        Pack::read(dy, row * channels + channel, grads);
        Pack::read(x, row * channels + channel, values);
        EACH(j) {
            float shared = offsets[j] + (values[j] - affine[j].mean) * slopes[j];
            grads[j] = affine[j].gain * (affine[j].gradient(grads[j], values[j], relu) - shared);
        }
        Pack::write(dx, row * channels + channel, grads);
    }
}
