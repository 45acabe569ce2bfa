// Hopper's copy engine, which fetches a box of a matrix into shared memory, and the barriers that say when it has.

// What the driver's `cuTensorMapEncodeTiled` writes.
struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

#if __CUDA_ARCH__ >= 900
namespace copy_engine {

DEVICE unsigned address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

// In shared memory. A phase ends once it has had all its arrivals, and the bytes that those announced.
struct Barrier {
    unsigned long long state;

    DEVICE void start(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals) : "memory");
    }

    DEVICE void arrive_and_announce(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes) : "memory");
    }

    // At the same place in any block of the cluster.
    DEVICE void arrive_in(int block) {
        asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                     ::"r"(address_of(this)), "r"(block) : "memory");
    }

    // Waits until the phase of this parity has ended. On a new barrier, the odd one has.
    DEVICE void await(unsigned parity) {
        unsigned has_ended;
        do {
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(has_ended) : "r"(address_of(this)), "r"(parity) : "memory");
        } while (!has_ended);
    }
};

// Comes between starting barriers and the `sync_cluster` after which others use them.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

// Starts to copy the box whose corner is at `(row, column)`. What lies past the matrix comes as zeros.
DEVICE void copy_box(void* to, const TensorMap& map, int row, int column, Barrier& barrier) {
    asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(address_of(to)), "l"(&map), "r"(column), "r"(row), "r"(address_of(&barrier)) : "memory");
}

// The same to both blocks of a cluster of two, each of whose barriers counts it.
DEVICE void copy_box_to_both(void* to, const TensorMap& map, int row, int column, Barrier& barrier) {
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;"
                 ::"r"(address_of(to)), "l"(&map), "r"(column), "r"(row), "r"(address_of(&barrier)) : "memory");
}

}  // namespace copy_engine
#endif
