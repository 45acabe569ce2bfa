//! Attention, one head to a task and a band of queries at a time. Only that band's scores exist.

use std::{ops::Range, sync::Mutex};

use ebbtide_device::{
    Array, HostInput, HostOutput,
    kernels::{Attention, AttentionBackward, AttentionForward},
};

use crate::{
    check::{exactly, exactly_mut, row_major},
    matrix::{Matrix, multiply, product_work},
    number::Number,
    parallel::{self, TRANSCENDENTAL, pieces},
};

const BAND: usize = 96;

/// A sample and a head.
type Head = [usize; 2];

fn row_range(array: &Array, [sample, head]: Head, row: usize) -> Range<usize> {
    let start = sample * array.strides[0] + head * array.strides[1] + row * array.strides[2];
    start..start + array.shape[3]
}

/// Some rows of a head, without gaps.
fn read<T: Number>(input: &HostInput, head: Head, rows: Range<usize>) -> Vec<f32> {
    let values = input.slice::<T>();
    rows.flat_map(|row| values[row_range(input, head, row)].iter().map(|value| value.widen())).collect()
}

/// An output in which the rows of different tasks alternate.
struct Sink<'a, T>(Array, Mutex<&'a mut [T]>);

impl<'a, T: Number> Sink<'a, T> {
    fn new(output: &'a mut HostOutput) -> Self {
        Self(**output, Mutex::new(output.slice()))
    }

    fn write(&self, head: Head, first_row: usize, rows: &[f32]) {
        let mut values = self.1.lock().expect("no task has panicked");
        for (row, source) in (first_row..).zip(rows.chunks_exact(self.0.shape[3])) {
            values[row_range(&self.0, head, row)].iter_mut().zip(source).for_each(|(to, from)| *to = T::narrow(*from));
        }
    }
}

fn check(sizes: &Attention, like_queries: &[&Array], like_keys: &[&Array]) {
    for (arrays, shape) in [(like_queries, sizes.query_shape()), (like_keys, sizes.key_shape())] {
        for array in arrays {
            let has_rows = array.strides[3] == 1 || shape[3] == 1 || array.count() == 0;
            assert!(array.dims() == shape && has_rows, "attention needs rows of {shape:?}, and got {array:?}");
        }
    }
}

fn key_count(sizes: &Attention, lengths: Option<&HostInput>, sample: usize) -> usize {
    lengths.map_or(sizes.keys, |lengths| (lengths.slice::<i32>()[sample].max(0) as usize).min(sizes.keys))
}

/// How many of `keys` keys a query sees.
fn visible(sizes: &Attention, query: usize, keys: usize) -> usize {
    if sizes.causal { keys.min(query + 1) } else { keys }
}

fn work(sizes: &Attention) -> usize {
    let scores = (sizes.batch * sizes.heads * sizes.queries).saturating_mul(sizes.keys);
    scores.saturating_mul(TRANSCENDENTAL + product_work(2 * sizes.head_size))
}

/// The first `rows` rows.
fn top(values: &[f32], rows: usize, columns: usize) -> Matrix<'_> {
    Matrix::row_major(&values[..rows * columns], rows, columns)
}

pub fn forward<T: Number>(
    AttentionForward(sizes): &AttentionForward,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    let ([q, k, v], lengths, [y, lse]) = (exactly(&inputs[..3]), inputs.get(3), exactly_mut(outputs));
    check(sizes, &[q, y], &[k, v]);
    assert_eq!(row_major(lse), sizes.lse_shape());
    let (lse, size) = (lse.slice::<f32>(), sizes.head_size);
    lse.fill(0.0);
    if y.count() == 0 {
        return;
    }
    let y = Sink::<T>::new(y);
    parallel::for_each(lse.chunks_exact_mut(sizes.queries).enumerate(), work(sizes), |(index, lse)| {
        let head @ [sample, _] = [index / sizes.heads, index % sizes.heads];
        let (key_head, keys) = ([sample, head[1] / (sizes.heads / sizes.key_heads)], key_count(sizes, lengths, sample));
        let [k, v] = [k, v].map(|input| read::<T>(input, key_head, 0..keys));
        for band in pieces(0..sizes.queries, BAND) {
            let (height, width) = (band.len(), visible(sizes, band.end - 1, keys));
            let (q, mut weights) = (read::<T>(q, head, band.clone()), vec![0.0; height * width]);
            multiply(&mut weights, top(&q, height, size), top(&k, width, size).transposed(), false);
            for (query, row) in band.clone().zip(weights.chunks_exact_mut(width.max(1))) {
                let (seen, hidden) = row.split_at_mut(visible(sizes, query, keys));
                lse[query] = softmax(seen, sizes.scale);
                hidden.fill(0.0);
            }
            let mut rows = vec![0.0; height * size];
            multiply(&mut rows, top(&weights, height, width), top(&v, width, size), false);
            y.write(head, band.start, &rows);
        }
    });
}

