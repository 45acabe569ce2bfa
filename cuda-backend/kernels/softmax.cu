// Softmax and cross entropy. A block of whole warps takes one row at a time.

#define FOR_ROWS(row) for (long long row = blockIdx.x; row < rows; row += gridDim.x)
#define FOR_COLUMNS(column) for (long long column = threadIdx.x; column < columns; column += blockDim.x)

// Hands each warp's value to one lane of every warp. The lanes left over get `neutral`.
DEVICE float exchange_between_warps(float value, float neutral) {
    __shared__ float cells[32];
    unsigned lane = threadIdx.x % 32;
    __syncthreads();
    if (lane == 0) cells[threadIdx.x / 32] = value;
    __syncthreads();
    return lane < blockDim.x / 32 ? cells[lane] : neutral;
}

// A row's largest value, and the sum of the exponentials once that is subtracted.
struct Normaliser {
    float peak, total;

    // Every thread of the block must call it.
    DEVICE Normaliser(Array x, long long start, long long columns) : peak(-INFINITY), total(0.0f) {
        FOR_COLUMNS(column) peak = fmaxf(peak, load(x, start + column));
        peak = warp_max(exchange_between_warps(warp_max(peak), -INFINITY));
        FOR_COLUMNS(column) total += expf(load(x, start + column) - peak);
        total = warp_sum(exchange_between_warps(warp_sum(total), 0.0f));
    }

    DEVICE float probability(float logit) const { return expf(logit - peak) / total; }
};

KERNEL softmax(Array x, Array y, long long rows, long long columns) {
    FOR_ROWS(row) {
        long long start = row * columns;
        Normaliser normaliser(x, start, columns);
        FOR_COLUMNS(column) store(y, start + column, normaliser.probability(load(x, start + column)));
    }
}

KERNEL cross_entropy(Array logits, const int* labels, float* losses, long long rows, long long columns) {
    FOR_ROWS(row) {
        long long start = row * columns, label = labels[row];
        float loss = label < 0 ? 0.0f : NAN;
        if (label >= 0 && label < columns) {
            Normaliser normaliser(logits, start, columns);
            loss = logf(normaliser.total) + (normaliser.peak - load(logits, start + label));
        }
        if (threadIdx.x == 0) losses[row] = loss;
    }
}

KERNEL cross_entropy_backward(Array logits, const int* labels, const float* dlosses, Array dlogits, long long rows,
                              long long columns) {
    FOR_ROWS(row) {
        long long start = row * columns, label = labels[row];
        if (label < 0 || label >= columns) {
            FOR_COLUMNS(column) store(dlogits, start + column, label < 0 ? 0.0f : NAN);
            continue;
        }
        Normaliser normaliser(logits, start, columns);
        float dloss = dlosses[row];
        FOR_COLUMNS(column) {
            float probability = normaliser.probability(load(logits, start + column));
            store(dlogits, start + column, (probability - (column == label)) * dloss);
        }
    }
}
