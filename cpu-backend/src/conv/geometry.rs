//! A convolution's shapes, and the patches of its input.

use std::{borrow::Cow, ops::Range};

use ebbtide_device::{Array, kernels::ConvSettings};

use crate::{
    check::MapShape,
    matrix::{ROW_UNIT, product_work},
    number::Number,
    parallel::even_size,
};

/// A tile's patches should stay in cache, yet be enough to pay for packing the weights.
const TILE_ELEMENTS: usize = 1 << 19;
const TILE_PIXELS: Range<usize> = 240..960;

/// The pixels in a tile, when each needs `width` elements of scratch.
pub fn tile_height(pixels: usize, width: usize) -> usize {
    even_size(pixels, (TILE_ELEMENTS / width.max(1)).clamp(TILE_PIXELS.start, TILE_PIXELS.end), ROW_UNIT)
}

pub struct Geometry {
    pub x: MapShape,
    pub y: MapShape,
    pub window: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
}

impl Geometry {
    #[track_caller]
    pub fn new(settings: ConvSettings, x: &Array, w: &Array, y: &Array) -> Self {
        let ConvSettings { stride, padding, .. } = settings;
        let (x, w, y) = (MapShape::of(x), MapShape::of(w), MapShape::of(y));
        let fits = |axis: usize| {
            let room = (x.size[axis] + 2 * padding[axis]).checked_sub(w.size[axis]);
            y.size[axis] == room.map_or(0, |room| room / stride[axis] + 1)
        };
        let agree = x.images == y.images && (w.images, w.channels) == (y.channels, x.channels) && fits(0) && fits(1);
        assert!(agree, "a convolution of {x:?} with {w:?} and {settings:?} does not give {y:?}");
        Self { x, y, window: w.size, stride, padding }
    }

    pub fn patch_len(&self) -> usize {
        self.window[0] * self.window[1] * self.x.channels
    }

    /// The work for one pixel of `y`.
    pub fn pixel_work(&self) -> usize {
        self.patch_len() + self.y.channels + product_work(self.patch_len() * self.y.channels)
    }

    /// Whether each pixel is its own patch.
    pub fn is_pointwise(&self) -> bool {
        (self.window, self.stride, self.padding) == ([1, 1], [1, 1], [0, 0])
    }

    /// What each of these pixels of `y` reads from `x`, in the order of a filter's weights.
    pub fn patches<'a, T: Number>(&self, x: &'a [T], pixels: Range<usize>) -> Cow<'a, [f32]> {
        if self.is_pointwise() {
            return T::wide(&x[pixels.start * self.x.channels..pixels.end * self.x.channels]);
        }
        let mut patches = Vec::with_capacity(pixels.len() * self.patch_len());
        for pixel in pixels {
            let (image, position) = self.y.locate(pixel);
            let corner = [0, 1].map(|axis| (position[axis] * self.stride[axis]) as isize - self.padding[axis] as isize);
            push_patch(&mut patches, x, self.x, image, corner, self.window);
        }
        patches.into()
    }
}

/// Appends the window of a map whose top left is at `corner`, with zeros for what lies outside.
#[inline]
pub fn push_patch<T: Number>(
    patches: &mut Vec<f32>,
    values: &[T],
    map: MapShape,
    image: usize,
    corner: [isize; 2],
    window: [usize; 2],
) {
    let [rows, columns] = [0, 1].map(|axis| {
        let clamp = |position: isize| position.clamp(0, map.size[axis] as isize) as usize;
        clamp(corner[axis])..clamp(corner[axis] + window[axis] as isize)
    });
    let start = patches.len();
    if !columns.is_empty() {
        let left = columns.start.wrapping_sub(corner[1] as usize);
        for row in rows {
            let above = row.wrapping_sub(corner[0] as usize);
            patches.resize(start + (above * window[1] + left) * map.channels, 0.0);
            let line = &values[map.offset(image, [row, columns.start])..][..columns.len() * map.channels];
            patches.extend(line.iter().map(|value| value.widen()));
        }
    }
    patches.resize(start + window[0] * window[1] * map.channels, 0.0);
}
