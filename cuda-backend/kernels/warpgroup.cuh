// The tensor cores, on tiles of 64 × 64 16-bit floats. A warpgroup is four warps that multiply together, and each holds
// 16 rows of the result. The layouts are those that the PTX manual gives for `wgmma`, which are `mma`'s too.

#if __CUDA_ARCH__ >= 800
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(NO_WGMMA)
#define HAS_WGMMA
#endif
namespace warpgroup {

enum { THREADS = 128, SIDE = 64, ROW_BYTES = 2 * SIDE, TILE_BYTES = SIDE * ROW_BYTES };

// A thread's part of a tile: elements `row_of(i)`, `column_of(i)`. `Factors` has the same, rounded and in pairs.
typedef float Sums[32];
typedef unsigned Factors[16];

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int first_row_of_warp() { return threadIdx.x % THREADS / 32 * 16; }
// Which of a thread's two rows.
constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE int row_of(int i) { return first_row_of_warp() + lane() / 4 + 8 * half_of(i); }
DEVICE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// Over the four threads that share a row.
DEVICE float row_sum(float value) {
    value += __shfl_xor_sync(0xffffffffu, value, 1);
    return value + __shfl_xor_sync(0xffffffffu, value, 2);
}

DEVICE float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, 1));
    return fmaxf(value, __shfl_xor_sync(0xffffffffu, value, 2));
}

// In global memory. What lies past `count` rows or `width` elements, a multiple of 8, reads as zeros and is not written.
struct Rows {
    char* data;
    unsigned pitch;
    int count, width;
};

// 16 bytes, or zeros unless it `exists`.
DEVICE void copy_chunk(unsigned to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Afterwards the block and the tensor cores see all but the last `PENDING` groups of copies.
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#ifdef HAS_WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// Four matrices of 8 × 8, whose rows the lanes point to.
template <bool TRANSPOSES>
DEVICE void load_matrices(unsigned* f, unsigned row) {
#define LDMATRIX(how)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(row) : "memory")
    if constexpr (TRANSPOSES) LDMATRIX(".trans");
    else LDMATRIX("");
}

// In shared memory, at a multiple of 1,024 bytes. A row's eight chunks are shuffled by its number, against conflicts.
struct Tile {
    unsigned address;

    DEVICE Tile operator+(int tiles) const { return {address + tiles * TILE_BYTES}; }
    DEVICE unsigned chunk(int row, int chunk) const { return address + row * ROW_BYTES + ((chunk ^ (row & 7)) << 4); }

    // Starts to copy the rows from `first` on, to so many tiles side by side.
    template <int TILES>
    DEVICE void fill(const Rows& rows, int first) const {
        int row = threadIdx.x % THREADS / 8, column = threadIdx.x % 8;
        unsigned to = chunk(row, column), from = (first + row) * rows.pitch + 16 * column;
        UNROLLED(t, TILES) UNROLLED(k, 8 * SIDE / THREADS) {
            int below = k * THREADS / 8;
            bool exists = below < rows.count - first - row && t * SIDE + 8 * column < rows.width;
            copy_chunk(to + t * TILE_BYTES + below * ROW_BYTES, rows.data + (from + below * rows.pitch) + t * ROW_BYTES, exists);
        }
    }

    // Where this lane points for a square of 16 × 16, to take its quarters down first or across first.
    DEVICE unsigned down(int row, int column) const { return chunk(row + lane() % 16, column / 8 + lane() / 16); }
    DEVICE unsigned across(int row, int column) const {
        return chunk(row + lane() / 16 * 8 + lane() % 8, column / 8 + lane() / 8 % 2);
    }

    template <bool TRANSPOSES = false>
    DEVICE void read(Factors& f) const {
        int own = first_row_of_warp();
        UNROLLED(k, 4) load_matrices<TRANSPOSES>(f + 4 * k, TRANSPOSES ? across(16 * k, own) : down(own, 16 * k));
    }

    // Writes `f` to the rows from `first` on, and their columns from `left` on. It passes through this tile, so that
    // each row leaves in one piece.
    DEVICE void pass_on(const Factors& f, const Rows& rows, int first, int left) const {
        UNROLLED(i, 16) {
            unsigned to = chunk(row_of(2 * i), i / 2) + lane() % 4 * 4;
            asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(f[i]) : "memory");
        }
        __syncwarp();
        UNROLLED(k, 4) {
            int row = first_row_of_warp() + 4 * k + lane() / 8, column = left + lane() % 8 * 8;
            uint4 bits = *(const uint4*)__cvta_shared_to_generic(chunk(row, lane() % 8));
            if (first + row < rows.count && column < rows.width) *(uint4*)(rows.data + ((first + row) * rows.pitch + 2 * column)) = bits;
        }
    }

    // For `wgmma`, from `bytes` in: the 128-byte swizzle, with 1,024 bytes from eight rows to the next eight.
    DEVICE unsigned long long descriptor(int bytes) const {
        return 0x40000040ull << 32 | ((address >> 4) + (0x400000u + (bytes >> 4)));
    }
};

