use ebbtide::prelude::*;
use ebbtide_testing::{Case, assert_values_close, cases, tolerance};

use crate::support::{assert_panics, random, read, unsettle};

pub fn cases() -> Vec<Case> {
    cases![
        conv_epilogues_match_their_parts,
        bf16_epilogues_match_f32,
        linear_epilogues_match_their_parts,
        a_folded_epilogue_makes_one_map,
        mistakes_panic,
    ]
}

#[derive(Module)]
struct Block {
    conv: Conv2d,
    norm: Option<BatchNorm2d>,
}

#[derive(Clone, Copy)]
enum Norm {
    Absent,
    Training,
    Evaluating,
    Frozen,
}

impl Block {
    fn new(norm: Norm, has_bias: bool, device: &Device) -> Self {
        let init = &mut Init::new(device, 3);
        let conv = Conv2d::new(8, 8, 3, init).padding(1);
        let mut layer = unsettle(BatchNorm2d::new(8, init));
        layer.set_training(!matches!(norm, Norm::Evaluating));
        let norm = match norm {
            Norm::Absent => None,
            Norm::Frozen => Some(layer.frozen()),
            Norm::Training | Norm::Evaluating => Some(layer),
        };
        Self { conv: if has_bias { conv } else { conv.without_bias() }, norm }
    }

    /// The calls come in reverse, to show that their order does not matter.
    fn fused(&self, x: Tensor, skip: Option<Tensor>, relu: bool) -> Tensor {
        let epilogue = if relu { Epilogue::new().relu() } else { Epilogue::new() };
        let epilogue = self.norm.iter().fold(skip.into_iter().fold(epilogue, Epilogue::add), Epilogue::norm);
        self.conv.forward_with(x, epilogue)
    }

    fn in_parts(&self, x: Tensor, skip: Option<Tensor>, relu: bool) -> Tensor {
        let y = self.norm.iter().fold(self.conv.forward(x), |y, norm| norm.forward(y));
        let y = skip.into_iter().fold(y, |y, skip| y + skip);
        if relu { y.relu() } else { y }
    }
}

/// The output, the inputs' gradients, and the parameters' gradients end to end.
fn outcome(module: &dyn Module, inputs: [&Tensor; 2], y: Tensor) -> [Vec<f32>; 3] {
    let (output, dy) = (read(&y), random(y.shape(), 7, y.device()));
    let gradients = y.backward_from(dy).unwrap();
    let of_inputs = inputs.iter().filter_map(|input| gradients.of(input)).flat_map(read).collect();
    let of_params = module.parameters().iter().filter_map(|(_, param)| gradients.get(param)).flat_map(read).collect();
    [output, of_inputs, of_params]
}

fn assert_same(actual: [Vec<f32>; 3], expected: [Vec<f32>; 3]) {
    for (actual, expected) in actual.iter().zip(&expected) {
        assert!(!expected.is_empty());
        assert_values_close(actual, expected, tolerance(DType::F32));
    }
}

fn conv_epilogues_match_their_parts(device: &Device) {
    let [x, skip] = [1, 2].map(|seed| random([2, 8, 4, 5], seed, device).tracked());
    for norm in [Norm::Absent, Norm::Training, Norm::Evaluating, Norm::Frozen] {
        for [has_bias, adds, relu] in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
            let [fused, in_parts] = [Block::fused, Block::in_parts].map(|forward| {
                let block = Block::new(norm, has_bias, device);
                outcome(&block, [&x, &skip], forward(&block, x.clone(), adds.then(|| skip.clone()), relu))
            });
            assert_same(fused, in_parts);
        }
    }
}

fn bf16_epilogues_match_f32(device: &Device) {
    let [x, skip] = [1, 2].map(|seed| random([2, 8, 4, 5], seed, device));
    for norm in [Norm::Training, Norm::Evaluating, Norm::Frozen] {
        let block = Block::new(norm, true, device);
        let y = block.fused(x.clone().cast(DType::BF16), Some(skip.clone().cast(DType::BF16)), true);
        assert_eq!(y.dtype(), DType::BF16);
        let expected = block.in_parts(x.clone(), Some(skip.clone()), true);
        assert_values_close(&read(&y), &read(&expected), tolerance(DType::BF16));
        assert_eq!(y.sum_all().backward().unwrap().get(&block.conv.weight).unwrap().dtype(), DType::F32);
    }
}

fn linear_epilogues_match_their_parts(device: &Device) {
    let linear = Linear::new(8, 8, &mut Init::new(device, 0));
    let [x, skip] = [1, 2].map(|seed| random([2, 3, 8], seed, device).tracked());
    let run = |y| outcome(&linear, [&x, &skip], y);
    assert_same(run(linear.forward_with(x.clone(), Epilogue::new().relu())), run(linear.forward(x.clone()).relu()));
    assert_same(
        run(linear.forward_with(x.clone(), Epilogue::new().add(skip.clone()).relu())),
        run((linear.forward(x.clone()) + skip.clone()).relu()),
    );
}

/// On the dry device, which takes no workspace that depends on a card.
fn a_folded_epilogue_makes_one_map(_: &Device) {
    let device = Device::dry();
    let x = Tensor::zeros_channels_last([4, 8, 64, 64], DType::F32, &device).tracked();
    let maps_kept = |forward: fn(&Block, Tensor, Option<Tensor>, bool) -> Tensor| {
        let block = Block::new(Norm::Evaluating, true, &device);
        let before = device.memory_stats().allocated.0;
        let _y = forward(&block, x.clone(), Some(x.clone()), true);
        (device.memory_stats().allocated.0 - before) / (4 * x.count())
    };
    assert_eq!([Block::fused, Block::in_parts].map(maps_kept), [1, 2]);
}

fn mistakes_panic(device: &Device) {
    let init = &mut Init::new(device, 0);
    let x = || random([2, 8, 4, 5], 0, device);
    for norm in [Norm::Training, Norm::Frozen] {
        let block = Block::new(norm, true, device);
        assert_panics("cannot add", || block.fused(x(), Some(random([8, 1, 1], 0, device)), false));
    }
    let (conv, norm) = (Conv2d::new(8, 4, 1, init), BatchNorm2d::new(1, init).frozen());
    assert_panics("of 1 channels got 4", || conv.forward_with(x(), Epilogue::new().norm(&norm)));
    assert_panics("convolution only", || Linear::new(5, 1, init).forward_with(x(), Epilogue::new().norm(&norm)));
    assert_panics("one tensor", || Epilogue::new().add(x()).add(x()));
}
