// Sums down the columns of a tiling. With several splits, each leaves its sums in `partials`, and whichever ends last
// adds those up, always in the same order.

// From the L2 cache, where other blocks' writes are.
DEVICE void read_partials(const float* from, float (&values)[1]) { values[0] = __ldcg(from); }
DEVICE void read_partials(const float* from, float (&values)[8]) {
    float4 words[2] = {__ldcg((const float4*)from), __ldcg((const float4*)from + 1)};
    load8(Array{words, F32}, 0, values);
}

// With `fold`, a row is one pack whose elements all belong to one sum.
WAVE_KERNEL(sum, (Array x, Array out, float* partials, Tiling tiling, int fold, int squares, float divisor, int accumulate),
            (x, out, partials, tiling, fold, squares, divisor, accumulate)) {
    Column column(tiling);
    float totals[Pack::WIDTH] = {};
    walk_column<Pack, UPWARDS>(tiling, column, {x}, [&](long long, long long, auto& values) {
        EACH(j) totals[j] += values[0][j] * (squares ? values[0][j] : 1.0f);
    });
    add_across_slots(tiling, column, totals);
    bool leads = column.exists && column.slot == 0;
    long long place = column.outer * tiling.packs + column.pack;

    if (gridDim.y > 1) {
        auto of_split = [&](int split) { return partials + (split * tiling.outer * tiling.packs + place) * Pack::WIDTH; };
        if (leads) EACH(j) of_split(blockIdx.y)[j] = totals[j];
        if (!is_last_split()) return;
        EACH(j) totals[j] = 0.0f;
#pragma unroll 4
        for (int split = column.slot; split < (column.exists ? gridDim.y : 0); split += 1 << (int)tiling.depth_bits) {
            float values[Pack::WIDTH];
            read_partials(of_split(split), values);
            EACH(j) totals[j] += values[j];
        }
        add_across_slots(tiling, column, totals);
    }
    if (!leads) return;
    if (fold) EACH(j) if (j > 0) totals[0] += totals[j];
    int results = fold ? 1 : Pack::WIDTH;
    long long first = place * results;
    EACH(j) if (j < results) store(out, first + j, totals[j] / divisor + (accumulate ? load(out, first + j) : 0.0f));
}
