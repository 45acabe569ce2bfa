// Lookups of single elements. The walk's arrays are the values, the indices, and the table as if each index were 0.

struct Place {
    long long in_values, in_table;
    bool found;

    DEVICE Place(const Walk<long long, 3>& walk, const int* indices, long long size, long long stride) {
        long long offsets[3] = {};
        long long innermost = walk.locate(thread_index(), offsets);
        UNROLLED(k, 3) offsets[k] += innermost * walk.strides[0][k];
        long long index = indices[offsets[1]];
        in_values = offsets[0], in_table = offsets[2] + index * stride, found = index >= 0 && index < size;
    }

    template <class Bits>
    DEVICE void copy(Array table, Array values) const {
        ((Bits*)values.data)[in_values] = found ? ((const Bits*)table.data)[in_table] : 0;
    }
};

KERNEL gather(Array values, const int* indices, Array table, Walk<long long, 3> walk, long long size, long long stride) {
    if (thread_index() >= walk.count) return;
    Place place(walk, indices, size, stride);
    if (table.dtype == F32 || table.dtype == I32) place.copy<unsigned>(table, values);
    else if (table.dtype == U8) place.copy<unsigned char>(table, values);
    else place.copy<unsigned short>(table, values);
}

KERNEL scatter_add(Array values, const int* indices, Array table, Walk<long long, 3> walk, long long size, long long stride) {
    if (thread_index() >= walk.count) return;
    Place place(walk, indices, size, stride);
    if (!place.found) return;
    if (table.dtype == I32) atomicAdd((int*)table.data + place.in_table, ((const int*)values.data)[place.in_values]);
    else atomic_add(table, place.in_table, load(values, place.in_values));
}
