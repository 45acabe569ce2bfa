// Pooling and upsampling of channels-last maps.

struct Window {
    long long size[2], padding[2];
    Divisor stride[2];
};

DEVICE int window_start(const Window& window, int axis, int position) {
    return position * (int)window.stride[axis].value - (int)window.padding[axis];
}

// The inputs under this site's window, without the padding.
DEVICE Span under_window(const Maps& maps, const Window& window, const Site& site, int axis) {
    int start = window_start(window, axis, site.position[axis]);
    return {max(start, 0), min(start + (int)window.size[axis], (int)maps.read[axis])};
}

// The outputs whose windows cover this site.
DEVICE Span covering_windows(const Maps& maps, const Window& window, const Site& site, int axis) {
    int padded = site.position[axis] + (int)window.padding[axis], size = window.size[axis];
    int first = padded < size ? 0 : (int)window.stride[axis].divide(padded - size) + 1;
    return {first, min((int)window.stride[axis].divide(padded) + 1, (int)maps.read[axis])};
}

// The outputs that an upsampling took from this site.
DEVICE Span upsampled_from(const Maps& maps, const Site& site, int axis) {
    const Divisor& size = maps.written[axis];
    long long rounded_up = site.position[axis] * maps.read[axis] + size.value - 1;
    return {(int)size.divide(rounded_up), (int)size.divide(rounded_up + maps.read[axis])};
}

// Each row is summed apart, since one long sum would round away its later terms.
template <class Pack>
DEVICE void add_rectangle(Array from, const Site& site, Span rows, Span columns, float (&totals)[Pack::WIDTH]) {
    for (int row = rows.first; row < rows.end; row++) {
        float of_row[Pack::WIDTH] = {};
#pragma unroll 2
        for (int column = columns.first; column < columns.end; column++) {
            float values[Pack::WIDTH];
            Pack::read(from, site.at(row, column), values);
            EACH(j) of_row[j] += values[j];
        }
        EACH(j) totals[j] += of_row[j];
    }
}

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
    Span rows = under_window(maps, window, site, 0), columns = under_window(maps, window, site, 1);
    int width = window.size[1];
    int top = window_start(window, 0, site.position[0]), left = window_start(window, 1, site.position[1]);
    float best[Pack::WIDTH];
    int best_place[Pack::WIDTH];
    EACH(j) best[j] = -INFINITY, best_place[j] = (rows.first - top) * width + (columns.first - left);
    for (int row = rows.first; row < rows.end; row++) {
#pragma unroll 1
        for (int column = columns.first; column < columns.end; column += IN_FLIGHT) {
            // A read past the end repeats the last column, which cannot beat itself.
            float values[IN_FLIGHT][Pack::WIDTH];
            UNROLLED(k, IN_FLIGHT) Pack::read(x, site.at(row, min(column + k, columns.end - 1)), values[k]);
            int place = (row - top) * width + (column - left);
            UNROLLED(k, IN_FLIGHT) EACH(j) {
                bool wins = !(values[k][j] <= best[j]) & (best[j] == best[j]);
                best[j] = wins ? values[k][j] : best[j];
                best_place[j] = wins ? place + k : best_place[j];
            }
        }
    }
    Pack::write(y, site.own, best);
    if (!winners) return;
    Winners<Pack::WIDTH> places;
    EACH(j) places.of[j] = best_place[j];
    *(Winners<Pack::WIDTH>*)(winners + site.own) = places;
}

PACKED_KERNEL(max_pool_backward, (Array dy, const unsigned char* winners, Array dx, Maps maps, Window window),
              (dy, winners, dx, maps, window)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Span rows = covering_windows(maps, window, site, 0), columns = covering_windows(maps, window, site, 1);
    float totals[Pack::WIDTH] = {};
    for (int row = rows.first; row < rows.end; row++) {
#pragma unroll 1
        for (int column = columns.first; column < columns.end; column++) {
            int place = (site.position[0] - window_start(window, 0, row)) * (int)window.size[1] +
                        (site.position[1] - window_start(window, 1, column));
            float grads[Pack::WIDTH];
            Pack::read(dy, site.at(row, column), grads);
            Winners<Pack::WIDTH> places = *(const Winners<Pack::WIDTH>*)(winners + site.at(row, column));
            EACH(j) totals[j] += places.of[j] == place ? grads[j] : 0.0f;
        }
    }
    Pack::write(dx, site.own, totals);
}

template <class Pack>
DEVICE void write_average(Array from, Array to, const Site& site, Span rows, Span columns, const Window& window) {
    float totals[Pack::WIDTH] = {}, area = (int)window.size[0] * (int)window.size[1];
    add_rectangle<Pack>(from, site, rows, columns, totals);
    EACH(j) totals[j] /= area;
    Pack::write(to, site.own, totals);
}

PACKED_KERNEL(avg_pool, (Array x, Array y, Maps maps, Window window), (x, y, maps, window)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Span rows = under_window(maps, window, site, 0), columns = under_window(maps, window, site, 1);
    write_average<Pack>(x, y, site, rows, columns, window);
}

PACKED_KERNEL(avg_pool_backward, (Array dy, Array dx, Maps maps, Window window), (dy, dx, maps, window)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Span rows = covering_windows(maps, window, site, 0), columns = covering_windows(maps, window, site, 1);
    write_average<Pack>(dy, dx, site, rows, columns, window);
}

PACKED_KERNEL(upsample, (Array x, Array y, Maps maps), (x, y, maps)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    int row = maps.written[0].divide(site.position[0] * maps.read[0]);
    int column = maps.written[1].divide(site.position[1] * maps.read[1]);
    float values[Pack::WIDTH];
    Pack::read(x, site.at(row, column), values);
    Pack::write(y, site.own, values);
}

PACKED_KERNEL(upsample_backward, (Array dy, Array dx, Maps maps, int accumulate), (dy, dx, maps, accumulate)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    float totals[Pack::WIDTH] = {};
    if (accumulate) Pack::read(dx, site.own, totals);
    add_rectangle<Pack>(dy, site, upsampled_from(maps, site, 0), upsampled_from(maps, site, 1), totals);
    Pack::write(dx, site.own, totals);
}
