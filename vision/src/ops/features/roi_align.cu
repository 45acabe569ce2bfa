// Multi-level RoIAlign with 2 x 2 samples a bin. Follows bins.cuh and pyramid.cuh.

__device__ __forceinline__ int level_of(const Pyramid& pyramid, float4 box) {
    float area = (box.z - box.x) * (box.w - box.y);
    int level = 0;
    for (int i = 1; i < pyramid.count; i++) level += area >= pyramid.levels[i].min_area;
    return level;
}

// A thread makes one run of channels of one bin. `parts` consecutive blocks share a RoI.
template <typename Access>
__device__ __forceinline__ void pool(const Pyramid& pyramid, const float4* boxes, const int* images, Array pooled,
                                     int size, int parts) {
    constexpr int WIDTH = Access::WIDTH;
    int roi = blockIdx.x / parts, item = blockIdx.x % parts * blockDim.x + threadIdx.x;
    int runs = pyramid.channels / WIDTH, bin = item / runs, channel = item % runs * WIDTH;
    if (bin >= size * size) return;

    float sum[WIDTH] = {};
    int image = images[roi];
    if (image >= 0 && image < pyramid.images) {
        float4 box = boxes[roi];
        const Level& level = pyramid.levels[level_of(pyramid, box)];
        Array map{level.data, pyramid.dtype};
        Bins rows = make_bins(box.y, box.w, level.scale, size, level.height);
        Bins columns = make_bins(box.x, box.z, level.scale, size, level.width);
#pragma unroll
        for (int sample = 0; sample < 4; sample++) {
            Tap y = tap_at(rows, sample_position(rows, bin / size, sample / 2, rows.step * 0.5f));
            Tap x = tap_at(columns, sample_position(columns, bin % size, sample % 2, columns.step * 0.5f));
#pragma unroll
            for (int corner = 0; corner < 4; corner++) {
                bool below = corner / 2, right = corner % 2;
                long long pixel = pixel_offset(pyramid, level, image, below ? y.far : y.near, right ? x.far : x.near);
                float weight = (below ? y.far_weight : y.near_weight) * (right ? x.far_weight : x.near_weight);
                float values[WIDTH];
                Access::read(map, pixel + channel, values);
                add_scaled(sum, 0.25f * weight, values);
            }
        }
    }
    Access::write(pooled, ((long long)roi * size * size + bin) * pyramid.channels + channel, sum);
}

#define POOL(suffix, Access)                                                                                        \
    extern "C" __global__ void __launch_bounds__(256, 2) roi_align_##suffix(                                        \
        const __grid_constant__ Pyramid pyramid, const float4* boxes, const int* images, Array pooled, int size,    \
        int parts) {                                                                                                \
        pool<Access>(pyramid, boxes, images, pooled, size, parts);                                                  \
    }
FOR_EACH_ACCESS(POOL)

// The gradient gathers. A warp owns a strip of one row of a map, sums in registers what every RoI sends there, and
// adds that to the pixels that were reached. So there are no atomics, no barriers, and one rounding a call.
constexpr int STRIP = 8;
// A block's warps take the same strip of consecutive rows, which read mostly the same bins.
constexpr int BLOCK_ROWS = 4;
// The columns of bins that are handled together: a lane for each pair of such a column and a pixel.
constexpr int GROUP = 32 / STRIP;

// The weight that a bin gives to whichever pixel from `first` to `last` is nearest each of its two samples.
__device__ __forceinline__ float bin_weight(Bins bins, int bin, int first, int last) {
    float weight = 0.0f;
#pragma unroll
    for (int sample = 0; sample < 2; sample++) {
        float position = sample_position(bins, bin, sample, bins.step * 0.5f), clamped = clamp_to_map(bins, position);
        float distance = fmaxf(fmaxf(first - clamped, clamped - last), 0.0f);
        if (on_map(bins, position)) weight += 0.5f * fmaxf(1.0f - distance, 0.0f);
    }
    return weight;
}

// A cheap test that passes every side of a box whose samples reach a pixel from `first` to `last`.
__device__ __forceinline__ bool may_reach(float from, float to, float scale, int first, int last) {
    float start = from * scale;
    return start <= last + 1.0f && start + side_of(from, to, scale) >= first - 1.0f;
}

// The first RoI whose image is at least `image`, by a 32-way search. Read as unsigned, the pads sort last.
__device__ __forceinline__ int first_roi(const unsigned* images, int count, unsigned image, int lane) {
    int low = 0, high = count;
    while (low < high) {
        int step = (high - low + 31) / 32, probe = low + lane * step + step - 1;
        low += step * __popc(__ballot_sync(ALL_LANES, probe < high && images[probe] < image));
        high = min(high, low + step - 1);
    }
    return low;
}

