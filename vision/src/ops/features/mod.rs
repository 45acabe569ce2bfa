//! Ops that read images, feature maps and masks. Sizes read `[height, width]`.

mod bins;
mod blocks;
mod mask_targets;
mod patches;
mod preprocess;
mod pyramid;
mod roi_align;

pub use blocks::{can_space_to_depth, space_to_depth};
pub use mask_targets::{PackedMasks, mask_targets};
pub use patches::anchor_patches;
pub use preprocess::preprocess;
pub use roi_align::roi_align;
