//! Gathering, scattering and sorting.

use std::cmp::Ordering;

use ebbtide::{DType, Device, Order, Tensor, checkpoint};
use ebbtide_testing::{Case, cases, random_values};

use crate::{
    check::{Check, assert_exactly, only, split},
    input::{FLOATS, Lie, activation},
    masks::{INTEGERS, assert_integers},
    reference::{Array, Real, for_each_index},
};

pub fn cases() -> Vec<Case> {
    cases![
        gather_and_scatter_add,
        integers_are_moved_and_added_exactly,
        many_small_terms_add_up,
        sorts_of_any_length,
        sorts_of_special_values,
        gradients_of_sorts,
        checkpoints_replay_them,
    ]
}

/// Calls `visit` with each index's own position, and the place in the table that it points to, if any.
fn for_each_place(
    indices: &[i32],
    shape: &[usize],
    axis: usize,
    size: usize,
    mut visit: impl FnMut(&[usize], &[usize]),
) {
    let mut indices = indices.iter();
    for_each_index(shape, |position| {
        let mut place = position.to_vec();
        place[axis] = usize::try_from(*indices.next().unwrap()).unwrap_or(size);
        if place[axis] < size {
            visit(position, &place);
        }
    });
}

fn gather_and_scatter_add(device: &Device) {
    let shapes: [(&[usize], usize, &[usize]); 7] = [
        (&[5], 0, &[700]),
        (&[6, 9], 1, &[6, 1]),
        (&[2, 8, 3, 4], 1, &[2, 5, 3, 4]),
        (&[4, 3, 5], 0, &[6, 2, 4]),
        (&[4, 3, 5], 2, &[1, 3, 7]),
        (&[3, 4], 1, &[3, 0]),
        (&[3, 0], 1, &[3, 2]),
    ];
    for ((table, axis, shape), lie) in shapes.into_iter().zip(Lie::ALL.into_iter().cycle()) {
        let size = table[axis];
        // Some are negative.
        let index = |x: &f32| match ((x + 1.0) / 2.0 * (size + 2) as f32) as i32 - 2 {
            -2 => i32::MIN,
            index => index.min(size as i32 - 1),
        };
        let indices: Vec<_> = random_values(shape.iter().product(), 5).iter().map(index).collect();
        let uploaded = lie.upload(&indices, 0, shape, device);

        let gathered = |x: &[Array]| {
            let mut y = Array::from_fn(shape, |_| Real::new(0.0));
            for_each_place(&indices, shape, axis, size, |position, place| {
                let at = y.position(position);
                y.values[at] = x[0].at(place);
            });
            y
        };
        Check::new("gather", [activation(table)]).run(device, |x| only(x).gather(axis, uploaded.clone()), gathered);

        let scattered = |x: &[Array]| {
            let mut y = x[0].clone();
            for_each_place(&indices, shape, axis, size, |position, place| {
                let at = y.position(place);
                y.values[at] = y.values[at] + x[1].at(position);
            });
            y
        };
        let scatter = |x| {
            let [table, values] = split(x);
            table.scatter_add(axis, uploaded.clone(), values)
        };
        for values in [shape, &shape[shape.len() - 1..]] {
            Check::new("scatter_add", [activation(table), activation(values)]).run(device, scatter, scattered);
        }
    }
}

fn integers_are_moved_and_added_exactly(device: &Device) {
    let (x, indices) = (Tensor::from_slice(&INTEGERS, [9], device), Tensor::from_slice(&[7, 6, -1, 6], [4], device));
    assert_integers(&x.clone().gather(0, indices.clone()), &[INTEGERS[7], INTEGERS[6], 0, INTEGERS[6]]);
    let mut counted = INTEGERS;
    (counted[6], counted[7]) = (counted[6] + 2, counted[7] + 1);
    assert_integers(&x.scatter_add(0, indices.clone(), Tensor::ones([], DType::I32, device)), &counted);
    let bytes = Tensor::arange(200..218, DType::U8, device).reshape([2, 9]);
    assert_exactly(
        "bytes",
        &bytes.gather(1, indices.broadcast_to([2, 4])),
        &[207., 206., 0., 206., 216., 215., 0., 215.],
    );
}

/// In 16 bits, a running sum of ones stops growing long before this.
fn many_small_terms_add_up(device: &Device) {
    for dtype in FLOATS {
        let (x, indices) = (Tensor::zeros([1], dtype, device).tracked(), Tensor::zeros([4096], DType::I32, device));
        assert_exactly("a sum", &x.clone().scatter_add(0, indices.clone(), Tensor::ones([], dtype, device)), &[4096.0]);
        let gradients = x.clone().gather(0, indices).sum_all().backward().unwrap();
        assert_exactly("a gradient", gradients.of(&x).unwrap(), &[4096.0]);
    }
}

