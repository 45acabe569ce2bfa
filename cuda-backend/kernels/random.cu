// Random tensors. Each kernel follows `Distribution::sample`.

DEVICE float unit_interval(unsigned long long bits) { return ((unsigned)bits & 0xffffffu) / 16777216.0f; }

KERNEL uniform(Array out, long long count, unsigned long long seed, float low, float high) {
    long long i = thread_index();
    // `__fmul_rn` is never fused with the addition, so the result has the CPU's bits.
    if (i < count) store(out, i, low + __fmul_rn(high - low, unit_interval(random_bits(seed, i) >> 40)));
}

KERNEL normal(Array out, long long count, unsigned long long seed, float mean, float deviation) {
    long long i = thread_index();
    if (i >= count) return;
    unsigned long long bits = random_bits(seed, i);
    float radius = sqrtf(-2.0f * logf(1.0f - unit_interval(bits >> 40)));
    // `cosf` would take local memory, for its large arguments.
    store(out, i, mean + deviation * radius * cospif(2.0f * unit_interval(bits)));
}

KERNEL integers(unsigned* out, long long count, unsigned long long seed, int low, unsigned long long span) {
    long long i = thread_index();
    if (i < count) out[i] = low + (unsigned)__umul64hi(random_bits(seed, i), span);
}
