// Adaptive pooling and linear resizing of channels-last maps.

// Output `i` lies at `(i * step + offset) / scale` among the inputs. For bins, that is where bin `i` starts.
struct Line {
    Divisor step, scale;
    long long offset, inputs, outputs;
};

struct Lines {
    Line along[3];
};

// The positions that overlap this one, when `from.value` of its kind are as long as `to` of theirs.
DEVICE Span overlapping(int position, const Divisor& from, long long to) {
    return {(int)from.divide(position * to), (int)from.divide((position + 1) * to + from.value - 1)};
}

struct Mean {
    static DEVICE Span inputs_of(const Line& line, int output) { return overlapping(output, line.scale, line.inputs); }
    static DEVICE Span outputs_of(const Line& line, int input) { return overlapping(input, line.step, line.outputs); }

    static DEVICE float weight(const Line& line, int output, int) {
        Span bin = inputs_of(line, output);
        return 1.0f / (bin.end - bin.first);
    }
};

// Its spans may hold a position too many at either end, whose weight is not above 0.
struct Linear {
    // In units of `1 / scale`.
    static DEVICE long long place(const Line& line, int output) {
        return min(max(output * line.step.value + line.offset, 0ll), (line.inputs - 1) * line.scale.value);
    }

    static DEVICE Span inputs_of(const Line& line, int output) {
        int first = line.scale.divide(place(line, output));
        return {first, min(first + 2, (int)line.inputs)};
    }

    static DEVICE Span outputs_of(const Line& line, int input) {
        long long own = input * line.scale.value - line.offset;
        long long first = line.step.divide(max(own - line.scale.value, 0ll));
        long long last = line.step.divide(max(own + line.scale.value, 0ll));
        return {(int)min(first, line.outputs), (int)min(last + 1, line.outputs)};
    }

    static DEVICE float weight(const Line& line, int output, int input) {
        long long apart = place(line, output) - input * line.scale.value;
        return (float)(line.scale.value - max(apart, -apart)) / (float)line.scale.value;
    }
};

// If it `averages`, it divides a plain sum, since the rounded weights do not add up to 1.
template <class Pack, class Filter>
DEVICE void blend(Array from, Array to, const Maps& maps, const Lines& lines, bool backward, bool averages) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Cuboid part = cuboid([&](int axis) {
        const Line& line = lines.along[axis];
        return backward ? Filter::outputs_of(line, site.position[axis]) : Filter::inputs_of(line, site.position[axis]);
    });
    auto weight = [&](int axis, int other) {
        int own = site.position[axis];
        return Filter::weight(lines.along[axis], backward ? other : own, backward ? own : other);
    };
    float totals[Pack::WIDTH] = {};
    add_slices(part.slices, totals, [&](int slice, float (&of_slice)[Pack::WIDTH]) {
        float deep = GENERAL ? weight(0, slice) : 1.0f;
        if (deep <= 0.0f) return;
        ACROSS(row, part.rows) {
            float down = weight(1, row);
            if (down <= 0.0f) continue;
            float of_row[Pack::WIDTH] = {};
            ACROSS(column, part.columns) {
                float across = weight(2, column);
                if (across <= 0.0f) continue;
                float values[Pack::WIDTH];
                Pack::read(from, site.at(slice, row, column), values);
                EACH(j) of_row[j] += (averages ? 1.0f : deep * down * across) * values[j];
            }
            EACH(j) of_slice[j] += of_row[j];
        }
    });
    auto length = [](Span span) { return (float)(span.end - span.first); };
    if (averages) EACH(j) totals[j] /= length(part.slices) * length(part.rows) * length(part.columns);
    Pack::write(to, site.own, totals);
}

PACKED_KERNEL(resize_mean, (Array from, Array to, Maps maps, Lines lines, int backward),
              (from, to, maps, lines, backward)) {
    blend<Pack, Mean>(from, to, maps, lines, backward, !backward);
}

PACKED_KERNEL(resize_linear, (Array from, Array to, Maps maps, Lines lines, int backward),
              (from, to, maps, lines, backward)) {
    blend<Pack, Linear>(from, to, maps, lines, backward, false);
}

// The positions of the map that is read which overlap this site.
DEVICE Cuboid overlapping(const Maps& maps, const Site& site) {
    return cuboid([&](int axis) { return overlapping(site.position[axis], maps.written[axis], maps.read[axis]); });
}

// `winners` may be null.
PACKED_KERNEL(adaptive_max_pool, (Array x, Array y, int* winners, Maps maps), (x, y, winners, maps)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Cuboid bin = overlapping(maps, site);
    int height = maps.read[1], width = maps.read[2], best_place[Pack::WIDTH];
    auto place = [&](int slice, int row, int column) { return (slice * height + row) * width + column; };
    float best[Pack::WIDTH];
    EACH(j) best[j] = -INFINITY, best_place[j] = place(bin.slices.first, bin.rows.first, bin.columns.first);
    ACROSS(slice, bin.slices) ACROSS(row, bin.rows) ACROSS(column, bin.columns) {
        float values[Pack::WIDTH];
        Pack::read(x, site.at(slice, row, column), values);
        EACH(j) {
            bool wins = !(values[j] <= best[j]) & (best[j] == best[j]);
            best[j] = wins ? values[j] : best[j];
            best_place[j] = wins ? place(slice, row, column) : best_place[j];
        }
    }
    Pack::write(y, site.own, best);
    if (winners) EACH(j) winners[site.own + j] = best_place[j];
}

PACKED_KERNEL(adaptive_max_pool_backward, (Array dy, const int* winners, Array dx, Maps maps),
              (dy, winners, dx, maps)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Cuboid bins = overlapping(maps, site);
    int height = maps.written[1].value, width = maps.written[2].value;
    int place = (site.position[0] * height + site.position[1]) * width + site.position[2];
    float totals[Pack::WIDTH] = {};
    ACROSS(slice, bins.slices) ACROSS(row, bins.rows) ACROSS(column, bins.columns) {
        long long at = site.at(slice, row, column);
        float grads[Pack::WIDTH];
        Pack::read(dy, at, grads);
        EACH(j) totals[j] += winners[at + j] == place ? grads[j] : 0.0f;
    }
    Pack::write(dx, site.own, totals);
}
