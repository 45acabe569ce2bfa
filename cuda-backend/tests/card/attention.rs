use std::time::Instant;

use ebbtide_device::{
    Buffer, DType, Device, Kernel, Layout, Operand,
    kernels::{Attention, AttentionBackward, AttentionForward, Band, Extras, HEADS_INSIDE, WeightDropout},
};

const ROUNDS: u32 = 20;

/// Runs a kernel on zeros, and gives its microseconds once it has a plan.
fn time(card: &Device, kernel: &dyn Kernel, inputs: &[(DType, Layout)], outputs: &[(DType, Layout)]) -> u128 {
    let zeros = |&(dtype, layout): &(DType, Layout)| {
        let mut buffer = card.allocate(layout.span() * dtype.size(), "a test").unwrap();
        buffer.write(&vec![0; buffer.bytes()]).unwrap();
        buffer
    };
    let [sources, mut targets]: [Vec<Buffer>; 2] = [inputs, outputs].map(|arrays| arrays.iter().map(zeros).collect());
    let inputs = sources.iter().zip(inputs).map(|(buffer, &(dtype, layout))| Operand { buffer, dtype, layout });
    let outputs = targets.iter_mut().zip(outputs).map(|(buffer, &(dtype, layout))| Operand { buffer, dtype, layout });
    let (inputs, mut outputs): (Vec<_>, Vec<_>) = (inputs.collect(), outputs.collect());
    let mut run = |rounds| {
        let start = Instant::now();
        (0..rounds).for_each(|_| card.launch(kernel, &inputs, &mut outputs).unwrap());
        card.sync().unwrap();
        (start.elapsed() / rounds).as_micros()
    };
    run(1);
    run(ROUNDS)
}

pub fn tensor_cores_take_the_ordinary_shapes() {
    let card = crate::card();
    let (dtype, scale, all) = (DType::BF16, 0.125, |queries: isize, last| Band { first: -queries, last });
    let gpt2 = Attention {
        batch: 16,
        heads: 12,
        key_heads: 12,
        queries: 1024,
        keys: 1024,
        head_size: 64,
        dtype,
        scale,
        value_size: 64,
        band: all(1024, 0),
        extras: Extras::default(),
        dropout: None,
    };
    for sizes in [
        gpt2,
        Attention { dtype: DType::F16, queries: 197, keys: 197, band: all(197, 197), ..gpt2 },
        Attention { keys: 77, band: all(1024, 77), ..gpt2 },
        Attention { batch: 1, key_heads: 4, head_size: 128, value_size: 128, ..gpt2 },
        Attention { head_size: 32, value_size: 32, queries: 197, keys: 197, band: all(197, 197), ..gpt2 },
        Attention { dropout: Some(WeightDropout { seed: 0, probability: 0.1 }), ..gpt2 },
        // Our plain kernels, for comparison.
        Attention { dtype: DType::F32, ..gpt2 },
    ] {
        let dense = |shape: [usize; 4]| (sizes.dtype, Layout::in_order(shape.into(), &HEADS_INSIDE));
        let slice = |[batch, heads, length, size]: [usize; 4]| {
            (sizes.dtype, dense([batch, sizes.heads + 2 * sizes.key_heads, length, size]).1.slice(1, 0, heads, 1))
        };
        let [(q, y), (k, dk)] = [sizes.query_shape(), sizes.key_shape()].map(|shape| (slice(shape), dense(shape)));
        let lse = (DType::F32, Layout::contiguous(sizes.lse_shape().into()));
        let forward = time(&card, &AttentionForward(sizes), &[q, k, k], &[y, lse]);
        let backward = time(&card, &AttentionBackward(sizes), &[q, k, k, y, lse, y], &[y, dk, dk]);
        eprintln!("{forward} µs forward and {backward} µs backward for {sizes:?}");
        assert_eq!(ebbtide_cuda::attention_refusal(), None);
    }
}
