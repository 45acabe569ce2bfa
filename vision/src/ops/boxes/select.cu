// Picks the largest keys of a long list, in order. One block serves one list, and needs no workspace.

typedef unsigned long long Key;  // A 32-bit rank above the inverted index, so no two are equal. 0 means absent.

constexpr int THREADS = 1024;   // One for each value of a digit.
constexpr int DIGIT_BITS = 10;
constexpr int INDEX_BITS = 28;
constexpr int KEY_BITS = 32 + INDEX_BITS;
constexpr int INDEX_MASK = (1 << INDEX_BITS) - 1;
constexpr int CAPACITY = 4096;  // MAX_KEPT in mod.rs.
constexpr int BATCH = 4;        // Loads that a thread has in flight: one block alone cannot hide their latency.

struct Selection {
    Key keys[CAPACITY];
    int histogram[THREADS];
    int warp_totals[THREADS / 32];
    int digit, above_digit, from_digit, gathered;
};

__device__ __forceinline__ Key make_key(unsigned rank, int index) {
    return (Key)rank << INDEX_BITS | (Key)(INDEX_MASK - index);
}

__device__ __forceinline__ int index_of(Key key) { return INDEX_MASK - (int)(key & INDEX_MASK); }

template <class KeyAt, class Visit>
__device__ __forceinline__ void for_each_key(KeyAt key_at, int length, Visit visit) {
    for (int first = threadIdx.x; first < length; first += BATCH * THREADS) {
        Key keys[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; j++) keys[j] = key_at(min(first + j * THREADS, length - 1));
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            if (first + j * THREADS < length && keys[j] != 0) visit(keys[j]);
        }
    }
}

// A bound that the `wanted` largest keys reach, and at most `most` keys in all. Each pass settles one digit of it.
template <class KeyAt>
__device__ __forceinline__ Key lower_bound(Selection& s, KeyAt key_at, int length, int wanted, int most) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, digit = THREADS - 1 - threadIdx.x;
    Key bound = 0;
    int above = 0, reaching = length;
    for (int shift = KEY_BITS - DIGIT_BITS; shift >= 0 && reaching > most; shift -= DIGIT_BITS) {
        s.histogram[threadIdx.x] = 0;
        __syncthreads();
        for_each_key(key_at, length, [&](Key key) {
            Key rest = (key ^ bound) >> shift;
            if (rest < THREADS) atomicAdd(&s.histogram[rest], 1);
        });
        __syncthreads();

        // Counts the keys from the top digit down to this thread's.
        int own = s.histogram[digit], total = own;
        for (int step = 1; step < 32; step *= 2) {
            int earlier = __shfl_up_sync(~0u, total, step);
            if (lane >= step) total += earlier;
        }
        if (lane == 31) s.warp_totals[warp] = total;
        __syncthreads();
        total += above;
        for (int earlier = 0; earlier < warp; earlier++) total += s.warp_totals[earlier];
        // Exactly one thread passes. Digit 0 does if there are fewer keys than wanted.
        if (total - own < wanted && (total >= wanted || digit == 0)) {
            s.digit = digit;
            s.above_digit = total - own;
            s.from_digit = total;
        }
        __syncthreads();
        bound |= (Key)s.digit << shift;
        above = s.above_digit;
        reaching = s.from_digit;
    }
    return bound;
}

// A bitonic sort, largest first. `size` is a power of two.
__device__ __forceinline__ void sort_keys(Key* keys, int size) {
    for (int run = 2; run <= size; run *= 2) {
        for (int gap = run / 2; gap > 0; gap /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                int low = 2 * pair - (pair & (gap - 1));
                Key a = keys[low], b = keys[low + gap];
                if ((a < b) == ((low & run) == 0)) {
                    keys[low] = b;
                    keys[low + gap] = a;
                }
            }
            __syncthreads();
        }
    }
}

// Lists the keys that reach `bound`, as far as they fit, and returns how many do.
template <class KeyAt>
__device__ __forceinline__ int gather(Selection& s, KeyAt key_at, int length, Key bound) {
    __syncthreads();
    if (threadIdx.x == 0) s.gathered = 0;
    __syncthreads();
    for_each_key(key_at, length, [&](Key key) {
        int place = key >= bound ? atomicAdd(&s.gathered, 1) : CAPACITY;
        if (place < CAPACITY) s.keys[place] = key;
    });
    __syncthreads();
    return s.gathered;
}

constexpr Key NO_GUESS = ~0ull;

