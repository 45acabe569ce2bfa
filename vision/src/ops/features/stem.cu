// A ResNet's stem in one pass: the 7 x 7 convolution of 16-bit RGB images, its bias, the ReLU and the max pooling.
//
// A warp makes 32 channels of 7 pooled columns, and walks down the rows. Its weights stay in registers, as the right
// factor of `mma`. The left factor's 16 rows are columns of the convolution, and its depth is a window's 7 rows of 24
// values: one before the window, so that pairs are aligned, the window's 21, and two after. Those three meet zeros.

constexpr int CHANNELS = 64, WINDOW = 7, WINDOW_VALUES = 3 * WINDOW, POOLED_COLUMNS = 7;
// A row of a window is three chunks of eight values, and a step of `mma` takes two chunks.
constexpr int CHUNKS = 3 * WINDOW, STEPS = (CHUNKS + 1) / 2;

// `Sizes` in stem.rs. Pairs read height, width.
struct Sizes {
    int image[2], convolved[2], pooled[2];
    int rows_a_warp;
};

#if __CUDA_ARCH__ >= 800

#define MMA(type)                                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, " \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                 \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                  \
        : "r"(first.x), "r"(first.y), "r"(second.x), "r"(second.y), "r"(weights[0]), "r"(weights[1]))

template <int DTYPE>
__device__ __forceinline__ void multiply(float (&sums)[4], uint2 first, uint2 second, const unsigned (&weights)[2]) {
    if (DTYPE == BF16) MMA("bf16");
    else MMA("f16");
}

// Keeps a NaN.
__device__ __forceinline__ float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

template <int DTYPE>
__device__ __forceinline__ void stem(const unsigned* __restrict__ images, const unsigned short* __restrict__ weight,
                                     Array bias, Array pooled, const Sizes& sizes) {
    int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4, first_channel = threadIdx.x / 32 * 32;
    // The channels are dealt to the four products so that a lane ends with eight neighbours.
    unsigned weights[STEPS][4][2];
#pragma unroll
    for (int i = 0; i < 2 * STEPS * 4; i++) {
        int chunk = i / 4, product = i % 4, at = chunk % 3 * 8 + 2 * member - 1;
        int channel = first_channel + group / 2 * 8 + 2 * product + group % 2;
        const unsigned short* row = weight + (channel * WINDOW + chunk / 3) * WINDOW_VALUES;
        auto value = [&](int at) { return chunk < CHUNKS && at >= 0 && at < WINDOW_VALUES ? row[at] : 0u; };
        weights[chunk / 2][product][chunk % 2] = value(at) | value(at + 1) << 16;
    }
    float biases[8];
    load8(Array{bias.data, DTYPE}, first_channel + 8 * member, biases);

    // A lane has two neighbouring columns of the convolution, and the next group has the third of its pooling window.
    int column = blockIdx.x * POOLED_COLUMNS + group, left = 2 * column - 1;
    int row_words = sizes.image[1] * 3 / 2, first_word = 3 * left - 5 + member;
    const unsigned* image = images + (long long)blockIdx.z * sizes.image[0] * row_words;
    auto read = [&](int y, int part) {
        auto word = [&](int at) {
            return (unsigned)y < sizes.image[0] && (unsigned)at < row_words ? image[y * row_words + at] : 0u;
        };
        return make_uint2(word(first_word + 4 * part), word(first_word + 4 * part + 3));
    };

    // A turn convolves two rows, from nine of the image. The first only finds the row above the warp's own.
    const int HELD = CHUNKS + 6, NEW = 12;
    int first = blockIdx.y * sizes.rows_a_warp, end = min(first + sizes.rows_a_warp, sizes.pooled[0]);
    uint2 chunks[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) chunks[i] = read(4 * first - 7 + i / 3, i % 3);
    float above[8] = {};
    for (int row = first - 1; row < end; row++) {
        uint2 next[NEW];
#pragma unroll
        for (int i = 0; i < NEW; i++) next[i] = read(4 * row + 6 + i / 3, i % 3);

        float across[2][8];
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            float sums[4][4] = {};
#pragma unroll
            for (int i = 0; i < STEPS * 4; i++) {
                int step = i / 4, chunk = 2 * step + 6 * lower;
                uint2 second = 2 * step + 1 < CHUNKS ? chunks[chunk + 1] : make_uint2(0u, 0u);
                multiply<DTYPE>(sums[i % 4], chunks[chunk], second, weights[step][i % 4]);
            }
            bool has_row = (unsigned)(2 * row + lower) < sizes.convolved[0];
            bool has_left = has_row && (unsigned)left < sizes.convolved[1];
#pragma unroll
            for (int j = 0; j < 8; j++) {
                float own = has_left ? sums[j / 2][j % 2] : -INFINITY;
                float middle = has_row ? sums[j / 2][2 + j % 2] : -INFINITY;
                across[lower][j] = larger(larger(own, middle), __shfl_down_sync(0xffffffffu, own, 4));
            }
        }
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; j++) {
            values[j] = larger(larger(larger(above[j], across[0][j]), across[1][j]) + biases[j], 0.0f);
            above[j] = across[1][j];
        }
        if (row >= first && group < POOLED_COLUMNS && column < sizes.pooled[1]) {
            long long pixel = ((long long)blockIdx.z * sizes.pooled[0] + row) * sizes.pooled[1] + column;
            store8(Array{pooled.data, DTYPE}, pixel * CHANNELS + first_channel + 8 * member, values);
        }
#pragma unroll
        for (int i = 0; i < HELD; i++) chunks[i] = i + NEW < HELD ? chunks[i + NEW] : next[i + NEW - HELD];
    }
}

#else

template <int DTYPE>
__device__ __forceinline__ void stem(const unsigned*, const unsigned short*, Array, Array, const Sizes&) {
    __trap();
}

#endif

#define STEM(name, DTYPE)                                                                                          \
    extern "C" __global__ void __launch_bounds__(CHANNELS) name(                                                   \
        const unsigned* images, const unsigned short* weight, Array bias, Array pooled, const Sizes sizes) {       \
        stem<DTYPE>(images, weight, bias, pooled, sizes);                                                          \
    }
STEM(stem_bf16, BF16)
STEM(stem_f16, F16)
