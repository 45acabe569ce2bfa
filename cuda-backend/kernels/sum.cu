// Sums down the columns of a tiling. Split `s` of the grid writes the `s`th set of results.

// With `fold`, a row is one pack whose elements all belong to one sum.
PACKED_KERNEL(sum, (Array x, Array out, Tiling tiling, int fold, int squares, float divisor, int accumulate),
              (x, out, tiling, fold, squares, divisor, accumulate)) {
    const int IN_FLIGHT = 4;
    Column column(tiling);
    float totals[Pack::WIDTH] = {};
    if (column.exists) {
        long long row = column.first_row, jump = column.step * tiling.packs * Pack::WIDTH;
        long long i = ((column.outer * tiling.rows + row) * tiling.packs + column.pack) * Pack::WIDTH;
        float values[IN_FLIGHT][Pack::WIDTH];
        for (; row + (IN_FLIGHT - 1) * column.step < tiling.rows; row += IN_FLIGHT * column.step) {
            UNROLLED(k, IN_FLIGHT) Pack::read(x, i + k * jump, values[k]);
            UNROLLED(k, IN_FLIGHT) EACH(j) totals[j] += values[k][j] * (squares ? values[k][j] : 1.0f);
            i += IN_FLIGHT * jump;
        }
        for (; row < tiling.rows; row += column.step, i += jump) {
            Pack::read(x, i, values[0]);
            EACH(j) totals[j] += values[0][j] * (squares ? values[0][j] : 1.0f);
        }
    }
    add_across_slots(tiling, column, totals);
    if (!column.exists || column.slot != 0) return;

    if (fold) EACH(j) if (j > 0) totals[0] += totals[j];
    int results = fold ? 1 : Pack::WIDTH;
    long long first = ((blockIdx.y * tiling.outer + column.outer) * tiling.packs + column.pack) * results;
    EACH(j) if (j < results) store(out, first + j, totals[j] / divisor + (accumulate ? load(out, first + j) : 0.0f));
}
