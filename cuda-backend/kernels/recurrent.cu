// One step of an LSTM or a GRU, between two matrix products. A thread has one unit of one sample, and updates its
// states in place. A step is too short to be bound by anything but latency, so every load comes before the first store.
// `device/src/kernels/recurrent.rs` names the arrays.

enum { LSTM_GATES = 4, GRU_GATES = 3, SUMS = 4 };

struct Step {
    long long step, batch;
    Divisor units;
    // Null if every sample takes every step.
    const int* lengths;
};

struct Forward {
    void* projected;
    const float *product, *bias;
    void *y, *hidden;
    float* memory;
    // These three are null if no gradient is wanted.
    void* sums;
    float* memories;
    void* hiddens;
};

struct Backward {
    void* sums;
    const float* memories;
    void* dy;
    float *d_hidden, *d_memory;
    void *d_projected, *d_recurrent;
};

// Where a thread's values lie.
struct Unit {
    long long state, sample, unit, row, units;

    DEVICE Unit(const Step& step) : state(thread_index()), sample(state), units(step.units.value) {
        unit = step.units.split(sample);
        row = step.step * step.batch + sample;
    }

    // In `[T, B, parts * H]`.
    DEVICE long long at(int parts = 1, int part = 0) const { return (row * parts + part) * units + unit; }
    DEVICE bool is_running(const Step& step) const { return !step.lengths || step.step < step.lengths[sample]; }
};

DEVICE float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

template <int DTYPE, int GATES>
DEVICE void step_forward(const Step& step, const Forward& a) {
    Unit u(step);
    if (u.sample >= step.batch) return;
    float projected[4] = {}, recurrent[4] = {}, sums[SUMS];
    UNROLLED(gate, GATES) {
        long long column = gate * u.units + u.unit;
        projected[gate] = load(Array{a.projected, DTYPE}, u.at(GATES, gate));
        recurrent[gate] = a.product[u.sample * GATES * u.units + column] + a.bias[column];
    }
    float old_hidden = load(Array{a.hidden, DTYPE}, u.state), old_memory = a.memory[u.state], hidden, memory;
    bool is_running = u.is_running(step);

    UNROLLED(gate, SUMS) sums[gate] = projected[gate] + recurrent[gate];
    if (GATES == LSTM_GATES) {
        memory = logistic(sums[1]) * old_memory + logistic(sums[0]) * tanhf(sums[2]);
        hidden = logistic(sums[3]) * tanhf(memory);
    } else {
        sums[2] = projected[2] + logistic(sums[0]) * recurrent[2];
        sums[3] = recurrent[2];
        float z = logistic(sums[1]);
        hidden = memory = (1.0f - z) * tanhf(sums[2]) + z * old_memory;
    }

    if (a.sums) {
        UNROLLED(gate, SUMS) store(Array{a.sums, DTYPE}, u.at(SUMS, gate), sums[gate]);
        a.memories[u.at()] = old_memory;
        store(Array{a.hiddens, DTYPE}, u.at(), old_hidden);
    }
    store(Array{a.y, DTYPE}, u.at(), is_running ? hidden : 0.0f);
    // A choice and not a branch, so that no load waits for the length.
    store(Array{a.hidden, DTYPE}, u.state, is_running ? hidden : old_hidden);
    a.memory[u.state] = is_running ? memory : old_memory;
}

// The product that follows adds to `d_hidden`. A sample that is past its length adds zeros, and so hands it on.
template <int DTYPE, int GATES>
DEVICE void step_backward(const Step& step, const Backward& a) {
    Unit u(step);
    if (u.sample >= step.batch) return;
    float sums[SUMS], projected[4] = {}, recurrent[4] = {}, d_old_memory;
    UNROLLED(gate, SUMS) sums[gate] = load(Array{a.sums, DTYPE}, u.at(SUMS, gate));
    float memory = a.memories[u.at()], carried = a.d_hidden[u.state], d_memory = a.d_memory[u.state];
    float d_hidden = carried + load(Array{a.dy, DTYPE}, u.at());
    bool is_running = u.is_running(step);

    if (GATES == LSTM_GATES) {
        float i = logistic(sums[0]), f = logistic(sums[1]), g = tanhf(sums[2]), o = logistic(sums[3]);
        float squashed = tanhf(f * memory + i * g), dc = d_memory + d_hidden * o * (1.0f - squashed * squashed);
        projected[0] = dc * g * i * (1.0f - i);
        projected[1] = dc * memory * f * (1.0f - f);
        projected[2] = dc * i * (1.0f - g * g);
        projected[3] = d_hidden * squashed * o * (1.0f - o);
        d_old_memory = dc * f;
    } else {
        float r = logistic(sums[0]), z = logistic(sums[1]), n = tanhf(sums[2]), dh = d_hidden + d_memory;
        float dn = dh * (1.0f - z) * (1.0f - n * n);
        projected[0] = recurrent[0] = dn * sums[3] * r * (1.0f - r);
        projected[1] = recurrent[1] = dh * (memory - n) * z * (1.0f - z);
        projected[2] = dn;
        recurrent[2] = dn * r;
        d_old_memory = dh * z;
    }

    UNROLLED(gate, GATES) {
        long long i = u.at(GATES, gate);
        store(Array{a.d_projected, DTYPE}, i, is_running ? projected[gate] : 0.0f);
        if (GATES == GRU_GATES) store(Array{a.d_recurrent, DTYPE}, i, is_running ? recurrent[gate] : 0.0f);
    }
    a.d_hidden[u.state] = is_running ? 0.0f : carried;
    a.d_memory[u.state] = is_running ? d_old_memory : d_memory;
}

#define STEPS(name, Arrays, body, GATES)                                                       \
    KERNEL VARIANT(name##_f32, (Step step, Arrays arrays), (body<F32, GATES>(step, arrays)))   \
    KERNEL VARIANT(name##_bf16, (Step step, Arrays arrays), (body<BF16, GATES>(step, arrays))) \
    KERNEL VARIANT(name##_f16, (Step step, Arrays arrays), (body<F16, GATES>(step, arrays)))

STEPS(lstm_forward, Forward, step_forward, LSTM_GATES)
STEPS(lstm_backward, Backward, step_backward, LSTM_GATES)
STEPS(gru_forward, Forward, step_forward, GRU_GATES)
STEPS(gru_backward, Backward, step_backward, GRU_GATES)
