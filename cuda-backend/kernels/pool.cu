// Pooling and upsampling of channels-last maps.

// A plain one has no dilation, a byte for each winner, and the same divisor for every mean.
struct Window {
    long long size[3], padding[3];
    Divisor stride[3], dilation[3];
    long long has_wide_winners, counts_padding;

    // Where the first tap of this output's window lies in `x`.
    DEVICE int start(int axis, int output) const {
        return !GENERAL && axis == 0 ? 0 : output * (int)stride[axis].value - (int)padding[axis];
    }

    DEVICE int step(int axis) const { return GENERAL ? (int)dilation[axis].value : 1; }

    // How many taps lie less than this far from the first, if the window went on for ever.
    DEVICE int taps_before(int axis, int distance) const {
        distance = max(distance, 0);
        return GENERAL ? (int)dilation[axis].divide(distance + dilation[axis].value - 1) : distance;
    }

    // The tap of this output's window that lies on an input within its reach, or -1.
    DEVICE int tap_on(int axis, int output, int input) const {
        long long distance = input - start(axis, output);
        return GENERAL && dilation[axis].split(distance) != 0 ? -1 : (int)distance;
    }

    DEVICE int number_of(int deep, int down, int across) const {
        return (deep * (int)size[1] + down) * (int)size[2] + across;
    }

    DEVICE float taps() const { return (int)size[0] * (int)size[1] * (int)size[2]; }

    // How many positions count in this output's mean, along an axis of so many inputs.
    DEVICE int counted(int axis, int output, long long inputs) const {
        long long first = start(axis, output), margin = counts_padding ? padding[axis] : 0;
        return min(first + size[axis], inputs + margin) - max(first, -margin);
    }
};

// The taps of this site's window that lie within the input.
DEVICE Cuboid taps_within(const Maps& maps, const Window& window, const Site& site) {
    return cuboid([&](int axis) {
        int start = window.start(axis, site.position[axis]);
        int end = window.taps_before(axis, (int)maps.read[axis] - start);
        return Span{window.taps_before(axis, -start), min(end, (int)window.size[axis])};
    });
}

// The outputs whose windows span this site.
DEVICE Cuboid covering_windows(const Maps& maps, const Window& window, const Site& site) {
    return cuboid([&](int axis) {
        int padded = site.position[axis] + (int)window.padding[axis];
        int reach = ((int)window.size[axis] - 1) * window.step(axis) + 1;
        int first = padded < reach ? 0 : (int)window.stride[axis].divide(padded - reach) + 1;
        return Span{first, min((int)window.stride[axis].divide(padded) + 1, (int)maps.read[axis])};
    });
}

// Each row is summed apart, since one long sum would round away its later terms.
template <class Pack, class Weight>
DEVICE void add_cuboid(Array from, const Site& site, Cuboid part, float (&totals)[Pack::WIDTH], Weight weight) {
    add_slices(part.slices, totals, [&](int slice, float (&of_slice)[Pack::WIDTH]) {
        ACROSS(row, part.rows) {
            float of_row[Pack::WIDTH] = {};
#pragma unroll 2
            for (int column = part.columns.first; column < part.columns.end; column++) {
                float values[Pack::WIDTH], factor = weight(slice, row, column);
                Pack::read(from, site.at(slice, row, column), values);
                EACH(j) of_row[j] += factor * values[j];
            }
            EACH(j) of_slice[j] += of_row[j];
        }
    });
}

struct Evenly {
    DEVICE float operator()(int, int, int) const { return 1.0f; }
};

template <int WIDTH>
struct alignas(WIDTH) Winners {
    unsigned char of[WIDTH];
};

// `winners` may be null.
PACKED_KERNEL(max_pool, (Array x, Array y, unsigned char* winners, Maps maps, Window window),
              (x, y, winners, maps, window)) {
    const int IN_FLIGHT = 3;
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Cuboid taps = taps_within(maps, window, site);
    auto source = [&](int axis, int tap) { return window.start(axis, site.position[axis]) + tap * window.step(axis); };
    float best[Pack::WIDTH];
    int best_place[Pack::WIDTH];
    int first_place = window.number_of(taps.slices.first, taps.rows.first, taps.columns.first);
    EACH(j) best[j] = -INFINITY, best_place[j] = first_place;
    ACROSS(deep, taps.slices) ACROSS(down, taps.rows) {
#pragma unroll 1
        for (int across = taps.columns.first; across < taps.columns.end; across += IN_FLIGHT) {
            // A read past the end repeats the last column, which cannot beat itself.
            float values[IN_FLIGHT][Pack::WIDTH];
            UNROLLED(k, IN_FLIGHT) {
                int column = source(2, min(across + k, taps.columns.end - 1));
                Pack::read(x, site.at(source(0, deep), source(1, down), column), values[k]);
            }
            int place = window.number_of(deep, down, across);
            UNROLLED(k, IN_FLIGHT) EACH(j) {
                bool wins = !(values[k][j] <= best[j]) & (best[j] == best[j]);
                best[j] = wins ? values[k][j] : best[j];
                best_place[j] = wins ? place + k : best_place[j];
            }
        }
    }
    Pack::write(y, site.own, best);
    if (!winners) return;
    if (GENERAL && window.has_wide_winners) {
        EACH(j) ((int*)winners)[site.own + j] = best_place[j];
        return;
    }
    Winners<Pack::WIDTH> places;
    EACH(j) places.of[j] = best_place[j];
    *(Winners<Pack::WIDTH>*)(winners + site.own) = places;
}