/// Turns scores into weights, and gives the log of their denominator.
fn softmax(scores: &mut [f32], scale: f32) -> f32 {
    let row_max = scores.iter().fold(f32::NEG_INFINITY, |row_max, score| row_max.max(score * scale));
    scores.iter_mut().for_each(|score| *score = (*score * scale - row_max).exp());
    let total = scores.iter().copied().map(f64::from).sum::<f64>() as f32;
    scores.iter_mut().for_each(|weight| *weight /= total);
    row_max + total.ln()
}

pub fn backward<T: Number>(kernel: &AttentionBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (sizes, [q, k, v, y, lse, dy], lengths) = (&kernel.0, exactly(&inputs[..6]), inputs.get(6));
    check(sizes, &[q, y, dy], &[k, v]);
    // The output that holds each gradient, and its first head there.
    let places = if let [dq, dk, dv] = &*outputs {
        check(sizes, &[dq], &[dk, dv]);
        [(0, 0), (1, 0), (2, 0)]
    } else {
        assert!(outputs[0].dims() == sizes.joined_shape() && sizes.keys == sizes.queries);
        [(0, 0), (0, sizes.heads), (0, sizes.heads + sizes.key_heads)]
    };
    assert_eq!(row_major(lse), sizes.lse_shape());
    let (lse, size, group) = (lse.slice::<f32>(), sizes.head_size, sizes.heads / sizes.key_heads);
    let sinks = Vec::from_iter(outputs.iter_mut().map(Sink::<T>::new));
    let [write_dq, write_dk, write_dv] = places.map(|(output, first)| {
        let sink = &sinks[output];
        move |[sample, head]: Head, first_row, rows: &[f32]| sink.write([sample, first + head], first_row, rows)
    });

    parallel::for_each(0..sizes.batch * sizes.key_heads, work(sizes), |index| {
        let key_head @ [sample, _] = [index / sizes.key_heads, index % sizes.key_heads];
        let keys = key_count(sizes, lengths, sample);
        let [k, v] = [k, v].map(|input| read::<T>(input, key_head, 0..keys));
        let (mut dk_sum, mut dv_sum) = (vec![0.0; sizes.keys * size], vec![0.0; sizes.keys * size]);
        for member in 0..group {
            let head = [sample, key_head[1] * group + member];
            let lse = &lse[(index * group + member) * sizes.queries..];
            for band in pieces(0..sizes.queries, BAND) {
                let (height, width) = (band.len(), visible(sizes, band.end - 1, keys));
                let [q, y, dy] = [q, y, dy].map(|input| read::<T>(input, head, band.clone()));
                let (mut weights, mut dscores) = (vec![0.0; height * width], vec![0.0; height * width]);
                multiply(&mut weights, top(&q, height, size), top(&k, width, size).transposed(), false);
                multiply(&mut dscores, top(&dy, height, size), top(&v, width, size).transposed(), false);
                for (row, query) in band.clone().enumerate() {
                    let delta: f32 = (row * size..(row + 1) * size).map(|i| y[i] * dy[i]).sum();
                    let (start, seen) = (row * width, visible(sizes, query, keys));
                    for i in start..start + seen {
                        weights[i] = (weights[i] * sizes.scale - lse[query]).exp();
                        dscores[i] = weights[i] * (dscores[i] - delta) * sizes.scale;
                    }
                    weights[start + seen..start + width].fill(0.0);
                    dscores[start + seen..start + width].fill(0.0);
                }
                let (weights, dscores) = (top(&weights, height, width), top(&dscores, height, width));
                multiply(&mut dv_sum[..width * size], weights.transposed(), top(&dy, height, size), true);
                multiply(&mut dk_sum[..width * size], dscores.transposed(), top(&q, height, size), true);
                let mut rows = vec![0.0; height * size];
                multiply(&mut rows, dscores, top(&k, width, size), false);
                write_dq(head, band.start, &rows);
            }
        }
        write_dk(key_head, 0, &dk_sum);
        write_dv(key_head, 0, &dv_sum);
    });
}
