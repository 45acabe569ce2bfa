//! The sampled anchors and RoIs, on the device and as the host knows them. Reading them is a training step's one wait.

use std::ops::Range;

use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, DeviceKind, Result};

use super::{MaskRcnnOptions, upload};
use crate::ops::boxes::{AnchorSamples, Proposals, RATIOS, RoiSamples};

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

/// Both lists are in the order of their rows.
pub(super) struct Samples {
    pub anchors: Vec<SampledAnchor>,
    pub positives: Vec<PositiveRoi>,
    /// Each image's positive and background RoIs together.
    rois: Vec<usize>,
    /// An image's rows of anchors, and of RoIs.
    rows: [usize; 2],
}

impl Samples {
    pub fn read(Drawn { anchors, rois }: &Drawn, options: &MaskRcnnOptions) -> Result<Self> {
        let rows = [anchors.labels.shape()[1], options.rois_per_image];
        if rois.labels.device().kind() == DeviceKind::Dry {
            anchors.labels.check().and(rois.labels.check())?;
            return Ok(Self::assume(rois.labels.shape()[0], rows, options));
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
            rois: labels.chunks(rows[1]).map(|labels| labels.iter().filter(|&&label| label >= 0).count()).collect(),
            rows,
        })
    }

    /// The anchors, the RoIs and the positive ones among those.
    pub fn counts(&self) -> [usize; 3] {
        [self.anchors.len(), self.rois.iter().sum(), self.positives.len()]
    }

    /// Those of some images, numbered from the first of them.
    pub fn of(&self, images: &Range<usize>) -> Self {
        let [anchor_rows, roi_rows] = self.rows.map(|rows| images.start * rows..images.end * rows);
        let anchor = |anchor: &SampledAnchor| SampledAnchor { row: anchor.row - anchor_rows.start, ..*anchor };
        let positive =
            |roi: &PositiveRoi| PositiveRoi { row: roi.row - roi_rows.start, image: roi.image - images.start, ..*roi };
        Self {
            anchors: within(&self.anchors, &anchor_rows, |anchor| anchor.row).iter().map(anchor).collect(),
            positives: within(&self.positives, &roi_rows, |roi| roi.row).iter().map(positive).collect(),
            rois: self.rois[images.clone()].to_vec(),
            rows: self.rows,
        }
    }

    /// Full samples, with the positive RoIs spread evenly over the images.
    fn assume(images: usize, rows @ [anchors, rois_per_image]: [usize; 2], options: &MaskRcnnOptions) -> Self {
        let most = images * options.max_mask_rois_per_image();
        let count = options.dry_mask_rois.map_or(most, |count| most.min(count));
        let in_image = |image: usize| {
            let positive = move |slot| PositiveRoi { row: image * rois_per_image + slot, image, object: 0, label: 1 };
            (0..(count + image) / images).map(positive)
        };
        Self {
            anchors: (0..images * anchors)
                .map(|row| SampledAnchor { row, ratio: 0, is_object: row % 2 == 0 })
                .collect(),
            positives: (0..images).flat_map(in_image).collect(),
            rois: vec![rois_per_image; images],
            rows,
        }
    }
}

/// The samples in these rows, from a list in the order of its rows.
pub(super) fn within<'a, T>(samples: &'a [T], rows: &Range<usize>, row_of: impl Fn(&T) -> usize) -> &'a [T] {
    let [first, end] = [rows.start, rows.end].map(|row| samples.partition_point(|sample| row_of(sample) < row));
    &samples[first..end]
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
