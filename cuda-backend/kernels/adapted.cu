// `a · b + scale * low · small + bias + addend` in 16 bits on Hopper: a layer and its low-rank adapter, with one pass over
// the result.
//
// A block stays on its multiprocessor. One thread keeps the copy engine filling a ring of stages, and two warpgroups take
// turns at tiles of 128 × 192, so one multiplies while the other writes its last tile and starts its next. The two blocks
// of a cluster have the same columns, and each fetches half of `b` for both.

using namespace factors;

// `Terms` in adapted.rs. The addend has no rows if there is none, and the bias may be null.
struct Terms {
    Matrix target, addend, low;
    Small small;
    const unsigned* bias;
    float scale;
    // The depth of `a · b`, in stages.
    int steps;
};

#ifdef HAS_WGMMA
using namespace copy_engine;
using namespace warpgroup;

enum { ROWS = 128, COLUMNS = 192, STAGES = 4, CLUSTER = 2, MAX_SLICES = 4 };

struct Shared {
    struct Stage {
        unsigned char a[ROWS][ROW_BYTES], b[COLUMNS][ROW_BYTES];
    } stages[STAGES];
    // Each warpgroup has its own, since one that waits two turns of the ring ahead would mistake the phase.
    Barrier filled[2][STAGES];
    Barrier emptied[STAGES];
    // For each 16 of the rank and each warpgroup, its columns of `small`, as `wgmma`'s unswizzled matrices of 8 × 8. A
    // launch has room for only as many slices as it needs.
    alignas(128) unsigned slices[MAX_SLICES][2][2 * COLUMNS / 8][32];
};

// The tiles of this block. Clusters that run together share their rows, and the last rows come first.
struct Tiles {
    int across, count;

    DEVICE Tiles(const Matrix& target) {
        across = (target.width + COLUMNS - 1) / COLUMNS;
        count = (target.rows + CLUSTER * ROWS - 1) / (CLUSTER * ROWS) * across;
    }

    DEVICE bool find(int turn, int& row, int& column) const {
        int tile = count - 1 - (int)(blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER));
        row = (tile / across * CLUSTER + blockIdx.x % CLUSTER) * ROWS, column = tile % across * COLUMNS;
        return tile >= 0;
    }
};

template <int TRANSPOSED>
DEVICE void fetch_tiles(Shared& shared, const TensorMap& a, const TensorMap& b, const Terms& terms) {
    Tiles tiles(terms.target);
    int stage = 0, parity = 1, line = blockIdx.x % CLUSTER * (TRANSPOSED ? SIDE : COLUMNS) / CLUSTER;
    for (int turn = 0, row, column; tiles.find(turn, row, column); turn++) {
        for (int depth = 0; depth < terms.steps * SIDE; depth += SIDE) {
            Shared::Stage& to = shared.stages[stage];
            Barrier& filled = shared.filled[turn % 2][stage];
            shared.emptied[stage].await(parity);
            filled.arrive_and_announce(sizeof(to));
            copy_box(to.a, a, row, depth, filled);
            if constexpr (TRANSPOSED) {
                UNROLLED(t, COLUMNS / SIDE) copy_box_to_both(to.b[t * SIDE + line], b, depth + line, column + t * SIDE, filled);
            } else {
                copy_box_to_both(to.b[line], b, column + line, depth, filled);
            }
            if (++stage == STAGES) stage = 0, parity ^= 1;
        }
    }
}

// Word `j` of a quad's thread `i` changes places with word `i` of its thread `j`. That takes a thread from eight
// neighbouring columns, as memory wants them, to a pair of each eight, as the tensor cores do, and back.
DEVICE void transpose_in_quad(unsigned (&words)[4]) {
    UNROLLED(round, 2) UNROLLED(i, 2) {
        int distance = 1 << round, low = i << (1 - round), high = low + distance;
        bool is_high = lane() & distance;
        unsigned word = __shfl_xor_sync(0xffffffffu, is_high ? words[low] : words[high], distance);
        words[low] = is_high ? word : words[low], words[high] = is_high ? words[high] : word;
    }
}

// One warpgroup's work on a tile.
template <int DTYPE>
struct TileSums {
    int first_row, first_column;
    // Of the upper and the lower 64 rows.
    float sums[2][COLUMNS / 2];

