// One bit for each element, which says whether it is positive. A thread takes the eight elements of one byte.

PACKED_KERNEL(pack_signs, (Array x, unsigned char* signs, long long count), (x, signs, count)) {
    long long first = 8 * thread_index();
    if (first >= count) return;
    unsigned byte = 0;
    for (int bit = 0; bit < 8 && first + bit < count; bit += Pack::WIDTH) {
        float values[Pack::WIDTH];
        Pack::read(x, first + bit, values);
        EACH(j) byte |= (unsigned)(values[j] > 0.0f) << (bit + j);
    }
    signs[thread_index()] = byte;
}

// `dy` may be `dx`.
PACKED_KERNEL(apply_signs, (Array dy, const unsigned char* signs, Array dx, long long count), (dy, signs, dx, count)) {
    long long first = 8 * thread_index();
    if (first >= count) return;
    unsigned byte = signs[thread_index()];
    for (int bit = 0; bit < 8 && first + bit < count; bit += Pack::WIDTH) {
        float values[Pack::WIDTH];
        Pack::read(dy, first + bit, values);
        EACH(j) values[j] = byte >> (bit + j) & 1 ? values[j] : 0.0f;
        Pack::write(dx, first + bit, values);
    }
}
