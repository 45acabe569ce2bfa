// Takes many weights to the form that convolutions read, or their gradients back. A thread moves up to 8 channels of
// one tap of one filter.

constexpr int MAX_PIECES = 32;

// `Piece` in cast.rs. `master` is [filters, channels, taps] with any strides, and `cast` a dense [filters, taps, channels].
struct Piece {
    // The master's data is null for filters of zeros.
    Array master, cast;
    // All null without a norm, and the last three in backward.
    const float *gain, *variance, *bias, *mean;
    void* shift;
    int end_block, filters, channels, taps, strides[3];
    int is_cast_aligned, is_master_aligned, accumulates;
};

struct Pieces {
    Piece of[MAX_PIECES];
};

// `count` values, `step` apart. `is_aligned` says that they are 8 neighbours at a multiple of 16 bytes.
struct Run {
    Array array;
    long long first;
    int step, count, is_aligned;

    __device__ void read(float (&values)[8]) const {
        if (is_aligned) return load8(array, first, values);
#pragma unroll
        for (int j = 0; j < 8; j++) values[j] = j < count ? load(array, first + (long long)j * step) : 0.0f;
    }

    __device__ void write(const float (&values)[8]) const {
        if (is_aligned) return store8(array, first, values);
#pragma unroll
        for (int j = 0; j < 8; j++) if (j < count) store(array, first + (long long)j * step, values[j]);
    }
};

extern "C" __global__ void cast_weights(const __grid_constant__ Pieces pieces, float eps, int is_backward) {
    int own = 0;
    while (blockIdx.x >= pieces.of[own].end_block) own++;
    const Piece& piece = pieces.of[own];
    unsigned index = (blockIdx.x - (own > 0 ? pieces.of[own - 1].end_block : 0)) * blockDim.x + threadIdx.x;
    unsigned packs = (piece.channels + 7) / 8, filter = index / (packs * piece.taps), rest = index % (packs * piece.taps);
    if (filter >= piece.filters) return;
    // Neighbouring threads follow the master, which has the most bytes.
    bool taps_first = piece.strides[2] < piece.strides[1];
    int tap = taps_first ? rest % piece.taps : rest / packs, channel = 8 * (taps_first ? rest / piece.taps : rest % packs);
    int count = min(piece.channels - channel, 8);
    long long in_master = (long long)filter * piece.strides[0] + channel * piece.strides[1] + tap * piece.strides[2];
    Run master{piece.master, in_master, piece.strides[1], count, piece.is_master_aligned};
    Run cast{piece.cast, ((long long)filter * piece.taps + tap) * piece.channels + channel, 1, count, piece.is_cast_aligned};

    float scale = piece.gain ? piece.gain[filter] / sqrtf(piece.variance[filter] + eps) : 1.0f;
    if (piece.shift && rest == 0) {
        store(Array{piece.shift, piece.cast.dtype}, filter, piece.bias[filter] - piece.mean[filter] * scale);
    }
    float values[8] = {}, earlier[8] = {};
    if (is_backward) cast.read(values);
    else if (piece.master.data) master.read(values);
    if (piece.accumulates) master.read(earlier);
#pragma unroll
    for (int j = 0; j < 8; j++) values[j] = values[j] * scale + earlier[j];
    if (is_backward) master.write(values);
    else cast.write(values);
}
