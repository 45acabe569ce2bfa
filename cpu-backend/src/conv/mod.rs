//! Convolutions as matrix products. A tile of pixels at a time has its patches copied into the rows of a matrix.

mod data_grad;
mod depthwise;
mod geometry;
mod groups;

use std::{borrow::Cow, ops::Range};

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{ConvDataGrad, ConvForward, ConvWeightGrad},
};
use geometry::{Geometry, tile_height};
use groups::Group;

use crate::{
    check::{MapShape, exactly, exactly_mut, row_major},
    matmul::finish,
    matrix::{Matrix, multiply},
    number::{Number, add_to},
    parallel::{edit_rows, edit_tiles, pieces, reduce},
};

/// The weight gradient is a sum of partial ones, which threads compute apart. These bound their number and elements.
const MAX_PARTIALS: usize = 64;
const PARTIAL_ELEMENTS: usize = 1 << 22;

#[derive(Clone, Copy)]
struct Epilogue<'a, T> {
    bias: Option<&'a [f32]>,
    residual: Option<&'a [T]>,
    relu: bool,
}

impl<T: Number> Epilogue<'_, T> {
    /// To a tile of whole pixels, which starts at element `start` of `y`.
    fn apply(self, tile: &mut [f32], start: usize) {
        if let Some(residual) = self.residual {
            add_to(tile, &residual[start..]);
        }
        finish(tile, self.bias, self.relu);
    }
}

pub fn forward<T: Number>(kernel: &ConvForward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    assert_eq!(inputs.len(), 2 + usize::from(kernel.bias) + usize::from(kernel.residual));
    let (x, w, [y]) = (&inputs[0], &inputs[1], exactly_mut(outputs));
    let geometry = Geometry::new(kernel.settings, x, w, y);
    let filters = geometry.y.channels;
    let bias = kernel.bias.then(|| {
        assert_eq!(row_major(&inputs[2]), [filters]);
        inputs[2].to_f32()
    });
    let residual = inputs.last().filter(|_| kernel.residual).map(|residual| at_size(residual, geometry.y));
    let residual = residual.as_deref();

    let (x, w, y) = (x.slice::<T>(), w.slice::<T>(), y.slice::<T>());
    if geometry.is_depthwise() {
        return depthwise::forward(&geometry, x, w, Epilogue { bias: bias.as_deref(), residual, relu: kernel.relu }, y);
    }
    for group in Group::all(geometry.groups) {
        let (x, w) = (group.read(x, geometry.x.channels), &w[group.range(w.len())]);
        let bias = bias.as_ref().map(|bias| &bias[group.range(filters)]);
        let residual = residual.map(|residual| group.read(residual, filters));
        let epilogue = Epilogue { bias, residual: residual.as_deref(), relu: kernel.relu };
        group.edit(y, filters, |y| dense_forward(&geometry.of_one_group(), &x, w, epilogue, y));
    }
}

/// The residual, upsampled if it has half the size of `y`.
fn at_size<'a, T: Number>(residual: &HostInput<'a>, y: MapShape) -> Cow<'a, [T]> {
    let (own, values) = (MapShape::of(residual), residual.slice::<T>());
    if own == y {
        return values.into();
    }
    let [_, height, width] = own.size;
    assert_eq!(MapShape { size: [1, 2 * height, 2 * width], ..own }, y);
    let rows = values.chunks((width * own.channels).max(1)).flat_map(|row| [row; 2]);
    rows.flat_map(|row| row.chunks(own.channels)).flat_map(|pixel| [pixel; 2]).flatten().copied().collect()
}

