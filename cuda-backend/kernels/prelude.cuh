// Comes before every kernel's source. `CudaSource` documents the names outside `detail`, which are a lasting promise.
// It includes no header, because NVRTC is often installed without any.

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#ifndef NAN
#define NAN __int_as_float(0x7fffffff)
#endif

enum { F32 = 0, BF16 = 1, I32 = 2, U8 = 3 };

struct Array {
    void* data;
    int dtype;
};

namespace detail {

// Two bf16 values in one word, with `low` at the lower address. Rounds to nearest even, and keeps a NaN.
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    unsigned a = __float_as_uint(low), b = __float_as_uint(high);
    a = low != low ? 0x7fffu : (a + 0x7fffu + (a >> 16 & 1)) >> 16;
    b = high != high ? 0x7fffu : (b + 0x7fffu + (b >> 16 & 1)) >> 16;
    return a | b << 16;
#endif
}

__device__ __forceinline__ float low_bf16(unsigned pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }

// SplitMix64's output function.
__device__ __forceinline__ unsigned long long scramble(unsigned long long z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return z ^ z >> 31;
}

}  // namespace detail

__device__ __forceinline__ float load(Array a, long long i) {
    if (a.dtype == F32) return ((const float*)a.data)[i];
    if (a.dtype == BF16) return detail::low_bf16(((const unsigned short*)a.data)[i]);
    if (a.dtype == I32) return (float)((const int*)a.data)[i];
    return (float)((const unsigned char*)a.data)[i];
}

// A value stored as an integer is truncated and saturates, and a NaN gives 0.
__device__ __forceinline__ void store(Array a, long long i, float value) {
    if (a.dtype == F32) ((float*)a.data)[i] = value;
    else if (a.dtype == BF16) ((unsigned short*)a.data)[i] = (unsigned short)detail::pack_bf16(value, 0.0f);
    else if (a.dtype == I32) ((int*)a.data)[i] = __float2int_rz(value);
    else ((unsigned char*)a.data)[i] = (unsigned char)min(max(__float2int_rz(value), 0), 255);
}

__device__ __forceinline__ void load8(Array a, long long i, float (&values)[8]) {
    if (a.dtype == F32) {
        const float4* from = (const float4*)((const float*)a.data + i);
        float4 first = from[0], second = from[1];
        values[0] = first.x, values[1] = first.y, values[2] = first.z, values[3] = first.w;
        values[4] = second.x, values[5] = second.y, values[6] = second.z, values[7] = second.w;
    } else {
        uint4 pairs = *(const uint4*)((const unsigned short*)a.data + i);
        values[0] = detail::low_bf16(pairs.x), values[1] = detail::high_bf16(pairs.x);
        values[2] = detail::low_bf16(pairs.y), values[3] = detail::high_bf16(pairs.y);
        values[4] = detail::low_bf16(pairs.z), values[5] = detail::high_bf16(pairs.z);
        values[6] = detail::low_bf16(pairs.w), values[7] = detail::high_bf16(pairs.w);
    }
}

__device__ __forceinline__ void store8(Array a, long long i, const float (&values)[8]) {
    if (a.dtype == F32) {
        float4* to = (float4*)((float*)a.data + i);
        to[0] = make_float4(values[0], values[1], values[2], values[3]);
        to[1] = make_float4(values[4], values[5], values[6], values[7]);
    } else {
        *(uint4*)((unsigned short*)a.data + i) =
            make_uint4(detail::pack_bf16(values[0], values[1]), detail::pack_bf16(values[2], values[3]),
                       detail::pack_bf16(values[4], values[5]), detail::pack_bf16(values[6], values[7]));
    }
}

// For BF16, `value` is rounded before it is added, on every card, since that is what the instruction does.
__device__ __forceinline__ void atomic_add(Array a, long long i, float value) {
    if (a.dtype == F32) {
        atomicAdd((float*)a.data + i, value);
        return;
    }
    unsigned short* to = (unsigned short*)a.data + i;
    unsigned short rounded = (unsigned short)detail::pack_bf16(value, 0.0f);
#if __CUDA_ARCH__ >= 900
    asm volatile("red.add.noftz.bf16 [%0], %1;" ::"l"(to), "h"(rounded) : "memory");
#else
    unsigned short seen = *to, expected;
    do {
        expected = seen;
        float sum = detail::low_bf16(expected) + detail::low_bf16(rounded);
        seen = atomicCAS(to, expected, (unsigned short)detail::pack_bf16(sum, 0.0f));
    } while (seen != expected);
#endif
}

__device__ __forceinline__ long long thread_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ __forceinline__ long long thread_count() { return (long long)gridDim.x * blockDim.x; }

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffffu, value, distance);
    return value;
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}

__device__ __forceinline__ unsigned long long random_bits(unsigned long long seed, unsigned long long index) {
    return detail::scramble(detail::scramble(seed) + (index + 1) * 0x9e3779b97f4a7c15ull);
}
