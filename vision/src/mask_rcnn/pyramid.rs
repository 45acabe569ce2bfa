//! The pyramid, and the features that the heads pool from it.

use ebbtide_autograd::Tensor;

use super::upload;
use crate::ops::features::roi_align;

/// Of P2 to P5, against the image.
pub(super) const SCALES: [f32; 4] = [1.0 / 4.0, 1.0 / 8.0, 1.0 / 16.0, 1.0 / 32.0];

/// P2 to P5, which the heads pool from, and P6, which only proposes.
#[derive(Clone)]
pub(super) struct Pyramid(pub Vec<Tensor>);

/// Boxes `[R, 4]` of the images with these indices, each to be pooled to `size` × `size`.
pub(super) struct Rois {
    pub boxes: Tensor,
    pub images: Vec<i32>,
    pub size: usize,
}

/// The features of one chunk of a head.
pub(super) enum Features {
    Pooled(Tensor),
    /// To be pooled when the chunk runs, and so within its checkpoint.
    Pending(Pyramid, Rois),
}

impl Pyramid {
    /// `[R, C, size, size]`
    pub fn pool(&self, Rois { boxes, images, size }: &Rois) -> Tensor {
        roi_align(&self.0[..SCALES.len()], &SCALES, boxes, &upload(images, boxes.device()), *size)
    }

    /// Whether it has more pixels than so many.
    pub fn outweighs(&self, pixels: usize) -> bool {
        self.0.iter().map(|level| level.count() / level.shape()[1]).sum::<usize>() > pixels
    }

    pub fn features(&self, rois: Rois, at_once: bool) -> Features {
        if at_once { Features::Pooled(self.pool(&rois)) } else { Features::Pending(self.clone(), rois) }
    }
}

impl Features {
    pub fn take(self) -> Tensor {
        match self {
            Self::Pooled(features) => features,
            Self::Pending(pyramid, rois) => pyramid.pool(&rois),
        }
    }
}
