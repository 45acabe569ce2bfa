//! Ops that read images, feature maps and masks. Sizes read `[height, width]`.

mod bins;
mod bottleneck;
mod mask_logits;
mod mask_targets;
mod patches;
mod preprocess;
mod pyramid;
mod roi_align;
mod stem;

pub use bottleneck::{bottleneck_stage, suits_bottleneck_stage};
pub use mask_logits::mask_logits;
pub use mask_targets::{PackedMasks, mask_targets};
pub use patches::anchor_patches;
pub use preprocess::preprocess;
pub(crate) use roi_align::min_area;
pub use roi_align::roi_align;
pub use stem::{stem, suits_stem};
