use ebbtide::{DType, Device, Tensor, checkpoint};
use ebbtide_testing::{Case, cases, check_gradients, random_values};

use crate::{
    check::{Check, only},
    input::{Lie, activation},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        squeeze_and_unsqueeze,
        stack,
        pad,
        index_select,
        integers_are_padded_and_selected_exactly,
        results_need_no_second_copy,
        all_replay_in_a_checkpoint,
    ]
}

fn inserted(shape: &[usize], axis: usize, size: usize) -> Vec<usize> {
    [&shape[..axis], &[size], &shape[axis..]].concat()
}

fn squeeze_and_unsqueeze(device: &Device) {
    for shape in [&[][..], &[2, 8, 3], &[0, 2]] {
        for axis in 0..=shape.len() {
            let wider = inserted(shape, axis, 1);
            let check = |op: &str, shape| Check::new(format!("{op} on axis {axis}"), [activation(shape)]);
            check("unsqueeze", shape).run(device, |x| only(x).unsqueeze(axis), |x| x[0].reshape(&wider));
            check("squeeze", &wider).run(device, |x| only(x).squeeze(axis), |x| x[0].reshape(shape));
        }
    }
}

fn stack(device: &Device) {
    for (shape, count) in [(&[][..], 3), (&[5], 1), (&[2, 8, 3], 3), (&[0, 2], 2)] {
        for axis in 0..=shape.len() {
            let reference = |parts: &[Array]| {
                let value = |i: &[usize]| parts[i[axis]].at(&[&i[..axis], &i[axis + 1..]].concat());
                Array::from_fn(&inserted(shape, axis, count), value)
            };
            let check = Check::new(format!("stack on axis {axis}"), vec![activation(shape); count]);
            check.run(device, |parts| Tensor::stack(parts, axis), reference);
        }
    }
}

fn pad(device: &Device) {
    let paddings = [
        (vec![], vec![]),
        (vec![5], vec![(0, 0)]),
        (vec![5], vec![(3, 0)]),
        (vec![2, 8, 3, 4], vec![(0, 0), (0, 0), (1, 2), (2, 0)]),
        (vec![2, 3, 1], vec![(1, 1), (0, 5), (2, 2)]),
        (vec![0, 3], vec![(1, 1), (0, 1)]),
        (vec![2, 0], vec![(2, 0), (0, 0)]),
    ];
    for (shape, widths) in paddings {
        let padded: Vec<_> = shape.iter().zip(&widths).map(|(size, (before, after))| before + size + after).collect();
        let reference = |x: &[Array]| {
            Array::from_fn(&padded, |index| {
                let inside = |axis: usize| index[axis].checked_sub(widths[axis].0).filter(|&i| i < shape[axis]);
                let source: Option<Vec<_>> = (0..shape.len()).map(inside).collect();
                source.map_or_else(|| Real::new(-1.5), |source| x[0].at(&source))
            })
        };
        let check = Check::new(format!("pad by {widths:?}"), [activation(&shape)]);
        check.run(device, |x| only(x).pad(widths.clone(), -1.5), reference);
    }
}

fn index_select(device: &Device) {
    for (shape, indices) in [(&[3, 8, 4, 2][..], &[1, -1, 0, 1, -7][..]), (&[4, 3], &[]), (&[0, 3], &[-1, -2])] {
        for axis in 0..shape.len() {
            let reference = |x: &[Array]| {
                Array::from_fn(&[&shape[..axis], &[indices.len()], &shape[axis + 1..]].concat(), |index| {
                    match usize::try_from(indices[index[axis]]) {
                        Ok(i) => x[0].at(&[&index[..axis], &[i], &index[axis + 1..]].concat()),
                        _ => Real::new(0.0),
                    }
                })
            };
            let on_device = Lie::Strided.upload::<i32>(indices, 0, &[indices.len()], device);
            let check = Check::new(format!("index_select on axis {axis}"), [activation(shape)]);
            check.run(device, |x| only(x).index_select(axis, on_device.clone()), reference);
        }
    }
}

fn integers_are_padded_and_selected_exactly(device: &Device) {
    const BIG: i32 = i32::MAX - 9;
    let padded = Tensor::arange(BIG..BIG + 4, DType::I32, device).reshape([2, 2]).pad([(0, 0), (1, 0)], (-BIG).into());
    let picked = padded.index_select(1, Tensor::from_slice(&[2, 0], [2], device));
    assert_eq!(picked.to_vec::<i32>().unwrap(), [BIG + 1, -BIG, BIG + 3, -BIG]);
}

fn results_need_no_second_copy(device: &Device) {
    let (map, rows) =
        (Tensor::zeros_channels_last([2, 8, 3, 4], DType::F32, device), Tensor::ones([3, 4], DType::F32, device));
    let indices = Tensor::arange(0..2, DType::I32, device);
    let allocations = |op: &dyn Fn() -> Tensor| {
        let before = device.memory_stats().allocations;
        op().check().unwrap();
        device.memory_stats().allocations - before
    };
    let assert_allocates_once = |label: &str, op: &dyn Fn() -> Tensor| assert_eq!(allocations(op), 1, "{label}");
    assert_allocates_once("pad", &|| map.clone().pad([(0, 0), (0, 0), (1, 1), (1, 1)], 0.0).channels_last());
    let to_check_indices = allocations(&|| indices.clone().max_all());
    assert_eq!(allocations(&|| map.clone().index_select(0, indices.clone()).channels_last()), to_check_indices + 1);
    let images = || map.clone().chunk(0, 2).into_iter().map(|image| image.squeeze(0));
    assert_allocates_once("a stack of images", &|| Tensor::stack(images(), 0).channels_last());
    for axis in 0..3 {
        assert_allocates_once("a stack of rows", &|| Tensor::stack([rows.clone(), rows.clone()], axis).contiguous());
    }
}

fn all_replay_in_a_checkpoint(device: &Device) {
    let region = |x: Tensor| {
        let picked =
            (2.0 / x.exp()).pad([(1, 0), (0, 1)], 0.5).index_select(1, Tensor::arange(1..5, DType::I32, device));
        Tensor::stack(picked.tanh().chunk(1, 2), 0).tanh().mean_keep_axes([1]).exp()
    };
    check_gradients(&[Tensor::from_slice(&random_values(12, 1), [3, 4], device)], |x| {
        checkpoint(|| region(x[0].clone()))
    });
}
