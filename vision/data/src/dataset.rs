//! What a loader and a scorer need from a collection of labelled photos.

use crate::{Contrast, Result, Sample, Target};

/// Labelled photos, by index.
pub trait Dataset: Send + Sync {
    /// The number of photos.
    fn len(&self) -> usize;

    /// Whether there are no photos.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A photo and the objects to train on. May panic if `index` is not below [`Dataset::len`].
    fn get(&self, index: usize) -> Result<Sample>;

    /// The names of the classes, without the background: label `n` is `classes()[n - 1]`.
    fn classes(&self) -> &[String];

    /// The rule by which its photos became 8-bit, and by which a model that is trained on it must see other photos.
    fn contrast(&self) -> Contrast {
        Contrast::default()
    }

    /// What detections in a photo are scored against. Override it to add crowds, or to spare decoding the photo.
    fn truth(&self, index: usize) -> Result<Truth> {
        let Sample { photo, target } = self.get(index)?;
        Ok(Truth::new(photo.name(), photo.size(), target))
    }
}

/// A photo's labels, without its pixels.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Truth {
    /// The photo's name.
    pub image_name: String,
    /// The photo's `[width, height]`.
    pub image_size: [usize; 2],
    /// The objects that a detector should find.
    pub objects: Target,
    /// Regions of objects that were not labelled one by one. A detection there is neither right nor wrong.
    pub crowds: Target,
    /// The areas by which `objects` count as small, medium or large. If it is empty, their masks' areas do.
    pub areas: Vec<f64>,
}

impl Truth {
    /// Labels without crowds.
    pub fn new(image_name: impl Into<String>, image_size: [usize; 2], objects: Target) -> Self {
        Self { image_name: image_name.into(), image_size, objects, crowds: Target::default(), areas: Vec::new() }
    }
}
