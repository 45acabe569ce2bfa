// Packs each 2 x 2 block of a 16-bit RGB image into one pixel of 16 channels. A thread moves one row of a block: its
// six values make three words, and a fourth of zeros fills the store. The images may be a view, so loads are narrow.
extern "C" __global__ void pack_blocks(const unsigned short* __restrict__ images, uint4* blocks, int rows, int columns) {
    long long index = thread_index();
    if (index >= 2LL * (rows + 3) * (columns + 3)) return;
    int block = (int)(index / 2), row = block / (columns + 3) - 2, column = block % (columns + 3) - 2;
    uint4 words = make_uint4(0u, 0u, 0u, 0u);
    if (row >= 0 && row < rows && column >= 0 && column < columns) {
        long long y = 2 * ((long long)blockIdx.y * rows + row) + index % 2;
        const unsigned short* from = images + (y * columns + column) * 6;
        auto word = [=](int at) { return from[at] | (unsigned)from[at + 1] << 16; };
        words = make_uint4(word(0), word(2), word(4), 0u);
    }
    blocks[2LL * blockIdx.y * (rows + 3) * (columns + 3) + index] = words;
}
