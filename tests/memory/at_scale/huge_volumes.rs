//! One volume past 2³¹ elements. Its ends must get what they get when few slices lie between them.

use ebbtide::prelude::*;
use ebbtide_testing::{assert_values_close, tolerance};

use crate::on_a_card::on_the_card;

const CHANNELS: usize = 32;
/// The slices at each end that differ from those between.
const END: usize = 4;

#[test]
#[ignore = "needs a GPU with 32 GiB"]
fn ops_on_a_volume_reach_past_two_to_the_31() {
    on_the_card(|device| ends_are_alike((1 << 31) / (CHANNELS * 128 * 128) + 8, 128, device));
}

#[test]
#[ignore = "needs a GPU with 32 GiB"]
fn norms_of_a_volume_reach_past_two_to_the_31() {
    on_the_card(|device| repeats_are_normalised_alike((1 << 31) / (CHANNELS * END * 128 * 128) + 2, 128, device));
}

#[test]
fn the_same_checks_hold_for_a_few_slices() {
    ends_are_alike(20, 4, &Device::cpu().unwrap());
    repeats_are_normalised_alike(3, 4, &Device::cpu().unwrap());
}

/// Slices that repeat have the statistics of one turn.
fn repeats_are_normalised_alike(repeats: usize, side: usize, device: &Device) {
    let init = &mut Init::new(device, 0);
    let [x, dy] = [(); 2].map(|()| (init.normal([1, CHANNELS, END, side, side], 1.0) + 0.5).cast(DType::BF16));
    let (batch, group) = (BatchNorm3d::new(CHANNELS, init), GroupNorm::new(4, CHANNELS, init));
    let instance = InstanceNorm3d::new(CHANNELS).affine(init);
    let norms: [&dyn Fn(Tensor) -> Tensor; 3] =
        [&|x| batch.forward(x), &|x| group.forward(x), &|x| instance.forward(x)];
    for norm in norms {
        let [once, often] = [1, repeats].map(|repeats| {
            let [x, dy] = [&x, &dy].map(|turn| Tensor::cat(vec![turn.clone().channels_last(); repeats], 2));
            let last = |all: &Tensor| all.clone().slice(2, (repeats - 1) * END..).to_vec::<f32>().unwrap();
            let x = x.tracked();
            let y = norm(x.clone());
            [last(&y), last(y.backward_from(dy).unwrap().of(&x).unwrap())]
        });
        for (often, once) in often.iter().zip(&once) {
            assert_values_close(often, once, tolerance(DType::BF16));
        }
    }
}

fn ends_are_alike(depth: usize, side: usize, device: &Device) {
    let init = &mut Init::new(device, 0);
    let [front, back] = [(); 2].map(|()| init.normal([1, CHANNELS, END, side, side], 1.0).cast(DType::BF16));
    let weight = init.normal([CHANNELS, CHANNELS, 3, 3, 3], 0.05).tracked();
    let (padded, halving) = (ConvOptions::new().padding(1), PoolOptions::new(3).stride(2).padding(1));
    let ops: [&dyn Fn(Tensor) -> Tensor; 5] = [
        &|x| x.conv3d(weight.clone(), None, padded),
        &|x| x.conv3d(weight.clone(), None, padded.stride(2)),
        &|x| x.conv_transpose3d(weight.clone(), None, padded),
        &|x| x.max_pool3d(halving),
        &|x| x.clone().avg_pool3d(halving).upsample_trilinear([x.shape()[2], side, side], false),
    ];
    let ends = |x: Tensor| Tensor::cat([x.clone().slice(2, ..2), x.clone().slice(2, x.shape()[2] - 2..)], 2);
    for op in ops {
        let [few, many] = [4 * END, depth].map(|depth| {
            let between = Tensor::ones([1, 1, 1, 1, 1], DType::BF16, device);
            let between = between.broadcast_to([1, CHANNELS, depth - 2 * END, side, side]);
            let x = Tensor::cat([front.clone().channels_last(), between, back.clone()], 2).tracked();
            let y = ends(op(x.clone()));
            let gradients = y.clone().backward_from(y.clone().detach()).unwrap();
            let results =
                [y, ends(gradients.of(&x).unwrap().clone())].into_iter().chain(gradients.of(&weight).cloned());
            Vec::from_iter(results.map(|result| result.to_vec::<f32>().unwrap()))
        });
        for (many, few) in many.iter().zip(&few) {
            assert_values_close(many, few, tolerance(DType::BF16));
        }
    }
}
