// Comes before every kernel's source. `CudaSource` documents the names outside `detail`, which are a lasting promise.
// It includes no header, because NVRTC is often installed without any.

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#ifndef NAN
#define NAN __int_as_float(0x7fffffff)
#endif
// Older cards lack it, and copy the parameter instead.
#if __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

enum { F32 = 0, BF16 = 1, I32 = 2, U8 = 3, F16 = 4 };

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

__device__ __forceinline__ unsigned short to_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ __forceinline__ float from_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// The same for either 16-bit float.
__device__ __forceinline__ unsigned pack_pair(int dtype, float low, float high) {
    return dtype == BF16 ? pack_bf16(low, high) : to_f16(low) | (unsigned)to_f16(high) << 16;
}

__device__ __forceinline__ void unpack_pair(int dtype, unsigned pair, float& low, float& high) {
    if (dtype == BF16) low = low_bf16(pair), high = high_bf16(pair);
    else low = from_f16((unsigned short)pair), high = from_f16((unsigned short)(pair >> 16));
}

// An atomic sum of 16-bit floats, for cards without the instruction. Before sm_70 the least that can be swapped is a
// word, so the neighbour is written back as it was. Blocks are whole words, so that word is always mapped.
__device__ __forceinline__ void add_by_swapping(int dtype, unsigned short* to, unsigned short term) {
    unsigned* word = (unsigned*)((unsigned long long)to & ~3ull);
    unsigned shift = ((unsigned long long)to & 2) * 8, seen = *word, expected;
    do {
        expected = seen;
        float old, added;
        unpack_pair(dtype, (expected >> shift & 0xffffu) | (unsigned)term << 16, old, added);
        unsigned sum = pack_pair(dtype, old + added, 0.0f);
        seen = atomicCAS(word, expected, (expected & ~(0xffffu << shift)) | sum << shift);
    } while (seen != expected);
}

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
    if (a.dtype == F16) return detail::from_f16(((const unsigned short*)a.data)[i]);
    if (a.dtype == I32) return (float)((const int*)a.data)[i];
    return (float)((const unsigned char*)a.data)[i];
}

// A value stored as an integer is truncated and saturates, and a NaN gives 0.
__device__ __forceinline__ void store(Array a, long long i, float value) {
    if (a.dtype == F32) ((float*)a.data)[i] = value;
    else if (a.dtype == BF16) ((unsigned short*)a.data)[i] = (unsigned short)detail::pack_bf16(value, 0.0f);
    else if (a.dtype == F16) ((unsigned short*)a.data)[i] = detail::to_f16(value);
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
        detail::unpack_pair(a.dtype, pairs.x, values[0], values[1]);
        detail::unpack_pair(a.dtype, pairs.y, values[2], values[3]);
        detail::unpack_pair(a.dtype, pairs.z, values[4], values[5]);
        detail::unpack_pair(a.dtype, pairs.w, values[6], values[7]);
    }
}

__device__ __forceinline__ void store8(Array a, long long i, const float (&values)[8]) {
    if (a.dtype == F32) {
        float4* to = (float4*)((float*)a.data + i);
        to[0] = make_float4(values[0], values[1], values[2], values[3]);
        to[1] = make_float4(values[4], values[5], values[6], values[7]);
    } else {
        auto pair = [&](int j) { return detail::pack_pair(a.dtype, values[j], values[j + 1]); };
        *(uint4*)((unsigned short*)a.data + i) = make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
}

// For 16 bits, `value` is rounded before it is added, on every card, since that is what the instruction does.
__device__ __forceinline__ void atomic_add(Array a, long long i, float value) {
    if (a.dtype == F32) {
        atomicAdd((float*)a.data + i, value);
        return;
    }
    unsigned short* to = (unsigned short*)a.data + i;
    unsigned short rounded = (unsigned short)detail::pack_pair(a.dtype, value, 0.0f);
#if __CUDA_ARCH__ >= 700
    if (a.dtype == F16) {
        asm volatile("red.add.noftz.f16 [%0], %1;" ::"l"(to), "h"(rounded) : "memory");
        return;
    }
#endif
#if __CUDA_ARCH__ >= 900
    asm volatile("red.add.noftz.bf16 [%0], %1;" ::"l"(to), "h"(rounded) : "memory");
#else
    detail::add_by_swapping(a.dtype, to, rounded);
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
