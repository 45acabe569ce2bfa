// Adaptive pooling and bilinear resizing of channels-last maps.

// Output `i` lies at `(i * step + offset) / scale` among the inputs. For bins, that is where bin `i` starts.
struct Line {
    Divisor step, scale;
    long long offset, inputs, outputs;
};

struct Lines {
    Line along[2];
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
    const Line &vertical = lines.along[0], &horizontal = lines.along[1];
    int top = site.position[0], left = site.position[1];
    Span rows = backward ? Filter::outputs_of(vertical, top) : Filter::inputs_of(vertical, top);
    Span columns = backward ? Filter::outputs_of(horizontal, left) : Filter::inputs_of(horizontal, left);
    float totals[Pack::WIDTH] = {};
    for (int row = rows.first; row < rows.end; row++) {
        float down = Filter::weight(vertical, backward ? row : top, backward ? top : row);
        if (down <= 0.0f) continue;
        float of_row[Pack::WIDTH] = {};
        for (int column = columns.first; column < columns.end; column++) {
            float across = Filter::weight(horizontal, backward ? column : left, backward ? left : column);
            if (across <= 0.0f) continue;
            float values[Pack::WIDTH];
            Pack::read(from, site.at(row, column), values);
            EACH(j) of_row[j] += (averages ? 1.0f : down * across) * values[j];
        }
        EACH(j) totals[j] += of_row[j];
    }
    if (averages) EACH(j) totals[j] /= (float)(rows.end - rows.first) * (columns.end - columns.first);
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

// `winners` may be null.
PACKED_KERNEL(adaptive_max_pool, (Array x, Array y, int* winners, Maps maps), (x, y, winners, maps)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Span rows = overlapping(site.position[0], maps.written[0], maps.read[0]);
    Span columns = overlapping(site.position[1], maps.written[1], maps.read[1]);
    int width = maps.read[1], best_place[Pack::WIDTH];
    float best[Pack::WIDTH];
    EACH(j) best[j] = -INFINITY, best_place[j] = rows.first * width + columns.first;
    for (int row = rows.first; row < rows.end; row++) {
        for (int column = columns.first; column < columns.end; column++) {
            float values[Pack::WIDTH];
            Pack::read(x, site.at(row, column), values);
            EACH(j) {
                bool wins = !(values[j] <= best[j]) & (best[j] == best[j]);
                best[j] = wins ? values[j] : best[j];
                best_place[j] = wins ? row * width + column : best_place[j];
            }
        }
    }
    Pack::write(y, site.own, best);
    if (winners) EACH(j) winners[site.own + j] = best_place[j];
}

PACKED_KERNEL(adaptive_max_pool_backward, (Array dy, const int* winners, Array dx, Maps maps),
              (dy, winners, dx, maps)) {
    if (thread_index() >= maps.count) return;
    Site site(maps, Pack::WIDTH);
    Span rows = overlapping(site.position[0], maps.written[0], maps.read[0]);
    Span columns = overlapping(site.position[1], maps.written[1], maps.read[1]);
    int place = site.position[0] * (int)maps.written[1].value + site.position[1];
    float totals[Pack::WIDTH] = {};
    for (int row = rows.first; row < rows.end; row++) {
        for (int column = columns.first; column < columns.end; column++) {
            float grads[Pack::WIDTH];
            Pack::read(dy, site.at(row, column), grads);
            EACH(j) totals[j] += winners[site.at(row, column) + j] == place ? grads[j] : 0.0f;
        }
    }
    Pack::write(dx, site.own, totals);
}
