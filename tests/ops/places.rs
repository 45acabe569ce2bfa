//! Reports name the caller's line for every kernel of an op, in forward and in backward.

use ebbtide::prelude::*;
use ebbtide_testing::{Case, cases};

pub fn cases() -> Vec<Case> {
    cases![kernels_go_by_the_callers_line]
}

/// Makes a tracked tensor whose layout and dtype force each op to make its copies.
type Input<'a> = &'a dyn Fn(&[usize]) -> Tensor;

const MAP: &[usize] = &[2, 8, 4, 8];

fn integers(count: usize, x: Input) -> Tensor {
    x(&[2 * count]).cast(DType::I32).step_by(0, 2)
}

const OPS: [fn(Input) -> Tensor; 27] = [
    |x| x(MAP).narrow(1, 1, 2).step_by(2, 2).slice(3, 1..),
    |x| x(MAP).split(1, [3, 5]).remove(0).flatten(0),
    |x| x(MAP).pad([(1, 0); 4], 0.0).index_select(2, integers(3, x)),
    |x| Tensor::stack([x(MAP), x(MAP).zeros_like()], 1),
    |x| x(&[8]).gather(0, integers(3, x)).scatter_add(0, integers(3, x), x(&[3])),
    |x| x(MAP).top_k(1, 2).0.max([0, 2]),
    |x| (2.0 / x(MAP) / 3.0 * x(&[8]) - x(MAP)).maximum(0.5).sqrt(),
    |x| x(MAP).masked_fill(x(MAP).gt(0), 1.0).dropout(0.5, &mut Generator::new(0)),
    |x| x(MAP).mean([0, 2]) + x(MAP).variance([0, 2], 1),
    |x| x(MAP).softmax(1).log_softmax(2),
    |x| x(&[4, 8]).matmul(x(&[8, 8])),
    |x| x(&[4, 8]).linear(x(&[8, 8]).cast(DType::F32), Some(x(&[8]))),
    |x| x(MAP).layer_norm(x(&[8]), Some(x(&[8])), 0.1),
    |x| x(MAP).group_norm(2, x(&[8]), Some(x(&[8])), 0.1),
    |x| x(MAP).conv2d(x(&[8, 8, 1, 1]), Some(x(&[8])), ConvOptions::new()),
    |x| x(MAP).conv_transpose2d(x(&[8, 8, 1, 1]), Some(x(&[8])), ConvOptions::new()),
    |x| x(MAP).max_pool2d(PoolOptions::new(2)).upsample_nearest(4).avg_pool2d(PoolOptions::new(2)),
    |x| x(MAP).pad_reflect([(0, 0), (0, 0), (1, 1), (0, 1)]).pad_replicate([(1, 0); 4]),
    |x| x(&[2, 8, 6]).conv1d(x(&[8, 8, 1]), None, ConvOptions::new()).instance_norm(None, None, 0.1),
    |x| x(MAP).upsample_bilinear(5, false).adaptive_avg_pool2d(3).adaptive_max_pool2d(2),
    |x| x(MAP).attention(x(MAP), x(MAP), AttentionOptions::new().key_lengths(integers(2, x))),
    |x| x(&[4, 8]).cross_entropy(integers(4, x)) + x(MAP).mse(x(MAP)),
    |x| x(MAP).bce_with_logits(x(MAP)) + x(MAP).smooth_l1(x(MAP), 1.0),
    |x| x(&[4, 8]).linear_cross_entropy(x(&[5, 8]), integers(4, x)),
    |x| BatchNorm2d::new(8, &mut Init::new(x(&[1]).device(), 0)).forward(x(MAP)),
    |x| BatchNorm2d::new(8, &mut Init::new(x(&[1]).device(), 0)).frozen().forward(x(MAP)),
    |x| Embedding::new(4, 8, &mut Init::new(x(&[1]).device(), 0)).forward(integers(3, x), DType::F16),
];

fn kernels_go_by_the_callers_line(device: &Device) {
    let input = |shape: &[usize]| {
        let (mut wide, last) = (shape.to_vec(), shape.len() - 1);
        wide[last] *= 2;
        Tensor::ones(&wide[..], DType::F16, device).step_by(last, 2).tracked()
    };
    let mut strays = Vec::new();
    for (index, op) in OPS.into_iter().enumerate() {
        let step = || {
            let held = Tensor::ones([], DType::F32, device);
            let mut weight = Param::new(held.clone());
            let mut gradients = (op(&input).sum_all().cast(DType::F32) * weight.tensor()).backward()?;
            gradients.accumulate(gradients.clone());
            gradients.scale(0.5);
            drop(gradients.clip_norm(1.0));
            AdamW::new(0.1).step(&mut weight, gradients)
        };
        let rows = device.profile(step).unwrap().1.by_module;
        strays.extend(rows.into_iter().filter(|row| !row.name.starts_with(file!())).map(|row| (index, row.name)));
    }
    assert!(strays.is_empty(), "{strays:?}");
}
