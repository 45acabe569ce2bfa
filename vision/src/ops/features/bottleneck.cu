// A bottleneck block of 64 channels from its 3 x 3 convolution on, and the first convolution of the next block.
//
// The weights stay in shared memory, as tiles of 64 filters by 64 channels for `wgmma`. A warpgroup takes 64 pixels at a
// time, and each product's result is the next one's left factor, so activations never leave the registers. Channels are
// dealt to a tile's rows and columns so that a lane holds two runs of eight neighbours, and moves each in one piece.
// Tiles and registers lie as in the CUDA back end's warpgroup.cuh, which this crate cannot include.

#define DEVICE __device__ __forceinline__
#define UNROLLED(j, count) _Pragma("unroll") for (int j = 0; j < (count); j++)

constexpr int WARPGROUPS = 3, THREADS = 128 * WARPGROUPS;
constexpr int WIDTH = 64, PARTS = 4, TAPS = 9, LINE_BYTES = 2 * WIDTH, TILE_BYTES = WIDTH * LINE_BYTES;

struct Layer {
    const uint4* weight;
    void* bias;
};

// `Block` in bottleneck.rs. Without a projection, `output` starts as the block's input. Null pointers mark what is absent.
struct Block {
    Layer window, expansion, projection, next;
    const uint4 *hidden, *input;
    uint4 *output, *next_hidden;
    int pixels, height, width, unused;
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// A lane's part of 64 pixels by 64 channels: for each of eight pairs of channels, its first pixel and then its second.
typedef float Sums[32];
typedef unsigned Factors[16];

extern __shared__ __align__(1024) unsigned char shared[];

// Tile `t` starts `t * tile_step` runs of eight into the weight, whose filters lie `filter_step` runs apart.
DEVICE void fill_tiles(int first, int count, const uint4* __restrict__ weight, int filter_step, int tile_step) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count * TILE_BYTES / 16; i += THREADS) {
        int run = i % 8, filter = i / 8 % WIDTH, tile = i / 8 / WIDTH;
        uint4 bits = __ldg(weight + tile * tile_step + filter * filter_step + run);
        int line = filter / 32 * 32 + filter % 8 / 2 * 8 + filter / 8 % 4 * 2 + filter % 2;
        unsigned words[4] = {bits.x, bits.y, bits.z, bits.w};
        unsigned char* to = shared + (first + tile) * TILE_BYTES + line * LINE_BYTES + run % 4 * 4;
        UNROLLED(j, 4) *(unsigned*)(to + ((run / 4 * 4 + j) ^ line % 8) * 16) = words[j];
    }
}

#define SUMS_8(i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WGMMA(type)                                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {%0, %1, %2, %3, %4, %5, %6, %7, " \
                 "%8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, "  \
                 "%27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"                               \
                 : SUMS_8(0), SUMS_8(8), SUMS_8(16), SUMS_8(24)                                                   \
                 : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]), "l"(b))

// `d += a · tileᵀ`. The empty statements keep the compiler from touching the registers while the tensor cores have them.
template <int DTYPE>
DEVICE void add_product(Sums& d, Factors& a, int tile) {
    UNROLLED(i, 32) asm volatile("" : "+f"(d[i]));
    UNROLLED(i, 16) asm volatile("" : "+r"(a[i]));
    asm volatile("wgmma.fence.sync.aligned;");
    unsigned address = __cvta_generic_to_shared(shared) + tile * TILE_BYTES;
    UNROLLED(k, 4) {
        // The 128-byte swizzle, with 1,024 bytes from eight lines to the next eight.
        unsigned long long b = 0x40000040ull << 32 | (0x10000u + (address >> 4) + 2 * k);
        if constexpr (DTYPE == BF16) WGMMA("bf16");
        else WGMMA("f16");
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
    UNROLLED(i, 32) asm volatile("" : "+f"(d[i]));
    UNROLLED(i, 16) asm volatile("" : "+r"(a[i]));
}

DEVICE void start_with_bias(Sums& d, const float* bias) {
    UNROLLED(half, 2) {
        float values[8];
        load8(Array{(void*)bias, F32}, 32 * half + threadIdx.x % 4 * 8, values);
        UNROLLED(i, 16) d[16 * half + i] = values[i / 4 * 2 + i % 2];
    }
}

// It keeps a NaN.
template <int DTYPE>
DEVICE void relu_and_round(const Sums& d, Factors& f) {
    UNROLLED(i, 16) {
        if constexpr (DTYPE == BF16) asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(f[i]) : "f"(d[2 * i + 1]), "f"(d[2 * i]));
        else asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(f[i]) : "f"(d[2 * i + 1]), "f"(d[2 * i]));
    }
}

