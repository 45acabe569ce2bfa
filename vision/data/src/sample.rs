//! A photo with its true objects.

use crate::{Error, Mask, Photo, Result};

/// How far a box may stick out of its image, in pixels. Labelling tools round.
pub(crate) const BOX_SLACK: f32 = 1.0;

/// The true objects of one photo: entry `i` of each list describes object `i`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// `[x1, y1, x2, y2]` in pixels.
    pub boxes: Vec<[f32; 4]>,
    /// Classes, counted from 1: 0 is the background.
    pub labels: Vec<u32>,
    /// Masks, in an image of the photo's size.
    pub masks: Vec<Mask>,
}

impl Target {
    /// Gathers the three lists. [`Target::check`] says whether they fit a photo.
    pub fn new(boxes: Vec<[f32; 4]>, labels: Vec<u32>, masks: Vec<Mask>) -> Self {
        Self { boxes, labels, masks }
    }

    pub(crate) fn push(&mut self, bbox: [f32; 4], label: u32, mask: Mask) {
        self.boxes.push(bbox);
        self.labels.push(label);
        self.masks.push(mask);
    }

    /// Names the first object that cannot be trained on in an image of `[width, height]`.
    pub fn check(&self, image_name: &str, image_size: [usize; 2], classes_with_background: usize) -> Result<()> {
        let refuse = |cause: String| Err(Error::Target { image: image_name.into(), cause });
        let (boxes, labels, masks) = (self.boxes.len(), self.labels.len(), self.masks.len());
        if boxes != labels || boxes != masks {
            return refuse(format!("{boxes} boxes, {labels} labels and {masks} masks: each object needs one of each"));
        }
        let [width, height] = image_size;
        for (object, ((&bbox, &label), mask)) in self.boxes.iter().zip(&self.labels).zip(&self.masks).enumerate() {
            let fault = if !bbox.iter().all(|edge| edge.is_finite()) {
                format!("its box {bbox:?} is not finite")
            } else if bbox[2] <= bbox[0] || bbox[3] <= bbox[1] {
                format!("its box {bbox:?} is empty or inverted; boxes read x1, y1, x2, y2")
            } else if !lies_within(bbox, image_size) {
                format!("its box {bbox:?} reaches outside the {width}x{height} image")
            } else if label == 0 || label as usize >= classes_with_background {
                let last = classes_with_background.saturating_sub(1);
                format!("its label {label} is not within 1 to {last}; 0 is the background")
            } else if mask.image_size() != image_size {
                let [mask_width, mask_height] = mask.image_size();
                format!("its mask is for a {mask_width}x{mask_height} image, not {width}x{height}")
            } else {
                continue;
            };
            return refuse(format!("object {object}: {fault}"));
        }
        Ok(())
    }
}

pub(crate) fn lies_within([x1, y1, x2, y2]: [f32; 4], [width, height]: [usize; 2]) -> bool {
    x1.min(y1) >= -BOX_SLACK && x2 <= width as f32 + BOX_SLACK && y2 <= height as f32 + BOX_SLACK
}

/// A photo and its true objects.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The photo.
    pub photo: Photo,
    /// Its objects, in its own pixels.
    pub target: Target,
}

impl Sample {
    /// A photo with its objects.
    pub fn new(photo: Photo, target: Target) -> Self {
        Self { photo, target }
    }

    /// Mirrors left and right in the photo, the boxes and the masks.
    pub fn flip(self) -> Self {
        let Self { photo, mut target } = self;
        let width = photo.width() as f32;
        for [x1, _, x2, _] in &mut target.boxes {
            (*x1, *x2) = (width - *x2, width - *x1);
        }
        target.masks = target.masks.iter().map(Mask::flip).collect();
        Self { photo: photo.flip(), target }
    }

    /// Brings the photo, the boxes and the masks to `[width, height]`.
    #[track_caller]
    pub fn resize(self, size: [usize; 2]) -> Self {
        let Self { photo, mut target } = self;
        let scale = [0, 1].map(|axis| size[axis] as f32 / photo.size()[axis] as f32);
        let photo = photo.resize(size);
        for bbox in &mut target.boxes {
            *bbox = [0, 1, 2, 3].map(|edge| bbox[edge] * scale[edge % 2]);
        }
        target.masks = target.masks.iter().map(|mask| mask.resize(size)).collect();
        Self { photo, target }
    }
}
