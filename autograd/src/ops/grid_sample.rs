//! Reading a map at given points. Each corner around a point is a lookup of a row of channels.

use ebbtide_device::{DType, Shape};

use super::as_caller;
use crate::{Tensor, checkpoint};

/// The settings of [`Tensor::grid_sample`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct GridSampleOptions {
    is_nearest: bool,
    padding: GridPadding,
    aligns_corners: bool,
}

/// What [`Tensor::grid_sample`] finds outside its map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GridPadding {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest pixel.
    Border,
    /// The map, mirrored at -1 and 1.
    Reflection,
}

impl GridSampleOptions {
    /// Linear along each axis, with zeros outside. -1 and 1 are the outer edges of the first and last pixels.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the nearest pixel. The grid's gradient is then 0.
    pub fn nearest(self) -> Self {
        Self { is_nearest: true, ..self }
    }

    /// What lies outside the map.
    pub fn padding(self, padding: GridPadding) -> Self {
        Self { padding, ..self }
    }

    /// If true, -1 and 1 are the centres of the first and last pixels.
    pub fn align_corners(self, aligns_corners: bool) -> Self {
        Self { aligns_corners, ..self }
    }

    /// A coordinate of the grid in pixels of an axis, brought within it unless there are zeros outside.
    fn in_pixels(self, coordinate: Tensor, size: usize) -> Tensor {
        let last = (size - 1) as f32;
        let (start, span) = if self.aligns_corners { (0.0, last) } else { (-0.5, last + 1.0) };
        let mut distance = (coordinate + 1.0) * (span / 2.0);
        if self.padding == GridPadding::Reflection && span > 0.0 {
            let folded = distance.abs().remainder(2.0 * span);
            distance = folded.clone().lt(span).if_else(&folded, 2.0 * span - &folded);
        }
        let pixel = distance + start;
        if self.padding == GridPadding::Zeros {
            return pixel;
        }
        // Unlike `clamp`, this passes no gradient at the bounds themselves, as in PyTorch.
        let (is_before, is_past) = (pixel.clone().le(0), pixel.clone().ge(last));
        pixel.masked_fill(is_before, 0.0).masked_fill(is_past, last)
    }

    /// The pixels along one axis that a coordinate reads.
    fn taps(self, coordinate: Tensor, size: usize) -> Vec<Tap> {
        let pixel = self.in_pixels(coordinate, size);
        let tap = |at: Tensor, weight| {
            let is_inside = at.clone().ge(0) & at.clone().lt(size as f32);
            Tap { index: at.cast(DType::I32), is_inside, weight }
        };
        if self.is_nearest {
            // `sign` keeps the grid on the tape, with a gradient of 0.
            return vec![tap(pixel.clone().detach().round(), pixel.sign() * 0.0 + 1.0)];
        }
        let before = pixel.clone().detach().floor();
        let fraction = pixel - &before;
        vec![tap(before.clone(), 1.0 - &fraction), tap(before + 1.0, fraction)]
    }
}

/// A pixel for each point, with its share of the result.
struct Tap {
    /// It means nothing outside the map.
    index: Tensor,
    is_inside: Tensor,
    weight: Tensor,
}

impl Tensor {
    /// Reads a map `[N, C, H, W]` at the points of `grid [N, P, Q, 2]`, which gives `[N, C, P, Q]`. Likewise a volume
    /// `[N, C, D, H, W]` at `[N, O, P, Q, 3]`. A point is `x, y` or `x, y, z`: the last axis comes first, and each runs
    /// from -1 to 1.
    ///
    /// The grid may be any float, and is best kept in `f32`. It computes in `f32`, and the result lies channels-last.
    /// The batch has fewer than 2³¹ pixels. On a GPU, the map's gradient adds up in no fixed order. Saves both inputs,
    /// and looks the pixels up again in backward.
    #[track_caller]
    pub fn grid_sample(self, grid: Tensor, options: GridSampleOptions) -> Self {
        let (shape, points) = (self.shape(), grid.shape());
        let rank = shape.len();
        let fits =
            matches!(rank, 4 | 5) && points.len() == rank && points[0] == shape[0] && points[rank - 1] == rank - 2;
        assert!(
            fits && self.dtype().is_float() && grid.dtype().is_float() && self.device() == grid.device(),
            "grid_sample needs floats [N, C, H, W] and [N, P, Q, 2], or [N, C, D, H, W] and [N, O, P, Q, 3], on one \
             device, got {self:?} and {grid:?}"
        );
        let (images, channels, sizes) = (shape[0], shape[1], &shape[2..]);
        assert!(!sizes.contains(&0), "grid_sample: {self:?} has no pixels to read");
        let pixels = images * sizes.iter().product::<usize>();
        assert!(i32::try_from(pixels).is_ok(), "grid_sample: {self:?} has too many pixels for i32 indices");

        let (dtype, count) = (self.dtype(), points[1..rank - 1].iter().product::<usize>());
        let sample = || {
            let channels_last = Shape::from_iter([0].into_iter().chain(2..rank).chain([1]));
            let table = self.permute(channels_last).reshape([pixels, channels]).contiguous();
            let grid = grid.cast(DType::F32).reshape([images, count, rank - 2]);
            let coordinates = grid.chunk(2, rank - 2).into_iter().rev();
            let taps = Vec::from_iter(coordinates.zip(sizes).map(|(along, &size)| options.taps(along, size)));
            let image = Self::arange(0..images as i32, DType::I32, table.device()).reshape([images, 1, 1]);
            let corner = |number: usize| {
                let taps = Vec::from_iter(taps.iter().enumerate().map(|(axis, taps)| &taps[number >> axis & 1]));
                let row =
                    taps.iter().zip(sizes).fold(image.clone(), |row, (tap, &size)| row * size as i32 + &tap.index);
                let row = taps.iter().fold(row, |row, tap| tap.is_inside.clone().if_else(row, -1));
                let weight = taps[1..].iter().fold(taps[0].weight.clone(), |weight, tap| weight * &tap.weight);
                let rows = table.clone().look_up([0, 1].into(), row.reshape([images * count]), dtype);
                rows.cast(DType::F32).reshape([images, count, channels]) * weight
            };
            let corners = taps.iter().map(Vec::len).product();
            (1..corners).fold(corner(0), |total, number| total + corner(number)).cast(dtype)
        };
        let sampled = as_caller(|| checkpoint(sample));
        let sampled = sampled.reshape(Shape::from_iter(points[..rank - 1].iter().copied().chain([channels])));
        sampled.permute(Shape::from_iter([0, rank - 1].into_iter().chain(1..rank - 1)))
    }
}