/// The first `kept` columns of each row in a stable sort.
fn sorted_columns(values: &[f32], columns: usize, kept: usize, order: Order) -> Vec<i32> {
    let compare = |a: f32, b: f32| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let directed = |ordering: Ordering| if order == Order::Ascending { ordering } else { ordering.reverse() };
    let sort_row = |row: &[f32]| {
        let mut indices: Vec<_> = (0..columns as i32).collect();
        indices.sort_by(|&a, &b| directed(compare(row[a as usize], row[b as usize])));
        indices.into_iter().take(kept)
    };
    values.chunks(columns.max(1)).flat_map(sort_row).collect()
}

/// `x` is `[rows, columns]`, and holds `values`.
#[track_caller]
fn check_sorts(x: &Tensor, values: &[f32], counts: &[usize]) {
    let [rows, columns] = x.dims();
    let check = |(sorted, indices): (Tensor, Tensor), kept: usize, order| {
        let expected = sorted_columns(values, columns, kept, order);
        assert_eq!((sorted.dims(), indices.dims(), sorted.dtype()), ([rows, kept], [rows, kept], x.dtype()));
        assert_integers(&indices, &expected);
        let value = |(at, &column): (usize, &i32)| values[at / kept * columns + column as usize];
        assert_exactly("the values", &sorted, &expected.iter().enumerate().map(value).collect::<Vec<_>>());
    };
    check(x.clone().sort(1, Order::Ascending), columns, Order::Ascending);
    let (sorted, indices) = x.clone().transpose(0, 1).sort(0, Order::Descending);
    check((sorted.transpose(0, 1), indices.transpose(0, 1)), columns, Order::Descending);
    for &k in counts.iter().filter(|&&k| k <= columns) {
        check(x.clone().top_k(1, k), k, Order::Descending);
    }
}

/// A GPU sorts several short rows in a block, and merges rows of over 2,048 from runs.
fn sorts_of_any_length(device: &Device) {
    let shapes = [[0, 5], [3, 0], [5, 1], [1000, 7], [3, 1000], [2, 2048], [3, 2049], [2, 11_000], [1, 70_001]];
    let dtypes = FLOATS.into_iter().chain([DType::I32, DType::U8]).cycle();
    for ([rows, columns], dtype) in shapes.into_iter().zip(dtypes) {
        let values: Vec<_> = random_values(rows * columns, 2).iter().map(|x| (x * 127.0).round() + 128.0).collect();
        check_sorts(&Tensor::from_slice(&values, [rows, columns], device).cast(dtype), &values, &[0, 1, 5, 2048, 5000]);
    }
    let rising: Vec<_> = (0..9000).map(|x| x as f32).collect();
    check_sorts(&Tensor::from_slice(&rising, [1, 9000], device), &rising, &[3]);
}

fn sorts_of_special_values(device: &Device) {
    let values = [0.0, f32::NAN, -0.0, f32::INFINITY, -f32::NAN, -1.0, f32::NEG_INFINITY, 0.0, -2.0, 1.0];
    for dtype in FLOATS {
        check_sorts(&Lie::Strided.floats(&values, &[1, 10], dtype, device), &values, &[3]);
    }
    let shuffled: Vec<_> = (0..9).map(|at| INTEGERS[at * 5 % 9]).collect();
    let x = Tensor::from_slice(&shuffled, [9], device);
    assert_integers(&x.clone().sort(0, Order::Ascending).0, &INTEGERS);
    assert_integers(&x.top_k(0, 9).0, &INTEGERS.into_iter().rev().collect::<Vec<_>>());
}

fn gradients_of_sorts(device: &Device) {
    let first = |x: &Array, kept, order| {
        let columns = sorted_columns(&x.to_f32(), 9, kept, order);
        Array::from_fn(&[4, kept], |at| x.at(&[at[0], columns[at[0] * kept + at[1]] as usize]))
    };
    let check = |name| Check::new(name, [activation(&[4, 9]).off_grid()]).without_differences();
    check("sort").run(device, |x| only(x).sort(1, Order::Ascending).0, |x| first(&x[0], 9, Order::Ascending));
    check("top_k").run(device, |x| only(x).top_k(1, 3).0, |x| first(&x[0], 3, Order::Descending));
}

fn checkpoints_replay_them(device: &Device) {
    let x = Tensor::from_slice(&random_values(96, 4), [8, 12], device).tracked();
    let loss = || {
        let y = x.clone().gelu().log_softmax(1);
        let (best, indices) = y.clone().top_k(1, 4);
        let y = y.scatter_add(1, indices, best.sin()).masked_fill(x.clone().gt(0.5), -3.0).maximum(-2.5);
        (y.clone().gather(1, y.clone().argmin(1).unsqueeze(1)) * y.clone().max([0]) * y.variance([0], 1)).sum_all()
    };
    let gradient = |loss: Tensor| loss.backward().unwrap().of(&x).unwrap().clone();
    assert_exactly("the gradient", &gradient(checkpoint(loss)), &gradient(loss()).to_vec().unwrap());
}
