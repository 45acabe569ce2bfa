//! A NaN or an infinity reaches no weight, no moment, no running statistic and no file.

use std::{fs, thread};

use ebbtide::{Error, Result, prelude::*};
use ebbtide_testing::{Case, assert_values_close, cases};

use crate::support::{random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        a_skipped_step_leaves_no_trace,
        every_element_of_every_gradient_counts,
        the_next_step_tells_of_a_skipped_one_at_the_latest,
        weights_on_two_devices_are_skipped_together,
        a_large_gradient_stays_finite_in_adamw,
        an_overflow_moves_no_running_statistic,
        a_diverged_model_does_not_replace_a_save,
    ]
}

fn model(device: &Device) -> [Param; 2] {
    [Param::new(random([16], 0, device)), Param::new(random([3], 1, device))]
}

/// Gradients of ones, but for the last element.
fn gradients(model: &[Param; 2], last: f32) -> Gradients {
    let mut gradients = Gradients::default();
    gradients.insert(&model[0], model[0].tensor().zeros_like() + 1.0);
    gradients.insert(&model[1], Tensor::from_slice(&[1.0, 1.0, last], [3], model[1].tensor().device()));
    gradients
}

#[track_caller]
fn assert_skipped<T>(outcome: Result<T>, name: &str) {
    let said = format!("{:?}", outcome.as_ref().map(drop));
    assert!(matches!(outcome, Err(Error::NotFinite(_))) && said.contains(name) && said.contains(file!()), "{said}");
}

fn a_skipped_step_leaves_no_trace(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let makers: [fn() -> Box<dyn Optimizer>; 4] = [
        || Box::new(AdamW::new(0.1)),
        || Box::new(AdamW::new(0.1).compact()),
        || Box::new(Sgd::new(0.1).momentum(0.9)),
        || Box::new(Sgd::new(0.1)),
    ];
    for (make, clips) in makers.into_iter().flat_map(|make| [(make, false), (make, true)]) {
        // The file has the weights, the moments and the counts of steps.
        let saved_after = |lasts: &[f32]| {
            let (mut model, mut optimizer) = (model(device), make());
            for &last in lasts {
                let mut gradients = gradients(&model, last);
                if clips {
                    drop(gradients.clip_norm(1.0));
                }
                let stepped = optimizer.step(&mut model, gradients);
                // A save neither loses the news nor fails for it.
                optimizer.save(&model, &path, &[]).unwrap();
                match stepped.and_then(|()| device.sync()) {
                    outcome if last.is_finite() => outcome.unwrap(),
                    outcome => assert_skipped(outcome, "`1`"),
                }
            }
            fs::read(&path).unwrap()
        };
        let skipping = saved_after(&[f32::NAN, 2.0, f32::INFINITY, f32::NEG_INFINITY, -3.0, f32::NAN]);
        assert!(skipping == saved_after(&[2.0, -3.0]));
    }
}

/// More weights than one launch takes, of sizes around a pack and a block.
fn every_element_of_every_gradient_counts(device: &Device) {
    let sizes = [0, 1, 7, 8, 9, 8191, 8192, 8193, 20_003, 0].into_iter().cycle().take(200);
    let mut model = Vec::from_iter(sizes.map(|size| Param::new(Tensor::zeros([size], DType::F32, device))));
    let mut optimizer = Sgd::new(1.0);
    for index in (1..9).chain([95, 96, 97, 191, 192, 198]) {
        let size = model[index].tensor().count();
        for position in [0, size / 2, size - 1] {
            let (mut gradients, mut values) = (Gradients::default(), vec![f32::MAX; size]);
            model.iter().for_each(|weight| gradients.insert(weight, weight.tensor() + 1.0));
            assert!(gradients.are_finite().unwrap());
            values[position] = f32::INFINITY;
            gradients.insert(&model[index], Tensor::from_slice(&values, [size], device));
            assert!(!gradients.are_finite().unwrap());
            assert_skipped(optimizer.step(&mut model, gradients).and_then(|()| device.sync()), &format!("`{index}`"));
        }
    }
    assert!(snapshot(&model).concat().iter().all(|&weight| weight == 0.0));
}

