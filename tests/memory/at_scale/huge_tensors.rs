//! Tensors past 2³¹ elements, checked at the far end, where a 32-bit offset would have wrapped around.

use ebbtide::prelude::*;
use ebbtide_testing::{assert_close, assert_values_close, tolerance};

use crate::on_a_card::on_the_card;

const WIDTH: usize = 1024;
const PEAK_COLUMN: usize = 1000;
const PEAK: f32 = 9.0;

#[test]
#[ignore = "needs a GPU with 24 GiB"]
fn ops_reach_past_two_to_the_31() {
    on_the_card(|device| {
        ops_of_every_dtype(matrix((1 << 32) / WIDTH + 8, DType::U8, device));
        let x = matrix((1 << 31) / WIDTH + 8, DType::BF16, device);
        ops_of_every_dtype(x.clone());
        ops_of_floats(x);
    });
}

#[test]
fn the_same_checks_hold_for_a_few_rows() {
    let device = Device::cpu().unwrap();
    ops_of_every_dtype(matrix(9, DType::U8, &device));
    ops_of_every_dtype(matrix(9, DType::BF16, &device));
    ops_of_floats(matrix(9, DType::BF16, &device));
}

#[test]
#[should_panic(expected = "too long for i32 indices")]
fn argmax_refuses_an_axis_that_it_cannot_count() {
    let _ = Tensor::zeros([(1 << 31) + 1], DType::U8, &Device::dry()).argmax(0);
}

/// `function` of each value in the matrix's last row.
fn last_row(function: impl Fn(f32) -> f32) -> Vec<f32> {
    (0..WIDTH).map(|column| function(if column == PEAK_COLUMN { PEAK } else { (2 + column % 7) as f32 })).collect()
}

/// Ones, but for the last row.
fn matrix(rows: usize, dtype: DType, device: &Device) -> Tensor {
    let last = Tensor::from_slice(&last_row(|x| x), [1, WIDTH], device).cast(dtype);
    Tensor::cat([Tensor::ones([rows - 1, WIDTH], dtype, device), last], 0)
}

fn end_of(x: Tensor) -> Tensor {
    let rows = x.shape()[0];
    x.slice(0, rows - 1..)
}

#[track_caller]
fn assert_is(x: Tensor, expected: &[f32]) {
    assert_values_close(&x.to_vec().unwrap(), expected, 0.0);
}

fn ops_of_every_dtype(x: Tensor) {
    let ([rows, _], count, device) = (x.dims(), x.count(), &x.device().clone());
    let (last, x) = (last_row(|x| x), || x.clone());
    let integer = |x: Tensor| x.item::<i32>().unwrap() as usize;
    assert_is(x().slice(0, rows - 2..), &[vec![1.0; WIDTH], last.clone()].concat());
    assert_is(end_of(x().cast(DType::F16)), &last);
    assert_is(end_of(x() * x() + 1), &last_row(|x| x * x + 1.0));
    assert_is(end_of(x().slice(1, 1..).contiguous()), &last[1..]);
    assert_is(x().step_by(0, rows - 1).slice(1, PEAK_COLUMN..=PEAK_COLUMN), &[1.0, PEAK]);

    assert_is(end_of(x().masked_fill(x().gt(4), 0)), &last_row(|x| if x > 4.0 { 0.0 } else { x }));
    assert_eq!(integer(x().gt(1).sum_all()), WIDTH);
    assert_eq!(integer(x().gt(0).sum_all()), count.min(i32::MAX as usize));
    assert_is(x().gt(0).mean_all(), &[1.0]);
    assert_is((x() - 1).sum([0]), &last_row(|x| x - 1.0));
    assert_close(&end_of(x().sum([1])), &[last.iter().sum()], tolerance(x().dtype()));

    assert_is(Tensor::stack([x().min_all(), x().max_all()], 0), &[1.0, PEAK]);
    assert_is(x().argmax(0), &[(rows - 1) as f32; WIDTH]);
    assert_eq!(integer(end_of(x().argmax(1))), PEAK_COLUMN);
    let longest = count.min(1 << 31);
    assert_eq!(integer(x().flatten(0).slice(0, count - longest..).argmax(0)), longest - WIDTH + PEAK_COLUMN);
    assert_is(end_of(x().top_k(1, 2).0), &[PEAK, 8.0]);

    let last_index = |shape: &[usize]| Tensor::full(shape, (rows - 1) as f64, DType::I32, device);
    assert_is(x().gather(0, last_index(&[1, WIDTH])), &last);
    assert_is(end_of(x().index_select(0, last_index(&[rows]))), &last);
    let mirror = (WIDTH as i32 - 1 - Tensor::arange(0..WIDTH as i32, DType::I32, device)).broadcast_to([rows, WIDTH]);
    assert_is(end_of(x().gather(1, mirror)), &last.into_iter().rev().collect::<Vec<_>>());
}

fn ops_of_floats(x: Tensor) {
    let (dtype, device, x) = (x.dtype(), &x.device().clone(), || x.clone());
    let near = |x: Tensor, expected: &[f32]| assert_close(&end_of(x), expected, tolerance(dtype));
    let total: f32 = last_row(f32::exp).iter().sum();
    near(x().softmax(1), &last_row(|x| x.exp() / total));
    near(x().log_softmax(1), &last_row(|x| x - total.ln()));
    near(x().silu(), &last_row(|x| x / (1.0 + (-x).exp())));
    near((x() - 1).sum_all().unsqueeze(0), &[last_row(|x| x - 1.0).iter().sum()]);

    let last = last_row(|x| x);
    near(x().matmul(Tensor::ones([WIDTH, 8], dtype, device)), &[last.iter().sum(); 8]);
    near(x().slice(1, ..8).matmul(Tensor::ones([8, WIDTH], dtype, device)), &[last[..8].iter().sum(); WIDTH]);

    let input = x().tracked();
    let gradients = input.clone().gather(1, x().argmax(1).unsqueeze(1)).sum_all().backward().unwrap();
    assert_is(end_of(gradients.of(&input).unwrap().clone()), &last_row(|x| f32::from(x == PEAK)));
}
