// Resizes, normalises and pads images into their places in the batch. A thread makes one pixel of image blockIdx.y.

// `Placement` in preprocess.rs. Pairs read height, width.
struct Placement {
    Array image;
    long long strides[3];
    long long offset;
    int source[2], resized[2], padded[2];
    float ratio[2];
    float gain[3], bias[3];
};

// `AT_ONCE` in preprocess.rs.
struct Placements {
    Placement each[36];
};

struct Blend {
    long long near, far;
    float far_weight;
};

// Half-pixel centres. The two pixels come as offsets in elements.
__device__ __forceinline__ Blend blend_at(int at, float ratio, int length, long long stride) {
    float position = fmaxf(fmaf(ratio, at + 0.5f, -0.5f), 0.0f);
    int near = min((int)position, length - 1);
    return Blend{near * stride, min(near + 1, length - 1) * stride, position - near};
}

__device__ __forceinline__ float mix(float near, float far, float far_weight) {
    return near * (1.0f - far_weight) + far * far_weight;
}

__device__ __forceinline__ void make_pixel(Array image, Array batch, const Placement& place) {
    long long pixel = thread_index();
    if (pixel >= (long long)place.padded[0] * place.padded[1]) return;
    int row = (int)pixel / place.padded[1], column = (int)pixel % place.padded[1];
    float values[3] = {};
    if (row < place.resized[0] && column < place.resized[1]) {
        Blend y = blend_at(row, place.ratio[0], place.source[0], place.strides[1]);
        Blend x = blend_at(column, place.ratio[1], place.source[1], place.strides[2]);
#pragma unroll
        for (int c = 0; c < 3; c++) {
            long long upper = c * place.strides[0] + y.near, lower = c * place.strides[0] + y.far;
            float above = mix(load(image, upper + x.near), load(image, upper + x.far), x.far_weight);
            float below = mix(load(image, lower + x.near), load(image, lower + x.far), x.far_weight);
            values[c] = mix(above, below, y.far_weight) * place.gain[c] + place.bias[c];
        }
    }
#pragma unroll
    for (int c = 0; c < 3; c++) store(batch, place.offset + pixel * 3 + c, values[c]);
}

extern "C" __global__ void preprocess(Array batch, const __grid_constant__ Placements places) {
    const Placement& place = places.each[blockIdx.y];
    // A constant dtype leaves no branch between the loads.
    if (place.image.dtype == U8) make_pixel(Array{place.image.data, U8}, batch, place);
    else if (place.image.dtype == F32) make_pixel(Array{place.image.data, F32}, batch, place);
    else make_pixel(place.image, batch, place);
}
