// One block reverses an array through dynamic shared memory.
extern "C" __global__ void reverse(Array values, int count, float scale) {
    extern __shared__ float held[];
    for (int i = threadIdx.x; i < count; i += blockDim.x) held[i] = load(values, i);
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) store(values, i, held[count - 1 - i] * scale);
}
