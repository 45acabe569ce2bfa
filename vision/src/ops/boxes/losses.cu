// The class loss and the box loss of sampled anchors or RoIs. A warp serves one sample.

constexpr float BETA = 1.0f / 9.0f;
constexpr int ANCHOR_RATIOS = 3;

// One row of a head's outputs. `anchors` is null for RoIs.
struct Row {
    long long start;
    // The logits, the true one among them, and the true class's deltas.
    int label, first_logit, first_delta;

    __device__ Row(long long row, const int* labels, const int* anchors, long long width, int classes) {
        start = row * width, label = labels[row] < classes ? labels[row] : -1;
        int ratio = anchors ? (unsigned)anchors[row] % ANCHOR_RATIOS : 0;
        first_logit = anchors ? ratio : 4 * classes;
        first_delta = anchors ? ANCHOR_RATIOS + 4 * ratio : 4 * label;
    }

    // The largest logit, and the sum of the exponentials below it.
    __device__ float2 normalizer(Array outputs, int classes) const {
        float most = -INFINITY, sum = 0.0f;
        for (int i = threadIdx.x % 32; i < classes; i += 32) most = fmaxf(most, load(outputs, start + first_logit + i));
        most = warp_max(most);
        for (int i = threadIdx.x % 32; i < classes; i += 32) sum += expf(load(outputs, start + first_logit + i) - most);
        return make_float2(most, warp_sum(sum));
    }
};

extern "C" __global__ void sample_losses(Array outputs, const int* labels, const float* targets, const int* anchors,
                                         long long rows, long long width, int classes, float2* losses) {
    long long index = thread_index() / 32;
    if (index >= rows) return;
    Row row(index, labels, anchors, width, classes);
    int lane = threadIdx.x % 32;
    float of_class = 0.0f, of_box = 0.0f;
    if (row.label >= 0 && anchors) {
        float logit = load(outputs, row.start + row.first_logit);
        of_class = fmaxf(logit, 0.0f) - logit * row.label + log1pf(expf(-fabsf(logit)));
    } else if (row.label >= 0) {
        float2 normalizer = row.normalizer(outputs, classes);
        of_class = logf(normalizer.y) - (load(outputs, row.start + row.first_logit + row.label) - normalizer.x);
    }
    if (row.label > 0 && lane < 4) {
        float error = fabsf(load(outputs, row.start + row.first_delta + lane) - targets[4 * index + lane]);
        of_box = error < BETA ? 0.5f * error * error / BETA : error - 0.5f * BETA;
    }
    of_box = warp_sum(of_box);
    if (lane == 0) losses[index] = make_float2(of_class, of_box);
}

// One block, so the order is fixed.
extern "C" __global__ void __launch_bounds__(1024)
add_up_losses(const float2* losses, long long rows, float divisor, float* of_class, float* of_box) {
    __shared__ float2 of_warp[32];
    float2 sum = make_float2(0.0f, 0.0f);
    for (long long row = threadIdx.x; row < rows; row += 1024) sum.x += losses[row].x, sum.y += losses[row].y;
    sum = make_float2(warp_sum(sum.x), warp_sum(sum.y));
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = make_float2(warp_sum(of_warp[threadIdx.x % 32].x), warp_sum(of_warp[threadIdx.x % 32].y));
    if (threadIdx.x == 0) *of_class = sum.x / divisor, *of_box = sum.y / divisor;
}

extern "C" __global__ void sample_losses_backward(Array outputs, const int* labels, const float* targets,
                                                  const int* anchors, long long rows, long long width, int classes,
                                                  float divisor, const float* from_class, const float* from_box,
                                                  Array gradient) {
    long long index = thread_index() / 32;
    if (index >= rows) return;
    Row row(index, labels, anchors, width, classes);
    float2 normalizer = anchors ? make_float2(0.0f, 1.0f) : row.normalizer(outputs, classes);
    for (int column = threadIdx.x % 32; column < width; column += 32) {
        float value = load(outputs, row.start + column), slope = 0.0f;
        unsigned logit = column - row.first_logit, delta = column - row.first_delta;
        if (row.label >= 0 && logit < (anchors ? 1 : classes)) {
            float predicted = anchors ? 1.0f / (1.0f + expf(-value)) : expf(value - normalizer.x) / normalizer.y;
            slope = (predicted - (anchors ? row.label : logit == row.label)) * (*from_class / divisor);
        } else if (row.label > 0 && delta < 4) {
            float error = (value - targets[4 * index + delta]) / BETA;
            slope = (error < -1.0f ? -1.0f : error > 1.0f ? 1.0f : error) * (*from_box / divisor);
        }
        store(gradient, row.start + column, slope);
    }
}
