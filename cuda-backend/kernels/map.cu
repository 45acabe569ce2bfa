// What the kernel of a chain of elementwise ops is made of. `chain_code.rs` writes the kernel itself.

// The functions that formulas call. They hide CUDA's own, which would take `double` too.
namespace formulas {

template <class T>
DEVICE T select(bool condition, T then, T otherwise) { return condition ? then : otherwise; }
DEVICE int truth(bool condition) { return condition; }

DEVICE bool is_nan(float x) { return x != x; }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float exp(float x) { return expf(x); }
DEVICE float exp_m1(float x) { return expm1f(x); }
DEVICE float ln(float x) { return logf(x); }
DEVICE float ln_1p(float x) { return log1pf(x); }
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float tanh(float x) { return tanhf(x); }
// Eight copies of these would take longer to compile than all the rest.
static __device__ __noinline__ float sin(float x) { return sinf(x); }
static __device__ __noinline__ float cos(float x) { return cosf(x); }
static __device__ __noinline__ float general_pow(float x, float exponent) { return powf(x, exponent); }
DEVICE float pow(float x, float exponent) {
    return exponent == 1.0f ? x : exponent == 2.0f ? x * x : general_pow(x, exponent);
}
DEVICE float floor(float x) { return floorf(x); }
DEVICE float round_ties_even(float x) { return rintf(x); }
DEVICE float relu(float x) { return x < 0.0f ? 0.0f : x; }
DEVICE float sign(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x; }
DEVICE float sixth(float x) { return x * (1.0f / 6.0f); }
DEVICE float hardsigmoid(float x) { return x <= -3.0f ? 0.0f : x >= 3.0f ? 1.0f : sixth(x + 3.0f); }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// An activation in 16 bits has about 40 instructions an element before it outlasts its memory traffic. So these use the
// hardware's exponential and reciprocal, which are good to 2 units in the last place, and no library function.
const float LOG2_E = 1.44269504f, NORMAL_PEAK = 0.398942280f, GELU_CUBIC = 0.044715f;

DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_sigmoid(float x) { return quick_reciprocal(1.0f + quick_exp2(-LOG2_E * x)); }
DEVICE float bell(float x) { return quick_exp2(-0.5f * LOG2_E * x * x); }
DEVICE float normal_density(float x) { return NORMAL_PEAK * bell(x); }

// The tail beyond `|x|` is the bell curve times a polynomial in `r`, fitted to a relative error of 5e-8 up to 13.
DEVICE float normal_cdf(float x) {
    const float terms[] = {0.0268928452f, -0.158605592f, 0.308368896f,  -0.220161286f, 0.211995411f,
                           0.0284104305f, 0.104951049f,  0.098339758f, 0.0998084647f};
    float r = quick_reciprocal(fmaf(0.25f, fabsf(x), 1.0f)), sum = terms[0];
    UNROLLED(k, 8) sum = fmaf(sum, r, terms[k + 1]);
    float tail = sum * r * bell(x);
    return x < 0.0f ? tail : 1.0f - tail;
}

DEVICE float gelu_gate(float x) { return quick_sigmoid(x * fmaf(4 * NORMAL_PEAK * GELU_CUBIC, x * x, 4 * NORMAL_PEAK)); }
DEVICE float gelu_gate_rate(float x) { return fmaf(12 * NORMAL_PEAK * GELU_CUBIC, x * x, 4 * NORMAL_PEAK); }
DEVICE float gated_slope(float x, float gate, float rate) { return fmaf(x * gate * (1.0f - gate), rate, gate); }

template <class T>
DEVICE bool is_rounded_up(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0); }
static __device__ __noinline__ float rest_of(float a, float b) { return fmodf(a, b); }
DEVICE float floor_remainder(float a, float b) {
    float rest = rest_of(a, b);
    return is_rounded_up(rest, b) ? rest + b : rest;
}
DEVICE float floor_quotient(float a, float b) {
    float rest = rest_of(a, b);
    return b == 0.0f ? a / b : rintf((a - rest) / b) - truth(is_rounded_up(rest, b));
}

// Unsigned arithmetic wraps around.
DEVICE int wrapping_abs(int x) { return x < 0 ? 0u - x : x; }
DEVICE int wrapping_add(int a, int b) { return (unsigned)a + b; }
DEVICE int wrapping_sub(int a, int b) { return (unsigned)a - b; }
DEVICE int wrapping_mul(int a, int b) { return (unsigned)a * b; }
DEVICE int quotient(int a, int b) { return b == 0 ? 0 : b == -1 ? 0u - a : a / b; }
DEVICE int exact_floor_quotient(int a, int b) {
    return quotient(a, b) - truth(b != 0 && b != -1 && is_rounded_up(a % b, b));
}
DEVICE int exact_floor_remainder(int a, int b) { return wrapping_sub(a, wrapping_mul(exact_floor_quotient(a, b), b)); }

}  // namespace formulas

// A cell holds one element of any dtype in 32 bits. A bf16 lies in the upper half, where it reads as a float.
typedef unsigned Cell;

