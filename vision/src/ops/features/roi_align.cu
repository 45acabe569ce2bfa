// Multi-level RoIAlign with 2 x 2 samples a bin. Follows bins.cuh and pyramid.cuh.

__device__ __forceinline__ int level_of(const Pyramid& pyramid, float4 box) {
    float area = (box.z - box.x) * (box.w - box.y);
    int level = 0;
    for (int i = 1; i < pyramid.count; i++) level += area >= pyramid.levels[i].min_area;
    return level;
}

// A warp makes one row of bins. It blends the rows of the map that those read, a column at a time from left to right,
// and keeps the last two columns, since neighbouring samples share most. Along y, blocks share the channels.
template <typename Access>
__device__ __forceinline__ void pool(const Pyramid& pyramid, const float4* boxes, const int* images, Array pooled,
                                     int count, int size) {
    constexpr int WIDTH = Access::WIDTH;
    long long warp = thread_index() / 32;
    int roi = warp / size, channel = (blockIdx.y * 32 + threadIdx.x % 32) * WIDTH;
    if (roi >= count || channel >= pyramid.channels) return;
    long long first_bin = warp * size * pyramid.channels + channel;
    int image = images[roi];
    if (image < 0 || image >= pyramid.images) {
        for (int bin = 0; bin < size; bin++) Access::write(pooled, first_bin + bin * pyramid.channels, {});
        return;
    }
    float4 box = boxes[roi];
    const Level& level = pyramid.levels[level_of(pyramid, box)];
    Bins rows = make_bins(box.y, box.w, level.scale, size, level.height);
    Bins columns = make_bins(box.x, box.z, level.scale, size, level.width);

    Tap upper = tap_at(rows, sample_position(rows, warp % size, 0, rows.step * 0.5f));
    Tap lower = tap_at(rows, sample_position(rows, warp % size, 1, rows.step * 0.5f));
    int ys[4] = {upper.near, upper.far, lower.near, lower.far};
    float weights[4] = {upper.near_weight, upper.far_weight, lower.near_weight, lower.far_weight};
    // A row that comes twice is read once.
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        int earlier = pair % 2, later = 2 + pair / 2;
        if (ys[earlier] == ys[later]) weights[earlier] += weights[later], weights[later] = 0.0f;
    }
    long long start = pixel_offset(pyramid, level, image, 0, 0) + channel;
    auto blend = [&](int x, float (&sum)[WIDTH]) {
        float values[4][WIDTH] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            long long offset = start + (long long)(ys[i] * level.width + x) * pyramid.channels;
            if (i < 2 || weights[i] != 0.0f) Access::read(Array{level.data, pyramid.dtype}, offset, values[i]);
        }
#pragma unroll
        for (int c = 0; c < WIDTH; c++) sum[c] = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; i++) add_scaled(sum, weights[i], values[i]);
    };

    float near[WIDTH], far[WIDTH] = {};
    int near_x = -1, far_x = -1;
    for (int bin = 0; bin < size; bin++) {
        float sum[WIDTH] = {};
#pragma unroll
        for (int sample = 0; sample < 2; sample++) {
            Tap x = tap_at(columns, sample_position(columns, bin, sample, columns.step * 0.5f));
            if (x.near != near_x) {
#pragma unroll
                for (int c = 0; c < WIDTH; c++) near[c] = far[c];
                if (x.near != far_x) blend(x.near, near);
                blend(x.far, far);
                near_x = x.near, far_x = x.far;
            }
            add_scaled(sum, 0.25f * x.near_weight, near);
            add_scaled(sum, 0.25f * x.far_weight, far);
        }
        Access::write(pooled, first_bin + bin * pyramid.channels, sum);
    }
}

