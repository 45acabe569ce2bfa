// Boxes from predicted deltas, and the deltas that should have been predicted.

constexpr float MAX_LOG_SCALE = 4.1351666f;  // ln(1000 / 16)

struct Weights {
    float shift, scale;
};

// The centre in x and y, the width in z and the height in w.
__device__ __forceinline__ float4 centred(float4 box) {
    float width = box.z - box.x, height = box.w - box.y;
    return make_float4(box.x + 0.5f * width, box.y + 0.5f * height, width, height);
}

// Unlike fminf and fmaxf these pass NaN on, so that a box with one fails the test of its sides.
__device__ __forceinline__ float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ __forceinline__ float clip(float value, float limit) { return at_most(value < 0.0f ? 0.0f : value, limit); }

// Applies the four deltas from `first` on, and clips to the image's height and width.
__device__ __forceinline__ float4 decode(float4 box, Array deltas, long long first, Weights weights,
                                         const float* size) {
    float4 from = centred(box);
    float x = __fmul_rn(load(deltas, first) / weights.shift, from.z) + from.x;
    float y = __fmul_rn(load(deltas, first + 1) / weights.shift, from.w) + from.y;
    float half_width = 0.5f * (expf(at_most(load(deltas, first + 2) / weights.scale, MAX_LOG_SCALE)) * from.z);
    float half_height = 0.5f * (expf(at_most(load(deltas, first + 3) / weights.scale, MAX_LOG_SCALE)) * from.w);
    return make_float4(clip(x - half_width, size[1]), clip(y - half_height, size[0]), clip(x + half_width, size[1]),
                       clip(y + half_height, size[0]));
}

__device__ __forceinline__ bool has_sides(float4 box, float least) {
    return box.z - box.x >= least && box.w - box.y >= least;
}

// One level of `order`, `boxes` and `scores`, which are [images, levels, keep]. `anchors` starts at that level.
extern "C" __global__ void decode_anchors(Array head, const float4* anchors, const float* image_sizes, const int* order,
                                          float4* boxes, float* scores, long long images, long long pixels,
                                          long long level, long long levels, long long keep, Weights weights,
                                          float min_side) {
    long long image = thread_index() / keep;
    if (image >= images) return;
    long long slot = (image * levels + level) * keep + thread_index() % keep;
    int anchor = order[slot];
    float4 box = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    float score = -INFINITY;
    if (anchor >= 0 && anchor < pixels * 3) {
        long long pixel = (image * pixels + anchor / 3) * 16;
        box = decode(anchors[anchor], head, pixel + 3 + anchor % 3 * 4, weights, image_sizes + image * 2);
        if (has_sides(box, min_side)) score = load(head, pixel + anchor % 3);
    }
    boxes[slot] = box;
    scores[slot] = score;
}

// `order`, `boxes` and `scores` are [images, classes - 1, length].
extern "C" __global__ void decode_classes(const float4* proposals, const float* probabilities, Array deltas,
                                          const float* image_sizes, const int* order, float4* boxes, float* scores,
                                          long long images, long long length, long long classes, Weights weights,
                                          float min_side) {
    long long slot = thread_index(), group = slot / length, image = group / (classes - 1);
    if (image >= images) return;
    int proposal = order[slot];
    float4 box = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    float score = -INFINITY;
    if (proposal >= 0 && proposal < length) {
        long long row = image * length + proposal, prediction = row * classes + 1 + group % (classes - 1);
        box = decode(proposals[row], deltas, prediction * 4, weights, image_sizes + image * 2);
        if (has_sides(box, min_side)) score = probabilities[prediction];
    }
    boxes[slot] = box;
    scores[slot] = score;
}

__device__ __forceinline__ float4 encode(float4 box, float4 object, Weights weights) {
    float4 from = centred(box), to = centred(object);
    return make_float4(weights.shift * (to.x - from.x) / from.z, weights.shift * (to.y - from.y) / from.w,
                       weights.scale * logf(to.z / from.z), weights.scale * logf(to.w / from.w));
}

// One block serves one image. `image_stride` is 0 if all share their candidates. Without `classes`, a positive is 1.
extern "C" __global__ void encode_samples(const float4* candidates, const int* matches, const int* indices,
                                          const float4* objects, const int* classes, float4* boxes, int* labels,
                                          int* matched, float4* targets, int* counts, long long image_stride,
                                          long long length, long long slots, long long samples, Weights weights) {
    long long image = blockIdx.x;
    int positives = 0, all = 0;
    for (long long first = 0; first < samples; first += blockDim.x) {
        int label = -1, object = -1;
        if (first + threadIdx.x < samples) {
            long long slot = image * samples + first + threadIdx.x;
            int index = indices[slot];
            float4 box = make_float4(0.0f, 0.0f, 0.0f, 0.0f), target = box;
            if (index >= 0 && index < length) {
                box = candidates[image * image_stride + index];
                int match = matches[image * length + index];
                if (match == -1) label = 0;
                if (match >= 0 && match < slots) {
                    object = match;
                    label = classes ? classes[image * slots + match] : 1;
                    target = encode(box, objects[image * slots + match], weights);
                }
            }
            boxes[slot] = box;
            labels[slot] = label;
            matched[slot] = object;
            targets[slot] = target;
        }
        positives += __syncthreads_count(object >= 0);
        all += __syncthreads_count(object >= 0 || label == 0);
    }
    if (threadIdx.x == 0) {
        counts[image * 2] = positives;
        counts[image * 2 + 1] = all;
    }
}
