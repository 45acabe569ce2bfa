//! Softmax and cross entropy.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{CrossEntropy, CrossEntropyBackward, CrossEntropyToGradient, LogSoftmax, Softmax},
};

use crate::{
    check::{exactly, exactly_mut, row_major},
    number::{Number, with_float},
    parallel::{TRANSCENDENTAL, edit_rows},
    sum::sum_slice,
};

fn largest<T: Number>(row: &[T]) -> f32 {
    row.iter().map(|value| value.widen()).fold(f32::NEG_INFINITY, f32::max)
}

/// A label as a class, or else the value that stands in for its row's result.
fn class_of(label: i32, classes: usize) -> Result<usize, f32> {
    match usize::try_from(label) {
        Ok(class) if class < classes => Ok(class),
        Ok(_) => Err(f32::NAN),
        Err(_) => Err(0.0),
    }
}

/// A row's largest value, and the sum of the exponentials once that is subtracted.
fn normaliser_of<T: Number>(row: &[T]) -> (f32, f64) {
    let largest = largest(row);
    (largest, sum_slice(row, &|value: T| (value.widen() - largest).exp().into()))
}

fn row_by_row<T: Number, Y: Number>(
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
    fill: impl Fn(&[T], &mut [f32]) + Sync,
) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    let [rows, width] = row_major(x);
    assert_eq!(row_major(y), [rows, width]);
    let x = x.slice::<T>();
    edit_rows(y.slice::<Y>(), width, width * TRANSCENDENTAL, |row, y| fill(&x[row * width..][..width], y));
}

pub fn softmax<T: Number>(_: &Softmax, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    row_by_row::<T, T>(inputs, outputs, |x, y| {
        let largest = largest(x);
        y.iter_mut().zip(x).for_each(|(y, x)| *y = (x.widen() - largest).exp());
        let total = sum_slice(y, &f64::from) as f32;
        y.iter_mut().for_each(|y| *y /= total);
    });
}

pub fn log_softmax<T: Number>(_: &LogSoftmax, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    row_by_row::<T, f32>(inputs, outputs, |x, y| {
        let (largest, total) = normaliser_of(x);
        let log_total = total.ln() as f32;
        y.iter_mut().zip(x).for_each(|(y, x)| *y = x.widen() - largest - log_total);
    });
}

/// Fills in each row's loss and normaliser, from the first `classes` of its `width` logits.
fn measure<T: Number>(logits: &[T], [width, classes]: [usize; 2], labels: &[i32], results: [&mut [f32]; 2]) {
    let ([losses, normalisers], of_row) = (results, |row: usize| &logits[row * width..][..classes]);
    edit_rows(normalisers, 2, classes * TRANSCENDENTAL, |row, normaliser| {
        let logits = if class_of(labels[row], classes).is_ok() { of_row(row) } else { &[] };
        let (largest, total) = normaliser_of(logits);
        normaliser.copy_from_slice(&[largest, total as f32]);
    });
    for (row, (loss, [largest, total])) in losses.iter_mut().zip(normalisers.as_chunks().0).enumerate() {
        *loss = match class_of(labels[row], classes) {
            Ok(class) => total.ln() + (largest - of_row(row)[class].widen()),
            Err(value) => value,
        };
    }
}

/// Turns a row of logits into `scale` times the gradient of its loss.
fn to_gradient(row: &mut [f32], label: i32, normaliser: &[f32], scale: f32) {
    match class_of(label, row.len()) {
        Ok(class) => {
            let (largest, total) = (normaliser[0], normaliser[1]);
            row.iter_mut().for_each(|logit| *logit = (*logit - largest).exp() / total);
            row[class] -= 1.0;
            row.iter_mut().for_each(|value| *value *= scale);
        }
        Err(value) => row.fill(value),
    }
}

pub fn cross_entropy<T: Number>(kernel: &CrossEntropy, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([logits, labels], [losses, normalisers]) = (exactly(inputs), exactly_mut(outputs));
    let [rows, width] = row_major(logits);
    assert_eq!((row_major(labels), row_major(losses), row_major(normalisers)), ([rows], [rows], [rows, 2]));
    measure(logits.slice::<T>(), [width, kernel.classes], labels.slice(), [losses.slice(), normalisers.slice()]);
}

pub fn cross_entropy_backward(_: &CrossEntropyBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([labels, normalisers, dlosses], [dlogits]) = (exactly(&inputs[..3]), exactly_mut(outputs));
    let [rows, classes] = row_major(dlogits);
    assert_eq!((row_major(labels), row_major(normalisers), row_major(dlosses)), ([rows], [rows, 2], [rows]));
    let (labels, normalisers, dlosses) = (labels.slice::<i32>(), normalisers.slice::<f32>(), dlosses.slice::<f32>());
    with_float!(dlogits.dtype, T => {
        if let Some(logits) = inputs.get(3) {
            assert_eq!(row_major(logits), [rows, classes]);
            dlogits.slice::<T>().copy_from_slice(logits.slice());
        }
        edit_rows(dlogits.slice::<T>(), classes, classes * TRANSCENDENTAL, |row, logits| {
            to_gradient(logits, labels[row], &normalisers[2 * row..], dlosses[row]);
        });
    });
}

pub fn cross_entropy_to_gradient(kernel: &CrossEntropyToGradient, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([labels], [logits, losses]) = (exactly(inputs), exactly_mut(outputs));
    let ([rows, width], &CrossEntropyToGradient { classes, scale }) = (row_major(logits), kernel);
    assert_eq!([row_major(labels), row_major(losses)], [[rows]; 2]);
    let (labels, mut normalisers) = (labels.slice::<i32>(), vec![0.0; 2 * rows]);
    with_float!(logits.dtype, T => {
        measure(logits.slice::<T>(), [width, classes], labels, [losses.slice(), &mut normalisers]);
        edit_rows(logits.slice::<T>(), width, classes * TRANSCENDENTAL, |row, logits| {
            let (logits, padding) = logits.split_at_mut(classes);
            to_gradient(logits, labels[row], &normalisers[2 * row..], scale);
            padding.fill(0.0);
        });
    });
}
