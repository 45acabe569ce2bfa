use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Device};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::features::preprocess;
use rand::RngExt;

use crate::{
    reference,
    support::{FLOATS, assert_close, assert_panics, rng, values},
};

const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const STD: [f32; 3] = [0.229, 0.224, 0.225];

fn matches_the_reference_for_any_size_and_layout(device: &Device) {
    let mut rng = rng(0);
    let mut bytes = |shape: [usize; 3]| {
        let bytes: Vec<u8> = (0..shape.iter().product()).map(|_| rng.random()).collect();
        Tensor::from_slice(&bytes, shape, device)
    };
    let (images, sizes): (Vec<_>, Vec<_>) = [
        (bytes([23, 31, 3]).permute([2, 0, 1]), [49, 67]),
        (bytes([3, 130, 90]).cast(DType::F32) * (1.0 / 255.0), [50, 33]),
        (bytes([3, 17, 19]), [17, 19]),
        (bytes([4, 20, 41]).narrow(0, 1, 3).step_by(2, 2), [9, 60]),
        (bytes([1, 5, 7]).broadcast_to([3, 5, 7]), [1, 1]),
        (bytes([3, 1, 1]), [4, 5]),
        (bytes([3, 6, 9]).cast(DType::F16) * (1.0 / 256.0), [7, 7]),
    ]
    .into_iter()
    // More than one launch takes.
    .cycle()
    .take(41)
    .unzip();
    let padded = [50, 67];
    let expected = images.iter().zip(&sizes).flat_map(|(image, &size)| {
        let ([_, height, width], white) = (image.dims(), if image.dtype() == DType::U8 { 255.0 } else { 1.0 });
        let pixels: Vec<_> = values(image).iter().map(|value| value / white).collect();
        reference::preprocess(&pixels, [[height, width], size, padded], MEAN, STD)
    });
    let expected: Vec<_> = expected.collect();
    for dtype in FLOATS {
        let batch = preprocess(&images, &sizes, padded, MEAN, STD, dtype);
        assert!(batch.shape() == [41, 3, 50, 67] && batch.dtype() == dtype);
        assert_close(&batch, &expected);
    }
}

fn names_mistakes(device: &Device) {
    let run = |shape: [usize; 3], sizes: &[[usize; 2]]| {
        preprocess(&[Tensor::zeros(shape, DType::U8, device)], sizes, [8, 8], MEAN, STD, DType::F32)
    };
    assert_panics("u8[4, 4, 3]", || run([4, 4, 3], &[[8, 8]]));
    assert_panics("u8[3, 0, 4]", || run([3, 0, 4], &[[8, 8]]));
    assert_panics("got [8, 9]", || run([3, 4, 4], &[[8, 9]]));
    assert_panics("1 images and 0 sizes", || run([3, 4, 4], &[]));
}

pub fn cases() -> Vec<Case> {
    cases![matches_the_reference_for_any_size_and_layout, names_mistakes]
}