    // Calls `visit(row, column, n, own)` for each eight neighbouring columns of a thread. They are the `n`th, and once
    // transposed their word `j` has the sums `own[4 * j]` and `own[4 * j + 1]`. A loop this long would not be unrolled.
    template <int N = 0, class Visit>
    DEVICE void each_eight(Visit visit) {
        const int CHUNKS = COLUMNS / CHUNK, part = N / CHUNKS / 2, half = N / CHUNKS % 2, chunk = N % CHUNKS;
        int row = first_row + part * SIDE + first_row_of_warp() + 8 * half + quad();
        visit(row, first_column + chunk * CHUNK + 8 * place_in_quad(), N, sums[part] + 16 * chunk + 2 * half);
        if constexpr (N + 1 < 4 * CHUNKS) each_eight<N + 1>(visit);
    }

    DEVICE void start_from(const Matrix& addend) {
        uint4 eights[4 * COLUMNS / CHUNK];
        each_eight([&](int row, int column, int n, float*) { eights[n] = addend.stream(row, column); });
        each_eight([&](int, int, int n, float* own) {
            unsigned words[4] = {eights[n].x, eights[n].y, eights[n].z, eights[n].w};
            transpose_in_quad(words);
            UNROLLED(j, 4) detail::unpack_pair(DTYPE, words[j], own[4 * j], own[4 * j + 1]);
        });
    }

    DEVICE void add_bias(const unsigned* pairs, int width) {
        UNROLLED(j, COLUMNS / 8) {
            int column = first_column + column_of(4 * j);
            float pair[2];
            detail::unpack_pair(DTYPE, column < width ? pairs[column / 2] : 0, pair[0], pair[1]);
            UNROLLED(part, 2) UNROLLED(i, 4) sums[part][4 * j + i] += pair[i % 2];
        }
    }

    // By 1 too: after a branch around it, ptxas makes each `wgmma` wait for the one before.
    DEVICE void scale(float factor) {
        UNROLLED(part, 2) UNROLLED(i, COLUMNS / 2) sums[part][i] *= factor;
    }

    DEVICE void read_low(unsigned (&left)[2][4], const Matrix& low, int slice) const {
        UNROLLED(part, 2) low.read_square(left[part], first_row + part * SIDE + first_row_of_warp(), slice * SQUARE);
    }

