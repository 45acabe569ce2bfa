use ebbtide::{nn::LossScale, prelude::*};
use ebbtide_testing::{Case, cases, new_device_like, relative_distance};

use crate::support::{random, read};

pub fn cases() -> Vec<Case> {
    cases![
        small_gradients_survive,
        the_factor_follows_overflows,
        a_diverged_model_is_an_error,
        an_overflow_of_a_tracked_input_counts
    ]
}

fn layers(device: &Device) -> [Linear; 2] {
    let init = &mut Init::new(device, 0);
    [Linear::new(8, 16, init), Linear::new(16, 8, init)]
}

fn loss([first, second]: &[Linear; 2], dtype: DType, weight: f32) -> Tensor {
    let [x, y] = [1, 2].map(|seed| random([8, 8], seed, first.weight.tensor().device()));
    second.forward(first.forward(x.cast(dtype)).tanh()).mse(y) * weight
}

fn small_gradients_survive(device: &Device) {
    let (model, mut scale) = (layers(device), LossScale::new());
    let of_first = |gradients: Gradients| read(gradients.get(&model[0].weight).unwrap());
    let [exact, unscaled] =
        [DType::F32, DType::F16].map(|dtype| of_first(loss(&model, dtype, 1e-7).backward().unwrap()));
    assert!(unscaled.iter().all(|&gradient| gradient == 0.0));
    let gradients = scale.scale(loss(&model, DType::F16, 1e-7)).backward().unwrap();
    assert!(relative_distance(&of_first(scale.unscale(gradients).unwrap().unwrap()), &exact) < 3e-3);
}

fn is_taken(scale: &mut LossScale, loss: Tensor) -> ebbtide::Result<bool> {
    Ok(scale.unscale(scale.scale(loss).backward()?)?.is_some())
}

fn the_factor_follows_overflows(device: &Device) {
    let (model, mut scale) = (layers(device), LossScale::new());
    let step = |scale: &mut LossScale| is_taken(scale, loss(&model, DType::F16, 1000.0)).unwrap();
    let skipped = (0..30).take_while(|_| !step(&mut scale)).count();
    assert!((4..10).contains(&skipped), "{skipped}");
    assert_eq!(scale, LossScale::resume(2_f32.powi(16 - skipped as i32), 1));

    let mut scale = LossScale::resume(4.0, 1998);
    assert!(step(&mut scale) && scale.factor() == 4.0);
    assert!(step(&mut scale));
    assert_eq!(scale, LossScale::resume(8.0, 0));
}

fn a_diverged_model_is_an_error(device: &Device) {
    let (model, mut scale) = (layers(device), LossScale::new());
    let error = (0..40).find_map(|_| is_taken(&mut scale, loss(&model, DType::F16, f32::NAN)).err());
    assert!(error.unwrap().to_string().contains("not finite at any loss scale"));
    assert_eq!(scale, LossScale::new(), "the least factor would round later gradients to zero");
}

fn an_overflow_of_a_tracked_input_counts(device: &Device) {
    for (home, is_trainable) in [(device.clone(), false), (device.clone(), true), (new_device_like(device), true)] {
        let (x, weight) = (random([4], 0, &home).tracked(), Param::new(random([4], 1, device)));
        weight.set_trainable(is_trainable);
        let mut scale = LossScale::new();
        let mut step = || {
            let half = x.clone().to_device(device).cast(DType::F16) * 4.0;
            let loss = half.cast(DType::F32).sum_all() + weight.tensor().sum_all();
            scale.unscale(scale.scale(loss).backward().unwrap()).unwrap()
        };
        let gradients = (0..10).find_map(|_| step()).unwrap();
        assert_eq!((read(gradients.of(&x).unwrap()), scale.factor()), (vec![4.0; 4], 8192.0));
    }
}
