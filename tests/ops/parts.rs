use std::ops::Range;

use ebbtide::{DType, Device, Gradients, Tensor};
use ebbtide_testing::{Case, cases};

use crate::{
    check::{Check, only},
    input::activation,
    reference::Array,
};

pub fn cases() -> Vec<Case> {
    cases![
        slices_by_every_kind_of_range,
        each_part_of_a_split,
        chunks,
        parts_share_one_buffer_and_one_gradient,
        parts_run_backward_apart,
        gradients_that_lie_in_order_are_joined_without_a_copy,
    ]
}

const SHAPE: [usize; 3] = [2, 7, 8];

fn check_part(device: &Device, range: Range<usize>, op: impl Fn(Tensor) -> Tensor) {
    let reference = |x: &[Array]| Array::from_fn(&[2, range.len(), 8], |i| x[0].at(&[i[0], range.start + i[1], i[2]]));
    Check::new(format!("the part {range:?}"), [activation(&SHAPE)]).run(device, |x| op(only(x)), reference);
}

fn slices_by_every_kind_of_range(device: &Device) {
    check_part(device, 0..7, |x| x.slice(1, ..));
    check_part(device, 2..5, |x| x.slice(1, 2..5));
    check_part(device, 2..7, |x| x.slice(1, 2..=6));
    check_part(device, 3..7, |x| x.slice(1, 3..));
    check_part(device, 0..3, |x| x.slice(1, ..3));
    check_part(device, 0..1, |x| x.slice(1, ..=0));
    check_part(device, 7..7, |x| x.slice(1, 7..));
}

fn each_part_of_a_split(device: &Device) {
    for (part, range) in [0..2, 2..2, 2..6, 6..7].into_iter().enumerate() {
        check_part(device, range, |x| x.split(1, [2, 0, 4, 1]).remove(part));
    }
    check_part(device, 0..7, |x| Tensor::cat(x.split(1, [2, 0, 4, 1]), 1));
}

fn chunks(device: &Device) {
    check_part(device, 3..6, |x| x.chunk(1, 3).remove(1));
    check_part(device, 0..7, |x| Tensor::cat(x.chunk(1, 6), 1));
    for (size, sizes) in [(6, &[2, 2, 2][..]), (10, &[3, 3, 3, 1]), (5, &[2, 2, 1, 0]), (0, &[0, 0]), (4, &[4])] {
        let parts = Tensor::zeros([size], DType::U8, device).chunk(0, sizes.len());
        assert_eq!(parts.iter().map(Tensor::count).collect::<Vec<_>>(), sizes);
    }
}

fn parts_share_one_buffer_and_one_gradient(device: &Device) {
    let x = Tensor::ones([64, 1024], DType::F32, device).tracked();
    let before = device.memory_stats();
    let parts = x.clone().unsqueeze(0).squeeze(0).slice(0, ..).chunk(0, 8);
    assert_eq!(device.memory_stats().allocations, before.allocations);

    let total = parts.into_iter().reduce(|total, part| total + part).unwrap();
    let gradient = Tensor::ones(total.shape(), DType::F32, device);
    device.reset_peak();
    let gradients = total.backward_from(gradient).unwrap();
    let (whole, part) = (4 * x.count(), 4 * x.count() / 8);
    assert_eq!(device.memory_stats().peak_allocated.0 - before.allocated.0, whole + part);
    assert_eq!(gradients.of(&x).unwrap().to_vec::<f32>().unwrap(), vec![1.0; x.count()]);
}

fn parts_run_backward_apart(device: &Device) {
    let x = Tensor::ones([3], DType::F32, device).tracked();
    let mut gradients = Gradients::default();
    for (part, factor) in x.clone().chunk(0, 3).into_iter().zip([2.0, 5.0]) {
        gradients = (part * factor).backward_onto(gradients).unwrap();
    }
    assert_eq!(gradients.of(&x).unwrap().to_vec::<f32>().unwrap(), [2.0, 5.0, 0.0]);
}

/// The gradient of a `cat` is cut into views, which lie as the split's parts only if it kept their order.
fn gradients_that_lie_in_order_are_joined_without_a_copy(device: &Device) {
    let x = Tensor::zeros([2, 3], DType::F32, device).tracked();
    for (order, expected) in [([0, 1, 2], [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]), ([0, 2, 1], [0.0, 2.0, 1.0, 3.0, 5.0, 4.0])]
    {
        let parts = x.clone().chunk(1, 3);
        let y = Tensor::cat(order.map(|part| parts[part].clone()), 1);
        let dy = Tensor::from_slice(&[0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0], [2, 3], device);
        let (gradients, profile) = device.profile(|| y.backward_from(dy)).unwrap();
        assert_eq!(gradients.of(&x).unwrap().to_vec::<f32>().unwrap(), expected);
        assert_eq!(profile.launches == 0, order.is_sorted());
    }
}
