use ebbtide_autograd::{Generator, Tensor};
use ebbtide_device::{DType, bf16};

/// Values from -1 to 1 that `bf16` holds exactly, so that one reference serves both dtypes.
pub fn random_values(count: usize, seed: u64) -> Vec<f32> {
    let mut generator = Generator::new(seed);
    (0..count).map(|_| bf16::from_f32((generator.next_u64() >> 40) as f32 / 8_388_608.0 - 1.0).to_f32()).collect()
}

/// What a few roundings to this dtype can cost.
pub fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 1.0 / 64.0,
        DType::F16 => 1.0 / 512.0,
        _ => 2e-5,
    }
}

/// Each value is within `tolerance` times the largest finite expected magnitude. NaNs and infinities must be equal.
#[track_caller]
pub fn assert_values_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len(), "the numbers of values differ");
    let allowed = tolerance * expected.iter().filter(|value| value.is_finite()).fold(0.0, |most, v| v.abs().max(most));
    let agree = |a: f32, e: f32| a == e || (a - e).abs() <= allowed || (a.is_nan() && e.is_nan());
    let wrong: Vec<_> = (0..actual.len()).filter(|&i| !agree(actual[i], expected[i])).collect();
    let first: Vec<_> = wrong.iter().take(4).map(|&i| format!("[{i}] {} for {}", actual[i], expected[i])).collect();
    assert!(wrong.is_empty(), "{} of {} are off by over {allowed}: {}", wrong.len(), actual.len(), first.join(", "));
}

/// [`assert_values_close`] on a tensor's values in row-major order.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &[f32], tolerance: f32) {
    assert_values_close(&actual.to_vec::<f32>().expect("the tensor reads"), expected, tolerance);
}

/// `|actual - expected| / |expected|`, in the Euclidean norm.
pub fn relative_distance(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len(), "the numbers of values differ");
    let error: f64 = actual.iter().zip(expected).map(|(&a, &e)| (f64::from(a) - f64::from(e)).powi(2)).sum();
    if error == 0.0 { 0.0 } else { (error / expected.iter().map(|&e| f64::from(e).powi(2)).sum::<f64>()).sqrt() }
}
