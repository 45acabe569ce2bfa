use ebbtide_autograd::{ConvOptions, Tensor};
use ebbtide_device::{DType, Device};
use ebbtide_nn::{Init, Module};
use ebbtide_testing::{Case, cases, relative_distance};
use ebbtide_vision::Fpn;

use crate::support::{random, rng, values};

/// The levels in `f32`, from the built-in ops.
fn in_steps(fpn: &Fpn, maps: &[Tensor]) -> Vec<Tensor> {
    let parameters = fpn.parameters();
    let convolve = |x: Tensor, blocks: &str, level: usize, padding: usize| {
        let named =
            |end| parameters.iter().find(|(name, _)| *name == format!("{blocks}.{level}.0.{end}")).unwrap().1.tensor();
        x.conv2d(named("weight"), Some(named("bias")), ConvOptions::new().padding(padding))
    };
    let (mut levels, mut coarser) = (Vec::new(), None::<Tensor>);
    for (level, map) in maps.iter().enumerate().rev() {
        let ([_, _, height, width], lateral) =
            (map.dims(), convolve(map.clone().cast(DType::F32), "inner_blocks", level, 0));
        let merged =
            coarser.into_iter().fold(lateral, |lateral, coarser| lateral + coarser.upsample_nearest([height, width]));
        levels.insert(0, convolve(merged.clone(), "layer_blocks", level, 1));
        coarser = Some(merged);
    }
    levels
}

/// Gives the bytes that the pyramid saved.
fn check(device: &Device, (dtype, tolerance): (DType, f64), sizes: [[usize; 2]; 3], tracked: bool) -> usize {
    let (mut rng, inputs) = (rng(0), [8, 24, 16]);
    let fpn = Fpn::new(&inputs, 16, &mut Init::new(device, 0));
    for (_, bias) in fpn.parameters().into_iter().filter(|(name, _)| name.ends_with("bias")) {
        bias.set(random([16], DType::F32, &mut rng, device)).unwrap();
    }
    let mut draw = |channels, [height, width]: [usize; 2]| {
        random([3, channels, height, width], dtype, &mut rng, device).channels_last()
    };
    let maps = [0, 1, 2].map(|level| draw(inputs[level], sizes[level]));
    let maps: Vec<_> = maps
        .into_iter()
        .enumerate()
        .map(|(level, map)| if level > 0 || tracked { map.tracked() } else { map })
        .collect();
    let upstream = sizes.map(|size| draw(16, size).cast(DType::F32));

    let before = device.memory_stats().allocated.0;
    let found = fpn.forward(maps.clone());
    let saved =
        device.memory_stats().allocated.0 - before - found.iter().map(Tensor::count).sum::<usize>() * dtype.size();
    let [found, expected] = [found, in_steps(&fpn, &maps)].map(|levels| {
        let mut results: Vec<_> = levels.iter().map(values).collect();
        let terms =
            levels.into_iter().zip(&upstream).map(|(level, by)| (level.cast(DType::F32) * by.clone()).sum_all());
        let gradients = terms.reduce(|a, b| a + b).unwrap().backward().unwrap();
        results.extend(fpn.parameters().iter().map(|(_, param)| values(gradients.get(param).unwrap())));
        results.extend(maps.iter().filter(|map| map.is_tracked()).map(|map| values(gradients.of(map).unwrap())));
        results
    });
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let distance = relative_distance(found, expected);
        assert!(distance <= tolerance, "result {index} in {dtype} is off by {distance:.1e}");
    }
    saved
}

fn levels_of_any_sizes_merge(device: &Device) {
    check(device, (DType::F32, 1e-5), [[12, 8], [6, 4], [3, 2]], true);
    check(device, (DType::F32, 1e-5), [[11, 8], [6, 4], [2, 3]], false);
}

fn a_large_finest_level_over_a_frozen_map_is_not_saved(device: &Device) {
    let sizes = [[60, 48], [30, 24], [15, 12]];
    for precision @ (dtype, _) in [(DType::F32, 1e-5), (DType::F16, 2e-3)] {
        let [frozen, tracked] = [false, true].map(|tracked| check(device, precision, sizes, tracked));
        let finest = 3 * 16 * 60 * 48 * dtype.size();
        assert!(frozen < finest / 2 && tracked > finest, "{frozen} and {tracked} bytes");
    }
}

pub fn cases() -> Vec<Case> {
    cases![levels_of_any_sizes_merge, a_large_finest_level_over_a_frozen_map_is_not_saved]
}
