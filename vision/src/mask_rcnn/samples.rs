//! The sampled anchors and RoIs, on the device and as the host knows them. Reading them is a training step's one wait.

use std::ops::Range;

use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, DeviceKind, Result};

use super::{MaskRcnnOptions, upload};
use crate::ops::boxes::{AnchorSamples, Proposals, RoiSamples};

/// What was sampled for some images, with those as the first axis.
pub(super) struct Drawn {
    pub anchors: AnchorSamples,
    pub rois: RoiSamples,
}

impl Drawn {
    pub fn join(parts: Vec<Self>) -> Self {
        Self::from_fields(|field| join(parts.iter().map(|part| field(part).clone()).collect()))
    }

    pub fn of(&self, images: &Range<usize>) -> Self {
        Self::from_fields(|field| field(self).clone().narrow(0, images.start, images.len()))
    }

    fn from_fields(make: impl Fn(fn(&Self) -> &Tensor) -> Tensor) -> Self {
        Self {
            anchors: AnchorSamples {
                indices: make(|drawn| &drawn.anchors.indices),
                labels: make(|drawn| &drawn.anchors.labels),
                targets: make(|drawn| &drawn.anchors.targets),
            },
            rois: RoiSamples {
                boxes: make(|drawn| &drawn.rois.boxes),
                labels: make(|drawn| &drawn.rois.labels),
                objects: make(|drawn| &drawn.rois.objects),
                targets: make(|drawn| &drawn.rois.targets),
                counts: make(|drawn| &drawn.rois.counts),
            },
        }
    }
}

/// Along the first axis. A single tensor is not copied.
pub(super) fn join(mut parts: Vec<Tensor>) -> Tensor {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 0) }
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
    /// The anchors that reach the loss, and the positive and background RoIs together.
    anchors: usize,
    rois: usize,
    /// In the order of their rows.
    positives: Vec<PositiveRoi>,
    rois_per_image: usize,
}

impl Samples {
    pub fn read(Drawn { anchors, rois }: &Drawn, options: &MaskRcnnOptions) -> Result<Self> {
        let rois_per_image = options.rois_per_image;
        if rois.labels.device().kind() == DeviceKind::Dry {
            anchors.labels.check().and(rois.labels.check())?;
            let positives = assume_positives(rois.labels.shape()[0], options);
            return Ok(Self { anchors: anchors.labels.count(), rois: rois.labels.count(), positives, rois_per_image });
        }
        // The device idles through each read, so there is only one.
        let fields = [&anchors.labels, &rois.labels, &rois.objects].map(|field| field.clone().flatten(0));
        let fields = Tensor::cat(fields, 0).to_vec::<i32>()?;
        let (anchor_labels, rest) = fields.split_at(anchors.labels.count());
        let (labels, objects) = rest.split_at(rois.labels.count());
        let positive = |row: usize| PositiveRoi {
            row,
            image: row / rois_per_image,
            object: objects[row] as usize,
            label: labels[row] as usize,
        };
        let positives = (0..labels.len()).filter(|&row| labels[row] > 0).map(positive).collect();
        let [anchors, rois] = [anchor_labels, labels].map(|labels| labels.iter().filter(|&&label| label >= 0).count());
        Ok(Self { anchors, rois, positives, rois_per_image })
    }

    /// The anchors, the RoIs and the positive ones among those.
    pub fn counts(&self) -> [usize; 3] {
        [self.anchors, self.rois, self.positives.len()]
    }

    /// Those of some images, numbered from the first of them.
    pub fn positives_of(&self, images: &Range<usize>) -> Vec<PositiveRoi> {
        let first_row = images.start * self.rois_per_image;
        let renumber =
            |roi: &PositiveRoi| PositiveRoi { row: roi.row - first_row, image: roi.image - images.start, ..*roi };
        self.positives.iter().filter(|roi| images.contains(&roi.image)).map(renumber).collect()
    }
}

/// Spread evenly over the images.
fn assume_positives(images: usize, options: &MaskRcnnOptions) -> Vec<PositiveRoi> {
    let (most, rois_per_image) = (images * options.max_mask_rois_per_image(), options.rois_per_image);
    let count = options.dry_mask_rois.map_or(most, |count| most.min(count));
    let in_image = |image: usize| {
        let positive = move |slot| PositiveRoi { row: image * rois_per_image + slot, image, object: 0, label: 1 };
        (0..(count + image) / images).map(positive)
    };
    (0..images).flat_map(in_image).collect()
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
