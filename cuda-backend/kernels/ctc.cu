// Connectionist temporal classification. A text's states are its labels with a blank before, between and after them.

// One text, with its lengths and labels brought into range.
struct Text {
    const int* labels;
    long long frames, states, classes, blank;

    DEVICE Text(long long text, const int* all_labels, const int* frame_counts, const int* label_counts, long long height,
                long long longest, long long classes, long long blank)
        : labels(all_labels + text * longest), classes(classes), blank(blank) {
        frames = min((long long)max(frame_counts[text], 0), height);
        states = 2 * min((long long)max(label_counts[text], 0), longest) + 1;
    }

    DEVICE long long class_of(long long state) const {
        return state % 2 == 0 ? blank : min((long long)max(labels[state / 2], 0), classes - 1);
    }
};

DEVICE float log_sum_exp(float a, float b, float c) {
    float peak = fmaxf(a, fmaxf(b, c));
    // The sum keeps a NaN.
    if (peak == -INFINITY) return a + b + c;
    return logf(expf(a - peak) + expf(b - peak) + expf(c - peak)) + peak;
}

// A block for each text. Its threads share the states, and go through the frames together.
KERNEL ctc_paths(Array log_probs, const int* labels, const int* frame_counts, const int* label_counts, long long height,
                 long long longest, long long classes, long long blank, float* table, float* losses, int reversed) {
    long long n = blockIdx.x, width = 2 * longest + 1;
    Text text(n, labels, frame_counts, label_counts, height, longest, classes, blank);
    auto class_of = [&](long long state) { return text.class_of(reversed ? text.states - 1 - state : state); };
    for (long long frame = 0; frame < text.frames; frame++) {
        float* row = table + (n * height + frame) * width;
        long long first = (n * height + (reversed ? text.frames - 1 - frame : frame)) * classes;
        for (long long state = threadIdx.x; state < text.states; state += blockDim.x) {
            float before = state < 2 ? 0.0f : -INFINITY;
            if (frame > 0) {
                const float* last = row - width + state;
                // A path may skip a blank, unless that parts two equal labels.
                bool skips = state >= 2 && class_of(state) != class_of(state - 2);
                before = log_sum_exp(skips ? last[-2] : -INFINITY, state >= 1 ? last[-1] : -INFINITY, last[0]);
            }
            row[state] = before + load(log_probs, first + class_of(state));
        }
        __syncthreads();
    }
    if (threadIdx.x != 0) return;
    if (text.frames == 0) {
        losses[n] = text.states == 1 ? 0.0f : INFINITY;
        return;
    }
    const float* end = table + (n * height + text.frames - 1) * width + text.states - 1;
    losses[n] = -log_sum_exp(-INFINITY, text.states > 1 ? end[-1] : -INFINITY, end[0]);
}

// A thread for each frame of each text, so that the states of one class add up in a fixed order.
KERNEL ctc_gradient(Array log_probs, const int* labels, const int* frame_counts, const int* label_counts,
                    long long height, long long longest, long long classes, long long blank, const float* onward,
                    const float* back, const float* losses, const float* dlosses, float* gradient, long long rows) {
    long long width = 2 * longest + 1;
    for (long long row = thread_index(); row < rows; row += thread_count()) {
        long long n = row / height, frame = row % height;
        Text text(n, labels, frame_counts, label_counts, height, longest, classes, blank);
        if (frame >= text.frames || dlosses[n] == 0.0f) continue;
        const float* mirrored = back + (n * height + text.frames - 1 - frame) * width + text.states - 1;
        for (long long state = 0; state < text.states; state++) {
            long long i = row * classes + text.class_of(state);
            float log_prob = load(log_probs, i);
            if (log_prob == -INFINITY) continue;
            // Both tables count this frame.
            gradient[i] -= expf(onward[row * width + state] + mirrored[-state] - log_prob + losses[n]) * dlosses[n];
        }
    }
}
