//! Negative axes, and operators on references.

use ebbtide::{Shape, prelude::*};
use ebbtide_testing::{Case, cases, random_values};

use crate::failure::{Failure, catch};

pub fn cases() -> Vec<Case> {
    cases![
        negative_axes_count_from_the_end,
        axes_come_in_many_types,
        an_axis_past_either_end,
        operators_take_references
    ]
}

fn random(seed: u64, device: &Device) -> Tensor {
    Tensor::from_slice(&random_values(24, seed), [2, 3, 4], device).tracked()
}

/// The shape and values of `y`, and then the gradients of `inputs`.
fn outcome(y: Tensor, inputs: &[&Tensor]) -> (Shape, Vec<f32>) {
    let (shape, mut values) = (y.shape(), y.to_vec().unwrap());
    if y.is_tracked() {
        let gradients = y.sin().sum_all().backward().unwrap();
        values.extend(inputs.iter().filter_map(|x| gradients.of(x)).flat_map(|dx| dx.to_vec::<f32>().unwrap()));
    }
    (shape, values)
}

fn negative_axes_count_from_the_end(device: &Device) {
    fn zeros(shape: &[usize], like: &Tensor) -> Tensor {
        Tensor::zeros(shape, DType::I32, like.device())
    }
    type Op = fn(Tensor, i32) -> Tensor;
    let ops: [Op; 21] = [
        |x, axis| x.sum([axis]),
        |x, axis| x.mean_keep_axes([axis]),
        |x, axis| x.variance([axis], 1),
        |x, axis| x.max([axis]),
        |x, axis| x.min_keep_axes([axis]),
        |x, axis| x.clone().argmax(axis) + x.argmin(axis) * 10,
        Tensor::softmax,
        Tensor::log_softmax,
        Tensor::flatten,
        |x, axis| x.transpose(axis, 1),
        |x, axis| x.narrow(axis, 1, 1).squeeze(axis),
        |x, axis| x.slice(axis, 1..),
        |x, axis| x.step_by(axis, 2),
        |x, axis| x.chunk(axis, 2).remove(1),
        |x, axis| x.clone().split(axis, [1, x.size(axis) - 1]).remove(1),
        |x, axis| Tensor::cat([x.clone(), x.exp()], axis),
        |x, axis| x.sort(axis, Order::Ascending).0,
        |x, axis| x.top_k(axis, 1).0,
        |x, axis| x.clone().index_select(axis, zeros(&[2], &x)),
        |x, axis| x.clone().gather(axis, zeros(&[1, 2, 1], &x)),
        |x, axis| x.clone().scatter_add(axis, zeros(&[1, 2, 1], &x), Tensor::ones([], DType::F32, x.device())),
    ];
    let x = random(1, device);
    for (index, op) in ops.into_iter().enumerate() {
        for axis in 0..3 {
            let [ahead, behind] = [axis, axis - 3].map(|axis| outcome(op(x.clone(), axis), &[&x]));
            assert_eq!(ahead, behind, "op {index} on axis {axis}");
        }
    }
    assert_eq!(x.clone().permute([-1, 0, -2]).dims(), [4, 2, 3]);
    assert_eq!([-1, -4].map(|axis| x.clone().unsqueeze(axis).dims()), [[2, 3, 4, 1], [1, 2, 3, 4]]);
    assert_eq!(Tensor::stack([x.clone(), x], -2).dims(), [2, 3, 2, 4]);
}

fn axes_come_in_many_types(device: &Device) {
    fn sum_over(x: Tensor, axes: impl Into<Shape>) -> Tensor {
        x.sum(axes)
    }
    let x = || Tensor::zeros([2, 3, 4], DType::F32, device);
    let (first, last) = (0_usize, x().shape().len() - 1);
    let sums = [
        x().sum([0, 2]),
        x().sum([0, -1]),
        x().sum([first, 2]),
        x().sum(&[first, last][..]),
        x().sum(&[0, -1][..]),
        x().sum(vec![0, 2]),
        x().sum(vec![first, last]),
        x().sum(Shape::from([0, 2])),
        sum_over(x(), [0, 2]),
    ];
    assert_eq!(sums.map(|sum| sum.dims()), [[3]; 9]);
    assert_eq!(x().sum([]).dims(), [2, 3, 4]);
    assert_eq!([x().size(2), x().size(last), x().size(-1_i64), x().size(-1_isize)], [4; 4]);
    assert_eq!(x().transpose(first, -1).dims(), [4, 3, 2]);
}

fn an_axis_past_either_end(device: &Device) {
    let x = || Tensor::zeros([2, 3], DType::F32, device);
    for (failure, words) in [
        (catch(|| x().softmax(-3)), "has no axis -3"),
        (catch(|| x().sum([0, -3])), "has no axis -3"),
        (catch(|| x().argmax(usize::MAX)), "has no axis"),
        (catch(|| x().mean([1, -1])), "name 1 twice"),
        (catch(|| x().permute([-1])), "not an order"),
        (catch(|| x().unsqueeze(-4)), "one of -3 to 2, not -4"),
    ] {
        let Failure { message, file } = failure.expect("it panics");
        assert!(message.contains(words) && message.contains("[2, 3]") && file == file!(), "{message:?} in {file}");
    }
}

fn operators_take_references(device: &Device) {
    let (a, b) = (random(1, device), random(2, device));
    let same = |borrowed: Tensor, owned: Tensor| assert_eq!(outcome(borrowed, &[&a, &b]), outcome(owned, &[&a, &b]));
    macro_rules! check {
        ($($symbol:tt)*) => {$(
            same(&a $symbol &b, a.clone() $symbol b.clone());
            same(&a $symbol b.clone(), a.clone() $symbol b.clone());
            same(a.clone() $symbol &b, a.clone() $symbol b.clone());
            same(&a $symbol 3.0, a.clone() $symbol 3.0);
            same(&a $symbol 3, a.clone() $symbol 3);
            same(3.0 $symbol &b, 3.0 $symbol b.clone());
            same(3 $symbol &b, 3 $symbol b.clone());
        )*};
    }
    check!(+ - * /);
    same(-&a, -a.clone());
    same(a.clone().maximum(&b), a.clone().maximum(b.clone()));
    let (p, q) = (a.clone().gt(0), b.clone().gt(0));
    same(&p & &q, p.clone() & q.clone());
    same(&p | &q, p.clone() | q.clone());
    same(&p ^ &q, p.clone() ^ q.clone());
    same(!&p, !p);
}
