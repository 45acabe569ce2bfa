// Moves memory down by any distance, in place. Each round, the whole grid reads a stretch into registers, waits until
// every block has done so, and writes it lower. No write reaches the next stretch, so one barrier a round is enough.

constexpr int THREADS = 1024;
constexpr int VECTORS_PER_THREAD = 8;

// It only ever grows. Every launch has the same number of blocks, so each barrier ends on a multiple of that number.
__device__ unsigned long long arrivals;

// A cooperative launch makes all blocks resident at once, so they can wait for each other.
__device__ __forceinline__ void wait_for_grid() {
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        unsigned long long everyone = (atomicAdd(&arrivals, 1ull) / gridDim.x + 1) * gridDim.x;
        while (*(volatile unsigned long long*)&arrivals < everyone) {}
        __threadfence();
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) move_down(const uint4* from, uint4* to, long long count) {
    constexpr int PER_BLOCK = THREADS * VECTORS_PER_THREAD;
    for (long long stretch = 0; stretch < count; stretch += (long long)gridDim.x * PER_BLOCK) {
        long long first = stretch + (long long)blockIdx.x * PER_BLOCK + threadIdx.x;
        uint4 held[VECTORS_PER_THREAD] = {};
#pragma unroll
        for (int i = 0; i < VECTORS_PER_THREAD; i++) {
            if (first + i * THREADS < count) held[i] = from[first + i * THREADS];
        }
        wait_for_grid();
#pragma unroll
        for (int i = 0; i < VECTORS_PER_THREAD; i++) {
            if (first + i * THREADS < count) to[first + i * THREADS] = held[i];
        }
    }
}
