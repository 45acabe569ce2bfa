use ebbtide_device::{
    Layout, Shape, bf16,
    kernels::{Map, MapOp, random_bits},
};

use crate::{Data, assert_same, launch, row_major, whole_numbers};

/// Each element's offset, in row-major order.
fn offsets(layout: &Layout) -> Vec<usize> {
    layout.shape.iter().zip(layout.strides.iter()).fold(vec![layout.offset], |outer, (&size, &stride)| {
        outer.iter().flat_map(|first| (0..size).map(move |index| first + index * stride)).collect()
    })
}

/// A view of `shape` that may be permuted, sliced and broadcast, and the length of its buffer.
fn some_view(shape: Shape, seed: u64, may_broadcast: bool) -> (Layout, usize) {
    let pick = |index: usize, choices: u64| (random_bits(seed, index as u64) % choices) as usize;
    let mut order = [0, 1, 2, 3];
    order.sort_by_key(|&axis| pick(axis, 2) * pick(4 + axis, 4));
    let (sliced, step, repeated) = (pick(8, 8), 1 + pick(9, 2), if may_broadcast { pick(10, 32) } else { 0 });
    let own: Shape =
        (0..4).map(|axis| if repeated < 16 && repeated >> axis & 1 == 1 { 1 } else { shape[axis] }).collect();
    let whole: Shape = (0..4).map(|axis| if axis == sliced { own[axis] * step + 1 } else { own[axis] }).collect();
    let layout = Layout::in_order(whole, &order);
    let layout = if sliced < 4 { layout.slice(sliced, 1, own[sliced], step) } else { layout };
    (layout.broadcast_to(shape).unwrap(), whole.count())
}

#[test]
fn any_strides_and_dtypes_and_gaps_stay() {
    let device = ebbtide_cpu::device().unwrap();
    let shapes = [[2, 3, 4, 5], [1, 7, 1, 3], [1, 1, 1, 1], [3, 37, 5, 11], [5, 33, 41, 43]];
    for seed in 0..100 {
        let shape = shapes[seed as usize % shapes.len()].into();
        let [(a, a_values), (b, b_values), (y, before)] = [0, 1, 2].map(|operand| {
            let (layout, len) = some_view(shape, 3 * seed + operand, operand < 2);
            (layout, whole_numbers(operand, len))
        });
        let what = format!("{a:?} and {b:?} to {y:?}");
        let (mut updated, mut copied, mut filled) = (before.clone(), before.clone(), vec![7; before.len()]);
        for ((a, b), y) in offsets(&a).into_iter().zip(offsets(&b)).zip(offsets(&y)) {
            (updated[y], copied[y], filled[y]) = (a_values[a] * before[y] + b_values[b], a_values[a], i32::MAX - 1);
        }
        let a = Data::new(&device, &a_values, a);
        let b = Data::new(&device, &b_values.into_iter().map(bf16::from_f32).collect::<Vec<_>>(), b);

        let mut got = Data::new(&device, &before, y);
        launch(&device, Map { op: MapOp::MulAdd, in_place: Some(1) }, &[&a, &b], [&mut got]);
        assert_same(&got.read(), &updated, &what);
        launch(&device, Map { op: MapOp::Copy, in_place: None }, &[&a], [&mut got]);
        assert_same(&got.read(), &copied, &what);

        let mut got = Data::new(&device, &vec![7; before.len()], y);
        launch(&device, Map { op: MapOp::Fill((i32::MAX - 1).into()), in_place: None }, &[], [&mut got]);
        assert_same(&got.read(), &filled, &what);
    }
}

#[test]
fn a_copy_keeps_integers_that_f32_cannot_hold() {
    let device = ebbtide_cpu::device().unwrap();
    let a = Data::new(&device, &[i32::MAX - 1, 1, 2, i32::MIN + 1], row_major([2, 2]).permute(&[1, 0]));
    let mut y = Data::new(&device, &[0; 4], row_major([2, 2]));
    launch(&device, Map { op: MapOp::Copy, in_place: None }, &[&a], [&mut y]);
    assert_eq!(y.read::<i32>(), [i32::MAX - 1, 2, 1, i32::MIN + 1]);
}