// A lane's part as it comes from memory. It is put in order only for its use, or the load would be waited for at once.
struct Runs {
    uint4 bits[2][2];

    // `at` is the lane's first run, and its second pixel is eight pixels of RUNS runs on. One that does not exist is zeros.
    template <int RUNS, class Load>
    DEVICE void read(const uint4* at, const bool (&exists)[2], Load load) {
        UNROLLED(pixel, 2) UNROLLED(half, 2) {
            bits[pixel][half] = exists[pixel] ? load(at + 8 * RUNS * pixel + 4 * half) : make_uint4(0, 0, 0, 0);
        }
    }

    DEVICE void put_in_order(Factors& f) const {
        UNROLLED(pixel, 2) UNROLLED(half, 2) {
            unsigned* to = f + 8 * half + pixel;
            to[0] = bits[pixel][half].x, to[2] = bits[pixel][half].y, to[4] = bits[pixel][half].z, to[6] = bits[pixel][half].w;
        }
    }
};

template <int RUNS>
DEVICE void write(const Factors& f, uint4* at, const bool (&exists)[2]) {
    UNROLLED(pixel, 2) UNROLLED(half, 2) {
        const unsigned* from = f + 8 * half + pixel;
        if (exists[pixel]) at[8 * RUNS * pixel + 4 * half] = make_uint4(from[0], from[2], from[4], from[6]);
    }
}

// Starts so many pixels on their way to the L2 cache, as far as the map goes.
template <int RUNS>
DEVICE void prefetch(const uint4* map, int first, int pixels) {
    int count = min(WIDTH, pixels - first);
    if (threadIdx.x % 128 != 0 || count <= 0) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(map + (long long)first * RUNS), "r"(count * RUNS * 16));
}