// Adds one RoI's share to the strip at (y, left). `offset` is where this lane's channels of its first bin lie.
// Every branch is uniform over the warp. Returns a bit for each pixel that it reached.
template <typename Access>
__device__ __forceinline__ unsigned gather_roi(float (&sums)[STRIP][Access::WIDTH], Bins rows, Bins columns, int y,
                                               int left, Array gradient, long long offset, int channels, int size) {
    constexpr int WIDTH = Access::WIDTH;
    int lane = threadIdx.x % 32;
    float row_weight = bin_weight(rows, lane, y, y);
    unsigned bin_rows = __ballot_sync(ALL_LANES, lane < size && row_weight > 0.0f);
    float strip_weight = bin_weight(columns, lane, left, left + STRIP - 1);
    unsigned bin_columns = __ballot_sync(ALL_LANES, lane < size && strip_weight > 0.0f);
    if (!bin_rows || !bin_columns) return 0;

    unsigned reached = 0;
    int last = 31 - __clz(bin_columns);
    for (int first = __ffs(bin_columns) - 1; first <= last; first += GROUP) {
        float blended[GROUP][WIDTH] = {};
        for (unsigned rest = bin_rows; rest; rest &= rest - 1) {
            int row = __ffs(rest) - 1;
            float weight = __shfl_sync(ALL_LANES, row_weight, row);
#pragma unroll
            for (int i = 0; i < GROUP; i++) {
                // Reading the last column again, unused, is cheaper than a branch between the loads.
                float values[WIDTH];
                Access::read(gradient, offset + (row * size + min(first + i, last)) * channels, values);
                add_scaled(blended[i], weight, values);
            }
        }
        int column = first + lane / STRIP, x = left + lane % STRIP;
        float column_weight = column <= last ? bin_weight(columns, column, x, x) : 0.0f;
        unsigned pairs = __ballot_sync(ALL_LANES, column_weight > 0.0f);
#pragma unroll
        for (int pair = 0; pair < 32; pair++) {
            if (pairs >> pair & 1) {
                add_scaled(sums[pair % STRIP], __shfl_sync(ALL_LANES, column_weight, pair), blended[pair / STRIP]);
            }
        }
#pragma unroll
        for (int i = 0; i < GROUP; i++) reached |= (pairs >> i * STRIP) % (1 << STRIP);
    }
    return reached;
}

// Along x, `turns` consecutive blocks share a tile and take the call's images in turn, so images without RoIs cost
// no blocks. Coarse levels come first, because their tiles have the most RoIs. Along y, blocks share the channels.
template <typename Access>
__device__ __forceinline__ void gather(const Pyramid& pyramid, const float4* boxes, const unsigned* images,
                                       Array gradient, int count, int size, int turns) {
    constexpr int WIDTH = Access::WIDTH;
    int tile = blockIdx.x / turns, index = pyramid.count - 1, across = 1;
    for (; index >= 0; index--) {
        const Level& level = pyramid.levels[index];
        across = (level.width + STRIP - 1) / STRIP;
        int tiles = level.data ? across * ((level.height + BLOCK_ROWS - 1) / BLOCK_ROWS) : 0;
        if (tile < tiles) break;
        tile -= tiles;
    }
    if (index < 0) return;
    const Level& level = pyramid.levels[index];
    int lane = threadIdx.x % 32, y = tile / across * BLOCK_ROWS + threadIdx.x / 32, left = tile % across * STRIP;
    if (y >= level.height || images[0] >= pyramid.images) return;
    // Lanes past the channels stay for the votes: they read channel 0 and write nothing.
    int channel = (blockIdx.y * 32 + lane) * WIDTH;
    bool writes = channel < pyramid.channels;
    if (!writes) channel = 0;

    for (unsigned image = images[0] + blockIdx.x % turns; image < pyramid.images; image += turns) {
        int base = first_roi(images, count, image, lane);
        if (base >= count || images[base] >= pyramid.images) return;

        float sums[STRIP][WIDTH] = {};
        unsigned reached = 0;
        for (bool more = true; more; base += 32) {
            int roi = min(base + lane, count - 1);
            float4 box = boxes[roi];
            bool ours = images[roi] == image && base + lane < count;
            more = __all_sync(ALL_LANES, ours);
            bool near = ours && may_reach(box.y, box.w, level.scale, y, y) &&
                        may_reach(box.x, box.z, level.scale, left, left + STRIP - 1) && level_of(pyramid, box) == index;
            for (unsigned rest = __ballot_sync(ALL_LANES, near); rest; rest &= rest - 1) {
                int chosen = base + __ffs(rest) - 1;
                float4 edges = boxes[chosen];
                Bins rows = make_bins(edges.y, edges.w, level.scale, size, level.height);
                Bins columns = make_bins(edges.x, edges.z, level.scale, size, level.width);
                long long offset = (long long)chosen * size * size * pyramid.channels + channel;
                reached |= gather_roi<Access>(sums, rows, columns, y, left, gradient, offset, pyramid.channels, size);
            }
        }
        if (!writes || !reached) continue;

        // All reads come before the first write, so that they are in flight together. Samples are clamped to the map,
        // so no pixel past its width is reached.
        Array map{level.data, pyramid.dtype};
        long long offset = pixel_offset(pyramid, level, image, y, left) + channel;
        int first = __ffs(reached) - 1;
#pragma unroll
        for (int x = 0; x < STRIP; x++) {
            float values[WIDTH];
            Access::read(map, offset + (reached >> x & 1 ? x : first) * pyramid.channels, values);
            add_scaled(sums[x], 1.0f, values);
        }
#pragma unroll
        for (int x = 0; x < STRIP; x++) {
            if (reached >> x & 1) Access::write(map, offset + x * pyramid.channels, sums[x]);
        }
    }
}

#define GATHER(suffix, Access)                                                                                      \
    extern "C" __global__ void __launch_bounds__(32 * BLOCK_ROWS, 1) roi_align_backward_##suffix(                   \
        const __grid_constant__ Pyramid pyramid, const float4* boxes, const unsigned* images, Array gradient,       \
        int count, int size, int turns) {                                                                           \
        gather<Access>(pyramid, boxes, images, gradient, count, size, turns);                                       \
    }
FOR_EACH_ACCESS(GATHER)
