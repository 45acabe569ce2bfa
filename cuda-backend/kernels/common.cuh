// What the built-in kernels share. It comes after the prelude, and users' kernels do not see it.

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
// Unrolled, since an array that is indexed at run time would move to local memory.
#define UNROLLED(j, count) _Pragma("unroll") for (int j = 0; j < (count); j++)

enum { BLOCK_THREADS = 256 };

// Division as a multiplication, exact for every numerator that is not negative. See `divisor.rs`.
struct Divisor {
    long long value;
    unsigned long long multiplier;
    long long shift;

    DEVICE long long divide(long long n) const { return __umul64hi(2ull * n, multiplier) >> (int)shift; }

    // Returns the remainder, and leaves the quotient in `n`.
    DEVICE long long split(long long& n) const {
        long long quotient = divide(n), remainder = n - quotient * value;
        n = quotient;
        return remainder;
    }

    // The same below 2³¹, where the multiplier's upper half, rounded up, is exact too.
    DEVICE unsigned split(unsigned& n) const {
        unsigned quotient = __umulhi(2 * n, (unsigned)(multiplier >> 32) + ((unsigned)multiplier != 0)) >> (int)shift;
        unsigned remainder = n - quotient * (unsigned)value;
        n = quotient;
        return remainder;
    }
};

// A pack is the neighbouring elements that one thread handles: one of any dtype, or eight that are 16-byte aligned.
// `fetch` and `widen` are the two halves of `read`. Between them, 16-bit values take half the registers.
struct Single {
    static const int WIDTH = 1;
    typedef float Bits;
    static DEVICE Bits fetch(Array a, long long i) { return load(a, i); }
    static DEVICE void widen(Bits bits, float (&values)[1]) { values[0] = bits; }
    static DEVICE void read(Array a, long long i, float (&values)[1]) { values[0] = load(a, i); }
    static DEVICE void write(Array a, long long i, const float (&values)[1]) { store(a, i, values[0]); }
};

// The dtype is a constant here, so that no branch comes between loads that should be in flight together.
template <int DTYPE>
struct Eight {
    static const int WIDTH = 8, WORDS = DTYPE == F32 ? 2 : 1;
    struct Bits {
        uint4 words[WORDS];
    };
    static DEVICE Bits fetch(Array a, long long i) { return *(const Bits*)((const char*)a.data + i * 2 * WORDS); }
    static DEVICE void widen(Bits bits, float (&values)[8]) { load8(Array{&bits, DTYPE}, 0, values); }
    static DEVICE void read(Array a, long long i, float (&values)[8]) { load8(Array{a.data, DTYPE}, i, values); }
    static DEVICE void write(Array a, long long i, const float (&values)[8]) {
        store8(Array{a.data, DTYPE}, i, values);
    }
};

// From Hopper on, a variant's blocks start while the kernel before still runs, which hides the launch. They wait here for
// that kernel and its writes, and then let the next kernel's blocks start.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A file's variants together take seconds to compile, and a program uses few. So each is a module of its own, in which
// `ONLY_VARIANT` names it and the others are empty.
constexpr bool are_equal(const char* a, const char* b) { return *a == *b && (*a == 0 || are_equal(a + 1, b + 1)); }
#ifdef ONLY_VARIANT
#define IS_WANTED(name) are_equal(#name, ONLY_VARIANT)
#else
#define IS_WANTED(name) true
#endif
#define VARIANT(name, parameters, call) name parameters { if constexpr (IS_WANTED(name)) await_earlier_kernels(), call; }

