// What cuDNN's attention needs before and after it on a padded batch. `given` may be null: every sample has all keys.

__device__ long long key_count(const int* given, long long sample, long long keys) {
    return given ? min((long long)max(given[sample], 0), keys) : keys;
}

// Not every cuDNN takes a length of 0. Such a sample gets one key, and is cleared afterwards.
extern "C" __global__ void write_lengths(
    const int* given, long long batch, long long queries, long long keys, int* query_lengths, int* key_lengths) {
    long long sample = thread_index();
    if (sample >= batch) return;
    query_lengths[sample] = (int)queries;
    key_lengths[sample] = (int)max(key_count(given, sample, keys), 1ll);
}

// Zeroes, in `[B, rows, width]` whose rows lie `pitch` apart, the keys that no query sees, or else the queries that see
// no key.
extern "C" __global__ void clear_unseen(
    const int* given, long long max_keys, uint4* data, long long rows, long long width, long long pitch, int are_keys) {
    long long sample = blockIdx.y, seen = key_count(given, sample, max_keys);
    long long first = are_keys || seen == 0 ? seen : rows;
    for (long long i = first * width + thread_index(); i < rows * width; i += thread_count()) {
        data[(sample * rows + i / width) * pitch + i % width] = make_uint4(0, 0, 0, 0);
    }
}
