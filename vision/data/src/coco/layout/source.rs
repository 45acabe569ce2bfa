//! Where the labels and the photos were found.

use std::path::{Path, PathBuf};

use super::photo_folders;

/// Where one set of labelled photos is. [`Source::check`] reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub(in crate::coco) labels: PathBuf,
    pub(in crate::coco) format: Format,
    /// The folders in which its photos may be.
    pub(in crate::coco) photo_folders: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::coco) enum Format {
    Coco,
    Masks(Option<Voc>),
}

/// What Pascal VOC's layout adds to a folder of masks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::coco) struct Voc {
    /// The masks of classes. Where there are none of objects, these are the labels.
    pub(in crate::coco) classes: PathBuf,
    /// The file that lists the photos of the split.
    pub(in crate::coco) list: Option<PathBuf>,
}

impl Source {
    /// The annotation file, or the folder of masks.
    pub fn path(&self) -> &Path {
        &self.labels
    }

    pub(super) fn coco(file: PathBuf, images: Option<&Path>) -> Self {
        Self { photo_folders: photo_folders::of(&file, images), labels: file, format: Format::Coco }
    }
}

/// The sets that a path holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The training set, or the only set.
    pub train: Source,
    /// The validation set, if there is one.
    pub valid: Option<Source>,
}