// Adds the product of two squares of 16 × 16 to eight sums, within one warp.
template <int DTYPE>
DEVICE void multiply_squares(float* sums, const unsigned* a, const unsigned* b) {
#define MMA(type)                                                                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};"                                                                                          \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]))
    UNROLLED(half, 2) {
        float* d = sums + 4 * half;
        if constexpr (DTYPE == BF16) MMA("bf16");
        else MMA("f16");
    }
}

#ifdef HAS_WGMMA

// The sums as operands of `asm`.
#define SUMS_8(i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define FIRST_32                                                             \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_OF(type, operands, ...)                                                                            \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %32, 0;"                                                  \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type "{" FIRST_32 "}, " operands "; }" \
                 : SUMS_32(0) : __VA_ARGS__)
#define WGMMA(...)                                              \
    if constexpr (DTYPE == BF16) WGMMA_OF("bf16", __VA_ARGS__); \
    else WGMMA_OF("f16", __VA_ARGS__)

// A tile of any height for `multiply_async`. A transposed one is a `Tile` for each 64 columns.
DEVICE unsigned long long describe_tile(unsigned address) {
    const unsigned long long SWIZZLED = 1, EIGHT_ROWS = 8 * ROW_BYTES / 16, NEXT_COLUMNS = TILE_BYTES / 16;
    return SWIZZLED << 62 | EIGHT_ROWS << 32 | NEXT_COLUMNS << 16 | (address & 0x3ffff) / 16;
}

#define FIRST_64                                                                       \
    FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
    "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FIRST_96                                                                       \
    FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, " \
    "%78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_64 SUMS_32(0), SUMS_32(32)
#define SUMS_96 SUMS_64, SUMS_32(64)
#define ADD_PRODUCT(columns, operands, ...)                                                                         \
    if constexpr (DTYPE == BF16) {                                                                                  \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 " operands ";" __VA_ARGS__); \
    } else {                                                                                                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 " operands ";" __VA_ARGS__);   \
    }

// Starts adding the product of 64 rows and a depth of 16 to the sums of 64, 128 or 192 columns.
template <int DTYPE, int TRANSPOSED, int SUMS>
DEVICE void multiply_async(float (&d)[SUMS], unsigned long long a, unsigned long long b) {
#define FACTORS : "l"(a), "l"(b), "n"(TRANSPOSED) : "memory"
    if constexpr (SUMS == 32) ADD_PRODUCT(64, "{" FIRST_32 "}, %32, %33, 1, 1, 1, 0, %34", : SUMS_32(0) FACTORS)
    if constexpr (SUMS == 64) ADD_PRODUCT(128, "{" FIRST_64 "}, %64, %65, 1, 1, 1, 0, %66", : SUMS_64 FACTORS)
    if constexpr (SUMS == 96) ADD_PRODUCT(192, "{" FIRST_96 "}, %96, %97, 1, 1, 1, 0, %98", : SUMS_96 FACTORS)
}

