use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, cases};

use crate::check::assert_exactly;

pub fn cases() -> Vec<Case> {
    cases![ones_and_ranges_in_every_dtype, integer_ranges_are_exact]
}

fn ones_and_ranges_in_every_dtype(device: &Device) {
    for dtype in [DType::F32, DType::BF16, DType::I32, DType::U8] {
        let (ones, range) = (Tensor::ones([2, 3], dtype, device), Tensor::arange(2..5, dtype, device));
        assert_eq!((ones.dims(), ones.dtype(), range.dims(), range.dtype()), ([2, 3], dtype, [3], dtype));
        assert_exactly("ones", &ones, &[1.0; 6]);
        assert_exactly("arange", &range, &[2.0, 3.0, 4.0]);
        assert_eq!(Tensor::arange(3..3, dtype, device).shape(), [0]);
    }
}

fn integer_ranges_are_exact(device: &Device) {
    for range in [-2..2, i32::MAX - 3..i32::MAX] {
        assert_eq!(Tensor::arange(range.clone(), DType::I32, device).to_vec::<i32>().unwrap(), Vec::from_iter(range));
    }
}
