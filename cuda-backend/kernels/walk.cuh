// The way through strided arrays of one shape. Axes run from the innermost out. See `walk.rs`.
// `Index` is `long long`, or `unsigned` where no offset reaches 2³¹, which takes a third of the instructions.
template <class Index, int ARRAYS>
struct Walk {
    static const int MAX_RANK = 6;
    long long count, rank;
    Divisor sizes[MAX_RANK];
    long long strides[MAX_RANK][ARRAYS];

    // Gives the `index`th place's position along the innermost axis, and adds the other axes' steps to `offsets`.
    DEVICE Index locate(Index index, Index (&offsets)[ARRAYS]) const {
        if ((int)rank == 1) return index;
        Index innermost = sizes[0].split(index);
        _Pragma("unroll") for (int axis = 1; axis < MAX_RANK; axis++) {
            bool last = axis + 1 == (int)rank;
            Index position = last ? index : sizes[axis].split(index);
            UNROLLED(k, ARRAYS) offsets[k] += position * (Index)strides[axis][k];
            if (last) break;
        }
        return innermost;
    }
};
