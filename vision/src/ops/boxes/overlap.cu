// The kernels that compare boxes with each other: suppression and matching.

__device__ __forceinline__ float area(float4 box) { return __fmul_rn(box.z - box.x, box.w - box.y); }

// Matching tests IoUs for equality, so the intrinsics keep products from fusing with sums, as on the CPU.
__device__ __forceinline__ float iou(float4 a, float4 b) {
    float width = fminf(a.z, b.z) - fmaxf(a.x, b.x), height = fminf(a.w, b.w) - fmaxf(a.y, b.y);
    if (!(width > 0.0f && height > 0.0f)) return 0.0f;
    float both = __fmul_rn(width, height);
    return __fdiv_rn(both, __fsub_rn(__fadd_rn(area(a), area(b)), both));
}

constexpr int NMS_THREADS = 1024;  // One for each pair in a tile of 32 boxes.
constexpr int NMS_CAPACITY = 4096;  // MAX_KEPT in mod.rs.

// Twice a box's centre.
__device__ __forceinline__ float2 middle_of(float4 box) { return make_float2(box.x + box.z, box.y + box.w); }

// How far apart two middles can be along an axis, for an IoU over `max_iou` with a box of these edges. The IoU of the
// sides is no less than that of the boxes. It leaves room for rounding.
__device__ __forceinline__ float reach(float from, float to, float max_iou) {
    float sides = max_iou > 0.0f ? 1.01f / max_iou - 1.0f : INFINITY;
    return sides * fabsf(to - from) + 1e-6f * (fabsf(from) + fabsf(to));
}

