// What layer, RMS and group norm share.

struct alignas(8) Statistics {
    float mean, gain;

    DEVICE float normalise(float x) const { return (x - mean) * gain; }
};

// The weights or biases under a pack. With an odd width, an aligned pack starts at any column.
DEVICE void read_columns(const float* vector, long long column, float (&values)[1]) { values[0] = vector[column]; }
DEVICE void read_columns(const float* vector, long long column, float (&values)[8]) {
    if ((unsigned long long)(vector + column) % 16 == 0) Eight<F32>::read(Array{(void*)vector, F32}, column, values);
    else UNROLLED(j, 8) values[j] = vector[column + j];
}

// Sums `a * b` and `a` down the columns of a tiling, where `factors(row, values, a, b)` makes the two packs.
// Split `s` of the grid writes the `s`th set of results. `sums` may be null.
template <class Pack, int N, class Factors>
DEVICE void sum_products(const Array (&arrays)[N], float* products, float* sums, const Tiling& tiling,
                         const Column& column, Factors factors) {
    float totals[2][Pack::WIDTH] = {};
    walk_column<Pack, UPWARDS>(tiling, column, arrays, [&](long long row, long long, auto& values) {
        float a[Pack::WIDTH], b[Pack::WIDTH];
        factors(row, values, a, b);
        EACH(j) totals[0][j] += a[j] * b[j], totals[1][j] += a[j];
    });
    add_across_slots(tiling, column, totals[0]);
    // Both rounds go through the same shared cells.
    __syncthreads();
    add_across_slots(tiling, column, totals[1]);
    if (!column.exists || column.slot != 0) return;
    long long first = ((blockIdx.y * tiling.outer + column.outer) * tiling.packs + column.pack) * Pack::WIDTH;
    EACH(j) products[first + j] = totals[0][j];
    if (sums) EACH(j) sums[first + j] = totals[1][j];
}