template <int DTYPE>
DEVICE float widen(Cell cell) {
    if (DTYPE == F16) return detail::from_f16((unsigned short)cell);
    return DTYPE == F32 || DTYPE == BF16 ? __uint_as_float(cell) : (float)(int)cell;
}

template <int DTYPE>
DEVICE Cell narrow(float x) {
    if (DTYPE == BF16) return detail::pack_bf16(0.0f, x);
    if (DTYPE == F16) return detail::to_f16(x);
    if (DTYPE == U8) return min(__float2uint_rz(x), 255u);
    return DTYPE == I32 ? __float2int_rz(x) : __float_as_uint(x);
}

// As `is_drawn` in the device crate.
DEVICE Cell is_drawn(unsigned long long seed, unsigned long long position, float probability) {
    return (unsigned)(random_bits(seed, position) >> 40) * (1.0f / 16777216.0f) < probability;
}

// The outputs come first among the arrays. One that stands for positions has its first position as its address.
template <class Index, int ARRAYS, int SETTINGS>
struct Job {
    Walk<Index, ARRAYS> walk;  // Its innermost axis counts threads.
    long long run;             // The elements along that axis.
    long long gap;             // Between one thread's elements. They are neighbours only where the outputs are packed.
    long long packed;          // Bit `k` says that array `k` can be reached eight elements at a time.
    unsigned long long addresses[ARRAYS], settings[SETTINGS + 1];

    DEVICE float setting(int index) const { return __uint_as_float((unsigned)settings[index]); }
};

// Where one thread's elements lie in one array.
template <class Index>
struct Place {
    unsigned long long address;
    Index first, step;
    int count;
    bool is_packed;

    DEVICE unsigned long long position(int j) const { return address + first + (unsigned long long)j * step; }
};

// One thread's share of a job: up to eight elements along the innermost axis.
template <class Index, int ARRAYS>
struct Share {
    Index offsets[ARRAYS] = {}, first;
    int count = 8;

    template <class Job>
    DEVICE Share(const Job& job) {
        Index gap = job.gap, run = job.run;
        first = job.walk.locate(thread_index(), offsets) * (gap == 1 ? 8 : 1);
        while (first + (count - 1) * gap >= run) count--;
    }

    template <class Job>
    DEVICE Place<Index> in(const Job& job, int k) const {
        Index stride = job.walk.strides[0][k];
        bool is_packed = ((unsigned)job.packed >> k & 1) && count == 8;
        return {job.addresses[k], offsets[k] + first * stride, (Index)job.gap * stride, count, is_packed};
    }
};

// Eight elements as they lie in memory. Cells are cut from them only later, so that all arrays' loads are in flight at once.
template <int DTYPE, class Element>
struct alignas(8) Run {
    static const int BITS = 8 * sizeof(Element), IN_A_WORD = 32 / BITS, WORDS = 8 / IN_A_WORD;
    unsigned words[WORDS] = {};

    DEVICE Cell get(int j) const {
        unsigned word = words[j / IN_A_WORD];
        if (DTYPE == BF16) return j % 2 ? word & 0xffff0000u : word << 16;
        return (Element)(word >> j % IN_A_WORD * BITS);
    }

    // Each element is set once, in order.
    DEVICE void set(int j, Cell cell) {
        unsigned& word = words[j / IN_A_WORD];
        if (DTYPE == BF16) word = j % 2 ? __byte_perm(word, cell, 0x7632) : cell;
        else word |= cell << j % IN_A_WORD * BITS;
    }

    template <class Index>
    DEVICE void read(Place<Index> place) {
        const Element* from = (const Element*)place.address + place.first;
        if (place.is_packed) {
            if constexpr (WORDS == 2) {
                uint2 pair = *(const uint2*)from;
                words[0] = pair.x, words[1] = pair.y;
            } else UNROLLED(k, WORDS / 4) {
                uint4 four = ((const uint4*)from)[k];
                words[4 * k] = four.x, words[4 * k + 1] = four.y, words[4 * k + 2] = four.z, words[4 * k + 3] = four.w;
            }
        } else if (place.step == 0) {
            unsigned repeated = *from * (0xffffffffu / (Element)~0u);
            UNROLLED(k, WORDS) words[k] = repeated;
        } else {
            UNROLLED(j, 8) words[j / IN_A_WORD] |= (j < place.count ? (unsigned)from[j * place.step] : 0u) << j % IN_A_WORD * BITS;
        }
    }

    template <class Index>
    DEVICE void write(Place<Index> place) const {
        Element* to = (Element*)place.address + place.first;
        if (!place.is_packed) {
            UNROLLED(j, 8) if (j < place.count) to[j * place.step] = (Element)(words[j / IN_A_WORD] >> j % IN_A_WORD * BITS);
        } else if constexpr (WORDS == 2) {
            *(uint2*)to = make_uint2(words[0], words[1]);
        } else UNROLLED(k, WORDS / 4) {
            ((uint4*)to)[k] = make_uint4(words[4 * k], words[4 * k + 1], words[4 * k + 2], words[4 * k + 3]);
        }
    }
};
