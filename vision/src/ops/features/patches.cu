// The SIDE x SIDE patches around sampled anchors. Follows pyramid.cuh. A warp handles one pixel of one patch.

constexpr int RATIOS = 3;

// A level of -1 means none.
struct Pixel {
    int level, y, x;
};

__device__ __forceinline__ Pixel centre_of(const Pyramid& pyramid, int anchor) {
    int cell = anchor / RATIOS;
    for (int i = 0; anchor >= 0 && i < pyramid.count; i++) {
        int width = pyramid.levels[i].width, cells = pyramid.levels[i].height * width;
        if (cell < cells) return Pixel{i, cell / width, cell % width};
        cell -= cells;
    }
    return Pixel{-1, 0, 0};
}

// The pixel at `place`, in reading order, of an anchor's patch. None for a pad, or beyond the map's edge.
template <int SIDE>
__device__ __forceinline__ Pixel patch_pixel(const Pyramid& pyramid, int anchor, int place) {
    Pixel centre = centre_of(pyramid, anchor);
    if (centre.level < 0) return centre;
    const Level& level = pyramid.levels[centre.level];
    int y = centre.y + place / SIDE - SIDE / 2, x = centre.x + place % SIDE - SIDE / 2;
    return Pixel{y >= 0 && y < level.height && x >= 0 && x < level.width ? centre.level : -1, y, x};
}

template <int SIDE, typename Access>
__device__ __forceinline__ void copy(const Pyramid& pyramid, const int* anchors, Array patches, int samples) {
    constexpr int WIDTH = Access::WIDTH, AREA = SIDE * SIDE;
    long long warp = thread_index() / 32, patch = warp / AREA;
    if (patch >= (long long)pyramid.images * samples) return;
    Pixel pixel = patch_pixel<SIDE>(pyramid, anchors[patch], warp % AREA);
    for (int channel = threadIdx.x % 32 * WIDTH; channel < pyramid.channels; channel += 32 * WIDTH) {
        float values[WIDTH] = {};
        if (pixel.level >= 0) {
            const Level& level = pyramid.levels[pixel.level];
            long long offset = pixel_offset(pyramid, level, patch / samples, pixel.y, pixel.x);
            Access::read(Array{level.data, pyramid.dtype}, offset + channel, values);
        }
        Access::write(patches, warp * pyramid.channels + channel, values);
    }
}

// Of the patches that cover a pixel, the first one's warp sums them all. So there are no atomics, and one rounding.
template <int SIDE, typename Access>
__device__ __forceinline__ void add_back(const Pyramid& pyramid, const int* anchors, Array gradient, int samples) {
    constexpr int WIDTH = Access::WIDTH, AREA = SIDE * SIDE;
    long long warp = thread_index() / 32, patch = warp / AREA;
    if (patch >= (long long)pyramid.images * samples) return;
    Pixel pixel = patch_pixel<SIDE>(pyramid, anchors[patch], warp % AREA);
    if (pixel.level < 0 || !pyramid.levels[pixel.level].data) return;
    const Level& level = pyramid.levels[pixel.level];
    Array map{level.data, pyramid.dtype};
    int lane = threadIdx.x % 32, image = patch / samples;
    long long first_patch = (long long)image * samples, offset = pixel_offset(pyramid, level, image, pixel.y, pixel.x);

    for (int first_channel = 0; first_channel < pyramid.channels; first_channel += 32 * WIDTH) {
        // Lanes past the channels stay for the votes.
        int channel = first_channel + lane * WIDTH;
        bool active = channel < pyramid.channels;
        float sum[WIDTH] = {}, values[WIDTH];
        for (int base = 0; base < samples; base += 32) {
            Pixel centre = centre_of(pyramid, base + lane < samples ? anchors[first_patch + base + lane] : -1);
            int dy = pixel.y - centre.y, dx = pixel.x - centre.x;
            bool covers = centre.level == pixel.level && abs(dy) <= SIDE / 2 && abs(dx) <= SIDE / 2;
            for (unsigned rest = __ballot_sync(ALL_LANES, covers); rest; rest &= rest - 1) {
                int voter = __ffs(rest) - 1, place = __shfl_sync(ALL_LANES, SIDE * dy + dx + AREA / 2, voter);
                long long other = first_patch + base + voter;
                if (other < patch) return;
                if (active) {
                    Access::read(gradient, (other * AREA + place) * pyramid.channels + channel, values);
                    add_scaled(sum, 1.0f, values);
                }
            }
        }
        if (active) {
            Access::read(map, offset + channel, values);
            add_scaled(sum, 1.0f, values);
            Access::write(map, offset + channel, sum);
        }
    }
}

#define PATCHES_OF(SIDE, suffix, Access)                                                                              \
    extern "C" __global__ void patches_##SIDE##_##suffix(const __grid_constant__ Pyramid pyramid, const int* anchors, \
                                                         Array patches, int samples) {                                \
        copy<SIDE, Access>(pyramid, anchors, patches, samples);                                                       \
    }                                                                                                                 \
    extern "C" __global__ void patches_backward_##SIDE##_##suffix(const __grid_constant__ Pyramid pyramid,            \
                                                                  const int* anchors, Array gradient, int samples) {  \
        add_back<SIDE, Access>(pyramid, anchors, gradient, samples);                                                  \
    }
#define PATCHES(suffix, Access) PATCHES_OF(3, suffix, Access) PATCHES_OF(5, suffix, Access)
FOR_EACH_ACCESS(PATCHES)
