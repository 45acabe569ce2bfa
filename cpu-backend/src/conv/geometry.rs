//! A convolution's shapes, and the patches of its input.

use std::{borrow::Cow, ops::Range};

use ebbtide_device::{Array, kernels::ConvSettings};

use crate::{
    check::MapShape,
    cuboid::{each_side, for_each_in, number_in},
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

#[derive(Clone, Copy)]
pub struct Geometry {
    pub x: MapShape,
    pub y: MapShape,
    pub window: [usize; 3],
    pub stride: [usize; 3],
    pub padding: [usize; 3],
    pub dilation: [usize; 3],
    pub groups: usize,
}

impl Geometry {
    #[track_caller]
    pub fn new(settings: ConvSettings, x: &Array, w: &Array, y: &Array) -> Self {
        let ConvSettings { stride, padding, dilation, groups, .. } = settings;
        let (x, w, y) = (MapShape::of(x), MapShape::of(w), MapShape::of(y));
        let fits = |axis: usize| {
            let room = (x.size[axis] + 2 * padding[axis]).checked_sub((w.size[axis] - 1) * dilation[axis] + 1);
            y.size[axis] == room.map_or(0, |room| room / stride[axis] + 1)
        };
        let joins = (w.images, w.channels * groups) == (y.channels, x.channels) && y.channels.is_multiple_of(groups);
        let agree = x.images == y.images && joins && (0..3).all(fits);
        assert!(agree, "a convolution of {x:?} with {w:?} and {settings:?} does not give {y:?}");
        Self { x, y, window: w.size, stride, padding, dilation, groups }
    }

    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.x.channels == self.groups && self.y.channels > 0
    }

    /// The dense convolution that each group is. Patches and products are of such a one.
    pub fn of_one_group(&self) -> Self {
        let [x, y] = [self.x, self.y].map(|map| MapShape { channels: map.channels / self.groups, ..map });
        Self { x, y, groups: 1, ..*self }
    }

    pub fn taps(&self) -> usize {
        self.window.iter().product()
    }

    pub fn patch_len(&self) -> usize {
        self.taps() * self.x.channels
    }

    /// The work for one pixel of `y`.
    pub fn pixel_work(&self) -> usize {
        self.patch_len() + self.y.channels + product_work(self.patch_len() * self.y.channels)
    }

    /// Whether each pixel is its own patch.
    pub fn is_pointwise(&self) -> bool {
        (self.window, self.stride, self.padding) == ([1; 3], [1; 3], [0; 3])
    }

    /// What each of these pixels of `y` reads from `x`, in the order of a filter's weights.
    pub fn patches<'a, T: Number>(&self, x: &'a [T], pixels: Range<usize>) -> Cow<'a, [f32]> {
        if self.is_pointwise() {
            return T::wide(&x[pixels.start * self.x.channels..pixels.end * self.x.channels]);
        }
        let mut patches = Vec::with_capacity(pixels.len() * self.patch_len());
        for pixel in pixels {
            let (image, position) = self.y.locate(pixel);
            let corner = each_side(|axis| (position[axis] * self.stride[axis]) as isize - self.padding[axis] as isize);
            push_patch(&mut patches, x, self.x, image, corner, self.window, self.dilation);
        }
        patches.into()
    }
}

/// Appends the window of a map whose first tap is at `corner`, with zeros for what lies outside.
#[inline]
pub fn push_patch<T: Number>(
    patches: &mut Vec<f32>,
    values: &[T],
    map: MapShape,
    image: usize,
    corner: [isize; 3],
    window: [usize; 3],
    dilation: [usize; 3],
) {
    if dilation != [1; 3] {
        for_each_in(window.map(|taps| 0..taps), |tap| {
            let at = each_side(|axis| corner[axis] + (tap[axis] * dilation[axis]) as isize);
            push_dense_patch(patches, values, map, image, at, [1; 3]);
        });
    } else {
        push_dense_patch(patches, values, map, image, corner, window);
    }
}

/// Neighbouring taps lie together, so each row of them is one copy.
#[inline]
fn push_dense_patch<T: Number>(
    patches: &mut Vec<f32>,
    values: &[T],
    map: MapShape,
    image: usize,
    corner: [isize; 3],
    window: [usize; 3],
) {
    let [slices, rows, columns] = each_side(|axis| {
        let clamp = |position: isize| position.clamp(0, map.size[axis] as isize) as usize;
        clamp(corner[axis])..clamp(corner[axis] + window[axis] as isize)
    });
    let start = patches.len();
    if !columns.is_empty() {
        for_each_in([slices, rows, columns.start..columns.start + 1], |first| {
            let tap = each_side(|axis| first[axis].wrapping_sub(corner[axis] as usize));
            patches.resize(start + number_in(window, tap) * map.channels, 0.0);
            let line = &values[map.offset(image, first)..][..columns.len() * map.channels];
            patches.extend(line.iter().map(|value| value.widen()));
        });
    }
    patches.resize(start + window.iter().product::<usize>() * map.channels, 0.0);
}