template <int DTYPE, bool PROJECTS, bool HAS_NEXT>
DEVICE void bottleneck(const Block& block) {
    constexpr int RUNS = WIDTH / 8, EXPANSION = TAPS, PROJECTION = EXPANSION + PARTS, NEXT = PROJECTION + PROJECTS * PARTS;
    float *window_bias = (float*)(shared + (NEXT + HAS_NEXT * PARTS) * TILE_BYTES), *next_bias = window_bias + WIDTH;
    float* output_bias = next_bias + WIDTH;
    fill_tiles(0, TAPS, block.window.weight, TAPS * RUNS, RUNS);
    fill_tiles(EXPANSION, PARTS, block.expansion.weight, RUNS, WIDTH * RUNS);
    if (PROJECTS) fill_tiles(PROJECTION, PARTS, block.projection.weight, RUNS, WIDTH * RUNS);
    if (HAS_NEXT) fill_tiles(NEXT, PARTS, block.next.weight, PARTS * RUNS, RUNS);
    int channel = threadIdx.x;
    auto bias = [=](const Layer& layer) { return load(Array{layer.bias, DTYPE}, channel); };
    if (channel < WIDTH) window_bias[channel] = bias(block.window), next_bias[channel] = HAS_NEXT ? bias(block.next) : 0.0f;
    if (channel < PARTS * WIDTH) output_bias[channel] = bias(block.expansion) + (PROJECTS ? bias(block.projection) : 0.0f);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();

    // Neighbouring taps find each other's pixels in the L1 cache, which the wide map is kept out of.
    auto cached = [](const uint4* at) { return __ldg(at); };
    auto once = [](const uint4* at) { return __ldcg(at); };
    int step = gridDim.x * WARPGROUPS * WIDTH, own = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
    for (int first = (warpgroup * gridDim.x + blockIdx.x) * WIDTH; first < block.pixels; first += step) {
        if (PROJECTS) prefetch<RUNS>(block.input, first, block.pixels);
        else prefetch<PARTS * RUNS>(block.output, first, block.pixels);
        prefetch<RUNS>(block.hidden, first + step, block.pixels);
        int pixel = first + own, y[2], x[2];
        bool exists[2];
        UNROLLED(i, 2) {
            unsigned row = (unsigned)(pixel + 8 * i) / block.width;
            exists[i] = pixel + 8 * i < block.pixels, y[i] = row % block.height, x[i] = pixel + 8 * i - row * block.width;
        }
        long long narrow = (long long)pixel * RUNS + threadIdx.x % 4;
        uint4* output = block.output + (long long)pixel * PARTS * RUNS + threadIdx.x % 4;

        Sums sums, next;
        Runs taps[3], skip;
        Factors hidden, result;
        auto read_tap = [&](int dy, int column) {
            int dx = column - 1;
            bool inside[2];
            UNROLLED(i, 2) inside[i] = exists[i] && (unsigned)(y[i] + dy) < block.height && (unsigned)(x[i] + dx) < block.width;
            taps[column].read<RUNS>(block.hidden + narrow + (long long)(dy * block.width + dx) * RUNS, inside, cached);
        };
        UNROLLED(column, 3) read_tap(-1, column);
        if (PROJECTS) skip.read<RUNS>(block.input + narrow, exists, once);
        start_with_bias(sums, window_bias);
#pragma unroll 1
        for (int row = 0; row < 3; row++) UNROLLED(column, 3) {
            taps[column].put_in_order(hidden);
            if (row < 2) read_tap(row, column);
            add_product<DTYPE>(sums, hidden, 3 * row + column);
        }
        if (!PROJECTS) skip.read<PARTS * RUNS>(output, exists, once);
        relu_and_round<DTYPE>(sums, hidden);

        if (HAS_NEXT) start_with_bias(next, next_bias);
#pragma unroll 1
        for (int part = 0; part < PARTS; part++) {
            start_with_bias(sums, output_bias + part * WIDTH);
            add_product<DTYPE>(sums, hidden, EXPANSION + part);
            skip.put_in_order(result);
            if constexpr (PROJECTS) {
                add_product<DTYPE>(sums, result, PROJECTION + part);
            } else {
                UNROLLED(i, 16) {
                    float low, high;
                    detail::unpack_pair(DTYPE, result[i], low, high);
                    sums[2 * i] += low, sums[2 * i + 1] += high;
                }
                if (part + 1 < PARTS) skip.read<PARTS * RUNS>(output + (part + 1) * RUNS, exists, once);
            }
            relu_and_round<DTYPE>(sums, result);
            write<PARTS * RUNS>(result, output + part * RUNS, exists);
            if (HAS_NEXT) add_product<DTYPE>(next, result, NEXT + part);
        }
        if (HAS_NEXT) relu_and_round<DTYPE>(next, result), write<RUNS>(result, block.next_hidden + narrow, exists);
    }
}

#else

template <int DTYPE, bool PROJECTS, bool HAS_NEXT>
DEVICE void bottleneck(const Block&) {
    __trap();
}

#endif

#define BOTTLENECK(name, ...)                                                                           \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) name(const __grid_constant__ Block block) { \
        bottleneck<__VA_ARGS__>(block);                                                                 \
    }
// Each dtype is a module of its own, since a program uses one.
#ifndef ELEMENT
#define ELEMENT BF16
#endif
BOTTLENECK(first_block, ELEMENT, true, true)
BOTTLENECK(middle_block, ELEMENT, false, true)
BOTTLENECK(last_block, ELEMENT, false, false)
