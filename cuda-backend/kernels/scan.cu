// Running sums and linear recurrences along the middle axis of `[outer, steps, inner]`. A thread walks one piece of one
// column. A piece turns the state that it is handed into `factor * state + sum`, so a first kernel finds those two for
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
DEVICE void write(Array a, long long i, float value) { store(a, i, value); }
DEVICE void write(Array a, long long i, unsigned value) { ((unsigned*)a.data)[i] = value; }

template <class T, bool WRITES>
DEVICE void walk_piece(Array x, Array decays, Array y, Summary<T>* summaries, const Scan& scan) {
    // Loads that are in flight together, since each step waits for the one before.
    const int BATCH = 8;
    long long thread = thread_index(), slab = thread / scan.inner / scan.pieces;
    if (slab >= scan.outer) return;
    long long piece = thread / scan.inner % scan.pieces, column = slab * scan.steps * scan.inner + thread % scan.inner;

    T carried = 0, factor = 1;
    for (long long back = WRITES ? piece : 0; back > 0; back--) {
        Summary<T> earlier = summaries[thread - back * scan.inner];
        // A factor that has overflowed must not turn a state of 0 into NaN.
        carried = carried == 0 ? earlier.sum : earlier.factor * carried + earlier.sum;
    }
    long long first = piece * scan.steps_a_piece, end = min(first + scan.steps_a_piece, scan.steps);
    auto place = [&](long long turn) { return column + (scan.backwards ? scan.steps - 1 - turn : turn) * scan.inner; };
    for (long long turn = first; turn < end; turn += BATCH) {
        T terms[BATCH], rates[BATCH];
        UNROLLED(k, BATCH) {
            terms[k] = 0, rates[k] = 1;
            if (turn + k < end) read(x, place(turn + k), terms[k]);
            if (turn + k < end && scan.has_decays) read(decays, place(turn + k), rates[k]);
        }
        UNROLLED(k, BATCH) {
            T state = scan.backwards ? carried + terms[k] : rates[k] * carried + terms[k];
            carried = scan.backwards ? rates[k] * state : state;
            factor *= rates[k];
            if (WRITES && turn + k < end) write(y, place(turn + k), state);
        }
    }
    if (!WRITES) summaries[thread] = {factor, carried};
}

KERNEL summarize_pieces(Array x, Array decays, Array y, void* summaries, Scan scan) {
    if (x.dtype == I32) walk_piece<unsigned, false>(x, decays, y, (Summary<unsigned>*)summaries, scan);
    else walk_piece<float, false>(x, decays, y, (Summary<float>*)summaries, scan);
}

KERNEL scan_pieces(Array x, Array decays, Array y, void* summaries, Scan scan) {
    if (x.dtype == I32) walk_piece<unsigned, true>(x, decays, y, (Summary<unsigned>*)summaries, scan);
    else walk_piece<float, true>(x, decays, y, (Summary<float>*)summaries, scan);
}