    DEVICE void add_slice(const unsigned (&left)[2][4], const void* slice) {
        const unsigned long long NEXT_IN_DEPTH = 128 / 16, NEXT_COLUMNS = 2 * NEXT_IN_DEPTH;
        unsigned long long b = NEXT_COLUMNS << 32 | NEXT_IN_DEPTH << 16 | (address_of(slice) & 0x3ffff) / 16;
        UNROLLED(part, 2) pin(sums[part]);
        begin_product();
        UNROLLED(part, 2) {
            auto& d = sums[part];
            const unsigned* a = left[part];
            ADD_PRODUCT(192, "{" FIRST_96 "}, {%96, %97, %98, %99}, %100, 1, 1, 1, 0",
                        : SUMS_96 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory")
        }
        end_product();
        finish<0>(sums[0], sums[1]);
    }

    DEVICE void write(const Matrix& target) {
        each_eight([&](int row, int column, int, float* own) {
            unsigned words[4];
            UNROLLED(j, 4) words[j] = detail::pack_pair(DTYPE, own[4 * j], own[4 * j + 1]);
            transpose_in_quad(words);
            if (target.has(row, column)) *(uint4*)target.at(row, column) = make_uint4(words[0], words[1], words[2], words[3]);
        });
    }
};

// Fills a warpgroup's slices, with the depth in the order that `read_square` gives it.
template <int DTYPE>
DEVICE void stage_slices(Shared& shared, int group, const Small& small, int first_column) {
    const int MATRICES = 2 * COLUMNS / 8 / 4;
    auto sync_warpgroup = [&] { asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory"); };
    int first = threadIdx.x % THREADS / 32 * MATRICES;
    sync_warpgroup();
    for (int slice = 0; slice * SQUARE < small.depth; slice++) {
        unsigned pairs[MATRICES];
        small.read_pairs<DTYPE>(pairs, [&](int i) {
            return make_int2(slice * SQUARE + 4 * place_in_quad() + i % 2 * 2, first_column + (first / 2 + i / 2) * 8 + quad());
        });
        UNROLLED(i, MATRICES) shared.slices[slice][group][first + i][lane()] = pairs[i];
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    sync_warpgroup();
}

template <int DTYPE, int TRANSPOSED>
DEVICE void multiply_tiles(Shared& shared, int group, const Terms& terms) {
    // Each warp tells both blocks of the cluster.
    auto release = [&](int stage) { if (lane() < CLUSTER) shared.emptied[stage].arrive_in(lane()); };
    Tiles tiles(terms.target);
    int staged_column = -1;
    unsigned parities = 0;
    for (int turn = group, row, column; tiles.find(turn, row, column); turn += 2) {
        TileSums<DTYPE> tile{row, column};
        unsigned left[2][4];
        tile.read_low(left, terms.low, 0);
        if (staged_column != column) stage_slices<DTYPE>(shared, group, terms.small, column);
        staged_column = column;
        if (terms.addend.rows > 0) tile.start_from(terms.addend);
        if (terms.bias) tile.add_bias(terms.bias, terms.target.width);
        // The tensor cores cannot scale a term, so the sums are divided by the scale while they take the adapter's.
        tile.scale(1.0f / terms.scale);
#pragma unroll 1
        for (int slice = 0; slice * SQUARE < terms.low.width; slice++) {
            if (slice > 0) tile.read_low(left, terms.low, slice);
            tile.add_slice(left, shared.slices[slice][group]);
        }
        tile.scale(terms.scale);

        int stage = turn % STAGES * terms.steps % STAGES, before;
        UNROLLED(part, 2) pin(tile.sums[part]);
#pragma unroll 1
        for (int step = 0; step < terms.steps; step++) {
            shared.filled[group][stage].await(parities >> stage & 1);
            parities ^= 1 << stage;
            unsigned long long a = describe_tile(address_of(shared.stages[stage].a)), b = a + ROWS * ROW_BYTES / 16;
            begin_product();
            UNROLLED(k, SIDE / 16) UNROLLED(part, 2) {
                int a_bytes = part * TILE_BYTES + 32 * k, b_bytes = 16 * k * (TRANSPOSED ? ROW_BYTES : 2);
                multiply_async<DTYPE, TRANSPOSED>(tile.sums[part], a + a_bytes / 16, b + b_bytes / 16);
            }
            end_product();
            finish<1>();
            if (step > 0) release(before);
            before = stage, stage = (stage + 1) % STAGES;
        }
        finish<0>(tile.sums[0], tile.sums[1]);
        release(before);
        tile.write(terms.target);
    }
}

// TRANSPOSED: the rows of `b` in memory run along the result's columns.
template <int DTYPE, int TRANSPOSED>
DEVICE void multiply_adapted(const TensorMap& a, const TensorMap& b, const Terms& terms) {
    extern __shared__ __align__(1024) unsigned char bytes[];
    Shared& shared = *(Shared*)bytes;
    if (threadIdx.x == 0) {
        UNROLLED(s, STAGES) shared.filled[0][s].start(1), shared.filled[1][s].start(1), shared.emptied[s].start(4 * CLUSTER);
        publish_barriers(), prefetch(a), prefetch(b);
    }
    sync_cluster();
    // The fetching warpgroup gives its registers to the others. No block ends while the other may signal its barriers.
    int group = __shfl_sync(0xffffffffu, threadIdx.x / THREADS, 0);
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 2 * THREADS) fetch_tiles<TRANSPOSED>(shared, a, b, terms);
        __syncwarp();
        sync_cluster();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        multiply_tiles<DTYPE, TRANSPOSED>(shared, group, terms);
        sync_cluster();
    }
}

#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)

#else

template <int DTYPE, int TRANSPOSED>
DEVICE void multiply_adapted(const TensorMap&, const TensorMap&, const Terms&) { __trap(); }

#define IN_CLUSTERS

#endif

#define ADAPTED(name, DTYPE, TRANSPOSED)                                                                             \
    KERNEL IN_CLUSTERS __launch_bounds__(384, 1) VARIANT(                                                            \
        name,                                                                                                        \
        (const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ Terms terms), \
        (multiply_adapted<DTYPE, TRANSPOSED>(a, b, terms)))

ADAPTED(adapted_bf16, BF16, 0)
ADAPTED(adapted_transposed_bf16, BF16, 1)
ADAPTED(adapted_f16, F16, 0)
ADAPTED(adapted_transposed_f16, F16, 1)
