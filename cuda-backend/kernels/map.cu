// Elementwise ops over strided arrays. A thread handles one element, or eight along the innermost axis.

const int MAX_RANK = 6;

// In the order of `Opcode` in `map.rs`.
enum Opcode {
    FILL,
    COPY, COPY_BF16_BITS, AFFINE, RELU, EXP, LOG, SQRT, SIGMOID, TANH, CLAMP,
    ADD, SUB, MUL, DIV, ADD_RELU, LERP, RELU_BACKWARD, SIGMOID_BACKWARD, TANH_BACKWARD, CLAMP_BACKWARD, BCE, SMOOTH_L1,
    MUL_ADD, BCE_BACKWARD, SMOOTH_L1_BACKWARD,
};

// Axes run from the innermost out, and the innermost counts packs. Array 0 is the output. See `walk.rs`.
struct Walk {
    long long count, rank;
    long long packed;  // Bit `k` says that array `k` can be reached 16 bytes at a time.
    Divisor sizes[MAX_RANK];
    long long strides[MAX_RANK][4];
};

DEVICE float relu(float x) { return x < 0.0f ? 0.0f : x; }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float smooth_l1(float d, float beta) { return d < beta ? d * d / (2.0f * beta) : d - beta / 2.0f; }
DEVICE float sign(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x; }
DEVICE float smooth_l1_slope(float d, float beta) { return fabsf(d) < beta ? d / beta : sign(d); }

// Leaves the result in `x[0]`. `p` and `q` are the op's settings.
template <int ARITY, int WIDTH>
DEVICE void apply(int opcode, float p, float q, float (&x)[3][WIDTH]) {
#define OP(name, result)                                 \
    case name:                                           \
        UNROLLED(j, WIDTH) {                             \
            float a = x[0][j], b = x[1][j], c = x[2][j]; \
            (void)a, (void)b, (void)c;                   \
            x[0][j] = (result);                          \
        }                                                \
        break
    if (ARITY == 0) switch (opcode) { OP(FILL, p); }
    if (ARITY == 1) switch (opcode) {
        OP(AFFINE, a * p + q);
        OP(RELU, relu(a));
        OP(EXP, expf(a));
        OP(LOG, logf(a));
        OP(SQRT, sqrtf(a));
        OP(SIGMOID, sigmoid(a));
        OP(TANH, tanhf(a));
        OP(CLAMP, a < p ? p : a > q ? q : a);
    }
    if (ARITY == 2) switch (opcode) {
        OP(ADD, a + b);
        OP(SUB, a - b);
        OP(MUL, a * b * p);
        OP(DIV, a / b);
        OP(ADD_RELU, relu(a + b));
        OP(LERP, a + (b - a) * p);
        OP(RELU_BACKWARD, b > 0.0f ? a : 0.0f);
        OP(SIGMOID_BACKWARD, a * b * (1.0f - b));
        OP(TANH_BACKWARD, a * (1.0f - b * b));
        OP(CLAMP_BACKWARD, p <= b && b <= q ? a : 0.0f);
        OP(BCE, relu(a) - a * b + log1pf(expf(-fabsf(a))));
        OP(SMOOTH_L1, smooth_l1(fabsf(a - b), p));
    }
    if (ARITY == 3) switch (opcode) {
        OP(MUL_ADD, a * b + c);
        OP(BCE_BACKWARD, (sigmoid(a) - b) * c);
        OP(SMOOTH_L1_BACKWARD, smooth_l1_slope(a - b, p) * c);
    }
#undef OP
}

// Reading has two halves, so that every operand's load is in flight before the first is waited for.
// In between, packed 16-bit values lie in pairs in the first four of `x`.
DEVICE void start_read(Array a, long long i, long long stride, bool packed, float (&x)[8]) {
    if (packed && a.dtype != F32) {
        float4 pairs = *(const float4*)((const unsigned short*)a.data + i);
        x[0] = pairs.x, x[1] = pairs.y, x[2] = pairs.z, x[3] = pairs.w;
    } else if (packed) {
        Eight<F32>::read(a, i, x);
    } else if (stride == 0) {
        float value = load(a, i);
        UNROLLED(j, 8) x[j] = value;
    } else {
        UNROLLED(j, 8) x[j] = load(a, i + j * stride);
    }
}

template <int DTYPE>
DEVICE void unpack_pairs(float (&x)[8]) {
    UNROLLED(j, 4) detail::unpack_pair(DTYPE, __float_as_uint(x[3 - j]), x[6 - 2 * j], x[7 - 2 * j]);
}

DEVICE void finish_read(Array a, bool packed, float (&x)[8]) {
    if (packed && a.dtype == BF16) unpack_pairs<BF16>(x);
    else if (packed && a.dtype == F16) unpack_pairs<F16>(x);
}

DEVICE void start_read(Array a, long long i, long long, bool, float (&x)[1]) { x[0] = load(a, i); }
DEVICE void finish_read(Array, bool, float (&)[1]) {}

// Rounding would change a NaN's payload, so a copy of bf16 values cuts them short instead.
DEVICE unsigned cut_to_bf16(float low, float high) { return __float_as_uint(low) >> 16 | __float_as_uint(high); }

DEVICE void write(Array out, long long i, bool cut, const float (&x)[8]) {
    if (!cut) return store8(out, i, x);
    *(uint4*)((unsigned short*)out.data + i) =
        make_uint4(cut_to_bf16(x[0], x[1]), cut_to_bf16(x[2], x[3]), cut_to_bf16(x[4], x[5]), cut_to_bf16(x[6], x[7]));
}

DEVICE void write(Array out, long long i, bool cut, const float (&x)[1]) {
    if (!cut) return store(out, i, x[0]);
    ((unsigned short*)out.data)[i] = (unsigned short)cut_to_bf16(x[0], 0.0f);
}

template <int ARITY, int WIDTH>
DEVICE void map(const Array (&arrays)[4], const Walk& walk, int opcode, float p, float q) {
    long long index = thread_index(), offsets[ARITY + 1] = {};
    if (index >= walk.count) return;
    UNROLLED(axis, MAX_RANK) {
        bool last = axis + 1 == (int)walk.rank;
        long long position = (last ? index : walk.sizes[axis].split(index)) * (axis == 0 ? WIDTH : 1);
        UNROLLED(k, ARITY + 1) offsets[k] += position * walk.strides[axis][k];
        if (last) break;
    }
    float x[3][WIDTH] = {};
    UNROLLED(k, ARITY) start_read(arrays[k + 1], offsets[k + 1], walk.strides[0][k + 1], walk.packed & 2 << k, x[k]);
    UNROLLED(k, ARITY) finish_read(arrays[k + 1], walk.packed & 2 << k, x[k]);
    apply<ARITY>(opcode, p, q, x);
    write(arrays[0], offsets[0], ARITY == 1 && opcode == COPY_BF16_BITS, x[0]);
}

#define MAP_KERNEL(arity, width)                                                                                     \
    KERNEL map##arity##_by##width(Array out, Array a, Array b, Array c, Walk walk, int opcode, float p, float q) { \
        const Array arrays[4] = {out, a, b, c};                                                                      \
        map<arity, width>(arrays, walk, opcode, p, q);                                                               \
    }
MAP_KERNEL(0, 1)
MAP_KERNEL(1, 1)
MAP_KERNEL(2, 1)
MAP_KERNEL(3, 1)
MAP_KERNEL(0, 8)
MAP_KERNEL(1, 8)
MAP_KERNEL(2, 8)
MAP_KERNEL(3, 8)