pub fn data_grad<T: Number>(kernel: &ConvDataGrad, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    assert_eq!(inputs.len(), 2 + usize::from(kernel.gated));
    let (dy, w, [dx]) = (&inputs[0], &inputs[1], exactly_mut(outputs));
    let geometry = Geometry::new(kernel.settings, dx, w, dy);
    let (dy, w, dx) = (dy.slice::<T>(), w.slice::<T>(), dx.slice::<T>());
    if geometry.is_depthwise() {
        depthwise::data_grad(&geometry, dy, w, kernel.accumulate, dx);
    } else {
        for group in Group::all(geometry.groups) {
            let (dy, w) = (group.read(dy, geometry.y.channels), &w[group.range(w.len())]);
            let dense = geometry.of_one_group();
            group.edit(dx, geometry.x.channels, |dx| data_grad::dense(&dense, &dy, w, kernel.accumulate, dx));
        }
    }
    if let Some(x) = inputs.get(2) {
        assert_eq!(MapShape::of(x), geometry.x);
        let (x, channels) = (x.slice::<T>(), geometry.x.channels);
        edit_rows(dx, channels, channels, |pixel, dx| {
            for (dx, x) in dx.iter_mut().zip(&x[pixel * channels..]) {
                *dx = if x.widen() > 0.0 { *dx } else { 0.0 };
            }
        });
    }
}

pub fn weight_grad<T: Number>(kernel: &ConvWeightGrad, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([dy, x], [dw]) = (exactly(inputs), exactly_mut(outputs));
    let geometry = Geometry::new(kernel.settings, x, dw, dy);
    let (dy, x, dw) = (dy.slice::<T>(), x.slice::<T>(), dw.slice::<T>());
    if geometry.is_depthwise() {
        return depthwise::weight_grad(&geometry, dy, x, dw);
    }
    for group in Group::all(geometry.groups) {
        let (dy, x) = (group.read(dy, geometry.y.channels), group.read(x, geometry.x.channels));
        let own = group.range(dw.len());
        dense_weight_grad(&geometry.of_one_group(), &dy, &x, &mut dw[own]);
    }
}

fn dense_forward<T: Number>(geometry: &Geometry, x: &[T], w: &[T], epilogue: Epilogue<T>, y: &mut [T]) {
    let (filters, depth, pixels) = (geometry.y.channels, geometry.patch_len(), geometry.y.pixels());
    let (height, w) = (tile_height(pixels, depth.max(filters)), T::wide(w));
    let w = Matrix::row_major(&w, filters, depth).transposed();
    // Each product packs the weights anew, which is quicker from row-major ones.
    let copy = (pixels > 4 * height).then(|| w.to_vec());
    let w = copy.as_ref().map_or(w, |copy| Matrix::row_major(copy, depth, filters));

    edit_tiles(y, filters, height, geometry.pixel_work(), |pixels, y| {
        multiply(y, Matrix::row_major(&geometry.patches(x, pixels.clone()), pixels.len(), depth), w, false);
        epilogue.apply(y, pixels.start * filters);
    });
}

fn dense_weight_grad<T: Number>(geometry: &Geometry, dy: &[T], x: &[T], dw: &mut [T]) {
    let (filters, depth, pixels) = (geometry.y.channels, geometry.patch_len(), geometry.y.pixels());
    let height = tile_height(pixels, depth.max(filters));
    let sum_into = |total: &mut [f32], tiles: Range<usize>| {
        let first = tiles.start * height;
        for pixels in pieces(first..pixels.min(tiles.end * height), height) {
            let dy = T::wide(&dy[pixels.start * filters..pixels.end * filters]);
            let dy = Matrix::row_major(&dy, pixels.len(), filters).transposed();
            let patches = geometry.patches(x, pixels.clone());
            multiply(total, dy, Matrix::row_major(&patches, pixels.len(), depth), pixels.start > first);
        }
    };
    let partial = |tiles| {
        let mut total = vec![0.0; filters * depth];
        sum_into(&mut total, tiles);
        total
    };
    let merge = |mut total: Vec<f32>, other: Vec<f32>| {
        add_to(&mut total, &other);
        total
    };

    let tiles = pixels.div_ceil(height);
    let grain = tiles.div_ceil((PARTIAL_ELEMENTS / (filters * depth)).clamp(1, MAX_PARTIALS));
    T::edit(dw, |dw| match tiles {
        0 => dw.fill(0.0),
        _ if tiles == grain => sum_into(dw, 0..tiles),
        _ => dw.copy_from_slice(&reduce(0..tiles, grain, height * geometry.pixel_work(), &partial, &merge)),
    });
}
