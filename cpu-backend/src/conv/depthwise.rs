//! Convolutions whose every channel has filters of its own. As products they would be a column or two wide, so these
//! loop over taps, with the channels innermost.

use std::{borrow::Cow, iter::repeat_n, ops::Range};

use super::{Epilogue, geometry::Geometry};
use crate::{
    check::MapShape,
    cuboid::number_in,
    matrix::Matrix,
    number::{Number, add_to},
    parallel::{edit_rows, edit_tiles, items_per_task, reduce},
};

/// The weight gradient is a sum of at most so many partial ones.
const MAX_PARTIALS: usize = 256;

impl Geometry {
    /// The same convolution, of an `x` that has each channel once for each of its filters.
    fn one_to_one(&self) -> Self {
        Self { x: MapShape { channels: self.y.channels, ..self.x }, ..*self }
    }

    /// That `x`.
    fn repeated<'a, T: Number>(&self, x: &'a [T]) -> Cow<'a, [T]> {
        match self.y.channels / self.x.channels {
            1 => x.into(),
            filters => x.iter().flat_map(|&value| repeat_n(value, filters)).collect(),
        }
    }

    /// A row of channels for each tap.
    fn by_tap<T: Number>(&self, w: &[T]) -> Vec<f32> {
        Matrix::row_major(&T::wide(w), self.x.channels, self.taps()).transposed().to_vec()
    }

    /// Visits each tap, by its index, for which `meets` gives a position along every side.
    #[inline]
    fn for_each_tap(&self, meets: impl Fn(usize, usize) -> Option<usize>, mut visit: impl FnMut(usize, [usize; 3])) {
        for deep in 0..self.window[0] {
            let Some(slice) = meets(0, deep) else { continue };
            for down in 0..self.window[1] {
                let Some(row) = meets(1, down) else { continue };
                for across in 0..self.window[2] {
                    if let Some(column) = meets(2, across) {
                        visit(number_in(self.window, [deep, down, across]), [slice, row, column]);
                    }
                }
            }
        }
    }

    /// Where in `x` a tap of the window of `at` lies.
    #[inline]
    fn source(&self, at: [usize; 3], axis: usize, tap: usize) -> Option<usize> {
        let padded = at[axis] * self.stride[axis] + tap * self.dilation[axis];
        padded.checked_sub(self.padding[axis]).filter(|&position| position < self.x.size[axis])
    }

    /// Which position of `y` reads `at` through a tap.
    #[inline]
    fn reader(&self, at: [usize; 3], axis: usize, tap: usize) -> Option<usize> {
        let start = (at[axis] + self.padding[axis]).checked_sub(tap * self.dilation[axis])?;
        let position = start / self.stride[axis];
        (position * self.stride[axis] == start && position < self.y.size[axis]).then_some(position)
    }
}

#[inline]
fn add_products<A: Number, B: Number>(totals: &mut [f32], a: &[A], b: &[B]) {
    totals.iter_mut().zip(a).zip(b).for_each(|((total, a), b)| *total += a.widen() * b.widen());
}

pub fn forward<T: Number>(geometry: &Geometry, x: &[T], w: &[T], epilogue: Epilogue<T>, y: &mut [T]) {
    let (x, geometry) = (&*geometry.repeated(x), geometry.one_to_one());
    let (channels, w) = (geometry.x.channels, geometry.by_tap(w));
    edit_tiles(y, channels, items_per_task(w.len()), w.len(), |pixels, tile| {
        tile.fill(0.0);
        for (pixel, y) in pixels.clone().zip(tile.chunks_exact_mut(channels)) {
            let (image, at) = geometry.y.locate(pixel);
            geometry.for_each_tap(
                |axis, tap| geometry.source(at, axis, tap),
                |tap, source| add_products(y, geometry.x.pixel(x, image, source), &w[tap * channels..]),
            );
        }
        epilogue.apply(tile, pixels.start * channels);
    });
}

pub fn data_grad<T: Number>(geometry: &Geometry, dy: &[T], w: &[T], accumulate: bool, dx: &mut [T]) {
    let filters = geometry.y.channels / geometry.x.channels;
    if filters == 1 {
        return one_to_one_data_grad(geometry, dy, w, accumulate, dx);
    }
    let mut each = vec![0.0_f32; dx.len() * filters];
    one_to_one_data_grad(&geometry.one_to_one(), dy, w, false, &mut each);
    for (dx, each) in dx.iter_mut().zip(each.chunks_exact(filters)) {
        *dx = T::narrow(each.iter().sum::<f32>() + if accumulate { dx.widen() } else { 0.0 });
    }
}

fn one_to_one_data_grad<T: Number, U: Number>(geometry: &Geometry, dy: &[T], w: &[T], accumulate: bool, dx: &mut [U]) {
    let (channels, w) = (geometry.x.channels, geometry.by_tap(w));
    edit_rows(dx, channels, w.len(), |pixel, dx| {
        let (image, at) = geometry.x.locate(pixel);
        if !accumulate {
            dx.fill(0.0);
        }
        geometry.for_each_tap(
            |axis, tap| geometry.reader(at, axis, tap),
            |tap, reader| add_products(dx, geometry.y.pixel(dy, image, reader), &w[tap * channels..]),
        );
    });
}

pub fn weight_grad<T: Number>(geometry: &Geometry, dy: &[T], x: &[T], dw: &mut [T]) {
    let (x, geometry) = (&*geometry.repeated(x), geometry.one_to_one());
    let (channels, pixels, count) = (geometry.x.channels, geometry.y.pixels(), dw.len());
    let partial = |pixels: Range<usize>| {
        let mut totals = vec![0.0; count];
        for pixel in pixels {
            let ((image, at), dy) = (geometry.y.locate(pixel), &dy[pixel * channels..]);
            geometry.for_each_tap(
                |axis, tap| geometry.source(at, axis, tap),
                |tap, source| add_products(&mut totals[tap * channels..], geometry.x.pixel(x, image, source), dy),
            );
        }
        totals
    };
    let merge = |mut totals: Vec<f32>, other: Vec<f32>| {
        add_to(&mut totals, &other);
        totals
    };
    let grain = pixels.div_ceil(MAX_PARTIALS).max(64);
    let totals = reduce(0..pixels, grain, count, &partial, &merge);
    let by_channel = Matrix::row_major(&totals, geometry.taps(), channels).transposed().to_vec();
    dw.iter_mut().zip(by_channel).for_each(|(dw, total)| *dw = T::narrow(total));
}