// Keeps the compiler from moving a use of these registers past this point, which the tensor cores would not notice.
template <int COUNT>
DEVICE void pin(float (&d)[COUNT]) { UNROLLED(i, COUNT) asm volatile("" : "+f"(d[i])::"memory"); }
template <int TILES>
DEVICE void pin(Sums (&d)[TILES]) { UNROLLED(t, TILES) pin(d[t]); }
DEVICE void pin(Factors& f) { UNROLLED(i, 16) asm volatile("" : "+r"(f[i])::"memory"); }

DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts `d = a · bᵀ`, for rows of DEPTH elements.
template <int DTYPE, int DEPTH>
DEVICE void start_dots(Sums& d, Tile a, Tile b) {
    begin_product();
    UNROLLED(k, (DEPTH + 15) / 16) {
        int bytes = k / 4 * TILE_BYTES + k % 4 * 32;
        WGMMA("%33, %34, adds, 1, 1, 0, 0", "r"(k), "l"(a.descriptor(bytes)), "l"(b.descriptor(bytes)));
    }
    end_product();
}

// Starts `sums += a · b`.
template <int DTYPE, int TILES>
DEVICE void start_mix(Sums (&sums)[TILES], Factors& a, Tile b) {
    pin(sums), pin(a);
    begin_product();
    UNROLLED(t, TILES) UNROLLED(k, 4) {
        Sums& d = sums[t];
        WGMMA("{%33, %34, %35, %36}, %37, adds, 1, 1, 1", "r"(1), "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]),
              "r"(a[4 * k + 3]), "l"(b.descriptor(t * TILE_BYTES + 16 * ROW_BYTES * k)));
    }
    end_product();
}

// Waits for all but the last `PENDING` products, among them those into `d`.
template <int PENDING, class... Results>
DEVICE void finish(Results&... d) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(d), ...);
}

#else

// On other cards each warp multiplies by itself, and a product is done when it returns.

template <int DTYPE, int DEPTH>
DEVICE void start_dots(Sums& d, Tile a, Tile b) {
    UNROLLED(i, 32) d[i] = 0.0f;
    UNROLLED(k, (DEPTH + 15) / 16) {
        unsigned left[4], right[4];
        load_matrices<false>(left, (a + k / 4).down(first_row_of_warp(), k % 4 * 16));
        UNROLLED(j, 4) {
            load_matrices<false>(right, (b + k / 4).across(16 * j, k % 4 * 16));
            multiply_squares<DTYPE>(d + 8 * j, left, right);
        }
    }
}

template <int DTYPE, int TILES>
DEVICE void start_mix(Sums (&sums)[TILES], Factors& a, Tile b) {
    UNROLLED(t, TILES) UNROLLED(k, 4) UNROLLED(j, 4) {
        unsigned right[4];
        load_matrices<true>(right, (b + t).down(16 * k, 16 * j));
        multiply_squares<DTYPE>(sums[t] + 8 * j, a + 4 * k, right);
    }
}

template <int PENDING, class... Results>
DEVICE void finish(Results&...) {}

#endif

template <int DTYPE>
DEVICE void narrow(const Sums& d, Factors& f) {
    UNROLLED(i, 16) {
        if constexpr (DTYPE == BF16) f[i] = detail::pack_bf16(d[2 * i], d[2 * i + 1]);
        else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(f[i]) : "f"(d[2 * i + 1]), "f"(d[2 * i]));
    }
}

template <int DTYPE>
DEVICE float element(const Factors& f, int i) {
    float pair[2];
    detail::unpack_pair(DTYPE, f[i / 2], pair[0], pair[1]);
    return pair[i % 2];
}

}  // namespace warpgroup
#endif
