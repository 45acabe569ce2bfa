// Rows of a table, picked by index.

template <class Unit>
DEVICE void copy_unit(const void* table, long long from, bool found, void* out, long long to) {
    Unit unit = {};
    if (found) unit = ((const Unit*)table)[from];
    ((Unit*)out)[to] = unit;
}

// It moves bits, in units of 16, 4, 2 or 1 bytes. `width` and `count` are in those units.
KERNEL select_rows(const void* table, const int* indices, void* out, long long table_rows, Divisor width,
                   long long count, int unit_bytes) {
    long long to = thread_index(), row = to;
    if (to >= count) return;
    long long column = width.split(row), index = indices[row], from = index * width.value + column;
    bool found = index >= 0 && index < table_rows;
    if (unit_bytes == 16) copy_unit<uint4>(table, from, found, out, to);
    else if (unit_bytes == 4) copy_unit<unsigned>(table, from, found, out, to);
    else if (unit_bytes == 2) copy_unit<unsigned short>(table, from, found, out, to);
    else copy_unit<unsigned char>(table, from, found, out, to);
}

// From one float to another.
KERNEL select_and_cast_rows(Array table, const int* indices, Array out, long long table_rows, Divisor width,
                            long long count) {
    long long to = thread_index(), row = to;
    if (to >= count) return;
    long long column = width.split(row), index = indices[row];
    store(out, to, index >= 0 && index < table_rows ? load(table, index * width.value + column) : 0.0f);
}

// One element a thread, so that a warp's atomics fall on neighbouring addresses.
KERNEL add_rows(Array rows, const int* indices, float* table, long long table_rows, Divisor width, long long count) {
    long long from = thread_index(), row = from;
    if (from >= count) return;
    long long column = width.split(row), index = indices[row];
    if (index >= 0 && index < table_rows) atomicAdd(table + index * width.value + column, load(rows, from));
}