PACKED_KERNEL(max_pool_backward, (Array dy, const unsigned char* winners, Array dx, Maps maps, Window window),
              (dy, winners, dx, maps, window)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Cuboid readers = covering_windows(maps, window, site);
    auto tap = [&](int axis, int reader) { return window.tap_on(axis, reader, site.position[axis]); };
    float totals[Pack::WIDTH] = {};
    ACROSS(slice, readers.slices) ACROSS(row, readers.rows) {
#pragma unroll 1
        for (int column = readers.columns.first; column < readers.columns.end; column++) {
            int deep = tap(0, slice), down = tap(1, row), across = tap(2, column);
            if (GENERAL && (deep < 0 || down < 0 || across < 0)) continue;
            int place = window.number_of(deep, down, across);
            long long at = site.at(slice, row, column);
            float grads[Pack::WIDTH];
            Pack::read(dy, at, grads);
            if (GENERAL && window.has_wide_winners) {
                EACH(j) totals[j] += ((const int*)winners)[at + j] == place ? grads[j] : 0.0f;
            } else {
                Winners<Pack::WIDTH> places = *(const Winners<Pack::WIDTH>*)(winners + at);
                EACH(j) totals[j] += places.of[j] == place ? grads[j] : 0.0f;
            }
        }
    }
    Pack::write(dx, site.own, totals);
}

PACKED_KERNEL(avg_pool, (Array x, Array y, Maps maps, Window window), (x, y, maps, window)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Cuboid inputs = cuboid([&](int axis) {
        int start = window.start(axis, site.position[axis]);
        return Span{max(start, 0), min(start + (int)window.size[axis], (int)maps.read[axis])};
    });
    auto counted = [&](int axis) { return window.counted(axis, site.position[axis], maps.read[axis]); };
    float totals[Pack::WIDTH] = {}, divisor = GENERAL ? (float)(counted(0) * counted(1) * counted(2)) : window.taps();
    add_cuboid<Pack>(x, site, inputs, totals, Evenly());
    EACH(j) totals[j] /= divisor;
    Pack::write(y, site.own, totals);
}

PACKED_KERNEL(avg_pool_backward, (Array dy, Array dx, Maps maps, Window window), (dy, dx, maps, window)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    auto counted = [&](int axis, int reader) { return window.counted(axis, reader, maps.written[axis].value); };
    float totals[Pack::WIDTH] = {};
    // The weight is exactly 1 for a whole window, whose terms are then not rounded.
    add_cuboid<Pack>(dy, site, covering_windows(maps, window, site), totals, [&](int slice, int row, int column) {
        return GENERAL ? window.taps() / (float)(counted(0, slice) * counted(1, row) * counted(2, column)) : 1.0f;
    });
    EACH(j) totals[j] /= window.taps();
    Pack::write(dx, site.own, totals);
}

PACKED_KERNEL(upsample, (Array x, Array y, Maps maps), (x, y, maps)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    auto source = [&](int axis) { return (int)maps.written[axis].divide(site.position[axis] * maps.read[axis]); };
    float values[Pack::WIDTH];
    Pack::read(x, site.at(GENERAL ? source(0) : 0, source(1), source(2)), values);
    Pack::write(y, site.own, values);
}

PACKED_KERNEL(upsample_backward, (Array dy, Array dx, Maps maps, int accumulate), (dy, dx, maps, accumulate)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Cuboid readers = cuboid([&](int axis) {
        const Divisor& size = maps.written[axis];
        long long rounded_up = site.position[axis] * maps.read[axis] + size.value - 1;
        return Span{(int)size.divide(rounded_up), (int)size.divide(rounded_up + maps.read[axis])};
    });
    float totals[Pack::WIDTH] = {};
    if (accumulate) Pack::read(dx, site.own, totals);
    add_cuboid<Pack>(dy, site, readers, totals, Evenly());
    Pack::write(dx, site.own, totals);
}
