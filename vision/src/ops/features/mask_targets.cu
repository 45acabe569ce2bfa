// RoIAlign of bit-packed masks, with ceil(side / size) samples a bin. Follows bins.cuh. A thread makes one bin.

constexpr int MAX_SAMPLES = 4096;
constexpr int THREADS = 256;  // As in `CudaGrid::covering`.

// `Span` and `Entry` in mask_targets.rs.
struct Span {
    int first, length, original, resized;
    float ratio;
};

struct Entry {
    Span rows, columns;
    int first_word;
};

// Where a pixel of the resized image lies in the mask's window. Outside it, that is `length` or more.
__device__ __forceinline__ unsigned in_window(Span span, int at) {
    return min((int)(at * span.ratio), span.original - 1) - span.first;
}

// The weights that a bin gives to some of 32 neighbouring columns of the window. Every row is summed with the same.
struct Columns {
    // This thread's column of a table in shared memory.
    float (*weights)[THREADS];
    unsigned first = 0, used = 0;
    float total = 0.0f;

    // False if the column is out of reach.
    __device__ bool add(unsigned column, float weight) {
        if (used == 0) first = column;
        unsigned bit = column - first;
        if (bit >= 32) return false;
        float& own = weights[bit][threadIdx.x];
        own = used >> bit & 1 ? own + weight : weight;
        used |= 1u << bit, total += weight;
        return true;
    }

    __device__ float sum_of_row(const Entry& entry, const unsigned* words, unsigned row) const {
        if (row >= entry.rows.length) return 0.0f;
        unsigned start = row * entry.columns.length + first, last = start + 31 - __clz(used);
        unsigned bits = __funnelshift_r(words[start / 32], words[last / 32], start) & used;
        if (bits == used) return total;
        float sum = 0.0f;
        for (; bits; bits &= bits - 1) sum += weights[__ffs(bits) - 1][threadIdx.x];
        return sum;
    }
};

// Zero for a bin that lies off the map.
__device__ __forceinline__ int samples_in(Bins bins, int bin) {
    float start = bin_start(bins, bin);
    bool overlaps = start <= (float)bins.length && start + bins.step >= -1.0f;
    return overlaps ? (int)fminf(ceilf(bins.step), (float)MAX_SAMPLES) : 0;
}

extern "C" __global__ void mask_targets(const Entry* entries, const unsigned* words, const float* boxes,
                                        const int* objects, float* targets, long long entry_count, long long count,
                                        int size) {
    long long i = thread_index();
    if (i >= count) return;
    long long roi = i / (size * size);
    int bin = i % (size * size), row = bin / size, column = bin % size, object = objects[roi];
    targets[i] = 0.0f;
    if (object < 0 || object >= entry_count) return;
    Entry entry = entries[object];
    if (entry.rows.length == 0) return;
    words += entry.first_word;

    const float* box = boxes + roi * 4;
    Bins rows = make_bins(box[1], box[3], 1.0f, size, entry.rows.resized);
    Bins columns = make_bins(box[0], box[2], 1.0f, size, entry.columns.resized);
    int down = samples_in(rows, row), across = samples_in(columns, column);
    if (down == 0 || across == 0) return;
    float row_spacing = __fdiv_rn(rows.step, (float)down), column_spacing = __fdiv_rn(columns.step, (float)across);

    __shared__ float weights[32][THREADS];
    float sum = 0.0f;
    // Each sample has two taps.
    for (int tap = 0; tap < 2 * across;) {
        Columns part{weights};
        for (; tap < 2 * across; tap++) {
            Tap x = tap_at(columns, sample_position(columns, column, tap / 2, column_spacing));
            unsigned at = in_window(entry.columns, tap % 2 ? x.far : x.near);
            if (at < entry.columns.length && !part.add(at, tap % 2 ? x.far_weight : x.near_weight)) break;
        }
        if (part.used == 0) break;
        // A sample's upper row is often the lower one of the sample before.
        unsigned lower = ~0u;
        float below = 0.0f;
        for (int sample = 0; sample < down; sample++) {
            Tap y = tap_at(rows, sample_position(rows, row, sample, row_spacing));
            unsigned upper = in_window(entry.rows, y.near);
            float above = upper == lower ? below : part.sum_of_row(entry, words, upper);
            lower = in_window(entry.rows, y.far), below = part.sum_of_row(entry, words, lower);
            sum += y.near_weight * above + y.far_weight * below;
        }
    }
    targets[i] = sum / (down * across);
}
