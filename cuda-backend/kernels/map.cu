// Elementwise ops over strided arrays. A thread handles one element, or eight along the innermost axis.

// In the order of `Opcode` in `opcode.rs`.
enum Opcode {
    FILL,
    COPY, COPY_BF16_BITS, AFFINE, RELU, EXP, LOG, SQRT, SIGMOID, TANH, CLAMP,
    ADD, SUB, MUL, DIV, ADD_RELU, RELU_BACKWARD, SIGMOID_BACKWARD, TANH_BACKWARD, CLAMP_BACKWARD, BCE, SMOOTH_L1,
    MUL_ADD, BCE_BACKWARD, SMOOTH_L1_BACKWARD,
    GELU, GELU_TANH, SILU, HARDSWISH, HARDSIGMOID, ABS, SIN, COS, POW,
    MAXIMUM, MINIMUM, EQUAL, NOT_EQUAL, LESS, LESS_OR_EQUAL, AND, OR, XOR,
    GELU_BACKWARD, GELU_TANH_BACKWARD, SILU_BACKWARD, HARDSWISH_BACKWARD, HARDSIGMOID_BACKWARD,
    ABS_BACKWARD, SIN_BACKWARD, COS_BACKWARD, POW_BACKWARD,
    WHERE, MAXIMUM_BACKWARD, LOG_SOFTMAX_BACKWARD,
};

DEVICE float relu(float x) { return x < 0.0f ? 0.0f : x; }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float smooth_l1(float d, float beta) { return d < beta ? d * d / (2.0f * beta) : d - beta / 2.0f; }
DEVICE float sign(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x; }
DEVICE float smooth_l1_derivative(float d, float beta) { return fabsf(d) < beta ? d / beta : sign(d); }
DEVICE float hardsigmoid(float x) { return x <= -3.0f ? 0.0f : x >= 3.0f ? 1.0f : (x + 3.0f) * (1.0f / 6.0f); }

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

// The tail beyond `|x|` is the bell curve times a polynomial in `r`, fitted to a relative error of 5e-8 up to 13.
DEVICE float normal_cdf(float x) {
    const float terms[] = {0.0268928452f, -0.158605592f, 0.308368896f,  -0.220161286f, 0.211995411f,
                           0.0284104305f, 0.104951049f,  0.098339758f, 0.0998084647f};
    float r = quick_reciprocal(1.0f + 0.25f * fabsf(x)), sum = terms[0];
    UNROLLED(k, 8) sum = sum * r + terms[k + 1];
    float tail = sum * r * bell(x);
    return x < 0.0f ? tail : 1.0f - tail;
}

DEVICE float gelu_tanh_gate(float x) {
    return quick_sigmoid(x * (4 * NORMAL_PEAK + 4 * NORMAL_PEAK * GELU_CUBIC * (x * x)));
}

// The derivative of `x * gate`, where `gate` is the sigmoid of something whose derivative is `inner`.
DEVICE float gated_derivative(float x, float gate, float inner) { return gate + x * gate * (1.0f - gate) * inner; }

DEVICE float gelu_tanh_derivative(float x) {
    return gated_derivative(x, gelu_tanh_gate(x), 4 * NORMAL_PEAK + 12 * NORMAL_PEAK * GELU_CUBIC * (x * x));
}

// Leaves the result in `x[0]`. `p` and `q` are the op's settings.
// The `SLOW` ops have kernels of their own, since they would cost the others registers and a stack.
template <int ARITY, bool SLOW, int WIDTH>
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
    if (ARITY == 1 && SLOW) switch (opcode) {
        OP(SIN, sinf(a));
        OP(COS, cosf(a));
        OP(POW, powf(a, p));
    }
    if (ARITY == 2 && SLOW) switch (opcode) {
        OP(SIN_BACKWARD, a * cosf(b));
        OP(COS_BACKWARD, -a * sinf(b));
        OP(POW_BACKWARD, p == 0.0f ? 0.0f : a * p * powf(b, p - 1.0f));
    }
    if (ARITY == 1 && !SLOW) switch (opcode) {
        OP(AFFINE, a * p + q);
        OP(RELU, relu(a));
        OP(EXP, expf(a));
        OP(LOG, logf(a));
        OP(SQRT, sqrtf(a));
        OP(SIGMOID, sigmoid(a));
        OP(TANH, tanhf(a));
        OP(CLAMP, a < p ? p : a > q ? q : a);
        OP(GELU, a * normal_cdf(a));
        OP(GELU_TANH, a * gelu_tanh_gate(a));
        OP(SILU, a * quick_sigmoid(a));
        OP(HARDSWISH, a * hardsigmoid(a));
        OP(HARDSIGMOID, hardsigmoid(a));
        OP(ABS, fabsf(a));
    }
    if (ARITY == 2 && !SLOW) switch (opcode) {
        OP(ADD, a + b);
        OP(SUB, a - b);
        OP(MUL, a * b * p);
        OP(DIV, a / b);
        OP(ADD_RELU, relu(a + b));
        OP(RELU_BACKWARD, b > 0.0f ? a : 0.0f);
        OP(SIGMOID_BACKWARD, a * b * (1.0f - b));
        OP(TANH_BACKWARD, a * (1.0f - b * b));
        OP(CLAMP_BACKWARD, p <= b && b <= q ? a : 0.0f);
        OP(BCE, relu(a) - a * b + log1pf(expf(-fabsf(a))));
        OP(SMOOTH_L1, smooth_l1(fabsf(a - b), p));
        OP(MAXIMUM, a > b || a != a ? a : b);
        OP(MINIMUM, a < b || a != a ? a : b);
        OP(EQUAL, a == b);
        OP(NOT_EQUAL, a != b);
        OP(LESS, a < b);
        OP(LESS_OR_EQUAL, a <= b);
        OP(GELU_BACKWARD, a * (normal_cdf(b) + NORMAL_PEAK * b * bell(b)));
        OP(GELU_TANH_BACKWARD, a * gelu_tanh_derivative(b));
        OP(SILU_BACKWARD, a * gated_derivative(b, quick_sigmoid(b), 1.0f));
        OP(HARDSWISH_BACKWARD, b <= -3.0f ? 0.0f : b < 3.0f ? a * (b * (1.0f / 3.0f) + 0.5f) : a);
        OP(HARDSIGMOID_BACKWARD, fabsf(b) < 3.0f ? a * (1.0f / 6.0f) : 0.0f);
        OP(ABS_BACKWARD, a * (b > 0.0f ? 1.0f : b < 0.0f ? -1.0f : 0.0f));
    }
    if (ARITY == 3) switch (opcode) {
        OP(MUL_ADD, a * b + c);
        OP(BCE_BACKWARD, (sigmoid(a) - b) * c);
        OP(SMOOTH_L1_BACKWARD, smooth_l1_derivative(a - b, p) * c);
        OP(WHERE, c != 0.0f ? a : b);
        OP(MAXIMUM_BACKWARD, b < c ? 0.0f : b == c ? 0.5f * a : a);
        OP(LOG_SOFTMAX_BACKWARD, a - expf(b) * c);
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
    if (out.dtype == U8) {
        unsigned words[2] = {};
        UNROLLED(j, 8) words[j / 4] |= min(__float2uint_rz(x[j]), 255u) << j % 4 * 8;
        *(uint2*)((unsigned char*)out.data + i) = make_uint2(words[0], words[1]);
        return;
    }
    if (!cut) return store8(out, i, x);
    *(uint4*)((unsigned short*)out.data + i) =
        make_uint4(cut_to_bf16(x[0], x[1]), cut_to_bf16(x[2], x[3]), cut_to_bf16(x[4], x[5]), cut_to_bf16(x[6], x[7]));
}

