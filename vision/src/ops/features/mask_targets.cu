// RoIAlign of bit-packed masks, with ceil(side / size) samples a bin. Follows bins.cuh. A thread makes one bin.

constexpr int MAX_SAMPLES = 4096;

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

__device__ __forceinline__ bool is_set(const Entry& entry, const unsigned* words, unsigned y, unsigned x) {
    if (y >= entry.rows.length || x >= entry.columns.length) return false;
    unsigned bit = y * entry.columns.length + x;
    return words[bit / 32] >> bit % 32 & 1;
}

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

    float sum = 0.0f;
    for (int sample_y = 0; sample_y < down; sample_y++) {
        float position = sample_position(rows, row, sample_y, row_spacing);
        Tap y = tap_at(rows, position);
        unsigned upper = in_window(entry.rows, y.near), lower = in_window(entry.rows, y.far);
        if (!on_map(rows, position) || min(upper, lower) >= entry.rows.length) continue;
        float above = 0.0f, below = 0.0f;
        for (int sample_x = 0; sample_x < across; sample_x++) {
            Tap x = tap_at(columns, sample_position(columns, column, sample_x, column_spacing));
            unsigned left = in_window(entry.columns, x.near), right = in_window(entry.columns, x.far);
            if (is_set(entry, words, upper, left)) above += x.near_weight;
            if (is_set(entry, words, upper, right)) above += x.far_weight;
            if (is_set(entry, words, lower, left)) below += x.near_weight;
            if (is_set(entry, words, lower, right)) below += x.far_weight;
        }
        sum += y.near_weight * above + y.far_weight * below;
    }
    targets[i] = sum / (down * across);
}
