//! Attention, one head to a task and a strip of queries at a time. Only that strip's scores exist.

mod scores;

use std::{ops::Range, sync::Mutex};

use ebbtide_device::{
    Array, HostInput, HostOutput,
    kernels::{Attention, AttentionBackward, AttentionBiasGrad, AttentionForward},
};
use scores::{Scores, Strip};

use crate::{
    check::{exactly, exactly_mut, row_major},
    matrix::{Matrix, multiply, product_work},
    number::Number,
    parallel::{self, TRANSCENDENTAL, pieces},
};

const STRIP: usize = 96;

/// A sample and a head.
type Head = [usize; 2];

fn row_range(array: &Array, [sample, head]: Head, row: usize) -> Range<usize> {
    let start = sample * array.strides[0] + head * array.strides[1] + row * array.strides[2];
    start..start + array.shape[3]
}

/// Some rows of a head, without gaps.
fn read<T: Number>(input: &HostInput, head: Head, rows: Range<usize>) -> Vec<f32> {
    let values = input.slice::<T>();
    let rows = rows.filter(|_| !values.is_empty());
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
        for (row, source) in (first_row..).zip(rows.chunks_exact(self.0.shape[3].max(1))) {
            values[row_range(&self.0, head, row)].iter_mut().zip(source).for_each(|(to, from)| *to = T::narrow(*from));
        }
    }
}

fn check(arrays: [&Array; 3], sizes: &Attention) {
    for (array, shape) in arrays.into_iter().zip([sizes.query_shape(), sizes.key_shape(), sizes.value_shape()]) {
        let has_rows = array.strides[3] == 1 || shape[3] == 1 || array.count() == 0;
        assert!(array.dims() == shape && has_rows, "attention needs rows of {shape:?}, and got {array:?}");
    }
}

fn work(sizes: &Attention) -> usize {
    let scores = (sizes.batch * sizes.heads * sizes.queries).saturating_mul(sizes.keys);
    scores.saturating_mul(TRANSCENDENTAL + product_work(sizes.head_size + sizes.value_size))
}

fn rows_of<'a>(values: &'a [f32], rows: &Range<usize>, columns: usize) -> Matrix<'a> {
    Matrix::row_major(&values[rows.start * columns..rows.end * columns], rows.len(), columns)
}

/// The keys and values that a head sees.
fn read_keys<T: Number>(scores: &Scores, k_and_v: [&HostInput; 2], [sample, head]: Head) -> [Vec<f32>; 2] {
    let key_head = [sample, head / (scores.sizes.heads / scores.sizes.key_heads)];
    k_and_v.map(|input| read::<T>(input, key_head, 0..scores.key_count(sample)))
}

pub fn forward<T: Number>(
    AttentionForward(sizes): &AttentionForward,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    let ([q, k, v], scores, [y, lse]) = (exactly(&inputs[..3]), Scores::new(sizes, &inputs[3..]), exactly_mut(outputs));
    check([q, k, v], sizes);
    assert!(y.shape == sizes.output_shape() && row_major(lse) == sizes.lse_shape());
    let (y, lse, parts) = (Sink::<T>::new(y), lse.slice::<f32>(), sizes.lse_shape()[3]);
    parallel::for_each(lse.chunks_exact_mut(sizes.queries * parts).enumerate(), work(sizes), |(index, lse)| {
        let head = [index / sizes.heads, index % sizes.heads];
        let [k, v] = read_keys::<T>(&scores, [k, v], head);
        for queries in pieces(0..sizes.queries, STRIP) {
            let mut strip = scores.strip(head, queries.clone(), &read::<T>(q, head, queries.clone()), &k);
            let first_key = strip.keys.start;
            lse[queries.start * parts..queries.end * parts].fill(0.0);
            for (query, row) in strip.rows() {
                let [peak, rest] = softmax(row);
                lse[query * parts] = peak;
                lse[(query + 1) * parts - 1] += rest;
                scores.drop_out(head, query, first_key, row);
            }
            let mut rows = vec![0.0; queries.len() * sizes.value_size];
            multiply(&mut rows, strip.matrix(), rows_of(&v, &strip.keys, sizes.value_size), false);
            y.write(head, queries.start, &rows);
        }
    });
}

/// Turns scores into weights. It gives the log of their denominator in two parts, of which the first is the peak.
fn softmax(scores: &mut [f32]) -> [f32; 2] {
    if scores.iter().all(|&score| score == f32::NEG_INFINITY) {
        scores.fill(0.0);
        return [0.0; 2];
    }
    let peak = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - peak).exp());
    let total = scores.iter().copied().map(f64::from).sum::<f64>() as f32;
    scores.iter_mut().for_each(|weight| *weight /= total);
    [peak, total.ln()]
}

