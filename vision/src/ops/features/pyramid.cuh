// The levels of a feature pyramid as one kernel argument, and access to a run of a pixel's channels.

constexpr int MAX_LEVELS = 8;
constexpr unsigned ALL_LANES = 0xffffffffu;

// `CudaLevel` in pyramid.rs. `data` is null for a level that the launch leaves alone.
struct Level {
    void* data;
    int height, width;
    float scale, min_area;
};

// `CudaPyramid` in pyramid.rs. Kernels take it as `__grid_constant__`, so that indexing it makes no local copy.
struct Pyramid {
    Level levels[MAX_LEVELS];
    int count, images, channels, dtype;
};

__device__ __forceinline__ long long pixel_offset(const Pyramid& pyramid, const Level& level, int image, int y, int x) {
    return (((long long)image * level.height + y) * level.width + x) * pyramid.channels;
}

// Eight channels a thread. The dtype is a constant, so no branch keeps one load from overlapping the next.
template <int DTYPE>
struct Wide {
    static constexpr int WIDTH = 8;
    static __device__ __forceinline__ void read(Array a, long long i, float (&values)[8]) {
        load8(Array{a.data, DTYPE}, i, values);
    }
    static __device__ __forceinline__ void write(Array a, long long i, const float (&values)[8]) {
        store8(Array{a.data, DTYPE}, i, values);
    }
};

// One channel a thread, for any count of channels and any alignment.
struct Narrow {
    static constexpr int WIDTH = 1;
    static __device__ __forceinline__ void read(Array a, long long i, float (&values)[1]) { values[0] = load(a, i); }
    static __device__ __forceinline__ void write(Array a, long long i, const float (&values)[1]) {
        store(a, i, values[0]);
    }
};

template <int WIDTH>
__device__ __forceinline__ void add_scaled(float (&sum)[WIDTH], float weight, const float (&values)[WIDTH]) {
#pragma unroll
    for (int c = 0; c < WIDTH; c++) sum[c] += weight * values[c];
}

// Expands `ENTRY(suffix, Access)` for each of the variants that `Access` in pyramid.rs chooses from.
#define FOR_EACH_ACCESS(ENTRY) \
    ENTRY(f32x8, Wide<F32>) ENTRY(bf16x8, Wide<BF16>) ENTRY(f16x8, Wide<F16>) ENTRY(x1, Narrow)
