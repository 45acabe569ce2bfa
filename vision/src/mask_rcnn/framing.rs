//! How images of any sizes become one padded batch, and how boxes follow them there and back.

use std::ops::Range;

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Device};
use ebbtide_vision_data::{Resize, Target};

use super::{MaskRcnn, upload};
use crate::{
    Image,
    ops::{
        boxes::Objects,
        features::{PackedMasks, preprocess},
    },
};

pub(super) const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
pub(super) const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];
/// The stride of the backbone's last stage.
pub(super) const SIZE_MULTIPLE: usize = 32;

/// Sizes read height, width here, as a tensor's do.
pub(super) struct Framing {
    original: Vec<[usize; 2]>,
    resized: Vec<[usize; 2]>,
    pub padded: [usize; 2],
}

impl MaskRcnn {
    /// Tiles and crops have been scaled already.
    pub(super) fn framing(&self, images: &[Image]) -> Framing {
        Framing::new(images, self.tiling().is_none().then_some(self.options.resize))
    }
}

impl Framing {
    /// Without a `resize`, each image keeps its size.
    pub fn new(images: &[Image], resize: impl Into<Option<Resize>>) -> Self {
        let (resize, swap) = (resize.into(), |[width, height]: [usize; 2]| [height, width]);
        let seen = |size| resize.map_or(size, |resize| resize.apply(size));
        let resized: Vec<_> = images.iter().map(|image| swap(seen(image.size()))).collect();
        let longest = |axis: usize| resized.iter().map(|size| size[axis]).max().unwrap_or(1);
        let padded = [0, 1].map(|axis| longest(axis).next_multiple_of(SIZE_MULTIPLE));
        Self { original: images.iter().map(|image| swap(image.size())).collect(), resized, padded }
    }

    /// That of some of the images, which are padded as they are among all.
    pub fn of(&self, images: &Range<usize>) -> Self {
        let [original, resized] = [&self.original, &self.resized].map(|sizes| sizes[images.clone()].to_vec());
        Self { original, resized, padded: self.padded }
    }

    /// `[N, 3, H, W]`, normalised, resized and padded.
    pub fn stack(&self, images: &[Image], dtype: DType) -> Tensor {
        let pixels: Vec<_> = images.iter().map(|image| image.pixels().clone()).collect();
        preprocess(&pixels, &self.resized, self.padded, IMAGENET_MEAN, IMAGENET_STD, dtype)
    }

    /// Each image's size within the batch, as `f32 [N, 2]`.
    pub fn sizes(&self, device: &Device) -> Tensor {
        let sizes: Vec<_> = self.resized.as_flattened().iter().map(|&side| side as f32).collect();
        Tensor::from_slice(&sizes, [self.resized.len(), 2], device)
    }

    /// The true boxes and labels, with room in each image for as many objects as the fullest has.
    pub fn objects(&self, targets: &[Target], device: &Device) -> Objects {
        let (images, slots) = (targets.len(), object_slots(targets));
        let (mut boxes, mut labels) = (vec![[0.0; 4]; images * slots], vec![0; images * slots]);
        for (image, target) in targets.iter().enumerate() {
            for (object, (&bbox, &label)) in target.boxes.iter().zip(&target.labels).enumerate() {
                boxes[image * slots + object] = rescale(bbox, self.original[image], self.resized[image]);
                labels[image * slots + object] = label as i32;
            }
        }
        Objects {
            boxes: Tensor::from_slice(boxes.as_flattened(), [images, slots, 4], device),
            labels: Tensor::from_slice(&labels, [images, slots], device),
            counts: upload(&targets.iter().map(|target| target.boxes.len() as i32).collect::<Vec<_>>(), device),
        }
    }

    pub fn masks(&self, targets: &[Target], device: &Device) -> PackedMasks {
        let masks: Vec<_> = targets.iter().map(|target| &target.masks[..]).collect();
        PackedMasks::new(&masks, &self.resized, object_slots(targets), device)
    }

    /// A box of the batch, in the image's own pixels.
    pub fn to_original(&self, image: usize, bbox: [f32; 4]) -> [f32; 4] {
        rescale(bbox, self.resized[image], self.original[image])
    }
}

pub(super) fn object_slots(targets: &[Target]) -> usize {
    targets.iter().map(|target| target.boxes.len()).fold(1, usize::max)
}

fn rescale([x1, y1, x2, y2]: [f32; 4], from: [usize; 2], to: [usize; 2]) -> [f32; 4] {
    let [down, across] = [0, 1].map(|axis| to[axis] as f32 / from[axis] as f32);
    [x1 * across, y1 * down, x2 * across, y2 * down]
}
