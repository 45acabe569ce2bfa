use ebbtide::{DType, Device, Error, Gradients, Tensor, no_grad};
use ebbtide_testing::{Case, cases, new_device_like};

use crate::{
    check::{Check, assert_exactly, only},
    input::activation,
    reference::Array,
};

pub fn cases() -> Vec<Case> {
    cases![
        reshape_and_flatten,
        permute_and_transpose,
        broadcast_to,
        narrow_and_step_by,
        overlapping_slices,
        changes_of_layout,
        views_copy_nothing,
        ops_that_change_nothing_obey_no_grad,
        views_and_copies_of_a_leaf_serve_many_passes
    ]
}

pub fn permute(x: &Array, axes: &[usize]) -> Array {
    Array::from_fn(&axes.iter().map(|&axis| x.shape[axis]).collect::<Vec<_>>(), |index| {
        let mut source = index.to_vec();
        axes.iter().zip(index).for_each(|(&axis, &position)| source[axis] = position);
        x.at(&source)
    })
}

fn slice(x: &Array, axis: usize, start: usize, len: usize, step: usize) -> Array {
    let mut shape = x.shape.clone();
    shape[axis] = len;
    Array::from_fn(&shape, |index| {
        let mut source = index.to_vec();
        source[axis] = start + index[axis] * step;
        x.at(&source)
    })
}

fn reshape_and_flatten(device: &Device) {
    let reshapes: [[&[usize]; 2]; 5] = [
        [&[2, 3, 4, 5], &[6, 20]],
        [&[2, 8, 4, 2], &[2, 2, 4, 1, 8]],
        [&[24], &[2, 3, 4]],
        [&[1, 1], &[]],
        [&[0, 6], &[2, 0, 3]],
    ];
    for [from, to] in reshapes {
        let check = Check::new(format!("reshape to {to:?}"), [activation(from)]);
        check.run(device, |x| only(x).reshape(to), |x| x[0].reshape(to));
    }
    for (first, to) in [&[144][..], &[2, 72], &[2, 8, 9], &[2, 8, 3, 3]].into_iter().enumerate() {
        let check = Check::new(format!("flatten from {first}"), [activation(&[2, 8, 3, 3])]);
        check.run(device, |x| only(x).flatten(first), |x| x[0].reshape(to));
    }
}

fn permute_and_transpose(device: &Device) {
    for shape in [[2, 3, 4, 5], [8, 16, 1, 8], [2, 0, 3, 1]] {
        for axes in [[0, 1, 2, 3], [0, 2, 3, 1], [3, 0, 2, 1]] {
            let check = Check::new(format!("permute to {axes:?}"), [activation(&shape)]);
            check.run(device, |x| only(x).permute(axes), |x| permute(&x[0], &axes));
        }
        let check = Check::new("transpose 3 and 1", [activation(&shape)]);
        check.run(device, |x| only(x).transpose(3, 1), |x| permute(&x[0], &[0, 3, 2, 1]));
    }
}

fn broadcast_to(device: &Device) {
    let broadcasts: [[&[usize]; 2]; 5] =
        [[&[], &[3, 4]], [&[8], &[3, 8]], [&[5, 1, 1], &[2, 5, 3, 4]], [&[1, 8, 1, 3], &[2, 8, 4, 3]], [&[3], &[0, 3]]];
    for [from, to] in broadcasts {
        let check = Check::new(format!("broadcast to {to:?}"), [activation(from)]);
        check.run(device, |x| only(x).broadcast_to(to), |x| Array::from_fn(to, |index| x[0].at(index)));
    }
}

fn narrow_and_step_by(device: &Device) {
    let shape = [3, 16, 5, 8];
    for (axis, start, len) in [(0, 1, 2), (1, 8, 8), (1, 3, 8), (2, 4, 1), (3, 1, 5), (2, 0, 5), (0, 3, 0)] {
        let check = Check::new(format!("narrow({axis}, {start}, {len})"), [activation(&shape)]);
        check.run(device, |x| only(x).narrow(axis, start, len), |x| slice(&x[0], axis, start, len, 1));
    }
    for (axis, step, len) in [(0, 1, 3), (1, 2, 8), (2, 2, 3), (3, 3, 3), (2, usize::MAX, 1)] {
        let check = Check::new(format!("step_by({axis}, {step})"), [activation(&shape)]);
        check.run(device, |x| only(x).step_by(axis, step), |x| slice(&x[0], axis, 0, len, step));
    }
}

