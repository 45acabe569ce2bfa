//! What `pytorch.rs` does not record of its ops: integers, empty and long inputs, draws, budgets and mistakes.

use ebbtide::{Error, prelude::*};
use ebbtide_testing::{Case, assert_close, assert_values_close, cases, random_values, tolerance};

use crate::{
    check::assert_exactly,
    failure::{Failure, catch},
    input::{FLOATS, Lie},
};

pub fn cases() -> Vec<Case> {
    cases![
        integers_divide_as_in_python,
        floats_divide_by_their_exact_remainder,
        equal_values_have_no_deviation,
        long_scans,
        integer_running_sums,
        nonzero_gives_indices_in_order,
        draws_follow_the_softmax,
        logits_without_a_softmax_are_errors,
        a_wide_grid_reads_a_narrow_map,
        empty_inputs,
        a_budget_changes_no_gradient,
        mistakes_name_their_cause,
    ]
}

fn integers(x: Tensor) -> Vec<i32> {
    assert_eq!(x.dtype(), DType::I32);
    x.to_vec().unwrap()
}

#[track_caller]
fn assert_out_of_range(x: Tensor, words: &str) {
    let error = x.to_vec::<f32>().unwrap_err();
    assert!(matches!(&error, Error::OutOfRange(text) if text.contains(words) && text.contains(file!())), "{error}");
}

fn integers_divide_as_in_python(device: &Device) {
    let a = Tensor::from_slice(&[7, -7, 7, -7, -6, i32::MAX, i32::MIN, i32::MIN], [8], device);
    let b = Tensor::from_slice(&[2, 2, -2, -2, 3, -2, -1, 3], [8], device);
    assert_eq!(integers(a.clone().floor_divide(&b)), [3, -4, -4, 3, -2, -(1 << 30), i32::MIN, -715_827_883]);
    assert_eq!(integers(a.clone().remainder(&b)), [1, 1, -1, -1, 0, -1, 0, 1]);
    let bytes = Tensor::from_slice(&[255_u8, 6], [2], device);
    assert_eq!(bytes.clone().floor_divide(7).to_vec::<u8>().unwrap(), [36, 0]);
    assert_eq!(bytes.remainder(7).to_vec::<u8>().unwrap(), [3, 6]);
    assert_out_of_range(a.clone().floor_divide(0), "floor_divide");
    assert_out_of_range(a.remainder(b - 3), "remainder");
}

fn floats_divide_by_their_exact_remainder(device: &Device) {
    // 1 / 0.1 rounds to 10, though the `f32` 0.1 is more than a tenth.
    let a = Tensor::from_slice(&[1.0_f32, 1.0, -1.0, 0.0, -1.0], [5], device);
    let b = Tensor::from_slice(&[0.1, 0.0, 0.0, 0.0, f32::INFINITY], [5], device);
    assert_exactly("//", &a.clone().floor_divide(&b), &[9.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -1.0]);
    assert_exactly("%", &a.remainder(b), &[1.0 % 0.1, f32::NAN, f32::NAN, f32::NAN, f32::INFINITY]);
}

fn equal_values_have_no_deviation(device: &Device) {
    let x = Tensor::from_slice(&random_values(50, 1), [50, 1], device) * 0.1;
    let x = x.broadcast_to([50, 37]).contiguous().tracked();
    let deviations = x.clone().std([1], 1);
    assert_exactly("std", &deviations, &[0.0; 50]);
    assert_exactly("its gradient", deviations.sum_all().backward().unwrap().of(&x).unwrap(), &[0.0; 50 * 37]);
    assert_exactly("of one value", &Tensor::ones([1], DType::F32, device).std([0], 1), &[f32::NAN]);
}

