// Attention's sizes, and what it does to a score. `attention.rs` in the device crate says what each field means.
namespace scoring {

// Where a row's peak starts, so that a row that has seen nothing yet subtracts no infinity.
constexpr float LOWEST = -3.402823466e38f;

// A mask or a bias. Its data is null if there is none, and its strides are 0 where it is broadcast.
struct Extra {
    Array array;
    long long sample_stride, head_stride, query_stride, key_stride;

    DEVICE long long place(long long sample, long long head, long long query, long long key) const {
        return sample * sample_stride + head * head_stride + query * query_stride + key * key_stride;
    }
};

struct Dropout {
    long long is_on;
    unsigned long long seed;
    unsigned threshold;
    float gain;

    DEVICE unsigned start(long long row) const { return random_bits(seed, row); }

    // A key's weight, in the row with this start.
    DEVICE bool keeps(unsigned start, unsigned key) const {
        unsigned bits = start + key * 0x9e3779b9u;
        bits = (bits ^ bits >> 16) * 0x7feb352du;
        return (bits ^ bits >> 15) * 0x846ca68bu >= threshold;
    }

    DEVICE float factor(unsigned start, unsigned key) const { return keeps(start, key) ? gain : 0.0f; }
};

// The log of a row's denominator, in two parts.
struct LogTotal {
    float peak, rest;
};

struct Sizes {
    long long batch, heads, key_heads, queries, keys, size, value_size, causal;
    // The band.
    long long first, last;
    const int *key_lengths, *segments;
    Extra mask, bias;
    Dropout dropout;

    DEVICE long long keys_of(long long sample) const {
        return key_lengths ? min((long long)max(key_lengths[sample], 0), keys) : keys;
    }

    DEVICE long long row(long long sample, long long head, long long query) const {
        return (sample * heads + head) * queries + query;
    }

    DEVICE bool has_extras() const { return segments || mask.array.data || bias.array.data; }

    // The score with its bias, or minus infinity if the segments or the mask hide the key. Query and key exist.
    DEVICE float with_extras(float score, long long sample, long long head, long long query, long long key) const {
        if (segments && segments[sample * keys + query] != segments[sample * keys + key]) return -INFINITY;
        if (mask.array.data && !((const char*)mask.array.data)[mask.place(sample, head, query, key)]) return -INFINITY;
        // Not fused with the scale, so that backward gets the same bits.
        return bias.array.data ? __fadd_rn(score, load(bias.array, bias.place(sample, head, query, key))) : score;
    }

    DEVICE void write(float* lse, long long row, LogTotal total) const {
        if (bias.array.data) lse[2 * row] = total.peak, lse[2 * row + 1] = total.rest;
        else lse[row] = total.peak + total.rest;
    }

    DEVICE LogTotal read(const float* lse, long long row) const {
        return bias.array.data ? LogTotal{lse[2 * row], lse[2 * row + 1]} : LogTotal{lse[row], 0.0f};
    }
};

static_assert(sizeof(Sizes) == 27 * 8, "`size_words` in attention_job.rs writes it");

}  // namespace scoring

#define LIST(...) __VA_ARGS__
// A kernel whose own parameters follow the sizes and the scale.
#define ATTENTION_VARIANT(bounds, name, body, parameters, arguments)                                             \
    KERNEL __launch_bounds__(LIST bounds) VARIANT(name, (const __grid_constant__ Sizes s, float scale, LIST parameters), \
                                            (body(s, scale, LIST arguments)))
