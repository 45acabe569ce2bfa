//! Convolutions as matrix products. A tile of pixels at a time has its patches copied into the rows of a matrix.

mod data_grad;
mod geometry;

use std::ops::Range;

pub use data_grad::data_grad;
use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{ConvForward, ConvWeightGrad},
};
use geometry::{Geometry, tile_height};

use crate::{
    check::{MapShape, exactly, exactly_mut, row_major},
    matmul::finish,
    matrix::{Matrix, multiply},
    number::{Number, add_to},
    parallel::{edit_tiles, pieces, reduce},
};

/// The weight gradient is a sum of partial ones, which threads compute apart. These bound their number and elements.
const MOST_PARTIALS: usize = 64;
const PARTIAL_ELEMENTS: usize = 1 << 22;

pub fn forward<T: Number>(kernel: &ConvForward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    assert_eq!(inputs.len(), 2 + usize::from(kernel.bias) + usize::from(kernel.residual));
    let (x, w, [y]) = (&inputs[0], &inputs[1], exactly_mut(outputs));
    let geometry = Geometry::new(kernel.settings, x, w, y);
    let (filters, depth, pixels) = (geometry.y.channels, geometry.patch_len(), geometry.y.pixels());
    let bias = kernel.bias.then(|| {
        assert_eq!(row_major(&inputs[2]), [filters]);
        inputs[2].to_f32()
    });
    let residual = inputs.last().filter(|_| kernel.residual).map(|residual| {
        assert_eq!(MapShape::of(residual), geometry.y);
        residual.slice::<T>()
    });

    let height = tile_height(pixels, depth.max(filters));
    let (x, w) = (x.slice::<T>(), T::wide(w.slice()));
    let w = Matrix::row_major(&w, filters, depth).transposed();
    // Each product packs the weights anew, which is quicker from row-major ones.
    let copy = (pixels > 4 * height).then(|| w.to_vec());
    let w = copy.as_ref().map_or(w, |copy| Matrix::row_major(copy, depth, filters));

    edit_tiles(y.slice::<T>(), filters, height, geometry.pixel_work(), |pixels, y| {
        multiply(y, Matrix::row_major(&geometry.patches(x, pixels.clone()), pixels.len(), depth), w, false);
        if let Some(residual) = residual {
            add_to(y, &residual[pixels.start * filters..]);
        }
        finish(y, bias.as_deref(), kernel.relu);
    });
}

pub fn weight_grad<T: Number>(kernel: &ConvWeightGrad, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([dy, x], [dw]) = (exactly(inputs), exactly_mut(outputs));
    let geometry = Geometry::new(kernel.settings, x, dw, dy);
    let (filters, depth, pixels) = (geometry.y.channels, geometry.patch_len(), geometry.y.pixels());
    let (dy, x) = (dy.slice::<T>(), x.slice::<T>());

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
    let grain = tiles.div_ceil((PARTIAL_ELEMENTS / (filters * depth)).clamp(1, MOST_PARTIALS));
    T::edit(dw.slice(), |dw| match tiles {
        0 => dw.fill(0.0),
        _ if tiles == grain => sum_into(dw, 0..tiles),
        _ => dw.copy_from_slice(&reduce(0..tiles, grain, height * geometry.pixel_work(), &partial, &merge)),
    });
}
