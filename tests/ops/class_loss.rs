//! Cross entropy with options, alone and fused with its layer.

use ebbtide::{CrossEntropyOptions, DType, Device, Reduction, Tensor, checkpoint};
use ebbtide_testing::{Case, assert_close, cases, dry_without_host, tolerance};

use crate::{
    check::{Check, only, split},
    input::{FLOATS, Lie, activation, weight},
    linear_loss::extra_peak,
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        labels_along_any_axis,
        long_rows_and_many_positions,
        soft_targets,
        logits_that_are_their_own_targets,
        fused_with_its_layer,
        large_factors_do_not_overflow_the_fused_gradient,
        impossible_classes_add_nothing_unless_they_are_wanted,
        a_segmentation_loss_holds_one_number_a_voxel,
        a_loss_for_each_token_never_holds_all_the_logits,
    ]
}

/// Weights, smoothing and a reduction.
#[derive(Clone, Copy, Debug)]
struct Variant(bool, f32, Reduction);

const VARIANTS: [Variant; 5] = [
    Variant(false, 0.0, Reduction::Mean),
    Variant(false, 0.0, Reduction::None),
    Variant(true, 0.0, Reduction::Sum),
    Variant(true, 0.25, Reduction::Mean),
    Variant(true, 0.125, Reduction::None),
];
const IGNORED: i32 = 1;

impl Variant {
    fn weight(self, class: usize) -> f32 {
        if self.0 { [0.5, 3.0, 1.25, 0.0][class % 4] } else { 1.0 }
    }

    fn options(self, classes: usize, device: &Device) -> CrossEntropyOptions {
        let options = CrossEntropyOptions::new().label_smoothing(self.1).reduction(self.2);
        let weights = Vec::from_iter((0..classes).map(|class| self.weight(class)));
        if self.0 { options.weight(Lie::Strided.floats(&weights, &[classes], DType::BF16, device)) } else { options }
    }

    /// `target` takes a position's number and the index of a logit, and `None` leaves the position out.
    fn losses(self, logits: &Array, axis: usize, target: impl Fn(usize, &[usize]) -> Option<Real>) -> Array {
        let (classes, smoothing, mut count) = (logits.shape[axis], f64::from(self.1), 0);
        Array::from_fn(&without(&logits.shape, axis), |position| {
            let index = |class| [&position[..axis], &[class], &position[axis..]].concat();
            // Counted from the first logit, a lone class has a loss of exactly 0.
            let logit = |class| logits.at(&index(class)) - logits.at(&index(0));
            let normaliser = (0..classes).map(|class| logit(class).exp()).sum::<Real>().ln();
            let term = |class| {
                let wanted = target(count, &index(class))? * (1.0 - smoothing) + smoothing / classes as f64;
                Some((normaliser - logit(class)) * wanted * f64::from(self.weight(class)))
            };
            let loss = (0..classes).filter_map(term).sum();
            count += 1;
            loss
        })
    }

    fn reduce(self, losses: Array, total_weight: f64) -> Array {
        match self.2 {
            Reduction::None => losses,
            Reduction::Mean => losses.sum_to(&[]).map(|sum| sum / total_weight),
            _ => losses.sum_to(&[]),
        }
    }

    fn against_labels(self, logits: &Array, axis: usize, labels: &[i32]) -> Array {
        let class = |label: i32| usize::try_from(label).ok().filter(|_| label != IGNORED);
        let target = |at: usize, index: &[usize]| Some(Real::new(f64::from(class(labels[at])? == index[axis])));
        let total: f32 = labels.iter().filter_map(|&label| Some(self.weight(class(label)?))).sum();
        self.reduce(self.losses(logits, axis, target), if total == 0.0 { 1.0 } else { total.into() })
    }
}

fn without(shape: &[usize], axis: usize) -> Vec<usize> {
    [&shape[..axis], &shape[axis + 1..]].concat()
}

/// Of every kind: classes, the ignored one and a negative one.
fn labels(count: usize, classes: usize) -> Vec<i32> {
    let label = |at| [classes - 1, IGNORED as usize, at * 7 % classes, 0, at % classes][at % 5] as i32;
    (0..count).map(|at| if at % 7 == 3 { -100 } else { label(at) }).collect()
}