/// The slices add into a partial gradient that the sum left as a broadcast view.
fn overlapping_slices(device: &Device) {
    Check::new("x[1..] * x[..3] + Σ x", [activation(&[4, 8])]).run(
        device,
        |x| x[0].clone().narrow(0, 1, 3) * x[0].clone().narrow(0, 0, 3) + only(x).sum([0]),
        |x| {
            let product = slice(&x[0], 0, 1, 3, 1).zip(&slice(&x[0], 0, 0, 3, 1), |a, b| a * b);
            product.zip(&x[0].sum_to(&[8]), |a, b| a + b)
        },
    );
}

fn changes_of_layout(device: &Device) {
    for shape in [[2, 1, 3, 4], [2, 3, 4, 5], [2, 16, 8, 8], [0, 8, 2, 2], [3, 40, 33, 35]] {
        Check::new("contiguous", [activation(&shape)]).run(device, |x| only(x).contiguous(), |x| x[0].clone());
        Check::new("exclusive", [activation(&shape)]).run(device, |x| x[0].clone().exclusive(), |x| x[0].clone());
        Check::new("channels_last", [activation(&shape)]).run(device, |x| only(x).channels_last(), |x| x[0].clone());
    }
}

fn views_copy_nothing(device: &Device) {
    // A deferred copy that nothing reads would never run.
    device.set_fusion(false);
    let (rows, map) = (Tensor::zeros([2, 8, 4, 4], DType::F32, device), [2, 8, 4, 4]);
    let map = Tensor::zeros_channels_last(map, DType::BF16, device);
    let before = device.memory_stats().allocations;
    drop(rows.contiguous().flatten(1).transpose(0, 1).narrow(0, 3, 9).step_by(0, 2).broadcast_to([7, 5, 2]));
    drop(map.clone().channels_last().flatten(2));
    drop(map.clone().permute([0, 2, 3, 1]).contiguous());
    assert_eq!(device.memory_stats().allocations, before);
    map.flatten(1).check().unwrap();
    assert_eq!(device.memory_stats().allocations, before + 1);
}

/// Otherwise a dtype or a layout would decide whether a gradient flows.
fn ops_that_change_nothing_obey_no_grad(device: &Device) {
    let x = Tensor::zeros([1, 2, 3, 4], DType::F32, device).tracked();
    let ops: [fn(Tensor) -> Tensor; 10] = [
        |x| x.permute([0, 1, 2, 3]),
        |x| x.cast(DType::F32),
        |x| x.contiguous(),
        |x| x.channels_last(),
        |x| x.reshape([1, 2, 3, 4]),
        |x| x.broadcast_to([1, 2, 3, 4]),
        |x| x.narrow(1, 0, 2),
        |x| x.step_by(1, 1),
        |x| x.dropout(0.0, &mut ebbtide::Generator::new(0)),
        |x| x.clone().to_device(x.device()),
    ];
    for (index, op) in ops.into_iter().enumerate() {
        assert!(op(x.clone()).is_tracked() && !no_grad(|| op(x.clone())).is_tracked(), "op {index}");
    }
}

fn views_and_copies_of_a_leaf_serve_many_passes(device: &Device) {
    let x = Tensor::arange(0..6, DType::F32, device).reshape([2, 3]).tracked();
    let share = |x: Tensor| {
        let copied = x.cast(DType::BF16).transpose(0, 1).contiguous().to_device(&new_device_like(device));
        copied.reshape([6]).slice(0, 2..).unsqueeze(0).broadcast_to([2, 4])
    };
    let pass = |shared: &Tensor, earlier| (shared.clone() * shared.clone()).sum_all().backward_onto(earlier);
    let shared = share(x.clone());
    let gradients = (0..3).fold(Gradients::default(), |earlier, _| pass(&shared, earlier).unwrap());
    assert_exactly("three passes", gradients.of(&x).unwrap(), &[0.0, 12.0, 24.0, 0.0, 48.0, 60.0]);

    let shared = share(x.tanh());
    let gradients = pass(&shared, Gradients::default()).unwrap();
    assert!(matches!(pass(&shared, gradients), Err(Error::GraphConsumed)));
}
