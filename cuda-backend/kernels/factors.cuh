// Reading the factors of a low-rank product from memory straight into the tensor cores' registers.

namespace factors {

// Rank is taken a square's side at a time, and columns a chunk at a time: eight for each thread of a quad.
enum { SQUARE = 16, CHUNK = 32 };

// In `mma`'s layouts, a quad is the four threads that share a row.
DEVICE int quad() { return threadIdx.x % 32 / 4; }
DEVICE int place_in_quad() { return threadIdx.x % 4; }

// `Small` in factors.rs: a right factor `[depth, width]` that the cache holds. It may be `f32`, and is then rounded as it
// is read. Its depth is even.
struct Small {
    Array values;
    int depth, width, depth_step, width_step;

    // `pairs[i]` gets the element at `place(i)` and the next in depth, or zeros past the depth. Columns past the width
    // repeat the last.
    template <int DTYPE, int COUNT, class Place>
    DEVICE void read_pairs(unsigned (&pairs)[COUNT], Place place) const {
        auto read = [&](auto* elements, auto pack) {
            UNROLLED(i, COUNT) {
                int2 at = place(i);
                unsigned index = min(at.x, depth - 2) * depth_step + min(at.y, width - 1) * width_step;
                unsigned pair = pack(elements[index], elements[index + depth_step]);
                pairs[i] = at.x < depth ? pair : 0;
            }
        };
        if (values.dtype == F32) {
            read((const float*)values.data, [](float low, float high) { return detail::pack_pair(DTYPE, low, high); });
        } else {
            read((const unsigned short*)values.data, [](unsigned low, unsigned high) { return low | high << 16; });
        }
    }
};

// `Matrix` in factors.rs: row-major 16-bit floats, whose width is a multiple of 8. What lies past its ends reads as zeros.
struct Matrix {
    unsigned short* data;
    int rows, width;

    DEVICE bool has(int row, int column) const { return row < rows && column < width; }
    DEVICE unsigned short* at(int row, int column) const { return data + ((long long)row * width + column); }

    template <class Words>
    DEVICE Words read(int row, int column) const { return has(row, column) ? *(const Words*)at(row, column) : Words{}; }

    // Eight elements that are read once. They leave the L1 cache to the small factors.
    DEVICE uint4 stream(int row, int column) const {
        uint4 words = {};
        if (has(row, column)) {
            asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(at(row, column)));
        }
        return words;
    }

    // A left factor of 16 × 16. A sum may take its terms in any order, so each thread holds four neighbours in depth.
    DEVICE void read_square(unsigned (&square)[4], int row, int column) const {
        UNROLLED(half, 2) {
            uint2 words = read<uint2>(row + quad() + 8 * half, column + 4 * place_in_quad());
            square[half] = words.x, square[half + 2] = words.y;
        }
    }
};

}  // namespace factors
