//! The options of a check.

use crate::Contrast;

/// How [`Source::check`](super::Source::check) reads.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CheckOptions {
    pub(super) classes: Option<Vec<String>>,
    pub(super) decode_up_to: usize,
    pub(super) crowds_as_objects: bool,
    pub(super) masks_as_classes: bool,
    pub(super) literal_labels: bool,
    pub(super) contrast: Option<Contrast>,
}

impl CheckOptions {
    /// Matches categories by name to these classes, and leaves out the objects of any other. By default the classes
    /// are the categories that have objects, in the order of their ids.
    pub fn classes(self, classes: &[String]) -> Self {
        Self { classes: Some(classes.to_vec()), ..self }
    }

    /// Decodes every photo if there are no more than this. Otherwise, and by default, only a file's header and its
    /// end are read, which misses damage in the middle.
    pub fn decode_up_to(self, photos: usize) -> Self {
        Self { decode_up_to: photos, ..self }
    }

    /// Takes crowd regions for single objects. CVAT marks every painted mask as a crowd.
    pub fn crowds_as_objects(self, crowds_as_objects: bool) -> Self {
        Self { crowds_as_objects, ..self }
    }

    /// Takes each value or colour of a mask file for a class, and each connected piece of it for an object.
    pub fn masks_as_classes(self, masks_as_classes: bool) -> Self {
        Self { masks_as_classes, ..self }
    }

    /// Takes the labels as the first release did, so that a run that it began can go on: each value of a mask file is
    /// one object, even in Pascal VOC's layout, a repeated object counts twice, and a class of crowds is left out.
    pub fn literal_labels(self, literal_labels: bool) -> Self {
        Self { literal_labels, ..self }
    }

    /// Imposes a contrast, such as a model's or a training set's. By default a window is chosen around the values of
    /// up to 64 of the set's deep photos.
    pub fn contrast(self, contrast: Contrast) -> Self {
        Self { contrast: Some(contrast), ..self }
    }
}
