use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::{
    check::{Check, assert_exactly, only, split},
    failure::named,
    input::{FLOATS, Input, Lie, activation, weight},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        cross_entropy,
        bce_with_logits,
        bce_takes_bytes_as_targets,
        smooth_l1,
        l1_has_no_slope_at_its_target,
        mse,
        extreme_logits_give_finite_losses,
    ]
}

const SHAPES: [&[usize]; 4] = [&[], &[5, 3], &[2, 8, 2, 4], &[70, 41]];

fn cross_entropy(device: &Device) {
    let batches: [(usize, Vec<i32>); 9] = [
        (2, vec![0, 1]),
        (3, vec![2, -1, 0, 1, -100]),
        (16, vec![15, 0, 7]),
        (91, vec![90, 3, -1]),
        (5000, vec![4999, 17]),
        (40_003, vec![40_002, 17]),
        (5, (0..3000).map(|i| i % 6 - 1).collect()),
        (4, vec![-1, -1]),
        (4, vec![]),
    ];
    for (classes, labels) in batches {
        let each = |x: &[Array]| {
            Array::from_fn(&[labels.len()], |row| {
                let logit = |class| x[0].at(&[row[0], class]);
                let loss = |label| (0..classes).map(|class| logit(class).exp()).sum::<Real>().ln() - logit(label);
                usize::try_from(labels[row[0]]).map_or(Real::new(0.0), loss)
            })
        };
        let counted = labels.iter().filter(|&&label| label >= 0).count().max(1) as f64;
        let mean = |x: &[Array]| each(x).sum_to(&[]).map(|sum| sum / counted);
        let labels_on_device = Lie::Unaligned.upload(&labels, 0, &[labels.len()], device);
        let logits = activation(&[labels.len(), classes]).shaped_by(|value| value * 3.0);
        let check = |name| Check::new(name, [logits.clone()]).gives(DType::F32);
        check("cross_entropy_each").run(device, |x| only(x).cross_entropy_each(labels_on_device.clone()), each);
        check("cross_entropy").run(device, |x| only(x).cross_entropy(labels_on_device.clone()), mean);
    }
}

fn check_loss(
    check: Check,
    device: &Device,
    loss: impl Fn(Tensor, Tensor) -> Tensor,
    reference: impl Fn(&[Array]) -> Array,
) {
    let op = |x| {
        let [predictions, targets] = split(x);
        loss(predictions, targets)
    };
    check.gives(DType::F32).run(device, op, reference);
}

fn bce(logit: Real, target: Real) -> Real {
    let complement = |x: Real| Real::new(1.0) - x;
    (target * logit.sigmoid().ln() + complement(target) * complement(logit.sigmoid()).ln()) * -1.0
}

fn logits(shape: &[usize]) -> Input {
    activation(shape).shaped_by(|value| value * 4.0)
}

fn bce_with_logits(device: &Device) {
    for shape in SHAPES {
        let check = |name| Check::new(name, [logits(shape), weight(shape).shaped_by(f32::abs)]);
        check_loss(check("bce_with_logits_each"), device, Tensor::bce_with_logits_each, |x| x[0].zip(&x[1], bce));
        check_loss(check("bce_with_logits"), device, Tensor::bce_with_logits, |x| x[0].zip(&x[1], bce).mean());
    }
}

fn bce_takes_bytes_as_targets(device: &Device) {
    for count in [5, 64] {
        let bytes: Vec<_> = (0..count).map(|i| u8::from(i % 3 == 0)).collect();
        Check::new("bce_with_logits_each against u8", [logits(&[count])]).gives(DType::F32).run(
            device,
            |x| only(x).bce_with_logits_each(Tensor::from_slice(&bytes, [count], device)),
            |x| Array::from_fn(&[count], |i| bce(x[0].at(i), Real::new(bytes[i[0]].into()))),
        );
    }
}

fn smooth_l1(device: &Device) {
    for (shape, beta) in SHAPES.into_iter().flat_map(|shape| [0.0, 0.125, 1.0].map(|beta| (shape, beta))) {
        let loss = |x: Real, target: Real| {
            let (distance, beta) = ((x - target) * (x.value - target.value).signum(), f64::from(beta));
            if distance.value < beta { distance * distance / (2.0 * beta) } else { distance - beta / 2.0 }
        };
        let inputs = [activation(shape).off_grid(), weight(shape).shaped_by(|value| (value * 16.0).round() / 16.0)];
        let check = |name| Check::new(format!("{name} with beta {beta}"), inputs.clone());
        check_loss(check("smooth_l1_each"), device, |x, t| x.smooth_l1_each(t, beta), |x| x[0].zip(&x[1], loss));
        check_loss(check("smooth_l1"), device, |x, t| x.smooth_l1(t, beta), |x| x[0].zip(&x[1], loss).mean());
    }
}

fn l1_has_no_slope_at_its_target(device: &Device) {
    for dtype in FLOATS {
        let x = Lie::RowMajor.floats(&[-2.0, 0.0, 2.0], &[3], dtype, device).tracked();
        let losses = x.clone().smooth_l1_each(x.zeros_like(), 0.0);
        assert_exactly("L1", &losses, &[2.0, 0.0, 2.0]);
        assert_exactly("its gradient", losses.sum_all().backward().unwrap().of(&x).unwrap(), &[-1.0, 0.0, 1.0]);
    }
}

fn mse(device: &Device) {
    for shape in SHAPES {
        let check = Check::new("mse", [activation(shape), weight(shape)]);
        check_loss(check, device, Tensor::mse, |x| x[0].zip(&x[1], |x, t| (x - t) * (x - t)).mean());
    }
}

fn extreme_logits_give_finite_losses(device: &Device) {
    for dtype in FLOATS {
        let x = Lie::RowMajor.floats(&[1024.0, -1024.0, -1024.0, 1024.0], &[2, 2], dtype, device).tracked();
        let expect = |name, losses: Tensor, values: &[f32], gradient: &[f32]| {
            named(format!("{name} in {dtype}"), || {
                assert_close(&losses, values, tolerance(DType::F32));
                assert_close(losses.sum_all().backward().unwrap().of(&x).unwrap(), gradient, tolerance(DType::F32));
            });
        };
        let losses = x.clone().cross_entropy_each(Tensor::from_slice(&[0, 0], [2], device));
        expect("cross entropy", losses, &[0.0, 2048.0], &[0.0, 0.0, -1.0, 1.0]);
        let losses = x.clone().bce_with_logits_each(Tensor::from_slice(&[1.0_f32, 0.0, 1.0, 0.0], [2, 2], device));
        expect("bce", losses, &[0.0, 0.0, 1024.0, 1024.0], &[0.0, 0.0, -1.0, 1.0]);
    }
}
