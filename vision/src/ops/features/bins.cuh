// Where RoIAlign samples along one axis. This is bins.rs, rounding for rounding: a sample just off the map counts as
// zero, so a fused multiply-add here could make the devices, or forward and backward, disagree by a whole sample.

struct Bins {
    float start, step;
    int length;
};

// The two pixels that a sample blends. Both weights are zero for a sample that is off the map.
struct Tap {
    int near, far;
    float near_weight, far_weight;
};

__device__ __forceinline__ float side_of(float from, float to, float scale) {
    return fmaxf(__fmul_rn(to, scale) - __fmul_rn(from, scale), 1.0f);
}

__device__ __forceinline__ Bins make_bins(float from, float to, float scale, int size, int length) {
    return Bins{__fmul_rn(from, scale), __fdiv_rn(side_of(from, to, scale), (float)size), length};
}

__device__ __forceinline__ float bin_start(Bins bins, int bin) {
    return __fadd_rn(bins.start, __fmul_rn((float)bin, bins.step));
}

// `spacing` is the bin's side over its count of samples.
__device__ __forceinline__ float sample_position(Bins bins, int bin, int sample, float spacing) {
    return __fadd_rn(bin_start(bins, bin), __fmul_rn(sample + 0.5f, spacing));
}

// False for NaN.
__device__ __forceinline__ bool on_map(Bins bins, float position) {
    return position >= -1.0f && position <= (float)bins.length;
}

__device__ __forceinline__ float clamp_to_map(Bins bins, float position) {
    return fminf(fmaxf(position, 0.0f), (float)(bins.length - 1));
}

__device__ __forceinline__ Tap tap_at(Bins bins, float position) {
    float clamped = clamp_to_map(bins, position);
    int near = min((int)clamped, bins.length - 1);
    float fraction = clamped - near, present = on_map(bins, position) ? 1.0f : 0.0f;
    return Tap{near, min(near + 1, bins.length - 1), present * (1.0f - fraction), present * fraction};
}
