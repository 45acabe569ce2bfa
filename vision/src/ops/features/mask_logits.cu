// Each RoI's mask logits for its own class. A block takes a part of a RoI's pixels, and a warp a pixel at a time.

constexpr int WARPS = 8, IN_FLIGHT = 4;

// `Sizes` in mask_logits.rs. `side` is that of the map, whose pixels each hold 2 x 2 of the mask's.
struct Sizes {
    int rois, side, channels, classes, parts;
};

// This warp's share of a RoI.
struct Share {
    int label, first, end;
    long long roi_start;

    __device__ Share(const int* labels, const Sizes& sizes) {
        int pixels = 4 * sizes.side * sizes.side, each = (pixels + sizes.parts - 1) / sizes.parts;
        label = (unsigned)labels[blockIdx.x] < sizes.classes ? labels[blockIdx.x] : -1;
        first = blockIdx.y * each + threadIdx.x / 32, end = min((blockIdx.y + 1) * each, pixels);
        roi_start = (long long)blockIdx.x * pixels;
    }

    __device__ long long place_in_mask(int pixel, int side) const {
        int cell = pixel / 4;
        return roi_start + (cell / side * 2 + pixel / 2 % 2) * 2 * side + cell % side * 2 + pixel % 2;
    }

    __device__ void read_weights(const float* weight, int channels, int channel, float (&values)[8]) const {
        for (int j = 0; j < 8; j++) values[j] = 0.0f;
        if (label >= 0) load8(Array{(void*)weight, F32}, (long long)label * channels + channel, values);
    }
};

template <int DTYPE>
__device__ __forceinline__ void forward(Array map, const float* weight, const float* bias, const int* labels,
                                        float* logits, const Sizes& sizes) {
    Share share(labels, sizes);
    for (int pixel = share.first; pixel < share.end; pixel += IN_FLIGHT * WARPS) {
        float sums[IN_FLIGHT] = {};
        for (int channel = threadIdx.x % 32 * 8; channel < sizes.channels; channel += 32 * 8) {
            float weights[8], values[IN_FLIGHT][8];
            share.read_weights(weight, sizes.channels, channel, weights);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                long long own = share.roi_start + min(pixel + i * WARPS, share.end - 1);
                load8(Array{map.data, DTYPE}, own * sizes.channels + channel, values[i]);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * 8; i++) sums[i / 8] += values[i / 8][i % 8] * weights[i % 8];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            float sum = warp_sum(sums[i]);
            if (threadIdx.x % 32 != i || pixel + i * WARPS >= share.end) continue;
            logits[share.place_in_mask(pixel + i * WARPS, sizes.side)] = share.label < 0 ? 0.0f : sum + bias[share.label];
        }
    }
}

// `partials` gets each block's gradient of its class's weights, and after them that of the bias.
template <int DTYPE>
__device__ __forceinline__ void backward(Array map, const float* weight, const int* labels, const float* gradient,
                                         Array map_gradient, float* partials, int gated, const Sizes& sizes) {
    __shared__ float cells[WARPS][32 * 8 + 1];
    Share share(labels, sizes);
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    partials += ((long long)blockIdx.x * sizes.parts + blockIdx.y) * (sizes.channels + 1);
    for (int group = 0; group < sizes.channels; group += 32 * 8) {
        int channel = group + lane * 8;
        float weights[8], sums[8] = {}, total = 0.0f;
        if (channel < sizes.channels) {
            share.read_weights(weight, sizes.channels, channel, weights);
            for (int pixel = share.first; pixel < share.end; pixel += IN_FLIGHT * WARPS) {
                float values[IN_FLIGHT][8], from_logit[IN_FLIGHT];
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++) {
                    int own = min(pixel + i * WARPS, share.end - 1);
                    load8(Array{map.data, DTYPE}, (share.roi_start + own) * sizes.channels + channel, values[i]);
                    from_logit[i] = share.label < 0 ? 0.0f : gradient[share.place_in_mask(own, sizes.side)];
                }
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++) {
                    if (pixel + i * WARPS >= share.end) continue;
                    total += from_logit[i];
#pragma unroll
                    for (int j = 0; j < 8; j++) {
                        sums[j] += from_logit[i] * values[i][j];
                        values[i][j] = gated && !(values[i][j] > 0.0f) ? 0.0f : from_logit[i] * weights[j];
                    }
                    long long own = share.roi_start + pixel + i * WARPS;
                    store8(Array{map_gradient.data, DTYPE}, own * sizes.channels + channel, values[i]);
                }
            }
        }
        __syncthreads();
#pragma unroll
        for (int j = 0; j < 8; j++) cells[warp][lane * 8 + j] = sums[j];
        if (lane == 0) cells[warp][32 * 8] = total;
        __syncthreads();
        auto add_up = [&](int column) {
            float sum = 0.0f;
            for (int other = 0; other < WARPS; other++) sum += cells[other][column];
            return sum;
        };
        if (group + threadIdx.x < sizes.channels) partials[group + threadIdx.x] = add_up(threadIdx.x);
        if (threadIdx.x == 0) partials[sizes.channels] = add_up(32 * 8);
    }
}

// A block sums 32 columns of the partials of one class, in a fixed order.
extern "C" __global__ void __launch_bounds__(1024)
mask_weight_gradients(const float* partials, const int* labels, float* weight, float* bias, const Sizes sizes) {
    __shared__ float cells[32][33];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = blockIdx.y * 32 + lane;
    float sum = 0.0f;
    for (int roi = warp; roi < sizes.rois && column <= sizes.channels; roi += 32) {
        if (labels[roi] != blockIdx.x) continue;
        for (int part = 0; part < sizes.parts; part++) {
            sum += partials[((long long)roi * sizes.parts + part) * (sizes.channels + 1) + column];
        }
    }
    cells[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(cells[lane][warp]), column = blockIdx.y * 32 + warp;
    if (lane == 0 && column < sizes.channels) weight[(long long)blockIdx.x * sizes.channels + column] = sum;
    if (lane == 0 && column == sizes.channels) bias[blockIdx.x] = sum;
}

#define LOGITS(suffix, DTYPE)                                                                                      \
    extern "C" __global__ void mask_logits_##suffix(Array map, const float* weight, const float* bias,             \
                                                    const int* labels, float* logits, const Sizes sizes) {         \
        forward<DTYPE>(map, weight, bias, labels, logits, sizes);                                                  \
    }                                                                                                              \
    extern "C" __global__ void mask_logits_backward_##suffix(Array map, const float* weight, const int* labels,    \
                                                             const float* gradient, Array map_gradient,            \
                                                             float* partials, int gated, const Sizes sizes) {      \
        backward<DTYPE>(map, weight, labels, gradient, map_gradient, partials, gated, sizes);                      \
    }
LOGITS(f32, F32)
LOGITS(bf16, BF16)
LOGITS(f16, F16)
