//! Ops on boxes and their indices. None has a gradient, and none saves anything.
//!
//! Boxes are `f32` `[x1, y1, x2, y2]`, and sizes are `[height, width]`. Labels, indices and counts are `i32`. The lists
//! of a batch's `N` images are padded to one length, so the host knows every shape without waiting for the device.

mod anchors;
mod coder;
mod launch;
mod lists;
mod losses;
mod overlap;
mod predict;
mod sampling;
mod select;

use ebbtide_autograd::Tensor;
use ebbtide_device::DType::{F32, I32};

pub use anchors::anchors;
pub(crate) use anchors::half_sides;
pub(crate) use coder::{MAX_LOG_SCALE, MIN_DETECTION_SIDE, MIN_PROPOSAL_SIDE, Weights};
pub(crate) use launch::RATIOS;
use launch::{dense, size_of_axis};
pub use losses::{anchor_losses, roi_losses};
pub use predict::{Detections, detect, propose};
pub use sampling::{AnchorSamples, RoiSamples, sample_anchors, sample_rois};
pub use select::Draw;

/// The most boxes that can be kept or sampled for one image. On a GPU they are sorted in one block's shared memory.
pub const MAX_KEPT: usize = 4096;

/// Four floats that a box or its deltas fill.
type Quad = [f32; 4];

/// The true objects of a batch.
#[derive(Clone, Debug)]
pub struct Objects {
    /// `[N, G, 4]`, with any values past an image's count.
    pub boxes: Tensor,
    /// `[N, G]`: classes, from 1.
    pub labels: Tensor,
    /// `[N]`
    pub counts: Tensor,
}

impl Objects {
    #[track_caller]
    fn dense(&self, op: &str) -> Self {
        let [images, slots] = [0, 1].map(|axis| size_of_axis(&self.boxes, axis));
        Self {
            boxes: dense(op, "the objects' boxes", &self.boxes, &[F32], &[images, slots, 4]),
            labels: dense(op, "the objects' labels", &self.labels, &[I32], &[images, slots]),
            counts: dense(op, "the objects' counts", &self.counts, &[I32], &[images]),
        }
    }
}

/// Boxes that may hold an object.
#[derive(Clone, Debug)]
pub struct Proposals {
    /// `[N, P, 4]`, with zeros past an image's count.
    pub boxes: Tensor,
    /// `[N]`
    pub counts: Tensor,
}

impl Proposals {
    #[track_caller]
    fn dense(&self, op: &str, images: usize) -> Self {
        let length = size_of_axis(&self.boxes, 1);
        Self {
            boxes: dense(op, "the proposals' boxes", &self.boxes, &[F32], &[images, length, 4]),
            counts: dense(op, "the proposals' counts", &self.counts, &[I32], &[images]),
        }
    }
}
