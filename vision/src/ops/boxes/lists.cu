// The kernels that lay out padded lists of boxes and scores.

// One block serves one image. `order` indexes its groups of `group_length` boxes as one list.
extern "C" __global__ void gather_best(const float4* boxes, const float* scores, const int* order, float4* best_boxes,
                                       float* best_scores, int* labels, int* counts, long long groups,
                                       long long group_length, long long keep) {
    long long image = blockIdx.x, length = groups * group_length;
    int count = 0;
    for (long long first = 0; first < keep; first += blockDim.x) {
        bool present = false;
        if (first + threadIdx.x < keep) {
            long long slot = image * keep + first + threadIdx.x;
            int index = order[slot];
            present = index >= 0 && index < length;
            best_boxes[slot] = present ? boxes[image * length + index] : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
            best_scores[slot] = present ? scores[image * length + index] : 0.0f;
            labels[slot] = present ? 1 + index / (int)group_length : -1;
        }
        count += __syncthreads_count(present);
    }
    if (threadIdx.x == 0) counts[image] = count;
}

// One block serves one image.
extern "C" __global__ void append_objects(const float4* proposals, const int* proposal_counts, const float4* objects,
                                          const int* object_counts, float4* boxes, int* counts, long long length,
                                          long long slots) {
    long long image = blockIdx.x;
    long long own = min((long long)max(proposal_counts[image], 0), length);
    long long count = own + min((long long)max(object_counts[image], 0), slots);
    for (long long i = threadIdx.x; i < length + slots; i += blockDim.x) {
        float4 box = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        if (i < count) box = i < own ? proposals[image * length + i] : objects[image * slots + i - own];
        boxes[image * (length + slots) + i] = box;
    }
    if (threadIdx.x == 0) counts[image] = (int)count;
}

// [images, length, classes] -> [images, classes - 1, length]
extern "C" __global__ void scores_by_class(const float* probabilities, const int* counts, float* scores,
                                           long long images, long long length, long long classes, float min_score) {
    long long slot = thread_index(), proposal = slot % length, group = slot / length, image = group / (classes - 1);
    if (image >= images) return;
    float score = probabilities[(image * length + proposal) * classes + 1 + group % (classes - 1)];
    scores[slot] = proposal < counts[image] && score > min_score ? score : -INFINITY;
}