/// A card cuts the columns of all but the last shape into pieces, and those of the second do not fill theirs.
fn long_scans(device: &Device) {
    for shape @ [_, steps, inner] in [[1, 100_003, 1], [3, 1025, 5], [2, 64, 300], [260, 3, 260]] {
        let count = shape.iter().product();
        let (x, dy) = (random_values(count, 1), random_values(count, 2));
        let decay = Vec::from_iter(random_values(count, 3).iter().map(|value| 1.0 - value.abs() / 64.0));
        let recur = |terms: &[f32], decay: &dyn Fn(usize) -> f32, backwards: bool| {
            let mut states = vec![0.0_f64; count];
            for at in (0..count).map(|turn| if backwards { count - 1 - turn } else { turn }) {
                let carried = match (backwards, at / inner % steps) {
                    (false, 1..) => f64::from(decay(at)) * states[at - inner],
                    (true, step) if step + 1 < steps => f64::from(decay(at + inner)) * states[at + inner],
                    _ => 0.0,
                };
                states[at] = carried + f64::from(terms[at]);
            }
            Vec::from_iter(states.into_iter().map(|state| state as f32))
        };
        let upload = |values: &[f32]| Tensor::from_slice(values, shape, device);
        let check = |op: &dyn Fn(Tensor) -> Tensor, decay: &dyn Fn(usize) -> f32| {
            let input = upload(&x).tracked();
            let y = op(input.clone());
            assert_close(&y, &recur(&x, decay, false), tolerance(DType::F32));
            let gradients = y.backward_from(upload(&dy)).unwrap();
            assert_close(gradients.of(&input).unwrap(), &recur(&dy, decay, true), tolerance(DType::F32));
        };
        check(&|x| x.cumsum(1), &|_| 1.0);
        check(&|x| x.linear_scan(1, upload(&decay)), &|at| decay[at]);
    }
    let ones = Tensor::ones([1000], DType::BF16, device);
    assert_exactly("16 bits", &ones.cumsum(0), &Vec::from_iter((1..=1000).map(|sum| sum as f32)));
}

fn integer_running_sums(device: &Device) {
    let x = Tensor::from_slice(&[i32::MAX - 1, 1, 1, 16_777_217, -3, 0], [2, 3], device);
    assert_eq!(integers(x.cumsum(-1)), [i32::MAX - 1, i32::MAX, i32::MIN, 16_777_217, 16_777_214, 16_777_214]);
    let mask = Tensor::ones([5000], DType::U8, device);
    assert_eq!(integers(mask.cumsum(0)), Vec::from_iter(1..=5000));
}

fn nonzero_gives_indices_in_order(device: &Device) {
    for lie in Lie::ALL {
        let indices =
            lie.floats(&[0.0, 2.0, f32::NAN, -1.0, 0.0, 0.0], &[2, 1, 3], DType::F32, device).nonzero().unwrap();
        assert_eq!((indices.dims(), integers(indices)), ([3, 3], vec![0, 0, 1, 0, 0, 2, 1, 0, 0]));
    }
    let numbers = Tensor::arange(0..5000, DType::I32, device);
    let picked = numbers.clone().masked_select(numbers.remainder(7).eq(3)).unwrap();
    assert_eq!(integers(picked), Vec::from_iter((3..5000).step_by(7)));
    assert_eq!(Tensor::ones([], DType::U8, device).nonzero().unwrap().dims(), [1, 0]);
    assert_eq!(Tensor::ones([2, 0], DType::U8, device).nonzero().unwrap().dims(), [0, 2]);
    assert_eq!(Tensor::zeros([2, 3], DType::U8, &Device::dry()).nonzero().unwrap().dims(), [6, 2]);
}