// Heads the body of a variant that serves every dtype, and is launched as `NAME_any`.
#define ANY_KERNEL(name, parameters, arguments)            \
    DEVICE void name parameters;                           \
    KERNEL VARIANT(name##_any, parameters, name arguments) \
    DEVICE void name parameters

// Heads a function body that uses the type `Pack`, and makes one kernel of it for each kind of pack. See `pack.rs`.
#define PACKED_KERNEL(name, parameters, arguments) BOUNDED_KERNEL(, name, parameters, arguments)

// The same with `__launch_bounds__`, for a kernel whose blocks must fit a multiprocessor.
#define BOUNDED_KERNEL(bounds, name, parameters, arguments)                     \
    template <class Pack>                                                       \
    DEVICE void name parameters;                                                \
    KERNEL bounds VARIANT(name##_single, parameters, name<Single> arguments)    \
    KERNEL bounds VARIANT(name##_f32, parameters, name<Eight<F32>> arguments)   \
    KERNEL bounds VARIANT(name##_bf16, parameters, name<Eight<BF16>> arguments) \
    KERNEL bounds VARIANT(name##_f16, parameters, name<Eight<F16>> arguments)   \
    template <class Pack>                                                       \
    DEVICE void name parameters

#define EACH(j) UNROLLED(j, Pack::WIDTH)

// How threads share the columns of `[outer, rows, packs]`. See `tiling.rs`.
struct Tiling {
    long long outer, rows, packs, lane_bits, depth_bits;
    Divisor tiles;
};

// One thread's share of a tiling: every `step`th row of one column of packs.
struct Column {
    long long outer, pack, first_row, step;
    int slot;
    bool exists;

    DEVICE Column(const Tiling& tiling) {
        int lane_bits = tiling.lane_bits, depth_bits = tiling.depth_bits;
        slot = threadIdx.x >> lane_bits & ((1 << depth_bits) - 1);
        outer = thread_index() >> (lane_bits + depth_bits);
        pack = (tiling.tiles.split(outer) << lane_bits) + (threadIdx.x & ((1 << lane_bits) - 1));
        first_row = ((long long)blockIdx.y << depth_bits) + slot;
        step = (long long)gridDim.y << depth_bits;
        exists = outer < tiling.outer && pack < tiling.packs;
    }
};

// Its blocks on a multiprocessor, and the packs that each thread has in flight.
enum { WAVE_BLOCKS = 2, WAVE_FLIGHT = 8 };
// For a kernel on `Tiling::wave`, all of whose blocks run at once.
#define WAVE_KERNEL(name, parameters, arguments) \
    BOUNDED_KERNEL(__launch_bounds__(BLOCK_THREADS, WAVE_BLOCKS), name, parameters, arguments)

// The kernel before has left the last rows in the L2 cache, as a rule. One that goes `UPWARDS` starts with those, and
// leaves the first rows there for the next.
enum Direction { DOWNWARDS, UPWARDS };

// Calls `visit(row, index, values)` for each of a thread's rows, with `values[n]` read from `arrays[n]`.
template <class Pack, Direction DIRECTION, int N, class Visit>
DEVICE void walk_column(const Tiling& tiling, const Column& column, const Array (&arrays)[N], Visit visit) {
    typedef typename Pack::Bits Bits;
    constexpr int PACKS = sizeof(Bits) > 16 ? WAVE_FLIGHT / 2 : WAVE_FLIGHT, IN_FLIGHT = (PACKS + N - 1) / N;
    if (!column.exists) return;
    long long row = DIRECTION ? tiling.rows - 1 - column.first_row : column.first_row;
    long long step = DIRECTION ? -column.step : column.step, jump = step * tiling.packs * Pack::WIDTH;
    long long i = ((column.outer * tiling.rows + row) * tiling.packs + column.pack) * Pack::WIDTH;
    auto has = [&](int k) { return (unsigned long long)(row + k * step) < tiling.rows; };
    auto batch = [&](auto is_inside) {
        Bits bits[IN_FLIGHT][N] = {};
        UNROLLED(k, IN_FLIGHT) UNROLLED(n, N) if (is_inside(k)) bits[k][n] = Pack::fetch(arrays[n], i + k * jump);
        UNROLLED(k, IN_FLIGHT) {
            float values[N][Pack::WIDTH];
            UNROLLED(n, N) Pack::widen(bits[k][n], values[n]);
            if (is_inside(k)) visit(row + k * step, i + k * jump, values);
        }
    };
#pragma unroll 1
    for (; has(IN_FLIGHT - 1); row += IN_FLIGHT * step, i += IN_FLIGHT * jump) batch([](int) { return true; });
    if (has(0)) batch([&](int k) { return k + 1 < IN_FLIGHT && has(k); });
}

// Adds up, in a fixed order, the values of the threads that share a column. Slot 0 gets the result.
// Every thread of the block must call it.
template <class T, int WIDTH>
DEVICE void add_across_slots(const Tiling& tiling, const Column& column, T (&values)[WIDTH]) {
    __shared__ T cells[WIDTH][BLOCK_THREADS];
    for (int half = (1 << (int)tiling.depth_bits) / 2; half > 0; half /= 2) {
        // A slot writes once and then retires, so one barrier a round is enough.
        if (column.slot >= half && column.slot < 2 * half) UNROLLED(j, WIDTH) cells[j][threadIdx.x] = values[j];
        __syncthreads();
        int partner = threadIdx.x + (half << (int)tiling.lane_bits);
        if (column.slot < half) UNROLLED(j, WIDTH) values[j] = values[j] + cells[j][partner];
    }
}