#define POOL(suffix, Access)                                                                                        \
    extern "C" __global__ void __launch_bounds__(256) roi_align_##suffix(                                           \
        const __grid_constant__ Pyramid pyramid, const float4* boxes, const int* images, Array pooled, int count,   \
        int size) {                                                                                                 \
        pool<Access>(pyramid, boxes, images, pooled, count, size);                                                  \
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

// What the gradient's kernel asks of each RoI many times.
struct Places {
    // The first and the last of the rows, and of the columns, that it may reach. Rows count on from level to level.
    uint4* reaches;
    // The start and the step of its rows of bins, and of its columns.
    float4* bins;
    // For each image and for the end: the first RoI that is not of an earlier image.
    int* firsts;

    __device__ Places(void* workspace, int count)
        : reaches((uint4*)workspace), bins((float4*)(reaches + count)), firsts((int*)(bins + count)) {}
};

__device__ __forceinline__ unsigned rows_before(const Pyramid& pyramid, int level) {
    unsigned rows = 0;
    for (int i = 0; i < level; i++) rows += pyramid.levels[i].height;
    return rows;
}

extern "C" __global__ void place_rois(const __grid_constant__ Pyramid pyramid, const float4* boxes,
                                      const unsigned* images, void* workspace, int count, int size) {
    Places places(workspace, count);
    long long own = thread_index();
    if (own < count) {
        float4 box = boxes[own];
        int index = level_of(pyramid, box);
        const Level& level = pyramid.levels[index];
        Bins rows = make_bins(box.y, box.w, level.scale, size, level.height);
        Bins columns = make_bins(box.x, box.z, level.scale, size, level.width);
        auto first = [&](Bins bins) { return tap_at(bins, sample_position(bins, 0, 0, bins.step * 0.5f)).near; };
        auto last = [&](Bins bins) { return tap_at(bins, sample_position(bins, size - 1, 1, bins.step * 0.5f)).far; };
        unsigned above = rows_before(pyramid, index);
        places.reaches[own] = make_uint4(above + first(rows), above + last(rows), first(columns), last(columns));
        places.bins[own] = make_float4(rows.start, rows.step, columns.start, columns.step);
    }
    if (own > pyramid.images) return;
    // Read as unsigned, the pads sort last.
    int low = 0, high = count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (images[middle] < own) low = middle + 1;
        else high = middle;
    }
    places.firsts[own] = low;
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

// Along x, `turns` consecutive blocks share a tile and take the images in turn, so images without RoIs cost few blocks.
// Coarse levels come first, because their tiles have the most RoIs. Along y, blocks share the channels.
// A level whose bit is set in `fresh` holds nothing yet, and all its pixels are written.
template <typename Access>
__device__ __forceinline__ void gather(const Pyramid& pyramid, Places places, Array gradient, int size, int turns,
                                       int fresh) {
    constexpr int WIDTH = Access::WIDTH, SCANNED = 8;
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
    if (y >= level.height) return;
    // Lanes past the channels stay for the votes: they read channel 0 and write nothing.
    int channel = (blockIdx.y * 32 + lane) * WIDTH;
    bool writes = channel < pyramid.channels, is_fresh = fresh >> index & 1;
    if (!writes) channel = 0;
    unsigned row = rows_before(pyramid, index) + y, on_map = (1u << min(level.width - left, STRIP)) - 1;

    for (int image = blockIdx.x % turns; image < pyramid.images; image += turns) {
        int first = places.firsts[image], end = places.firsts[image + 1];
        float sums[STRIP][WIDTH] = {};
        unsigned reached = is_fresh ? on_map : 0;
        for (int base = first; base < end; base += 32 * SCANNED) {
            // A lane tests several RoIs, so that their loads are in flight together.
            unsigned near = 0;
#pragma unroll
            for (int i = 0; i < SCANNED; i++) {
                int roi = base + 32 * i + lane;
                uint4 reach = roi < end ? places.reaches[roi] : make_uint4(1u, 0u, 0u, 0u);
                near |= (reach.x <= row & row <= reach.y & reach.z < left + STRIP & left <= reach.w) << i;
            }
            while (unsigned lanes = __ballot_sync(ALL_LANES, near)) {
                int voter = __ffs(lanes) - 1, chosen = base + 32 * (__ffs(__shfl_sync(ALL_LANES, near, voter)) - 1) + voter;
                if (lane == voter) near &= near - 1;
                float4 bins = places.bins[chosen];
                Bins rows{bins.x, bins.y, level.height}, columns{bins.z, bins.w, level.width};
                long long offset = (long long)chosen * size * size * pyramid.channels + channel;
                reached |= gather_roi<Access>(sums, rows, columns, y, left, gradient, offset, pyramid.channels, size);
            }
        }
        if (!writes || !reached) continue;

        // All reads come before the first write, so that they are in flight together. Samples are clamped to the map,
        // so no pixel past its width is reached.
        Array map{level.data, pyramid.dtype};
        long long offset = pixel_offset(pyramid, level, image, y, left) + channel;
        if (!is_fresh) {
#pragma unroll
            for (int x = 0; x < STRIP; x++) {
                float values[WIDTH];
                Access::read(map, offset + (reached >> x & 1 ? x : __ffs(reached) - 1) * pyramid.channels, values);
                add_scaled(sums[x], 1.0f, values);
            }
        }
#pragma unroll
        for (int x = 0; x < STRIP; x++) {
            if (reached >> x & 1) Access::write(map, offset + x * pyramid.channels, sums[x]);
        }
    }
}

#define GATHER(suffix, Access)                                                                                      \
    extern "C" __global__ void __launch_bounds__(32 * BLOCK_ROWS, 1) roi_align_backward_##suffix(                   \
        const __grid_constant__ Pyramid pyramid, void* workspace, Array gradient, int count, int size, int turns,   \
        int fresh) {                                                                                                \
        gather<Access>(pyramid, Places(workspace, count), gradient, size, turns, fresh);                            \
    }
FOR_EACH_ACCESS(GATHER)