// One block serves one group. It settles 32 boxes among themselves, and their survivors then strike out later boxes.
extern "C" __global__ void __launch_bounds__(NMS_THREADS)
suppress(const float4* __restrict__ boxes, const float* scores, float* kept_scores, long long length, float max_iou) {
    __shared__ bool alive[NMS_CAPACITY];
    __shared__ float4 tile[32];
    __shared__ float2 middles[32];
    __shared__ unsigned strikes[32];
    __shared__ unsigned tile_survivors;
    __shared__ int past_last_alive;
    boxes += blockIdx.x * length;
    scores += blockIdx.x * length;
    kept_scores += blockIdx.x * length;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

    if (threadIdx.x == 0) past_last_alive = 0;
    __syncthreads();
    int end = 0;
    for (int i = threadIdx.x; i < length; i += NMS_THREADS) {
        alive[i] = scores[i] > -INFINITY;
        if (alive[i]) end = i + 1;
    }
    if (end > 0) atomicMax(&past_last_alive, end);
    __syncthreads();
    end = past_last_alive;

    for (int first = 0; first < end; first += 32) {
        float4 row = boxes[min(first + warp, end - 1)], column = boxes[min(first + lane, end - 1)];
        unsigned struck = __ballot_sync(~0u, lane > warp && iou(row, column) > max_iou);
        if (lane == 0) strikes[warp] = struck;
        __syncthreads();

        if (warp == 0) {
            unsigned survivors = __ballot_sync(~0u, first + lane < end && alive[first + lane]);
#pragma unroll
            for (int i = 0; i < 32; i++) {
                unsigned victims = strikes[i];
                if (survivors >> i & 1) survivors &= ~victims;
            }
            bool survives = survivors >> lane & 1;
            if (first + lane < end) alive[first + lane] = survives;
            tile[lane] = column, middles[lane] = middle_of(column);
            if (lane == 0) tile_survivors = survivors;
        }
        __syncthreads();

        // The next round writes only `strikes` before its first barrier, so this round needs none at its end.
        unsigned survivors = tile_survivors;
        for (int i = first + 32 + threadIdx.x; i < end; i += NMS_THREADS) {
            if (!alive[i]) continue;
            float4 box = boxes[i];
            float2 middle = middle_of(box), most = {reach(box.x, box.z, max_iou), reach(box.y, box.w, max_iou)};
            unsigned near = survivors;
#pragma unroll 16
            for (int j = 0; j < 32; j++) {
                float2 other = middles[j];
                if ((fabsf(other.x - middle.x) > most.x) | (fabsf(other.y - middle.y) > most.y)) near &= ~(1u << j);
            }
            while (near && !(iou(tile[__ffs(near) - 1], box) > max_iou)) near &= near - 1;
            if (near) alive[i] = false;
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += NMS_THREADS) kept_scores[i] = alive[i] ? scores[i] : -INFINITY;
}

constexpr int MATCH_THREADS = 256;  // Also the objects in a tile.
constexpr int BACKGROUND = -1, IGNORED = -2;

// The boxes to be matched. A thread serves one of them, and blockIdx.y is its image.
struct Candidates {
    const float4* boxes;
    const int* counts;  // Null if all images share one full list.
    long long length;

    __device__ bool has(long long i) const { return i < length && (!counts || i < counts[blockIdx.y]); }
    __device__ float4 at(long long i) const {
        return has(i) ? boxes[(counts ? blockIdx.y * length : 0) + i] : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    }
};

// The least box around those of a warp. Neighbouring anchors lie close together, so it misses most objects.
__device__ __forceinline__ float4 hull_of_warp(float4 box) {
    return make_float4(-warp_max(-box.x), -warp_max(-box.y), warp_max(box.z), warp_max(box.w));
}

__device__ __forceinline__ bool touch(float4 a, float4 b) { return !(a.x > b.z || b.x > a.z || a.y > b.w || b.y > a.w); }

// Calls `visit`, in order, for each index below `count` that passes `test`. The warp's lanes share the tests.
template <class Test, class Visit>
__device__ __forceinline__ void for_each_passing(int count, Test test, Visit visit) {
    for (int first = 0; first < count; first += 32) {
        int own = first + threadIdx.x % 32;
        for (unsigned left = __ballot_sync(~0u, own < count && test(own)); left; left &= left - 1) visit(first + __ffs(left) - 1);
    }
}

extern "C" __global__ void clear_best_ious(float* best_ious, long long count) {
    if (thread_index() < count) best_ious[thread_index()] = 0.0f;
}

// Raises each object's best IoU. Floats from zero up order as their bits do.
extern "C" __global__ void __launch_bounds__(MATCH_THREADS)
find_best_ious(const float4* boxes, const int* counts, long long length, const float4* objects,
               const int* object_counts, long long slots, int* best_ious) {
    __shared__ float4 tile[MATCH_THREADS];
    __shared__ int tile_best[MATCH_THREADS];
    float4 box = Candidates{boxes, counts, length}.at(thread_index()), hull = hull_of_warp(box);
    int object_count = (int)min((long long)object_counts[blockIdx.y], slots);
    for (int first = 0; first < object_count; first += MATCH_THREADS) {
        int size = min(object_count - first, MATCH_THREADS), own = threadIdx.x;
        long long slot = blockIdx.y * slots + first + own;
        if (own < size) tile[own] = objects[slot];
        tile_best[own] = 0;
        __syncthreads();
        for_each_passing(size, [&](int j) { return touch(tile[j], hull); }, [&](int j) {
            float overlap = iou(tile[j], box);
            // The warp reduces first, since atomics on one address queue up.
            overlap = warp_max(overlap > 0.0f ? overlap : 0.0f);
            if (own % 32 == 0) atomicMax(&tile_best[j], __float_as_int(overlap));
        });
        __syncthreads();
        if (own < size && tile_best[own] > 0) atomicMax(&best_ious[slot], tile_best[own]);
    }
}

// `best_ious` is null if nothing is to be rescued.
extern "C" __global__ void __launch_bounds__(MATCH_THREADS)
match_boxes(const float4* boxes, const int* counts, long long length, const float4* objects, const int* object_counts,
            long long slots, const float* best_ious, int* matches, float positive_from, float negative_under) {
    __shared__ float4 tile[MATCH_THREADS];
    __shared__ float tile_best[MATCH_THREADS];
    Candidates candidates{boxes, counts, length};
    long long i = thread_index();
    float4 box = candidates.at(i), hull = hull_of_warp(box);
    int object_count = (int)min((long long)object_counts[blockIdx.y], slots), best_object = 0;
    float best = 0.0f;
    bool rescued = false;
    for (int first = 0; first < object_count; first += MATCH_THREADS) {
        int size = min(object_count - first, MATCH_THREADS), own = threadIdx.x;
        if (own < size) {
            long long slot = blockIdx.y * slots + first + own;
            tile[own] = objects[slot];
            tile_best[own] = best_ious ? best_ious[slot] : -1.0f;
        }
        __syncthreads();
        // Every box ties an object that none overlaps.
        for_each_passing(size, [&](int j) { return touch(tile[j], hull) || tile_best[j] == 0.0f; }, [&](int j) {
            float overlap = iou(tile[j], box);
            rescued |= overlap == tile_best[j];
            if (overlap > best) {
                best = overlap;
                best_object = first + j;
            }
        });
        __syncthreads();
    }
    int match = rescued || best >= positive_from ? best_object : best < negative_under ? BACKGROUND : IGNORED;
    if (i < length) matches[blockIdx.y * length + i] = candidates.has(i) ? match : IGNORED;
}
