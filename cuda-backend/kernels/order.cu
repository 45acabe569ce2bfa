// Sorting, and the reductions that are exact in every dtype.

// A value's key above its position. No two are equal, so any sort of them is stable.
typedef unsigned long long Item;

const unsigned SIGN = 0x80000000u;
// `Sort::TILE`.
const int TILE = 2048;

// A number that rises with the value if `rising`, and otherwise falls. A NaN gives `nan`.
DEVICE unsigned key_at(Array x, long long i, bool rising, unsigned nan) {
    unsigned flip = rising ? 0u : ~0u;
    if (x.dtype == I32) return ((const unsigned*)x.data)[i] ^ SIGN ^ flip;
    float value = load(x, i);
    unsigned bits = value == 0.0f ? 0u : __float_as_uint(value);
    return value != value ? nan : (bits & SIGN ? ~bits : bits | SIGN) ^ flip;
}

// Undoes `key_at`. The greatest key comes out as a NaN in either direction.
DEVICE void store_key(Array out, long long i, unsigned key, bool rising) {
    if (!rising) key = ~key;
    if (out.dtype == I32) ((unsigned*)out.data)[i] = key ^ SIGN;
    else store(out, i, __uint_as_float(key & SIGN ? key ^ SIGN : ~key));
}

// In the order of `Mode` in `order.rs`.
enum Mode { EXTREME, POSITION, SUM, MEAN };

struct Greatest {
    Item item;
    DEVICE Greatest operator+(Greatest other) const { return {item > other.item ? item : other.item}; }
};

struct Total {
    Item item;
    DEVICE Total operator+(Total other) const { return {item + other.item}; }
};

// What `term` gives for each element of a column and its row, folded together. Slot 0 gets the result.
template <class Fold, class Term>
DEVICE Item fold_column(const Tiling& tiling, const Column& column, Term term) {
    Fold result[1] = {};
    if (column.exists) {
        long long first = column.outer * tiling.rows * tiling.packs + column.pack;
#pragma unroll 4
        for (long long row = column.first_row; row < tiling.rows; row += column.step) {
            result[0] = result[0] + Fold{term(first + row * tiling.packs, row)};
        }
    }
    add_across_slots(tiling, column, result);
    return result[0].item;
}

// The dtype is a constant here, so that no branch comes between loads that should be in flight together.
template <int DTYPE>
DEVICE Item best_of_column(void* data, const Tiling& tiling, const Column& column, bool greatest) {
    return fold_column<Greatest>(tiling, column, [&](long long i, long long row) {
        return (Item)key_at(Array{data, DTYPE}, i, greatest, ~0u) << 32 | ~(unsigned)row;
    });
}

// Folds the columns of a tiling: of `from` if there is one, or else of `x`. Split `s` of the grid writes the `s`th set
// of items to `to` if there is one. Otherwise the results go to `out`.
KERNEL reduce(Array x, const Item* from, Item* to, Array out, Tiling tiling, int mode, int greatest, long long terms) {
    Column column(tiling);
    auto partial = [&](long long i, long long) { return from[i]; };
    auto integer = [&](long long i, long long) { return (Item)(long long)((const int*)x.data)[i]; };
    auto byte = [&](long long i, long long) { return (Item)((const unsigned char*)x.data)[i]; };
    Item item;
    if (mode >= SUM && from) item = fold_column<Total>(tiling, column, partial);
    else if (mode >= SUM && x.dtype == I32) item = fold_column<Total>(tiling, column, integer);
    else if (mode >= SUM) item = fold_column<Total>(tiling, column, byte);
    else if (from) item = fold_column<Greatest>(tiling, column, partial);
    else if (x.dtype == F32) item = best_of_column<F32>(x.data, tiling, column, greatest);
    else if (x.dtype == BF16) item = best_of_column<BF16>(x.data, tiling, column, greatest);
    else if (x.dtype == F16) item = best_of_column<F16>(x.data, tiling, column, greatest);
    else if (x.dtype == I32) item = best_of_column<I32>(x.data, tiling, column, greatest);
    else item = best_of_column<U8>(x.data, tiling, column, greatest);
    if (!column.exists || column.slot != 0) return;

    long long i = (blockIdx.y * tiling.outer + column.outer) * tiling.packs + column.pack, sum = item;
    if (to) to[i] = item;
    else if (mode == EXTREME) store_key(out, i, item >> 32, greatest);
    else if (mode == POSITION) ((unsigned*)out.data)[i] = ~(unsigned)item;
    else if (mode == SUM) ((int*)out.data)[i] = (int)max(min(sum, 0x7fffffffll), -0x80000000ll);
    else ((float*)out.data)[i] = (float)((double)sum / terms);
}