fn check_labels(shape: &[usize], named: isize, variants: &[Variant], device: &Device) {
    let axis = named.rem_euclid(shape.len() as isize) as usize;
    let (classes, positions) = (shape[axis], without(shape, axis));
    let labels = labels(positions.iter().product(), classes);
    for (&variant, lie) in variants.iter().zip(Lie::ALL) {
        let on_device = match lie {
            Lie::ChannelsLast | Lie::Strided if classes < 256 => {
                let bytes = labels.iter().map(|&label| if label < 0 { IGNORED } else { label } as u8);
                lie.upload(&Vec::from_iter(bytes), 0, &positions, device)
            }
            _ => lie.upload(&labels, 0, &positions, device),
        };
        let options = variant.options(classes, device).ignore_index(IGNORED);
        let check = Check::new(format!("{variant:?} along {named}"), [activation(shape).shaped_by(|x| x * 3.0)]);
        check.gives(DType::F32).run(
            device,
            |x| only(x).cross_entropy_with(named, on_device.clone(), options.clone()),
            |x| variant.against_labels(&x[0], axis, &labels),
        );
    }
}

fn labels_along_any_axis(device: &Device) {
    let shapes: [(&[usize], isize); 8] = [
        (&[5], 0),
        (&[7, 3], -1),
        (&[4, 6], 0),
        (&[2, 3, 2, 3, 2], 1),
        (&[2, 3, 4, 2], -2),
        (&[3, 1, 2], 1),
        (&[0, 3, 2], 1),
        (&[2, 3, 0], 1),
    ];
    shapes.into_iter().for_each(|(shape, axis)| check_labels(shape, axis, &VARIANTS, device));
}

fn long_rows_and_many_positions(device: &Device) {
    check_labels(&[2, 3, 67], -1, &VARIANTS, device);
    for (shape, axis) in [(&[3, 40_003][..], 1), (&[5, 2100], 1), (&[2, 3, 9001], 1)] {
        check_labels(shape, axis, &VARIANTS[4..], device);
    }
}

fn soft_targets(device: &Device) {
    let shapes: [(&[usize], usize); 4] = [(&[4, 3], 1), (&[2, 3, 2, 3], 1), (&[2, 70], 1), (&[3, 0], 0)];
    for ((shape, axis), variant) in shapes.into_iter().flat_map(|shape| VARIANTS.map(|variant| (shape, variant))) {
        let op = |x| {
            let [logits, targets] = split(x);
            logits.cross_entropy_with(axis, targets, variant.options(shape[axis], device))
        };
        let reference = |x: &[Array]| {
            let losses = variant.losses(&x[0], axis, |_, index| Some(x[1].at(index)));
            variant.reduce(losses, without(shape, axis).iter().product::<usize>() as f64)
        };
        let inputs = [activation(shape), weight(shape).shaped_by(|value| value.abs() / 4.0)];
        Check::new(format!("{variant:?}"), inputs).gives(DType::F32).run(device, op, reference);
    }
}

fn logits_that_are_their_own_targets(device: &Device) {
    let variant = VARIANTS[4];
    Check::new("cross_entropy_with itself", [activation(&[2, 3, 4]).shaped_by(f32::abs)]).gives(DType::F32).run(
        device,
        |x| x[0].clone().cross_entropy_with(1, only(x), variant.options(3, device)),
        |x| variant.losses(&x[0], 1, |_, index| Some(x[0].at(index))),
    );
}

fn fused_with_its_layer(device: &Device) {
    // One chunk and several, with and without padding.
    let sizes: [(&[usize], usize, usize); 4] = [(&[2, 3], 5, 7), (&[4], 8, 64), (&[150], 16, 67), (&[0], 4, 3)];
    for ((rows, k, classes), variant) in sizes.into_iter().flat_map(|size| VARIANTS.map(|variant| (size, variant))) {
        let labels = labels(rows.iter().product(), classes);
        let reference = |x: &[Array]| {
            let logits = Array::from_fn(&[rows, &[classes]].concat(), |index| {
                let (&class, row) = index.split_last().unwrap();
                (0..k).map(|i| x[0].at(&[row, &[i]].concat()) * x[1].at(&[class, i])).sum()
            });
            variant.against_labels(&logits, rows.len(), &labels)
        };
        let op = |x| {
            let ([hidden, weight], options) = (split(x), variant.options(classes, device).ignore_index(IGNORED));
            hidden.linear_cross_entropy_with(weight, Lie::Unaligned.upload(&labels, 0, rows, device), options)
        };
        let inputs = [activation(&[rows, &[k]].concat()), weight(&[classes, k])];
        let check = || Check::new(format!("{variant:?}"), inputs.clone()).gives(DType::F32).rounds_within();
        check().run(device, op, reference);
        if classes == 7 {
            check().run(device, |x| checkpoint(|| op(x)), reference);
        }
    }
}

