// Cross entropy along the middle axis of `[outer, width, inner]`, with class weights, smoothing and soft targets.
// A team shares a long row. Otherwise a team is one thread, and neighbouring threads take neighbouring positions.

// Calls `visit(pack, index, class, values)` over the first `count` classes of the team's position. A thread gets the same
// elements each time, so it may overwrite them.
template <class Pack, class Visit>
DEVICE void sweep_classes(const RowTeam& team, Array logits, long long first, long long inner, long long count,
                          Visit visit) {
    if constexpr (Pack::WIDTH > 1) {
        team.sweep<Pack>({logits}, count, [&](auto pack, long long i, auto& values) {
            visit(pack, i, (int)(i - team.start), values[0]);
        });
    } else if (team.exists) {
        // The dtypes are known only at run time, and unrolling their branches takes seconds to compile.
#pragma unroll 1
        for (long long c = team.lane; c < count; c += team.lanes) {
            float value[1] = {load(logits, first + c * inner)};
            visit(Single(), first + c * inner, (int)c, value);
        }
    }
}

// Writes the losses, unless they are null. Turns the logits into their gradient, unless `dlosses` is null.
BOUNDED_KERNEL(__launch_bounds__(1024, 1), weighted_cross_entropy,
               (Array logits, Array targets, const float* weights, const float* dlosses, float* losses,
                long long dloss_stride, int ignored, float smoothing, long long classes, long long positions,
                long long width, long long inner, int lane_bits),
               (logits, targets, weights, dlosses, losses, dloss_stride, ignored, smoothing, classes, positions, width,
                inner, lane_bits)) {
    RowTeam team(positions, width, lane_bits);
    long long first = inner == 1 ? team.start : team.row / inner * width * inner + team.row % inner;
    // Probabilities have any dtype, and a pack of eight such loads would take ten times as long to compile.
    bool is_soft = Pack::WIDTH == 1 && targets.dtype != I32 && targets.dtype != U8;
    int label = -1;
    if (team.exists && targets.dtype == I32) label = ((const int*)targets.data)[team.row];
    if (team.exists && targets.dtype == U8) label = ((const unsigned char*)targets.data)[team.row];
    if (label == ignored) label = -1;
    bool counts = is_soft || (label >= 0 && label < classes);
    float stand_in = label < 0 ? 0.0f : NAN, spread = smoothing / classes;

    // What the negative log-probability of class `c`, whose logit is element `i`, is multiplied by.
    auto factor_of = [&](long long i, int c) {
        float wanted = is_soft ? load(targets, i) : (float)(c == label);
        return ((1.0f - smoothing) * wanted + spread) * (weights ? weights[c] : 1.0f);
    };
    auto sweep = [&](auto visit) { sweep_classes<Pack>(team, logits, first, inner, counts ? classes : 0, visit); };

    float peak = -INFINITY, total = 0.0f, mass = 0.0f, shortfall = 0.0f;
    sweep([&](auto pack, long long, int, auto& values) { EACH_OF(pack, j) peak = fmaxf(peak, values[j]); });
    peak = team.reduce(peak, [](float a, float b) { return fmaxf(a, b); });
    sweep([&](auto pack, long long i, int c, auto& values) {
        EACH_OF(pack, j) {
            float below = values[j] - peak, factor = factor_of(i + j, c + j);
            total += __expf(below);
            mass += factor;
            shortfall -= factor == 0.0f ? 0.0f : factor * below;
        }
    });
    total = team.total(total), mass = team.total(mass), shortfall = team.total(shortfall);
    if (losses && team.leads()) losses[team.row] = counts ? mass * logf(total) + shortfall : stand_in;
    if (!dlosses || !team.exists) return;

    float share = mass / total, scale = dlosses[team.row * dloss_stride];
    sweep([&](auto pack, long long i, int c, auto& values) {
        EACH_OF(pack, j) values[j] = (__expf(values[j] - peak) * share - factor_of(i + j, c + j)) * scale;
        pack.write(logits, i, values);
    });
#pragma unroll 1
    for (long long c = (counts ? classes : 0) + team.lane; c < width; c += team.lanes) {
        store(logits, first + c * inner, c < classes ? stand_in : 0.0f);
    }
}
