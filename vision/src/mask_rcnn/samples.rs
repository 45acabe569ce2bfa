//! The sampled anchors and RoIs as the host knows them. Reading them is a training step's one wait for the device.

use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, DeviceKind, Result};

use super::{MaskRcnnOptions, upload};
use crate::ops::boxes::{AnchorSamples, Proposals, RATIOS, RoiSamples};

/// An anchor that reaches the loss.
#[derive(Clone, Copy)]
pub(super) struct SampledAnchor {
    /// Its place among the batch's sampled anchors, padding included.
    pub row: usize,
    pub ratio: usize,
    pub is_object: bool,
}

/// A RoI that covers an object.
#[derive(Clone, Copy)]
pub(super) struct PositiveRoi {
    /// Its place among the batch's sampled RoIs, padding included.
    pub row: usize,
    pub image: usize,
    /// The object's index within its image.
    pub object: usize,
    pub label: usize,
}

pub(super) struct Samples {
    pub anchors: Vec<SampledAnchor>,
    /// In the order of their rows.
    pub positives: Vec<PositiveRoi>,
    /// Positive and background RoIs together.
    pub rois: usize,
}

impl Samples {
    /// `share` is the part of the batch that they come from.
    pub fn read(anchors: &AnchorSamples, rois: &RoiSamples, options: &MaskRcnnOptions, share: f32) -> Result<Self> {
        if rois.labels.device().kind() == DeviceKind::Dry {
            anchors.labels.check().and(rois.labels.check())?;
            return Ok(Self::assume(anchors.labels.count(), rois.labels.dims(), options, share));
        }
        let (indices, anchor_labels) = (anchors.indices.to_vec::<i32>()?, anchors.labels.to_vec::<i32>()?);
        let (labels, objects) = (rois.labels.to_vec::<i32>()?, rois.objects.to_vec::<i32>()?);
        let anchor = |row: usize| SampledAnchor {
            row,
            ratio: indices[row] as usize % RATIOS,
            is_object: anchor_labels[row] > 0,
        };
        let positive = |row: usize| PositiveRoi {
            row,
            image: row / options.rois_per_image,
            object: objects[row] as usize,
            label: labels[row] as usize,
        };
        Ok(Self {
            anchors: (0..indices.len()).filter(|&row| anchor_labels[row] >= 0).map(anchor).collect(),
            positives: (0..labels.len()).filter(|&row| labels[row] > 0).map(positive).collect(),
            rois: labels.iter().filter(|&&label| label >= 0).count(),
        })
    }

    /// Full samples, with the positive RoIs spread evenly over the images.
    fn assume(anchors: usize, [images, rois_per_image]: [usize; 2], options: &MaskRcnnOptions, share: f32) -> Self {
        let most = images * options.max_mask_rois_per_image();
        let count = options.dry_mask_rois.map_or(most, |count| most.min((count as f32 * share).round() as usize));
        let in_image = |image: usize| {
            let positive = move |slot| PositiveRoi { row: image * rois_per_image + slot, image, object: 0, label: 1 };
            (0..(count + image) / images).map(positive)
        };
        Self {
            anchors: (0..anchors).map(|row| SampledAnchor { row, ratio: 0, is_object: row % 2 == 0 }).collect(),
            positives: (0..images).flat_map(in_image).collect(),
            rois: images * rois_per_image,
        }
    }
}

/// Samples to use instead of drawing them, so that another implementation's losses can be compared.
#[derive(Clone, Debug)]
pub struct GivenSamples {
    /// For each image, indices into its anchors.
    pub anchors: Vec<Vec<i32>>,
    /// For each image, boxes in the pixels of the resized image.
    pub rois: Vec<Vec<[f32; 4]>>,
}

impl GivenSamples {
    pub(super) fn anchor_indices(&self, slots: usize, device: &Device) -> Tensor {
        Tensor::from_slice(&padded(&self.anchors, slots, -1), [self.anchors.len(), slots], device)
    }

    pub(super) fn proposals(&self, slots: usize, device: &Device) -> Proposals {
        let boxes = padded(&self.rois, slots, [0.0; 4]);
        Proposals {
            boxes: Tensor::from_slice(boxes.as_flattened(), [self.rois.len(), slots, 4], device),
            counts: upload(&self.rois.iter().map(|rois| rois.len() as i32).collect::<Vec<_>>(), device),
        }
    }
}

fn padded<T: Copy>(lists: &[Vec<T>], slots: usize, padding: T) -> Vec<T> {
    assert!(lists.iter().all(|list| list.len() <= slots), "more than {slots} samples were given for one image");
    lists.iter().flat_map(|list| list.iter().copied().chain(std::iter::repeat(padding)).take(slots)).collect()
}

/// The rows of `table` at these indices.
pub(super) fn pick(table: Tensor, indices: impl IntoIterator<Item = usize>) -> Tensor {
    let indices = upload(&indices.into_iter().map(|index| index as i32).collect::<Vec<_>>(), table.device());
    table.select_rows(indices)
}
