//! Softmax, cross entropy and lookups of rows.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{AddRows, CrossEntropy, CrossEntropyBackward, SelectRows, Softmax},
};

use crate::{
    check::{exactly, exactly_mut, row_major},
    number::{Number, add_to, with_number},
    parallel::{self, TRANSCENDENTAL, edit_rows, edit_tiles, items_per_task},
    sum::sum_slice,
};

/// Each task of `add` reads all the indices, so there are few.
const MOST_ADD_TASKS: usize = 16;

fn largest<T: Number>(row: &[T]) -> f32 {
    row.iter().map(|value| value.widen()).fold(f32::NEG_INFINITY, f32::max)
}

fn softmax_of<T: Number>(x: &[T], y: &mut [f32]) {
    let largest = largest(x);
    y.iter_mut().zip(x).for_each(|(y, x)| *y = (x.widen() - largest).exp());
    let total = sum_slice(y, &f64::from) as f32;
    y.iter_mut().for_each(|y| *y /= total);
}

/// A label as a class, or else the value that stands in for its row's result.
fn class_of(label: i32, classes: usize) -> Result<usize, f32> {
    match usize::try_from(label) {
        Ok(class) if class < classes => Ok(class),
        Ok(_) => Err(f32::NAN),
        Err(_) => Err(0.0),
    }
}

pub fn softmax<T: Number>(_: &Softmax, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    let [rows, width] = row_major(x);
    assert_eq!(row_major(y), [rows, width]);
    let x = x.slice::<T>();
    edit_rows(y.slice::<T>(), width, width * TRANSCENDENTAL, |row, y| softmax_of(&x[row * width..][..width], y));
}

pub fn cross_entropy<T: Number>(_: &CrossEntropy, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([logits, labels], [losses]) = (exactly(inputs), exactly_mut(outputs));
    let [rows, classes] = row_major(logits);
    assert_eq!((row_major(labels), row_major(losses)), ([rows], [rows]));
    let (logits, labels) = (logits.slice::<T>(), labels.slice::<i32>());
    edit_rows(losses.slice::<f32>(), 1, classes * TRANSCENDENTAL, |row, loss| {
        let logits = &logits[row * classes..][..classes];
        loss[0] = match class_of(labels[row], classes) {
            Ok(class) => {
                let largest = largest(logits);
                let total = sum_slice(logits, &|logit: T| (logit.widen() - largest).exp().into());
                total.ln() as f32 - (logits[class].widen() - largest)
            }
            Err(value) => value,
        };
    });
}

pub fn cross_entropy_backward<T: Number>(_: &CrossEntropyBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([logits, labels, dlosses], [dlogits]) = (exactly(inputs), exactly_mut(outputs));
    let [rows, classes] = row_major(logits);
    assert_eq!((row_major(labels), row_major(dlosses), row_major(dlogits)), ([rows], [rows], [rows, classes]));
    let (logits, labels, dlosses) = (logits.slice::<T>(), labels.slice::<i32>(), dlosses.slice::<f32>());
    edit_rows(dlogits.slice::<T>(), classes, classes * TRANSCENDENTAL, |row, dlogits| {
        match class_of(labels[row], classes) {
            Ok(class) => {
                softmax_of(&logits[row * classes..][..classes], dlogits);
                dlogits[class] -= 1.0;
                dlogits.iter_mut().for_each(|dlogit| *dlogit *= dlosses[row]);
            }
            Err(value) => dlogits.fill(value),
        }
    });
}

pub fn select(_: &SelectRows, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([table, indices], [y]) = (exactly(inputs), exactly_mut(outputs));
    let ([_, width], [rows]) = (row_major(table), row_major(indices));
    assert_eq!(row_major(y), [rows, width]);
    with_number!(table.dtype, T => select_from::<T>(table.slice(), width, indices.slice(), y.slice()));
}

fn select_from<T: Number>(table: &[T], width: usize, indices: &[i32], y: &mut [T]) {
    let (height, work) = (items_per_task(width), y.len());
    parallel::for_each(y.chunks_mut(height * width).zip(indices.chunks(height)), work, |(y, indices)| {
        for (y, &index) in y.chunks_exact_mut(width).zip(indices) {
            match usize::try_from(index).ok().and_then(|index| table.chunks_exact(width).nth(index)) {
                Some(row) => y.copy_from_slice(row),
                None => y.fill(T::zeroed()),
            }
        }
    });
}

pub fn add<T: Number>(_: &AddRows, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([rows, indices], [table]) = (exactly(inputs), exactly_mut(outputs));
    let ([entries, width], [count]) = (row_major(table), row_major(indices));
    assert_eq!(row_major(rows), [count, width]);
    let (rows, indices) = (rows.slice::<T>(), indices.slice::<i32>());
    // A task owns a range of the table, so each entry gets its rows in their order.
    let tasks = (rows.len() / parallel::TASK).clamp(1, MOST_ADD_TASKS);
    let height = entries.div_ceil(tasks);
    edit_tiles(table.slice::<f32>(), width, height, rows.len() / entries, |owned, tile| {
        for (row, &index) in rows.chunks_exact(width).zip(indices) {
            if let Some(index) = usize::try_from(index).ok().filter(|index| owned.contains(index)) {
                add_to(&mut tile[(index - owned.start) * width..], row);
            }
        }
    });
}
