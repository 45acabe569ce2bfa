//! Seeded inputs and comparisons.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Device, Shape};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::reference::{Linear, Shapes};

pub const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

pub fn rng(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Values from -1 to 1 that `bf16` holds exactly.
pub fn random(shape: impl Into<Shape>, dtype: DType, rng: &mut ChaCha8Rng, device: &Device) -> Tensor {
    let shape = shape.into();
    let values: Vec<_> = (0..shape.count()).map(|_| rng.random_range(-128..=128) as f32 / 128.0).collect();
    Tensor::from_slice(&values, shape, device).cast(dtype)
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

pub fn boxes(boxes: &[[f32; 4]], device: &Device) -> Tensor {
    Tensor::from_slice(boxes.as_flattened(), [boxes.len(), 4], device)
}

pub fn indices(indices: &[i32], device: &Device) -> Tensor {
    Tensor::from_slice(indices, [indices.len()], device)
}

/// A box of any proportions, from a fraction of a pixel to the whole image, which may stick out of it.
pub fn random_box([height, width]: [usize; 2], rng: &mut ChaCha8Rng) -> [f32; 4] {
    let size = rng.random_range(0.03..1.1_f32).powi(2);
    let [[x1, x2], [y1, y2]] = [width as f32, height as f32].map(|length| {
        let (centre, half) = (rng.random_range(0.0..length), length * size * rng.random_range(0.25..0.75));
        [centre - half, centre + half]
    });
    [x1, y1, x2, y2]
}

/// Every box whose edges come from what a diverged run may give.
pub fn diverged_boxes() -> Vec<[f32; 4]> {
    let edges = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e38, -1e9, 20.0];
    let count = edges.len();
    (0..count.pow(4)).map(|at| [0, 1, 2, 3].map(|edge| edges[at / count.pow(edge) % count])).collect()
}

/// Allows the errors of `f32` sums, and one rounding to `bf16`.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &[f32]) {
    assert_eq!(actual.count(), expected.len());
    let rounding = match actual.dtype() {
        DType::BF16 => 1.0 / 256.0,
        DType::F16 => 1.0 / 2048.0,
        _ => 0.0,
    };
    let slack = 1e-5 * expected.iter().fold(1.0_f32, |most, value| most.max(value.abs()));
    for (at, (found, wanted)) in values(actual).into_iter().zip(expected).enumerate() {
        let is_close = (found - wanted).abs() <= slack + rounding * wanted.abs();
        assert!(is_close, "element {at} of {actual:?} is {found}, not {wanted}");
    }
}

/// Checks a linear op of a pyramid in both directions. The levels in `frozen` want no gradient, and each of the others
/// already has one when the op's rule runs.
#[track_caller]
pub fn check_linear(
    device: &Device,
    shapes: &Shapes,
    frozen: &[usize],
    expected: &Linear,
    op: impl Fn(&[Tensor]) -> Tensor,
) {
    for dtype in FLOATS {
        let mut rng = rng(1);
        let mut pyramid = || shapes.iter().map(|&shape| random(shape, dtype, &mut rng, device)).collect::<Vec<_>>();
        let (mut levels, earlier) = (pyramid(), pyramid());
        let wanted = || (0..shapes.len()).filter(|level| !frozen.contains(level));
        for level in wanted() {
            levels[level] = levels[level].clone().tracked();
        }
        let output = op(&levels);
        assert_eq!(output.dtype(), dtype);
        assert_close(&output, &expected.apply(&levels.iter().map(values).collect::<Vec<_>>()));

        let upstream = random(output.shape(), dtype, &mut rng, device);
        let dot = |x: &Tensor, y: &Tensor| (x.clone() * y.clone()).cast(DType::F32).sum_all();
        let loss = wanted().fold(dot(&output, &upstream), |loss, level| loss + dot(&levels[level], &earlier[level]));
        let gradients = loss.backward().unwrap();
        assert_eq!(gradients.len(), wanted().count());
        for level in wanted() {
            let own = expected.gradient(shapes, level, &values(&upstream));
            let total: Vec<_> = own.iter().zip(values(&earlier[level])).map(|(own, earlier)| own + earlier).collect();
            assert_close(gradients.of(&levels[level]).unwrap(), &total);
        }
    }
}

#[track_caller]
pub fn assert_panics<R>(message: &str, call: impl FnOnce() -> R) {
    let payload = catch_unwind(AssertUnwindSafe(call)).err().expect("the call did not panic");
    let found = payload.downcast_ref::<String>().expect("a formatted message");
    assert!(found.contains(message), "`{found}` does not say `{message}`");
}
