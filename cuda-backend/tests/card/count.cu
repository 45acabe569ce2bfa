// Each block adds 1 to the even elements and 2 to the odd ones, as cards without 16-bit atomics do.
extern "C" __global__ void count(Array sums) {
    unsigned short term = (unsigned short)detail::pack_pair(sums.dtype, 1.0f + threadIdx.x % 2, 0.0f);
    detail::add_by_swapping(sums.dtype, (unsigned short*)sums.data + threadIdx.x, term);
}