fn draws_follow_the_softmax(device: &Device) {
    const DRAWS: usize = 20_000;
    let logits = [f32::NEG_INFINITY, 0.0, 1.0, -2.0, 2.0];
    let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
    for (dtype, shift) in FLOATS.map(|dtype| (dtype, 0.0)).into_iter().chain([(DType::F32, 1e7)]) {
        let rows = (Tensor::from_slice(&logits, [5], device) + shift).cast(dtype).broadcast_to([DRAWS, 5]);
        let mut generator = Generator::new(3);
        let drawn = integers(rows.clone().sample_logits(-1, &mut generator));
        for (class, share) in (0..).zip(logits.map(|logit| logit.exp() / total)) {
            let (count, mean) = (drawn.iter().filter(|&&index| index == class).count() as f32, share * DRAWS as f32);
            assert!(
                (count - mean).abs() <= 4.0 * (mean * (1.0 - share)).sqrt(),
                "{count} of class {class}, not {mean}"
            );
        }
        assert_eq!(integers(rows.clone().contiguous().sample_logits(1, &mut Generator::new(3))), drawn);
        assert_ne!(integers(rows.sample_logits(1, &mut generator)), drawn);
    }
    let on_dry = Tensor::zeros([5, 2], DType::BF16, &Device::dry()).sample_logits(0, &mut Generator::new(0));
    assert_eq!((on_dry.dims(), on_dry.check().is_ok()), ([2], true));
}

fn logits_without_a_softmax_are_errors(device: &Device) {
    for bad in [[0.0, f32::NAN], [f32::INFINITY, 0.0], [f32::NEG_INFINITY; 2]] {
        let logits = Tensor::from_slice([[1.0, 2.0], bad].as_flattened(), [2, 2], device);
        assert_out_of_range(logits.sample_logits(1, &mut Generator::new(0)), "sample_logits");
    }
}

fn a_wide_grid_reads_a_narrow_map(device: &Device) {
    let map = Tensor::arange(0..1001, DType::I32, device).remainder(2).cast(DType::BF16).reshape([1, 1, 1, 1001]);
    let grid = Tensor::from_slice(&[0.9985_f32, 0.0, 1e30, 0.0], [1, 1, 2, 2], device);
    let sampled = map.grid_sample(grid, GridSampleOptions::new().align_corners(true));
    assert_eq!(sampled.dtype(), DType::BF16);
    assert_exactly("between pixels 999 and 1000, and far outside", &sampled, &[0.75, 0.0]);
}

fn empty_inputs(device: &Device) {
    type Op = fn(Tensor) -> Tensor;
    let ops: [Op; 7] = [
        |x| x.rsqrt().leaky_relu(0.1).elu(1.0).softplus().round(),
        |x| x.clone().pow(&x).remainder(x),
        |x| x.roll(0, 1).roll(1, 1),
        |x| x.cumsum(0).cumsum(1),
        |x| x.clone().linear_scan(0, x.clone()).linear_scan(1, x),
        |x| x.clone().std_keep_axes([0], 1) * x.std_keep_axes([1], 1),
        |x| x.clone().masked_select(x.gt(0)).unwrap().reshape([0, 3]),
    ];
    for (op, dtype) in ops.into_iter().flat_map(|op| FLOATS.map(|dtype| (op, dtype))) {
        let x = Tensor::zeros([0, 3], dtype, device).tracked();
        let y = op(x.clone());
        assert_eq!((y.dims(), y.to_vec::<f32>().unwrap()), ([0, 3], vec![]));
        assert_eq!(y.sum_all().backward().unwrap().of(&x).unwrap().dims(), [0, 3]);
    }
    let logits = Tensor::zeros([0, 3], DType::F32, device);
    assert_eq!(integers(logits.sample_logits(1, &mut Generator::new(0))), [0; 0]);
    for [images, channels, points] in [[0, 2, 2], [1, 0, 2], [1, 2, 0]] {
        let [map, grid] = [[images, channels, 2, 2], [images, points, 1, 2]]
            .map(|shape| Tensor::ones(shape, DType::F32, device).tracked());
        let y = map.clone().grid_sample(grid.clone(), GridSampleOptions::new());
        assert_eq!(y.dims(), [images, channels, points, 1]);
        let gradients = y.sum_all().backward().unwrap();
        [map, grid].iter().for_each(|x| assert_exactly("a gradient", gradients.of(x).unwrap(), &vec![0.0; x.count()]));
    }
}