fn the_next_step_tells_of_a_skipped_one_at_the_latest(device: &Device) {
    let (mut model, mut optimizer) = (model(device), AdamW::new(0.1));
    let (start, bad, sound) = (snapshot(&model), gradients(&model, f32::NAN), gradients(&model, 1.0));
    let stepped = thread::scope(|scope| scope.spawn(|| optimizer.step(&mut model, bad)).join().unwrap());
    assert_eq!(stepped.is_ok(), device.kind() == DeviceKind::Cuda, "only a GPU's step does not wait");
    // Reads, backward and other optimisers are not held up.
    let mut other = Param::new(random([1], 0, device));
    let gradients = other.tensor().sum_all().backward().unwrap();
    Sgd::new(0.1).step(&mut other, gradients).unwrap();
    assert_eq!(snapshot(&model), start);

    assert_skipped(stepped.and_then(|()| optimizer.step(&mut model, sound.clone())), "`1`");
    assert_eq!(snapshot(&model), start);
    optimizer.step(&mut model, sound).unwrap();
    let first_step = Vec::from_iter(start.concat().iter().map(|weight| weight * 0.999 - 0.1));
    assert_values_close(&snapshot(&model).concat(), &first_step, 1e-6);
}

fn weights_on_two_devices_are_skipped_together(device: &Device) {
    let ([first, _], [_, second]) = (model(device), model(&ebbtide_testing::new_device_like(device)));
    let (mut model, mut optimizer) = ([first, second], Sgd::new(0.1));
    let (start, bad, sound) = (snapshot(&model), gradients(&model, f32::NAN), gradients(&model, 1.0));
    assert_skipped(optimizer.step(&mut model, bad), "`1`");
    assert_eq!(snapshot(&model), start);
    optimizer.step(&mut model, sound).unwrap();
    assert_values_close(&snapshot(&model).concat(), &Vec::from_iter(start.concat().iter().map(|w| w - 0.1)), 1e-6);
}

fn a_large_gradient_stays_finite_in_adamw(device: &Device) {
    for (first, eps) in [(2e19, 1e-8), (f32::MAX, 1e-8), (f32::MIN, 1e-8), (0.0, 0.0)] {
        let (mut model, mut optimizer) = (model(device), AdamW::new(0.01).weight_decay(0.0).eps(eps));
        for (step, last) in [first, 1.0, 1.0].into_iter().enumerate() {
            let (before, gradients) = (read(&model[1].tensor())[2], gradients(&model, last));
            optimizer.step(&mut model, gradients).unwrap();
            let moved = before - read(&model[1].tensor())[2];
            assert!(moved.abs() <= 0.0101, "step {step} after a gradient of {first} moved by {moved}");
            assert!(step > 0 || first == 0.0 || (moved - 0.01 * first.signum()).abs() < 1e-6, "{moved}");
        }
    }
}

fn an_overflow_moves_no_running_statistic(device: &Device) {
    let norm = BatchNorm2d::new(1500, &mut Init::new(device, 0));
    let x = || random([2, 1500, 1, 2], 0, device);
    let last_channel = || Tensor::arange(0..1500, DType::I32, device).eq(1499).reshape([1500, 1, 1]);
    drop(norm.forward(x()));
    let start = snapshot(&norm);
    // The second has a finite mean, and a variance past `f32`.
    for (dtype, factor) in [(DType::F16, 1e9), (DType::F32, 1e30), (DType::BF16, f32::NAN)] {
        drop(norm.forward(last_channel().if_else(x() * factor, x()).cast(dtype)));
        assert_eq!(snapshot(&norm), start, "{dtype}");
    }
}

fn a_diverged_model_does_not_replace_a_save(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.safetensors");
    let one = |value: f32, dtype| Tensor::from_slice(&[0.0, value], [2], device).cast(dtype);
    let mask = Param::state(one(f32::NEG_INFINITY, DType::F32));
    [Param::new(one(1.0, DType::F32)), mask.clone()].save(&path).unwrap();
    let sound = fs::read(&path).unwrap();
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let [nan, infinite] = [f32::NAN, f32::INFINITY].map(|value| one(value, dtype));
        for diverged in [Param::new(nan.clone()), Param::new(infinite), Param::state(nan)] {
            let model = [diverged, mask.clone()];
            for refused in [model.save(&path), AdamW::new(0.1).save(&model, &path, &[])] {
                assert!(refused.unwrap_err().to_string().contains("nothing was saved, because `0` holds"));
            }
        }
    }
    assert!(fs::read(&path).unwrap() == sound && fs::read_dir(folder.path()).unwrap().count() == 1);
}