// Writes the indices of the largest keys, at most `wanted` <= CAPACITY, and returns how many. The whole block calls it.
// A good `guess` at a bound spares the search for one, and a bad one changes no result.
template <class KeyAt>
__device__ __forceinline__ int select_largest(Selection& s, KeyAt key_at, int length, int wanted, Key guess, int* indices) {
    if (wanted == 0) return 0;
    int gathered, size = 1;
    for (;; guess = NO_GUESS) {
        Key bound = guess == NO_GUESS ? lower_bound(s, key_at, length, wanted, CAPACITY) : guess;
        gathered = gather(s, key_at, length, bound);
        if (guess == NO_GUESS || (gathered <= CAPACITY && (gathered >= wanted || bound == 0))) break;
    }
    while (size < gathered) size *= 2;
    for (int i = gathered + threadIdx.x; i < size; i += THREADS) s.keys[i] = 0;
    __syncthreads();
    sort_keys(s.keys, size);
    int count = min(gathered, wanted);
    for (int i = threadIdx.x; i < count; i += THREADS) indices[i] = index_of(s.keys[i]);
    return count;
}

// Bits that order as the scores do, with both zeros alike.
__device__ __forceinline__ Key score_key(float score, int index) {
    unsigned bits = __float_as_uint(score);
    return score > -INFINITY ? make_key(score < 0.0f ? ~bits : bits | 0x80000000u, index) : 0;
}

// A prime, so that a sample does not keep to one kind of anchor, or to a few columns of a map.
constexpr int SAMPLE_STEP = 17;

template <class ScoreAt>
__device__ __forceinline__ void top_k(Selection& s, ScoreAt score_at, int length, int keep, int* indices) {
    auto key_at = [=](int i) { return score_key(score_at(i), i); };
    // The search passes over its keys several times. So in a long list it takes a sample, and leaves a margin each way.
    int wanted = keep / SAMPLE_STEP * 5 / 4 + 12, most = min(wanted * 4 / 3, CAPACITY / SAMPLE_STEP * 3 / 4);
    Key guess = NO_GUESS;
    if (length > 4 * CAPACITY && wanted <= most) {
        guess = lower_bound(s, [=](int i) { return key_at(i * SAMPLE_STEP); }, length / SAMPLE_STEP, wanted, most);
    }
    int count = select_largest(s, key_at, length, keep, guess, indices);
    for (int i = count + threadIdx.x; i < keep; i += THREADS) indices[i] = -1;
}

extern "C" __global__ void __launch_bounds__(THREADS)
top_scores(const float* __restrict__ scores, int* indices, long long length, long long keep) {
    __shared__ Selection s;
    scores += blockIdx.x * length;
    top_k(s, [=](int i) { return scores[i]; }, (int)length, (int)keep, indices + blockIdx.x * keep);
}

// The maps of some consecutive levels.
struct Heads {
    void* data[8];
    long long pixels[8];
};

// Levels of `indices`, which is [images, levels, keep], from `first_level` on. The first 3 of a pixel's 16 channels are scores.
extern "C" __global__ void __launch_bounds__(THREADS)
top_anchors(const __grid_constant__ Heads heads, int dtype, int* indices, long long first_level, long long levels, long long keep) {
    __shared__ Selection s;
    Array head{heads.data[blockIdx.y], dtype};
    long long pixels = heads.pixels[blockIdx.y];
    auto scores_as = [=](int dtype) {
        return [=](int i) { return load(Array{head.data, dtype}, (blockIdx.x * pixels + i / 3) * 16 + i % 3); };
    };
    indices += (blockIdx.x * levels + first_level + blockIdx.y) * keep;
    // A constant dtype leaves no branch between the loads of a batch.
    if (head.dtype == F32) top_k(s, scores_as(F32), (int)pixels * 3, (int)keep, indices);
    else if (head.dtype == F16) top_k(s, scores_as(F16), (int)pixels * 3, (int)keep, indices);
    else top_k(s, scores_as(BF16), (int)pixels * 3, (int)keep, indices);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample(const int* __restrict__ matches, int* indices, long long length, long long samples, long long max_positive,
       int shuffle, unsigned long long seed, long long first_place, long long step) {
    __shared__ Selection s;
    matches += blockIdx.x * length;
    indices += blockIdx.x * samples;
    Key image = first_place + blockIdx.x * step;
    int count = 0;
    for (int positives = 1; positives >= 0; positives--) {
        auto key_at = [=](int i) {
            int match = matches[i];
            if (positives ? match < 0 : match != -1) return (Key)0;
            return make_key(shuffle ? (unsigned)(random_bits(seed, image << 32 | (Key)i) >> 32) : 0u, i);
        };
        int wanted = positives ? (int)max_positive : (int)samples - count;
        // Positives are few. Nearly all else is negative, and ranks are uniform, so a share of them holds enough.
        Key share = min(((Key)(2 * wanted + 64) << 32) / max(length, 1ll), 1ull << 32);
        Key guess = positives || !shuffle ? 0 : ((1ull << 32) - share) << INDEX_BITS;
        count += select_largest(s, key_at, (int)length, wanted, guess, indices + count);
    }
    for (int i = count + threadIdx.x; i < samples; i += THREADS) indices[i] = -1;
}