DEVICE void write(Array out, long long i, bool cut, const float (&x)[1]) {
    if (!cut) return store(out, i, x[0]);
    ((unsigned short*)out.data)[i] = (unsigned short)cut_to_bf16(x[0], 0.0f);
}

template <int ARITY, int WIDTH, bool SLOW>
DEVICE void map(const Array (&arrays)[4], const Walk& walk, int opcode, float p, float q) {
    long long offsets[ARITY + 1] = {};
    if (thread_index() >= walk.count) return;
    walk.locate<WIDTH>(thread_index(), offsets);
    float x[3][WIDTH] = {};
    UNROLLED(k, ARITY) start_read(arrays[k + 1], offsets[k + 1], walk.strides[0][k + 1], walk.packed & 2 << k, x[k]);
    UNROLLED(k, ARITY) finish_read(arrays[k + 1], walk.packed & 2 << k, x[k]);
    apply<ARITY, SLOW>(opcode, p, q, x);
    write(arrays[0], offsets[0], ARITY == 1 && opcode == COPY_BF16_BITS, x[0]);
}

#define MAP_KERNEL(name, arity, width, slow)                                                       \
    KERNEL name(Array out, Array a, Array b, Array c, Walk walk, int opcode, float p, float q) {   \
        const Array arrays[4] = {out, a, b, c};                                                    \
        map<arity, width, slow>(arrays, walk, opcode, p, q);                                       \
    }
MAP_KERNEL(map0_by1, 0, 1, false)
MAP_KERNEL(map1_by1, 1, 1, false)
MAP_KERNEL(map2_by1, 2, 1, false)
MAP_KERNEL(map3_by1, 3, 1, false)
MAP_KERNEL(map0_by8, 0, 8, false)
MAP_KERNEL(map1_by8, 1, 8, false)
MAP_KERNEL(map2_by8, 2, 8, false)
MAP_KERNEL(map3_by8, 3, 8, false)
MAP_KERNEL(map1_slow, 1, 1, true)
MAP_KERNEL(map2_slow, 2, 1, true)

// Arithmetic is unsigned, so that it wraps around.
DEVICE int apply_exactly(int opcode, int a, int b, int c) {
    switch (opcode) {
        case ABS: return a < 0 ? 0u - a : a;
        case ADD: return (unsigned)a + b;
        case SUB: return (unsigned)a - b;
        case MUL: return (unsigned)a * b;
        case DIV: return b == 0 ? 0 : b == -1 ? 0u - a : a / b;
        case MAXIMUM: return max(a, b);
        case MINIMUM: return min(a, b);
        case EQUAL: return a == b;
        case NOT_EQUAL: return a != b;
        case LESS: return a < b;
        case LESS_OR_EQUAL: return a <= b;
        case AND: return a && b;
        case OR: return a || b;
        case XOR: return !a != !b;
        default: return c ? a : b;
    }
}

KERNEL map_exactly(Array out, Array a, Array b, Array c, Walk walk, int opcode, float, float) {
    long long offsets[4] = {};
    if (thread_index() >= walk.count) return;
    walk.locate<1>(thread_index(), offsets);
    auto read = [](Array x, long long i) { return x.dtype == I32 ? ((int*)x.data)[i] : ((unsigned char*)x.data)[i]; };
    int result = apply_exactly(opcode, read(a, offsets[1]), opcode == ABS ? 0 : read(b, offsets[2]),
                               opcode == WHERE ? read(c, offsets[3]) : 0);
    if (out.dtype == I32) ((int*)out.data)[offsets[0]] = result;
    else ((unsigned char*)out.data)[offsets[0]] = (unsigned char)result;
}
