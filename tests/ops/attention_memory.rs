use ebbtide::{AttentionOptions, DType, Device, Tensor, checkpoint};
use ebbtide_testing::{Case, assert_close, cases, random_values, tolerance};

pub fn cases() -> Vec<Case> {
    cases![
        views_of_one_projection_are_not_copied,
        views_give_what_separate_tensors_give,
        a_checkpoint_replays_it,
        memory_grows_linearly_with_the_length,
    ]
}

const HEADS: usize = 4;
const SIZE: usize = 16;

fn projection(length: usize, dtype: DType, device: &Device) -> Tensor {
    let shape = [2, length, 3 * HEADS * SIZE];
    Tensor::from_slice(&random_values(shape.iter().product(), 0), shape, device).cast(dtype).tracked()
}

/// `[B, S, 3 · H · D]` → `[B, S, H · D]`, as in a transformer.
fn attend(projected: Tensor, prepare: fn(Tensor) -> Tensor, options: AttentionOptions) -> Tensor {
    let [batch, length, _] = projected.dims();
    let parts: [Tensor; 3] = projected.chunk(2, 3).try_into().unwrap();
    let [q, k, v] = parts.map(|part| prepare(part.reshape([batch, length, HEADS, SIZE]).transpose(1, 2)));
    q.attention(k, v, options.causal()).transpose(1, 2).flatten(2)
}

/// The output and the gradient.
fn step(x: &Tensor, op: impl FnOnce(Tensor) -> Tensor) -> [Tensor; 2] {
    let y = op(x.clone());
    let gradients = y.clone().backward_from(y.clone().detach()).unwrap();
    [y, gradients.of(x).unwrap().clone()]
}

fn assert_same_step(actual: [Tensor; 2], expected: [Tensor; 2]) {
    for (actual, expected) in actual.iter().zip(expected) {
        assert_close(actual, &expected.to_vec().unwrap(), tolerance(expected.dtype()));
    }
}

fn views_of_one_projection_are_not_copied(device: &Device) {
    let x = projection(128, DType::BF16, device);
    let (before, part, lse) = (device.memory_stats().allocated.0, x.count() / 3 * 2, 2 * HEADS * 128 * 4);
    let profile = device.profile(|| {
        let y = attend(x.clone(), |view| view, AttentionOptions::new());
        assert_eq!(device.memory_stats().allocated.0 - before, part + lse);
        y.clone().backward_from(y.detach())
    });
    assert_eq!(profile.unwrap().1.launches, 2, "one kernel each way, and no copy of a gradient");
}

fn views_give_what_separate_tensors_give(device: &Device) {
    for (length, dtype) in [(37, DType::F32), (128, DType::BF16)] {
        let x = projection(length, dtype, device);
        let run = |prepare| step(&x, |x| attend(x, prepare, AttentionOptions::new()));
        assert_same_step(run(|view| view), run(Tensor::contiguous));
    }
}

fn a_checkpoint_replays_it(device: &Device) {
    for dtype in [DType::F32, DType::BF16] {
        let x = projection(70, dtype, device);
        let options = AttentionOptions::new().key_lengths(Tensor::from_slice(&[20, 70], [2], device));
        let block = |x: Tensor| attend(x * 2.0, |view| view, options.clone()) * 0.5;
        let before = device.memory_stats().allocated.0;
        let kept = checkpoint(|| block(x.clone()));
        assert_eq!(device.memory_stats().allocated.0 - before, kept.count() * dtype.size());
        assert_same_step(step(&x, |x| checkpoint(|| block(x))), step(&x, block));
    }
}

fn memory_grows_linearly_with_the_length(_: &Device) {
    for dtype in [DType::F32, DType::BF16] {
        let [short, middle, long] = [1, 2, 3].map(|multiple| {
            let dry = Device::dry();
            let x = Tensor::zeros([2, multiple << 16, 3 * HEADS * SIZE], dtype, &dry).tracked();
            step(&x, |x| attend(x, |view| view, AttentionOptions::new()))[1].check().unwrap();
            let peak = dry.memory_stats().peak_allocated.0;
            assert!(peak < 4 * x.count() * dtype.size(), "{peak} bytes for {x:?}");
            peak
        });
        assert_eq!(long - middle, middle - short);
    }
}
