// Layer, RMS and group norm.

struct Statistics {
    float mean, gain;

    DEVICE float normalise(float x) const { return (x - mean) * gain; }
};

// The weights or biases under a pack. With an odd width, an aligned pack starts at any column.
DEVICE void read_columns(const float* vector, long long column, float (&values)[1]) { values[0] = vector[column]; }
DEVICE void read_columns(const float* vector, long long column, float (&values)[8]) {
    if ((unsigned long long)(vector + column) % 16 == 0) Eight<F32>::read(Array{(void*)vector, F32}, column, values);
    else UNROLLED(j, 8) values[j] = vector[column + j];
}

// `bias` may be null.
PACKED_KERNEL(row_norm,
              (Array x, const float* weight, const float* bias, Array y, Statistics* statistics, int centred, float eps,
               long long rows, long long width, int lane_bits),
              (x, weight, bias, y, statistics, centred, eps, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    float mean = 0.0f, squares = 0.0f;
    if (centred) {
        team.sweep<Pack>({x}, width, [&](auto pack, long long, auto& values) {
            EACH_OF(pack, j) mean += values[0][j];
        });
        mean = team.total(mean) / width;
    }
    team.sweep<Pack>({x}, width, [&](auto pack, long long, auto& values) {
        EACH_OF(pack, j) squares += (values[0][j] - mean) * (values[0][j] - mean);
    });
    Statistics own = {mean, rsqrtf(team.total(squares) / width + eps)};
    if (team.leads()) statistics[team.row] = own;
    team.sweep<Pack>({x}, width, [&](auto pack, long long i, auto& values) {
        float weights[decltype(pack)::WIDTH], biases[decltype(pack)::WIDTH] = {};
        read_columns(weight, i - team.start, weights);
        if (bias) read_columns(bias, i - team.start, biases);
        EACH_OF(pack, j) values[0][j] = own.normalise(values[0][j]) * weights[j] + biases[j];
        pack.write(y, i, values[0]);
    });
}

PACKED_KERNEL(row_norm_input_grad,
              (Array dy, Array x, const Statistics* statistics, const float* weight, Array dx, int centred,
               int accumulate, long long rows, long long width, int lane_bits),
              (dy, x, statistics, weight, dx, centred, accumulate, rows, width, lane_bits)) {
    RowTeam team(rows, width, lane_bits);
    Statistics own = statistics[min(team.row, rows - 1)];
    float level = 0.0f, slope = 0.0f;
    team.sweep<Pack>({dy, x}, width, [&](auto pack, long long i, auto& values) {
        float weights[decltype(pack)::WIDTH];
        read_columns(weight, i - team.start, weights);
        EACH_OF(pack, j) {
            float g = values[0][j] * weights[j];
            level += g;
            slope += g * own.normalise(values[1][j]);
        }
    });
    level = centred ? team.total(level) / width : 0.0f;
    slope = team.total(slope) / width;
    // With nothing to add to, `x` is read in the place of `dx` and ignored.
    team.sweep<Pack>({dy, x, accumulate ? dx : x}, width, [&](auto pack, long long i, auto& values) {
        float weights[decltype(pack)::WIDTH];
        read_columns(weight, i - team.start, weights);
        EACH_OF(pack, j) {
            float gradient = own.gain * (values[0][j] * weights[j] - level - own.normalise(values[1][j]) * slope);
            values[0][j] = accumulate ? values[2][j] + gradient : gradient;
        }
        pack.write(dx, i, values[0]);
    });
}

// Sums `a * b` and `a` down the columns of a tiling, where `adjust(row, a, b)` first changes the two packs.
// Split `s` of the grid writes the `s`th set of results.
template <class Pack, class Adjust>
DEVICE void sum_products(Array a, Array b, float* products, float* sums, const Tiling& tiling, const Column& column,
                         Adjust adjust) {
    const int IN_FLIGHT = 2;
    float totals[2][Pack::WIDTH] = {};
    for (long long first = column.first_row; column.exists && first < tiling.rows; first += IN_FLIGHT * column.step) {
        float values[IN_FLIGHT][2][Pack::WIDTH];
        // A read past the end repeats the last row and is ignored, so that no branch holds up the loads.
        UNROLLED(k, IN_FLIGHT) {
            long long row = min(first + k * column.step, tiling.rows - 1);
            long long i = ((column.outer * tiling.rows + row) * tiling.packs + column.pack) * Pack::WIDTH;
            Pack::read(a, i, values[k][0]);
            Pack::read(b, i, values[k][1]);
            adjust(row, values[k][0], values[k][1]);
        }
        UNROLLED(k, IN_FLIGHT) {
            bool inside = first + k * column.step < tiling.rows;
            EACH(j) {
                totals[0][j] += inside ? values[k][0][j] * values[k][1][j] : 0.0f;
                totals[1][j] += inside ? values[k][0][j] : 0.0f;
            }
        }
    }
    add_across_slots(tiling, column, totals[0]);
    // Both rounds go through the same shared cells.
    __syncthreads();
    add_across_slots(tiling, column, totals[1]);
    if (!column.exists || column.slot != 0) return;
    long long first = ((blockIdx.y * tiling.outer + column.outer) * tiling.packs + column.pack) * Pack::WIDTH;
    EACH(j) products[first + j] = totals[0][j], sums[first + j] = totals[1][j];
}

PACKED_KERNEL(row_norm_param_grads,
              (Array dy, Array x, const Statistics* statistics, float* products, float* sums, Tiling tiling),
              (dy, x, statistics, products, sums, tiling)) {
    sum_products<Pack>(dy, x, products, sums, tiling, Column(tiling), [&](long long row, auto&, auto& values) {
        Statistics own = statistics[row];
        EACH(j) values[j] = own.normalise(values[j]);
    });
}

// With `squares`, the centred `x` takes the place of `a`.
PACKED_KERNEL(group_norm_sums,
              (Array a, Array x, const float* centres, int squares, float* products, float* sums, Tiling tiling),
              (a, x, centres, squares, products, sums, tiling)) {
    Column column(tiling);
    float own[Pack::WIDTH] = {};
    if (column.exists) read_columns(centres, (column.outer * tiling.packs + column.pack) * Pack::WIDTH, own);
    sum_products<Pack>(a, x, products, sums, tiling, column, [&](long long, auto& factors, auto& values) {
        EACH(j) {
            values[j] -= own[j];
            if (squares) factors[j] = values[j];
        }
    });
}
