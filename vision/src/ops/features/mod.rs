//! Ops that read images, feature maps and masks.