// Rows on their way to being sorted. Each is cut into runs of `width` columns, whose first `kept` items lie side by
// side in the row's `pitch` items of the workspace.
struct Runs {
    long long rows, columns, kept, pitch, width;

    DEVICE long long start(long long row, long long run) const { return row * pitch + run * min(width, kept); }
    DEVICE long long length(long long run) const { return max(0ll, min(min(width, kept), columns - run * width)); }
};

#define FOR_ITEMS(i, count) for (int i = threadIdx.x; i < (count); i += BLOCK_THREADS)

// A block sorts as many runs as fill a tile, with a bitonic network. `width` is a power of two, and a row has `per_row`
// runs. If that is one, it writes `indices` and not `to`.
KERNEL sort_runs(Array x, Item* to, int* indices, Runs runs, Divisor per_row, int descending) {
    __shared__ Item items[TILE];
    int width = runs.width, bits = 31 - __clz(width);
    long long first_run = (long long)blockIdx.x * (TILE >> bits);
    FOR_ITEMS(i, TILE) {
        long long row = first_run + (i >> bits), column = (per_row.split(row) << bits) + (i & (width - 1));
        items[i] = ~0ull;
        if (row < runs.rows && column < runs.columns) {
            items[i] = (Item)key_at(x, row * runs.columns + column, !descending, descending ? 0u : ~0u) << 32 | column;
        }
    }
    __syncthreads();
    for (int size = 2; size <= width; size *= 2) {
        for (int gap = size / 2; gap > 0; gap /= 2) {
            FOR_ITEMS(pair, TILE / 2) {
                // The first round pairs mirror images, so that every comparison goes the same way.
                int low = 2 * pair - (pair & (gap - 1)), high = low ^ (2 * gap == size ? size - 1 : gap);
                Item a = items[low], b = items[high];
                if (a > b) items[low] = b, items[high] = a;
            }
            __syncthreads();
        }
    }
    FOR_ITEMS(i, TILE) {
        long long row = first_run + (i >> bits), run = per_row.split(row), rank = i & (width - 1);
        if (row >= runs.rows || rank >= runs.length(run)) continue;
        if (per_row.value == 1) indices[row * runs.kept + rank] = (int)items[i];
        else to[runs.start(row, run) + rank] = items[i];
    }
}

// The first number from `low` up that fails `holds`, or else `high`.
template <class T, class Test>
DEVICE T partition_point(T low, T high, Test holds) {
    while (low < high) {
        T middle = (low + high) / 2;
        if (holds(middle)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// A block writes one of the `tiles` that two runs merge into. A row has `pairs` of runs. If that is one, it writes
// `indices` and not `to`.
KERNEL merge_runs(const Item* from, Item* to, int* indices, Runs runs, Divisor pairs, Divisor tiles) {
    __shared__ Item items[TILE];
    __shared__ long long taken[2];
    Runs merged = runs;
    merged.width *= 2;
    long long row = blockIdx.x, begin = tiles.split(row) * TILE, pair = pairs.split(row);
    long long end = min(begin + TILE, merged.length(pair));
    if (begin >= end) return;

    // How many of the items before each end of the tile come from the first run.
    const Item *a = from + runs.start(row, 2 * pair), *b = from + runs.start(row, 2 * pair + 1);
    if (threadIdx.x < 2) {
        long long before = threadIdx.x == 0 ? begin : end;
        long long least = max(0ll, before - runs.length(2 * pair + 1)), most = min(before, runs.length(2 * pair));
        taken[threadIdx.x] = partition_point(least, most, [&](long long i) { return a[i] < b[before - 1 - i]; });
    }
    __syncthreads();
    int count = end - begin, of_a = taken[1] - taken[0];
    FOR_ITEMS(i, count) items[i] = i < of_a ? a[taken[0] + i] : b[begin - taken[0] + i - of_a];
    __syncthreads();

    // An item's rank is its place in its own run, plus the lesser items of the other.
    FOR_ITEMS(i, count) {
        Item item = items[i];
        auto is_less = [&](int j) { return items[j] < item; };
        int found = partition_point(i < of_a ? of_a : 0, i < of_a ? count : of_a, is_less);
        long long rank = begin + i + found - of_a;
        if (pairs.value == 1) indices[row * runs.kept + rank] = (int)item;
        else to[merged.start(row, pair) + rank] = item;
    }
}