fn large_factors_do_not_overflow_the_fused_gradient(device: &Device) {
    let hidden = Tensor::ones([1, 1], DType::F16, device);
    let (weight, labels) = (Tensor::zeros([2, 1], DType::F32, device).tracked(), Tensor::zeros([1], DType::U8, device));
    let options = CrossEntropyOptions::new().weight(Tensor::from_slice(&[1000.0_f32, 1.0], [2], device));
    for reduction in [Reduction::None, Reduction::Sum] {
        let options = options.clone().reduction(reduction);
        let losses = hidden.clone().linear_cross_entropy_with(weight.clone(), labels.clone(), options);
        let gradients = (losses * 65536.0).backward().unwrap();
        assert_close(gradients.of(&weight).unwrap(), &[-32_768_000.0, 32_768_000.0], tolerance(DType::F32));
    }
}

fn impossible_classes_add_nothing_unless_they_are_wanted(device: &Device) {
    for dtype in FLOATS {
        let logits = Lie::RowMajor.floats(&[f32::NEG_INFINITY, 1024.0, 1024.0], &[3], dtype, device).tracked();
        let loss = |targets, options| logits.clone().cross_entropy_with(0, targets, options);
        let (label, plain) = (Tensor::ones([], DType::I32, device), CrossEntropyOptions::new());
        for targets in [label.clone(), Tensor::from_slice(&[0.0_f32, 1.0, 0.0], [3], device)] {
            let loss = loss(targets, plain.clone());
            assert_close(&loss, &[2_f32.ln()], tolerance(DType::F32));
            assert_close(loss.backward().unwrap().of(&logits).unwrap(), &[0.0, -0.5, 0.5], tolerance(dtype));
        }
        assert_eq!(loss(label, plain.label_smoothing(0.1)).item::<f32>().unwrap(), f32::INFINITY);
    }
}

fn a_segmentation_loss_holds_one_number_a_voxel(_: &Device) {
    let (device, side) = (&dry_without_host(), 352);
    let (voxels, slack) = (side * side * side, 4 << 20);
    let labels = Tensor::zeros([1, side, side, side], DType::U8, device).exclusive();
    let options = CrossEntropyOptions::new().ignore_index(255).label_smoothing(0.1);
    for order in [[0, 1, 2, 3, 4], [0, 4, 1, 2, 3]] {
        let shape = if order[1] == 1 { [1, 3, side, side, side] } else { [1, side, side, side, 3] };
        let logits = Tensor::zeros(shape, DType::BF16, device).exclusive().tracked().permute(order);
        let peak = extra_peak(device, || {
            logits.cross_entropy_with(1, labels.clone(), options.clone()).backward().unwrap();
        });
        assert!(peak < 4 * voxels + slack, "{} bytes a voxel", peak as f32 / voxels as f32);
    }
}

fn a_loss_for_each_token_never_holds_all_the_logits(_: &Device) {
    let device = &dry_without_host();
    let [hidden, weight] =
        [8192, 128_256].map(|rows| Tensor::zeros([rows, 2048], DType::BF16, device).exclusive().tracked());
    let labels = Tensor::zeros([8192], DType::I32, device);
    let peaks = VARIANTS.map(|variant| {
        let options = variant.options(128_256, device);
        let loss = || hidden.clone().linear_cross_entropy_with(weight.clone(), labels.clone(), options).sum_all();
        extra_peak(device, || drop(loss().backward().unwrap()))
    });
    assert!(peaks.iter().all(|&peak| peak < peaks[0] + (4 << 20)), "{peaks:?}");
}
