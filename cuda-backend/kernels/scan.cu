// Running sums and linear recurrences along the middle axis of `[outer, steps, inner]`. A thread walks one piece of one
// column. A piece turns the state that it is handed into `factor * state + sum`, so a first pass finds those two for
// each piece, and the second starts each piece from the ones before it.

struct Scan {
    long long outer, steps, inner, pieces, steps_a_piece, backwards, has_decays;
};

// Integers are `unsigned`, which wraps around.
template <class T>
struct Summary {
    T factor, sum;
};

DEVICE void read(Array a, long long i, float& value) { value = load(a, i); }
DEVICE void read(Array a, long long i, unsigned& value) { value = ((const unsigned*)a.data)[i]; }
DEVICE void write(Array a, long long i, float value) {
    if (a.dtype == F32) ((float*)a.data)[i] = value;
    else ((unsigned short*)a.data)[i] = (unsigned short)detail::pack_pair(a.dtype, value, 0.0f);
}
DEVICE void write(Array a, long long i, unsigned value) { ((unsigned*)a.data)[i] = value; }

// The dtype is a constant, so that no branch comes between the loads.
template <int DTYPE, class T>
DEVICE void walk_piece(Array x, Array decays, Array y, Summary<T>* summaries, const Scan& scan, bool writes) {
    // Loads that are in flight together, since each step waits for the one before.
    const int BATCH = 8;
    long long thread = thread_index(), slab = thread / scan.inner / scan.pieces;
    if (slab >= scan.outer) return;
    long long piece = thread / scan.inner % scan.pieces, column = slab * scan.steps * scan.inner + thread % scan.inner;

    T carried = 0, factor = 1;
#pragma unroll 1
    for (long long back = writes ? piece : 0; back > 0; back--) {
        Summary<T> earlier = summaries[thread - back * scan.inner];
        // A factor that has overflowed must not turn a state of 0 into NaN.
        carried = carried == 0 ? earlier.sum : earlier.factor * carried + earlier.sum;
    }
    long long first = piece * scan.steps_a_piece, end = min(first + scan.steps_a_piece, scan.steps);
    auto place = [&](long long turn) { return column + (scan.backwards ? scan.steps - 1 - turn : turn) * scan.inner; };
#pragma unroll 1
    for (long long turn = first; turn < end; turn += BATCH) {
        T terms[BATCH], rates[BATCH];
        UNROLLED(k, BATCH) {
            long long i = place(min(turn + k, end - 1));
            read(Array{x.data, DTYPE}, i, terms[k]);
            read(Array{decays.data, DTYPE}, i, rates[k]);
        }
        UNROLLED(k, BATCH) {
            if (turn + k >= end) break;
            T rate = scan.has_decays ? rates[k] : 1, state = (scan.backwards ? 1 : rate) * carried + terms[k];
            carried = (scan.backwards ? rate : 1) * state;
            factor *= rate;
            if (writes) write(y, place(turn + k), state);
        }
    }
    if (!writes) summaries[thread] = {factor, carried};
}

// The first pass leaves summaries, and the second writes the results. The variant `single` is for integers.
#define SCAN(name, T, DTYPE)                                                                             \
    KERNEL VARIANT(name, (Array x, Array decays, Array y, Summary<T>* summaries, Scan scan, int writes), \
                   walk_piece<DTYPE>(x, decays, y, summaries, scan, writes))

SCAN(scan_single, unsigned, I32)
SCAN(scan_f32, float, F32)
SCAN(scan_bf16, float, BF16)
SCAN(scan_f16, float, F16)
