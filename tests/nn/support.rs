use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use ebbtide::{Result, Shape, prelude::*};
use ebbtide_testing::random_values;

pub fn random(shape: impl Into<Shape>, seed: u64, device: &Device) -> Tensor {
    let shape = shape.into();
    Tensor::from_slice(&random_values(shape.count(), seed), shape, device)
}

pub fn read(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

pub fn names(module: &dyn Module) -> Vec<String> {
    module.parameters().into_iter().map(|(name, _)| name).collect()
}

/// The values of all its parameters.
pub fn snapshot(module: &dyn Module) -> Vec<Vec<f32>> {
    module.parameters().iter().map(|(_, param)| read(&param.tensor())).collect()
}

/// A norm whose four vectors all differ from their initial values.
pub fn unsettle(norm: BatchNorm2d) -> BatchNorm2d {
    for (seed, (_, param)) in (40..).zip(norm.parameters()) {
        let old = param.tensor();
        param.set(random(old.shape(), seed, old.device()) * 0.5 + 0.75).unwrap();
    }
    norm
}

/// Leaves the device `room` bytes, until the result is dropped and the budget cleared.
pub fn crowd(device: &Device, room: usize) -> Tensor {
    let kept_free = Tensor::zeros([room], DType::U8, device);
    let stats = device.memory_stats();
    device.set_budget(stats.reserved).unwrap();
    let ballast = Tensor::zeros([stats.reserved.0 - stats.allocated.0], DType::U8, device);
    ballast.check().and(kept_free.check()).unwrap();
    ballast
}

#[track_caller]
pub fn assert_panics<R>(expected: &str, work: impl FnOnce() -> R) {
    thread_local!(static IS_EXPECTED: Cell<bool> = const { Cell::new(false) });
    // The harness captures no output, so an expected panic would read like a failure.
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_EXPECTED.get() {
                report(info)
            }
        }));
    });
    IS_EXPECTED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_EXPECTED.set(false);
    let Err(panic) = outcome else { panic!("nothing panicked with `{expected}`") };
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    assert!(message.unwrap().contains(expected), "{message:?} lacks `{expected}`");
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, expected: &[&str]) {
    let message = outcome.err().expect("it fails").to_string();
    assert!(expected.iter().all(|part| message.contains(part)), "`{message}` lacks one of {expected:?}");
}
