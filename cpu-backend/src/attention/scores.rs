//! Attention's scores: which keys a query sees, their bias, and which weights are dropped.

use std::{borrow::Cow, ops::Range};

use ebbtide_device::{
    Array, HostInput,
    kernels::{Attention, Extras},
};

use super::{Head, rows_of};
use crate::matrix::{Matrix, multiply};

pub struct Scores<'a> {
    pub sizes: &'a Attention,
    extras: Extras<&'a HostInput<'a>>,
    biases: Option<Cow<'a, [f32]>>,
}

/// A number for each of some queries and the keys in their band, row-major.
#[derive(Clone)]
pub struct Strip {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub values: Vec<f32>,
}

impl Strip {
    /// Each query with its row, unless there are no keys.
    pub fn rows(&mut self) -> impl Iterator<Item = (usize, &mut [f32])> {
        self.queries.clone().zip(self.values.chunks_exact_mut(self.keys.len().max(1)))
    }

    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::row_major(&self.values, self.queries.len(), self.keys.len())
    }
}

/// Where a mask or a bias has each key of a query.
fn places(array: &Array, [sample, head]: Head, query: usize) -> impl Fn(usize) -> usize {
    let [samples, heads, rows, columns] =
        [0, 1, 2, 3].map(|axis| if array.shape[axis] == 1 { 0 } else { array.strides[axis] });
    move |key| sample * samples + head * heads + query * rows + key * columns
}

impl<'a> Scores<'a> {
    pub fn new(sizes: &'a Attention, extras: &'a [HostInput<'a>]) -> Self {
        let extras = sizes.extras.of(extras);
        Self { sizes, extras, biases: extras.bias.map(HostInput::to_f32) }
    }

    pub fn key_count(&self, sample: usize) -> usize {
        let given = self.extras.key_lengths.map(|lengths| lengths.slice::<i32>()[sample].max(0) as usize);
        given.unwrap_or(usize::MAX).min(self.sizes.keys)
    }

    /// Its place in `[B, H, Q]`.
    pub fn row(&self, [sample, head]: Head, query: usize) -> usize {
        (sample * self.sizes.heads + head) * self.sizes.queries + query
    }

    /// From the rows `q` of these queries and all the head's keys. A key that is not seen scores minus infinity.
    pub fn strip(&self, head @ [sample, _]: Head, queries: Range<usize>, q: &[f32], k: &[f32]) -> Strip {
        let (sizes, count) = (self.sizes, self.key_count(sample));
        let keys = sizes.keys_in_band(queries.clone(), count);
        let mut values = vec![0.0; queries.len() * keys.len()];
        let q = rows_of(q, &(0..queries.len()), sizes.head_size);
        multiply(&mut values, q, rows_of(k, &keys, sizes.head_size).transposed(), false);
        let mut strip = Strip { queries, keys: keys.clone(), values };
        for (query, row) in strip.rows() {
            row.iter_mut().for_each(|dot| *dot *= sizes.scale);
            if let Some((bias, biases)) = self.extras.bias.zip(self.biases.as_ref()) {
                let place = places(bias, head, query);
                keys.clone().zip(&mut *row).for_each(|(key, score)| *score += biases[place(key)]);
            }
            let band = sizes.keys_in_band(query..query + 1, count);
            hide_unless(&keys, row, |key| band.contains(&key));
            if let Some(segments) = self.extras.segments {
                let numbers = &segments.slice::<i32>()[sample * sizes.keys..];
                hide_unless(&keys, row, |key| numbers[key] == numbers[query]);
            }
            if let Some(mask) = self.extras.mask {
                let (place, is_seen) = (places(mask, head, query), mask.slice::<u8>());
                hide_unless(&keys, row, |key| is_seen[place(key)] != 0);
            }
        }
        strip
    }

    /// Applies dropout to a query's weights, or to their gradients.
    pub fn drop_out(&self, head: Head, query: usize, first_key: usize, row: &mut [f32]) {
        if let Some(factor) = self.sizes.dropout.map(|dropout| dropout.factors(self.row(head, query))) {
            (first_key..).zip(row).for_each(|(key, weight)| *weight *= factor(key));
        }
    }
}

fn hide_unless(keys: &Range<usize>, row: &mut [f32], is_seen: impl Fn(usize) -> bool) {
    keys.clone().zip(row).filter(|(key, _)| !is_seen(*key)).for_each(|(_, score)| *score = f32::NEG_INFINITY);
}
