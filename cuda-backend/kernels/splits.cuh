// For a sum that the blocks along y share. Each leaves its part in a workspace, and whichever ends last adds those up.

// How many splits of each block along x have ended. Each count wraps to 0 for the next launch, which the stream starts
// only after this one.
__device__ unsigned ended_splits[1024];

// Every thread of the block must call it. If it gives true, they see what all the splits wrote before.
DEVICE bool is_last_split() {
    __threadfence();
    __syncthreads();
    bool is_last = threadIdx.x == 0 && atomicInc(ended_splits + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
    __threadfence();
    return __syncthreads_or(is_last);
}
