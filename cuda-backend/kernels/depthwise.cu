// Convolutions whose every channel has one filter of its own. They are bound by memory, and tensor cores have nothing
// to multiply. A thread takes a pack of channels, so the filters come rearranged as `[taps, channels]`.

// Triples are depth, height, width.
struct Filters {
    long long size[3], padding[3], dilation[3];
    Divisor stride[3];

    // The position in `x` that a tap of this output's window reads. It may lie in the padding.
    DEVICE int source(int axis, int output, int tap) const {
        return output * (int)stride[axis].value + tap * (int)dilation[axis] - (int)padding[axis];
    }

    // The output whose window has a tap on this input, or -1. It may lie past the end.
    DEVICE int reader(int axis, int input, int tap) const {
        long long start = input + (int)padding[axis] - tap * (int)dilation[axis];
        if (start < 0) return -1;
        return stride[axis].split(start) == 0 ? (int)start : -1;
    }
};

DEVICE bool within(int position, long long size) { return (unsigned)position < (unsigned)size; }

// Adds each tap's product with the position that it meets in the map that is read.
template <class Pack, bool BACKWARD>
DEVICE void add_taps(Array from, Array taps, const Maps& maps, const Filters& filters, const Site& site,
                     float (&totals)[Pack::WIDTH]) {
    int depth = GENERAL ? filters.size[0] : 1, height = filters.size[1], width = filters.size[2];
    auto meets = [&](int axis, int tap) {
        int own = site.position[axis];
        return BACKWARD ? filters.reader(axis, own, tap) : filters.source(axis, own, tap);
    };
    for (int deep = 0; deep < depth; deep++) {
        int slice = GENERAL ? meets(0, deep) : 0;
        if (!within(slice, maps.read_depth())) continue;
        for (int down = 0; down < height; down++) {
            int row = meets(1, down);
            if (!within(row, maps.read[1])) continue;
            for (int across = 0; across < width; across++) {
                int column = meets(2, across);
                if (!within(column, maps.read[2])) continue;
                float values[Pack::WIDTH], weights[Pack::WIDTH];
                Pack::read(from, site.at(slice, row, column), values);
                Pack::read(taps, ((deep * height + down) * width + across) * site.channels + site.channel, weights);
                EACH(j) totals[j] += values[j] * weights[j];
            }
        }
    }
}

template <class Pack>
DEVICE void add_pack(Array from, long long i, float (&totals)[Pack::WIDTH]) {
    float values[Pack::WIDTH];
    Pack::read(from, i, values);
    EACH(j) totals[j] += values[j];
}

// The addresses of `bias` and `residual` may be null.
PACKED_KERNEL(depthwise,
              (Array x, Array taps, Array bias, Array residual, Array y, Maps maps, Filters filters, int relu),
              (x, taps, bias, residual, y, maps, filters, relu)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    float totals[Pack::WIDTH] = {};
    add_taps<Pack, false>(x, taps, maps, filters, site, totals);
    if (residual.data) add_pack<Pack>(residual, site.own, totals);
    if (bias.data) add_pack<Pack>(bias, site.channel, totals);
    if (relu) EACH(j) totals[j] = totals[j] < 0.0f ? 0.0f : totals[j];
    Pack::write(y, site.own, totals);
}

PACKED_KERNEL(depthwise_data_grad, (Array dy, Array taps, Array dx, Maps maps, Filters filters, int accumulate),
              (dy, taps, dx, maps, filters, accumulate)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    float totals[Pack::WIDTH] = {};
    if (accumulate) Pack::read(dx, site.own, totals);
    add_taps<Pack, true>(dy, taps, maps, filters, site, totals);
    Pack::write(dx, site.own, totals);
}

// The tiling is `[taps, pixels of dy, packs]`, and `maps` reads `x` for `dy`. The blocks of one split are launched
// together and walk the same pixels, so the taps share their reads through the cache. Each split writes one set of sums.
PACKED_KERNEL(depthwise_partials, (Array dy, Array x, float* partials, Tiling tiling, Maps maps, Filters filters),
              (dy, x, partials, tiling, maps, filters)) {
    Column column(tiling);
    long long channels = tiling.packs * Pack::WIDTH, channel = column.pack * Pack::WIDTH;
    float totals[Pack::WIDTH] = {};
    if (column.exists) {
        int tap = column.outer, height = filters.size[1], width = filters.size[2];
        int line = tap / width, across = tap % width, deep = GENERAL ? line / height : 0, down = line - deep * height;
        for (long long pixel = column.first_row; pixel < tiling.rows; pixel += column.step) {
            long long image = pixel;
            int at[3];
            maps.locate(image, at);
            int front = GENERAL ? filters.source(0, at[0], deep) : 0;
            int top = filters.source(1, at[1], down), left = filters.source(2, at[2], across);
            if (!within(front, maps.read_depth())) continue;
            if (!within(top, maps.read[1]) || !within(left, maps.read[2])) continue;
            long long source = ((image * maps.read_depth() + front) * maps.read[1] + top) * maps.read[2] + left;
            float grads[Pack::WIDTH], values[Pack::WIDTH];
            Pack::read(dy, pixel * channels + channel, grads);
            Pack::read(x, source * channels + channel, values);
            EACH(j) totals[j] += grads[j] * values[j];
        }
    }
    add_across_slots(tiling, column, totals);
    if (!column.exists || column.slot != 0) return;
    EACH(j) partials[(blockIdx.y * tiling.outer + column.outer) * channels + channel + j] = totals[j];
}

// `[splits, taps, channels]` to `[channels, taps]`.
KERNEL depthwise_weight_grad(const float* partials, Array dw, long long splits, long long taps, long long channels) {
    long long i = thread_index();
    if (i >= taps * channels) return;
    float total = 0.0f;
    for (long long split = 0; split < splits; split++) total += partials[split * taps * channels + i];
    store(dw, i % channels * taps + i / channels, total);
}
