// Softmax and cross entropy. `__expf` loses digits only far below zero, where its result no longer counts.

#define LONG_ROW_KERNEL(name, parameters, arguments) BOUNDED_KERNEL(__launch_bounds__(1024, 1), name, parameters, arguments)

// A row's largest value, and the sum of the exponentials once that is subtracted.
struct Normaliser {
    float peak, total;
};

// In one sweep: a thread rescales its total whenever its peak rises (Milakov and Gimelshein 2018).
// Every thread of the block must call it.
template <class Pack>
DEVICE Normaliser normaliser_of(const RowTeam& team, Array x, long long columns) {
    // Finite, so that a logit of -INFINITY adds 0 and not NaN.
    float peak = -3.402823466e38f, total = 0.0f;
    team.sweep<Pack>({x}, columns, [&](auto pack, long long, auto& values) {
        float before = peak;
        EACH_OF(pack, j) peak = fmaxf(peak, values[0][j]);
        total *= __expf(before - peak);
        EACH_OF(pack, j) total += __expf(values[0][j] - peak);
    });
    float highest = team.reduce(peak, [](float a, float b) { return fmaxf(a, b); });
    return {highest, team.total(total * __expf(peak - highest))};
}

// `out = (softmax(x) - onehot(label)) * scale`, where `out` may be `x`. A negative label subtracts nothing.
template <class Pack>
DEVICE void write_softmax(const RowTeam& team, Array x, Array out, long long columns, Normaliser normaliser,
                          long long label, float scale) {
    float share = 1.0f / normaliser.total;
    team.sweep<Pack, true>({x}, columns, [&](auto pack, long long i, auto& values) {
        long long ahead = team.start + label - i;
        int hit = ahead >= 0 && ahead < 8 ? (int)ahead : -1;
        EACH_OF(pack, j) values[0][j] = (__expf(values[0][j] - normaliser.peak) * share - (j == hit)) * scale;
        pack.write(out, i, values[0]);
    });
}

DEVICE void fill_columns(const RowTeam& team, Array out, long long from, long long to, float value) {
    for (long long column = from + team.lane; column < to; column += team.lanes) store(out, team.start + column, value);
}

struct Label {
    long long index;
    bool is_class;

    DEVICE Label(const RowTeam& team, const int* labels, long long classes) {
        index = team.exists ? labels[team.row] : -1;
        is_class = index >= 0 && index < classes;
    }

    // The loss and the gradients of a row whose label is no class.
    DEVICE float stand_in() const { return index < 0 ? 0.0f : NAN; }
};

// Every thread of the block must call it.
template <class Pack>
DEVICE Normaliser write_loss(const RowTeam& team, Array logits, Label label, float* losses, long long classes) {
    // Read before the reductions, after which other threads may overwrite it.
    float chosen = team.leads() && label.is_class ? load(logits, team.start + label.index) : 0.0f;
    Normaliser normaliser = normaliser_of<Pack>(team, logits, label.is_class ? classes : 0);
    if (team.leads()) {
        losses[team.row] = label.is_class ? logf(normaliser.total) + (normaliser.peak - chosen) : label.stand_in();
    }
    return normaliser;
}

LONG_ROW_KERNEL(softmax, (Array x, Array y, long long rows, long long width, int lane_bits),
                (x, y, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    write_softmax<Pack>(team, x, y, width, normaliser_of<Pack>(team, x, width), -1, 1.0f);
}

LONG_ROW_KERNEL(log_softmax, (Array x, Array y, long long rows, long long width, int lane_bits),
                (x, y, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    Normaliser normaliser = normaliser_of<Pack>(team, x, width);
    float log_total = logf(normaliser.total);
    team.sweep<Pack, true>({x}, width, [&](auto pack, long long i, auto& values) {
        EACH_OF(pack, j) values[0][j] = values[0][j] - normaliser.peak - log_total;
        if constexpr (decltype(pack)::WIDTH == 1) Single::write(y, i, values[0]);
        else Eight<F32>::write(y, i, values[0]);
    });
}

LONG_ROW_KERNEL(cross_entropy,
                (Array logits, const int* labels, float* losses, Normaliser* normalisers, long long classes,
                 long long rows, long long width, int lane_bits),
                (logits, labels, losses, normalisers, classes, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    Normaliser normaliser = write_loss<Pack>(team, logits, Label(team, labels, classes), losses, classes);
    if (team.leads()) normalisers[team.row] = normaliser;
}

LONG_ROW_KERNEL(cross_entropy_backward,
                (Array logits, const int* labels, const Normaliser* normalisers, const float* dlosses, Array dlogits,
                 long long rows, long long width, int lane_bits),
                (logits, labels, normalisers, dlosses, dlogits, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    if (!team.exists) return;
    Label label(team, labels, width);
    if (!label.is_class) return fill_columns(team, dlogits, 0, width, label.stand_in());
    write_softmax<Pack>(team, logits, dlogits, width, normalisers[team.row], label.index, dlosses[team.row]);
}

LONG_ROW_KERNEL(cross_entropy_to_gradient,
                (Array logits, const int* labels, float* losses, long long classes, float scale, long long rows,
                 long long width, int lane_bits),
                (logits, labels, losses, classes, scale, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    Label label(team, labels, classes);
    Normaliser normaliser = write_loss<Pack>(team, logits, label, losses, classes);
    // A shuffle does not order memory, so this keeps a warp's writes behind its leader's read.
    __syncwarp();
    if (!team.exists) return;
    if (label.is_class) write_softmax<Pack>(team, logits, logits, classes, normaliser, label.index, scale);
    else fill_columns(team, logits, 0, classes, label.stand_in());
    fill_columns(team, logits, classes, width, 0.0f);
}
