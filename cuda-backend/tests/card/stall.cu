// One thread keeps its stream busy.
extern "C" __global__ void stall(int milliseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < milliseconds * 1000000ull);
}
