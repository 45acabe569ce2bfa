//! The input gradient. Each pixel of `dx` gathers from a window of `dy`, so tiles write apart from each other.

use std::{borrow::Cow, ops::Range};

use super::geometry::{Geometry, push_patch, tile_height};
use crate::{
    cuboid::{each_side, number_in, position_in},
    matrix::{Matrix, multiply},
    number::{Number, add_to},
    parallel::{edit_rows, edit_tiles},
};

/// The pixels of `dx` whose padded position leaves one remainder by the stride. They all meet the same taps of the
/// filters, so they share a product that spends nothing on the other taps.
struct Phase<'a> {
    remainder: [usize; 3],
    /// The taps along each axis.
    window: [usize; 3],
    /// How far into a window the last of them lies.
    reach: [usize; 3],
    /// The distance between the pixels of `dy` that they read.
    dilation: [usize; 3],
    /// A row of input channels for each tap, last to first, and each filter.
    weights: Cow<'a, [f32]>,
}

/// The distance between the taps of one phase, along each axis.
fn periods(&Geometry { stride, dilation, .. }: &Geometry) -> [usize; 3] {
    let returns = |axis: usize, taps: usize| (taps * dilation[axis]).is_multiple_of(stride[axis]);
    each_side(|axis| (1..stride[axis]).find(|&taps| returns(axis, taps)).unwrap_or(stride[axis]))
}

impl<'a> Phase<'a> {
    fn new<T: Number>(geometry: &Geometry, w: &'a [T], first_tap: [usize; 3]) -> Self {
        let (&Geometry { x, y, stride, .. }, period) = (geometry, periods(geometry));
        let window = each_side(|axis| (geometry.window[axis] - first_tap[axis]).div_ceil(period[axis]));
        let last_tap = each_side(|axis| first_tap[axis] + (window[axis] - 1) * period[axis]);
        let reach = each_side(|axis| last_tap[axis] * geometry.dilation[axis]);
        let remainder = each_side(|axis| reach[axis] % stride[axis]);
        let dilation = each_side(|axis| period[axis] * geometry.dilation[axis] / stride[axis]);
        if geometry.window == [1; 3] {
            return Self { remainder, window, reach, dilation, weights: T::wide(w) };
        }
        let mut weights = vec![0.0; window.iter().product::<usize>() * y.channels * x.channels];
        edit_rows(&mut weights, x.channels, x.channels, |index, line| {
            let (tap, filter) = (index / y.channels, index % y.channels);
            let tap = position_in(window, tap);
            let tap = each_side(|axis| last_tap[axis] - tap[axis] * period[axis]);
            let start = filter * geometry.patch_len() + number_in(geometry.window, tap) * x.channels;
            line.iter_mut().zip(&w[start..]).for_each(|(to, from)| *to = from.widen());
        });
        Self { remainder, window, reach, dilation, weights: weights.into() }
    }

    /// Adds the gradient of this phase's share of `pixels` to their tile.
    fn add_to_tile<T: Number>(&self, geometry: &Geometry, dy: &[T], pixels: Range<usize>, tile: &mut [f32]) {
        let &Geometry { x, y, stride, padding, .. } = geometry;
        let depth = self.window.iter().product::<usize>() * y.channels;
        let mut members = Vec::with_capacity(pixels.len());
        let mut patches = Vec::with_capacity(pixels.len() / stride.iter().product::<usize>() * depth);
        for (index, pixel) in pixels.enumerate() {
            let (image, position) = x.locate(pixel);
            let padded = each_side(|axis| position[axis] + padding[axis]);
            if each_side(|axis| padded[axis] % stride[axis]) == self.remainder {
                let corner =
                    each_side(|axis| (padded[axis] as isize - self.reach[axis] as isize) / stride[axis] as isize);
                push_patch(&mut patches, dy, y, image, corner, self.window, self.dilation);
                members.push(index);
            }
        }

        let patches = Matrix::row_major(&patches, members.len(), depth);
        let weights = Matrix::row_major(&self.weights, depth, x.channels);
        if members.len() * x.channels == tile.len() {
            return multiply(tile, patches, weights, true);
        }
        let mut product = vec![0.0; members.len() * x.channels];
        multiply(&mut product, patches, weights, false);
        for (index, gradient) in members.into_iter().zip(product.chunks_exact(x.channels)) {
            add_to(&mut tile[index * x.channels..], gradient);
        }
    }
}

pub fn dense<T: Number>(geometry: &Geometry, dy: &[T], w: &[T], accumulate: bool, dx: &mut [T]) {
    let &Geometry { x, y, window, stride, .. } = geometry;
    if geometry.is_pointwise() {
        let w = T::wide(w);
        let height = tile_height(x.pixels(), x.channels.max(y.channels));
        return edit_tiles(dx, x.channels, height, geometry.pixel_work(), |pixels, tile| {
            let dy = T::wide(&dy[pixels.start * y.channels..pixels.end * y.channels]);
            let dy = Matrix::row_major(&dy, pixels.len(), y.channels);
            multiply(tile, dy, Matrix::row_major(&w, y.channels, x.channels), accumulate);
        });
    }

    // Each tap of the first period starts a phase. Any other remainder meets no tap.
    let period = periods(geometry);
    let starts = each_side(|axis| period[axis].min(window[axis]));
    let phases: Vec<_> =
        (0..starts.iter().product()).map(|i| Phase::new(geometry, w, position_in(starts, i))).collect();
    let max_taps: usize = (0..3).map(|axis| window[axis].div_ceil(period[axis])).product();
    // A phase has a fraction of a tile's pixels, so tiles grow to match, up to a bound.
    let growth = stride.iter().product::<usize>().min(4);
    let height = growth * tile_height(x.pixels().div_ceil(growth), x.channels.max(max_taps * y.channels));
    edit_tiles(dx, x.channels, height, geometry.pixel_work() / growth, |pixels, tile| {
        if !accumulate {
            tile.fill(0.0);
        }
        phases.iter().for_each(|phase| phase.add_to_tile(geometry, dy, pixels.clone(), tile));
    });
}