fn a_budget_changes_no_gradient(device: &Device) {
    let random =
        |shape: [usize; 4], seed| Tensor::from_slice(&random_values(shape.iter().product(), seed), shape, device);
    let (x, grid) = (random([1, 16, 64, 64], 1).tracked(), random([1, 64, 64, 2], 2));
    let layer = |x: Tensor| {
        let x = x.clone().linear_scan(-1, x.softplus().rsqrt() * 0.25).roll(2, 5).cumsum(1).elu(1.0);
        let x = Tensor::einsum("nchw,ndhw->ncd", [x.clone(), x.clone()]).mean([-1]).reshape([16, 1, 1]) * 1e-4 + x;
        let x = x.grid_sample(grid.clone(), GridSampleOptions::new().padding(GridPadding::Border)).leaky_relu(0.5);
        let x = &x / x.clone().std_keep_axes([2, 3], 1);
        x.clone().sigmoid().pow(x.cos().remainder(4.0)) - 0.5
    };
    let gradient = || {
        device.reset_peak();
        let gradients = (0..12).fold(x.clone(), |x, _| layer(x.clone()) * 0.1 + x).sum_all().backward().unwrap();
        gradients.of(&x).unwrap().to_vec::<f32>().unwrap()
    };
    let plain = gradient();
    device.set_budget(Bytes(device.memory_stats().peak_allocated.0 - (12 << 20))).unwrap();
    assert_values_close(
        &gradient(),
        &plain,
        if device.kind() == DeviceKind::Cpu { 0.0 } else { tolerance(DType::F16) },
    );
    assert!(device.memory_stats().evicted > Bytes(0) && plain.iter().all(|value| value.is_finite()));
}

fn mistakes_name_their_cause(device: &Device) {
    #[track_caller]
    fn refuses<R>(words: &str, mistake: impl FnOnce() -> R) {
        let Failure { message, file } = catch(mistake).expect("it panics");
        assert!(message.contains(words) && file == file!(), "{message:?} in {file}");
    }
    let x = |shape: &[usize]| Tensor::zeros(shape, DType::F32, device);
    let (matrix, whole) = (|| x(&[2, 3]), || x(&[2, 3]).cast(DType::I32));
    for (equation, words) in [
        ("ij", "1 terms for 2 operands"),
        ("ij,ijk", "`ijk` does not name the 2 axes"),
        ("ij,jk", "`j` has the sizes 3 and 2"),
        ("ii,ij", "`i` has the sizes 2 and 3"),
        ("ij,i2", "holds `2`"),
        ("ij,......", "holds `.`"),
        ("ij,ij->k", "`k`, which no operand has"),
        ("ij,ij->ii", "`i` twice"),
    ] {
        refuses(words, || Tensor::einsum(equation, [matrix(), matrix()]));
    }
    refuses("8 axes", || Tensor::einsum("abcd,efgh", [x(&[1; 4]), x(&[1; 4])]));
    refuses("einsum needs one float dtype", || Tensor::einsum("ij,ij", [matrix(), whole()]));
    refuses("pow needs a float", || whole().pow(2));
    refuses("pow: f32[2, 3]", || matrix().pow(x(&[2])));
    refuses("remainder needs one dtype", || matrix().remainder(whole()));
    refuses("floor_divide: a tensor of i32 cannot take", || whole().floor_divide(0.5));
    refuses("std needs a float", || whole().std([0], 1));
    refuses("round needs a float", || whole().round());
    refuses("linear_scan: f32[2, 3]", || matrix().linear_scan(0, x(&[2])));
    refuses("masked_select needs a u8 mask", || matrix().masked_select(matrix()));
    refuses("do not broadcast", || matrix().masked_select(x(&[2]).eq(0)));
    refuses("no values along axis 1", || x(&[2, 0]).sample_logits(-1, &mut Generator::new(0)));
    refuses("[N, P, Q, 2]", || x(&[1, 1, 2, 2]).grid_sample(x(&[1, 2, 2, 3]), GridSampleOptions::new()));
    refuses("no pixels", || x(&[1, 1, 0, 2]).grid_sample(x(&[1, 2, 2, 2]), GridSampleOptions::new()));
}
