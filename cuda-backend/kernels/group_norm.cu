// Group norm. One kernel sums over each image's pixels, and a second gives each group a block to finish with.

struct Grouping {
    long long images, groups, members, pixels, splits;
};

// The median of three of a channel's pixels, so that no outlier is taken. Distances from it are of the size of the
// spread, so a large mean does not use up the digits.
DEVICE float origin_of(Array x, long long first, long long pixels, long long channels) {
    auto at = [&](int sevenths) { return load(x, first + pixels * sevenths / 7 * channels); };
    float a = at(1), b = at(3), c = at(5);
    return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// Σ (x - origin)² and Σ (x - origin).
WAVE_KERNEL(sum_moments, (Array x, float* products, float* sums, Tiling tiling), (x, products, sums, tiling)) {
    Column column(tiling);
    float origins[Pack::WIDTH] = {};
    long long first = (column.outer * tiling.rows * tiling.packs + column.pack) * Pack::WIDTH;
    if (column.exists) EACH(j) origins[j] = origin_of(x, first + j, tiling.rows, tiling.packs * Pack::WIDTH);
    sum_products<Pack>({x}, products, sums, tiling, column, [&](long long, auto& values, auto& a, auto& b) {
        EACH(j) a[j] = b[j] = values[0][j] - origins[j];
    });
}

// Σ dy * (x - mean) and Σ dy.
WAVE_KERNEL(sum_gradients,
            (Array dy, Array x, const Statistics* statistics, Divisor members, float* products, float* sums, Tiling tiling),
            (dy, x, statistics, members, products, sums, tiling)) {
    Column column(tiling);
    float means[Pack::WIDTH] = {};
    long long first = (column.outer * tiling.packs + column.pack) * Pack::WIDTH;
    if (column.exists) EACH(j) means[j] = statistics[members.divide(first + j)].mean;
    sum_products<Pack>({dy, x}, products, sums, tiling, column, [&](long long, auto& values, auto& a, auto& b) {
        EACH(j) a[j] = values[0][j], b[j] = values[1][j] - means[j];
    });
}

// A block's group of one image. Each of its channels has a place in arrays `[images, channels]`.
struct Group {
    const Grouping& sizes;
    RowTeam team;

    DEVICE Group(const Grouping& sizes) : sizes(sizes), team(gridDim.x, sizes.members, 8) {}

    // Adds up the splits of `partials[n]` into `totals[n]`, which are the same arrays if there is one split.
    DEVICE void gather(const float* const (&partials)[2], float* const (&totals)[2]) const {
        if (sizes.splits == 1) return;
        int sharers = 32;
        while (sharers > 1 && sharers * sizes.members > BLOCK_THREADS) sharers /= 2;
        long long set = gridDim.x * sizes.members;
        for (long long first = 0; first < sizes.members; first += BLOCK_THREADS / sharers) {
            long long member = first + threadIdx.x / sharers, place = team.start + member;
            float own[2] = {};
#pragma unroll 4
            for (int split = threadIdx.x % sharers; split < (member < sizes.members ? sizes.splits : 0); split += sharers) {
                UNROLLED(n, 2) own[n] += partials[n][split * set + place];
            }
            for (int distance = sharers / 2; distance > 0; distance /= 2) {
                UNROLLED(n, 2) own[n] += __shfl_xor_sync(0xffffffffu, own[n], distance);
            }
            if (member < sizes.members && threadIdx.x % sharers == 0) UNROLLED(n, 2) totals[n][place] = own[n];
        }
        __syncthreads();
    }

    // Calls `visit(place, channel)` for this thread's channels.
    template <class Visit>
    DEVICE void for_each(Visit visit) const {
        long long first = blockIdx.x % (unsigned)sizes.groups * sizes.members;
        for (long long member = threadIdx.x; member < sizes.members; member += BLOCK_THREADS) {
            visit(team.start + member, first + member);
        }
    }

    template <class Term>
    DEVICE float mean_of(Term term) const {
        float total = 0.0f;
        for_each([&](long long place, long long channel) { total += term(place, channel); });
        return team.total(total) / sizes.members;
    }
};

// `scale` and `shift` first hold the sums. `bias` may be null.
ANY_KERNEL(finish_factors, (Array x, const float* weight, const float* bias, float eps, Statistics* statistics,
                            const float* products, const float* sums, float* scale, float* shift, Grouping sizes),
           (x, weight, bias, eps, statistics, products, sums, scale, shift, sizes)) {
    Group group(sizes);
    group.gather({products, sums}, {scale, shift});
    long long first_pixel = blockIdx.x / (unsigned)sizes.groups * sizes.pixels * sizes.groups * sizes.members;
    auto offset = [&](long long place) { return shift[place] / sizes.pixels; };
    auto of_channel = [&](long long place, long long channel) {
        return origin_of(x, first_pixel + channel, sizes.pixels, sizes.groups * sizes.members) + offset(place);
    };
    float mean = group.mean_of(of_channel);
    float variance = group.mean_of([&](long long place, long long channel) {
        float within = scale[place] / sizes.pixels - offset(place) * offset(place), gap = of_channel(place, channel) - mean;
        return (within < 0.0f ? 0.0f : within) + gap * gap;
    });
    float gain = 1.0f / sqrtf(variance + eps);
    if (threadIdx.x == 0) statistics[blockIdx.x] = {mean, gain};
    group.for_each([&](long long place, long long channel) {
        float factor = gain * weight[channel];
        scale[place] = factor, shift[place] = (bias ? bias[channel] : 0.0f) - mean * factor;
    });
}

ANY_KERNEL(finish_gradients, (const Statistics* statistics, const float* weight, float* scale, float* slope,
                              float* level, const float* products, const float* sums, float* dweight, float* dbias,
                              Grouping sizes),
           (statistics, weight, scale, slope, level, products, sums, dweight, dbias, sizes)) {
    Group group(sizes);
    group.gather({products, sums}, {dweight, dbias});
    Statistics own = statistics[blockIdx.x];
    group.for_each([&](long long place, long long) { dweight[place] *= own.gain; });
    auto pull = [&](const float* totals) {
        auto term = [&](long long place, long long channel) { return totals[place] * own.gain * weight[channel]; };
        return group.mean_of(term) / -sizes.pixels;
    };
    float of_x = pull(dweight) * own.gain, of_one = pull(dbias) - of_x * own.mean;
    group.for_each([&](long long place, long long channel) {
        scale[place] = own.gain * weight[channel], slope[place] = of_x, level[place] = of_one;
    });
}