/// Calls `visit(q, dy, weights, dscores)` for each strip of a head. The weights are those after dropout.
fn differentiate<T: Number>(
    scores: &Scores,
    [q, _, _, y, lse, dy]: &[HostInput; 6],
    [k, v]: &[Vec<f32>; 2],
    head: Head,
    mut visit: impl FnMut(Matrix, Matrix, &Strip, Strip),
) {
    let sizes @ &Attention { head_size, value_size, .. } = scores.sizes;
    assert!(y.shape == sizes.output_shape() && dy.shape == y.shape && row_major(lse) == sizes.lse_shape());
    let (lse, parts) = (lse.slice::<f32>(), sizes.lse_shape()[3]);
    for queries in pieces(0..sizes.queries, STRIP) {
        let ([q, y, dy], all) = ([q, y, dy].map(|input| read::<T>(input, head, queries.clone())), 0..queries.len());
        let mut weights = scores.strip(head, queries.clone(), &q, k);
        let (mut dscores, first_key) = (weights.clone(), weights.keys.start);
        let values = rows_of(v, &weights.keys, value_size).transposed();
        multiply(&mut dscores.values, rows_of(&dy, &all, value_size), values, false);
        for (row, ((query, weights), (_, dscores))) in weights.rows().zip(dscores.rows()).enumerate() {
            let delta: f32 = (row * value_size..(row + 1) * value_size).map(|i| y[i] * dy[i]).sum();
            let lse = &lse[scores.row(head, query) * parts..][..parts];
            scores.drop_out(head, query, first_key, dscores);
            for (weight, dscore) in weights.iter_mut().zip(dscores) {
                let is_seen = *weight != f32::NEG_INFINITY;
                *weight = if is_seen { lse.iter().fold(*weight, |score, part| score - part).exp() } else { 0.0 };
                *dscore = if is_seen { *weight * (*dscore - delta) } else { 0.0 };
            }
            scores.drop_out(head, query, first_key, weights);
        }
        visit(rows_of(&q, &all, head_size), rows_of(&dy, &all, value_size), &weights, dscores);
    }
}

pub fn backward<T: Number>(
    AttentionBackward(sizes): &AttentionBackward,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    let (saved @ [q, k, v, ..], scores) = (exactly::<_, 6>(&inputs[..6]), Scores::new(sizes, &inputs[6..]));
    check([q, k, v], sizes);
    // The output that holds each gradient, and its first head there.
    let places = if let [dq, dk, dv] = &*outputs {
        check([dq, dk, dv], sizes);
        [(0, 0), (1, 0), (2, 0)]
    } else {
        assert!(outputs[0].dims() == sizes.joined_shape() && sizes.can_join());
        [(0, 0), (0, sizes.heads), (0, sizes.heads + sizes.key_heads)]
    };
    let sinks = Vec::from_iter(outputs.iter_mut().map(Sink::<T>::new));
    let [write_dq, write_dk, write_dv] = places.map(|(output, first)| {
        let sink = &sinks[output];
        move |[sample, head]: Head, first_row, rows: &[f32]| sink.write([sample, first + head], first_row, rows)
    });

    let (size, value_size, group) = (sizes.head_size, sizes.value_size, sizes.heads / sizes.key_heads);
    parallel::for_each(0..sizes.batch * sizes.key_heads, work(sizes), |index| {
        let key_head @ [sample, _] = [index / sizes.key_heads, index % sizes.key_heads];
        let seen = [k, v].map(|input| read::<T>(input, key_head, 0..scores.key_count(sample)));
        let (mut dk, mut dv) = (vec![0.0; sizes.keys * size], vec![0.0; sizes.keys * value_size]);
        for head in (0..group).map(|member| [sample, key_head[1] * group + member]) {
            differentiate::<T>(&scores, saved, &seen, head, |q, dy, weights, mut ddots| {
                ddots.values.iter_mut().for_each(|dscore| *dscore *= sizes.scale);
                let (Range { start, end }, mut dq) = (weights.keys.clone(), vec![0.0; ddots.queries.len() * size]);
                multiply(&mut dv[start * value_size..end * value_size], weights.matrix().transposed(), dy, true);
                multiply(&mut dk[start * size..end * size], ddots.matrix().transposed(), q, true);
                multiply(&mut dq, ddots.matrix(), rows_of(&seen[0], &ddots.keys, size), false);
                write_dq(head, ddots.queries.start, &dq);
            });
        }
        write_dk(key_head, 0, &dk);
        write_dv(key_head, 0, &dv);
    });
}

pub fn bias_grad<T: Number>(
    AttentionBiasGrad(sizes): &AttentionBiasGrad,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    let (saved @ [q, k, v, ..], scores) = (exactly::<_, 6>(&inputs[..6]), Scores::new(sizes, &inputs[6..]));
    check([q, k, v], sizes);
    let [dbias] = exactly_mut(outputs);
    let [samples, heads, rows, columns] = row_major(dbias);
    dbias.with_f32(|dbias| {
        parallel::for_each(dbias.chunks_exact_mut(rows * columns).enumerate(), work(sizes), |(index, sums)| {
            sums.fill(0.0);
            for sample in (index / heads..sizes.batch).step_by(samples) {
                for head in (index % heads..sizes.heads).step_by(heads).map(|head| [sample, head]) {
                    let seen = read_keys::<T>(&scores, [k, v], head);
                    differentiate::<T>(&scores, saved, &seen, head, |_, _, weights, mut dscores| {
                        for (query, row) in dscores.rows() {
                            let sums = &mut sums[query % rows * columns..];
                            weights.keys.clone().zip(row).for_each(|(key, dscore)| sums[key % columns] += *dscore);
                        }
                    });
                }
            }
        });
    });
}
