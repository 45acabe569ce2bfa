// The 3 x 3 patches around sampled anchors. Follows pyramid.cuh. A warp handles one pixel of one patch.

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

// The pixel at `place`, from 0 to 8, of an anchor's patch. None for a pad, or beyond the map's edge.
__device__ __forceinline__ Pixel patch_pixel(const Pyramid& pyramid, int anchor, int place) {
    Pixel centre = centre_of(pyramid, anchor);
    if (centre.level < 0) return centre;
    const Level& level = pyramid.levels[centre.level];
    int y = centre.y + place / 3 - 1, x = centre.x + place % 3 - 1;
    return Pixel{y >= 0 && y < level.height && x >= 0 && x < level.width ? centre.level : -1, y, x};
}

template <typename Access>
__device__ __forceinline__ void copy(const Pyramid& pyramid, const int* anchors, Array patches, int samples) {
    constexpr int WIDTH = Access::WIDTH;
    long long warp = thread_index() / 32, patch = warp / 9;
    if (patch >= (long long)pyramid.images * samples) return;
    Pixel pixel = patch_pixel(pyramid, anchors[patch], warp % 9);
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
template <typename Access>
__device__ __forceinline__ void add_back(const Pyramid& pyramid, const int* anchors, Array gradient, int samples) {
    constexpr int WIDTH = Access::WIDTH;
    long long warp = thread_index() / 32, patch = warp / 9;
    if (patch >= (long long)pyramid.images * samples) return;
    Pixel pixel = patch_pixel(pyramid, anchors[patch], warp % 9);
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
            bool covers = centre.level == pixel.level && abs(dy) <= 1 && abs(dx) <= 1;
            for (unsigned rest = __ballot_sync(ALL_LANES, covers); rest; rest &= rest - 1) {
                int voter = __ffs(rest) - 1, place = __shfl_sync(ALL_LANES, 3 * dy + dx + 4, voter);
                long long other = first_patch + base + voter;
                if (other < patch) return;
                if (active) {
                    Access::read(gradient, (other * 9 + place) * pyramid.channels + channel, values);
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

#define PATCHES(suffix, Access)                                                                                     \
    extern "C" __global__ void anchor_patches_##suffix(const __grid_constant__ Pyramid pyramid, const int* anchors, \
                                                       Array patches, int samples) {                                \
        copy<Access>(pyramid, anchors, patches, samples);                                                           \
    }                                                                                                               \
    extern "C" __global__ void anchor_patches_backward_##suffix(const __grid_constant__ Pyramid pyramid,            \
                                                                const int* anchors, Array gradient, int samples) {  \
        add_back<Access>(pyramid, anchors, gradient, samples);                                                      \
    }
FOR_EACH_ACCESS(PATCHES)
