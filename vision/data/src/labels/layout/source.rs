//! Where the labels and the photos were found.

use std::path::{Path, PathBuf};

use super::photo_folders;
use crate::labels::Problem;
use crate::labels::folder::{Split, has_extension, holds, or_current};
use crate::labels::kind::{Kind, is_labelme};
use crate::labels::tools::yolo::Yolo;

/// Where one set of labelled photos is. [`Source::check`] reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub(in crate::labels) labels: PathBuf,
    pub(in crate::labels) format: Format,
    /// The folders in which its photos may be.
    pub(in crate::labels) photo_folders: Vec<PathBuf>,
    /// What came up while it was being found.
    pub(in crate::labels) warnings: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::labels) enum Format {
    Coco,
    /// In a folder of their own, or among the photos.
    Masks(Option<Voc>),
    /// Each photo has a folder, with a mask file for each object.
    FolderPerPhoto,
    Yolo(Yolo),
    Labelme {
        has_given_photos: bool,
    },
    /// The file may hold other splits too.
    Cvat(Split),
    Via,
}

/// What Pascal VOC's layout adds to a folder of masks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::labels) struct Voc {
    /// The masks of classes. Where there are none of objects, these are the labels.
    pub(in crate::labels) classes: PathBuf,
    /// The file that lists the photos of the split.
    pub(in crate::labels) list: Option<PathBuf>,
}

impl Source {
    /// The file or the folder of its labels, or the list of its photos.
    pub fn path(&self) -> &Path {
        &self.labels
    }

    /// Keeps one of each of the photos' folders that exist.
    pub(super) fn new(labels: PathBuf, format: Format, folders: Vec<PathBuf>) -> Self {
        let mut photo_folders = Vec::new();
        for folder in folders.into_iter().filter(|folder| or_current(folder).is_dir()) {
            photo_folders.extend((!photo_folders.contains(&folder)).then_some(folder));
        }
        Self { labels, format, photo_folders, warnings: Vec::new() }
    }

    /// A file that is not known to be anything else is read as COCO's, which names what it lacks.
    pub(super) fn of_file(file: PathBuf, images: Option<&Path>) -> Self {
        let folders = photo_folders::of(&file, images);
        let format = match Kind::of(&file) {
            Some(Kind::Labelme) => Format::Labelme { has_given_photos: images.is_some() },
            Some(Kind::Via | Kind::Via3) => Format::Via,
            _ if has_extension(&file, &["csv"]) => Format::Via,
            _ => Format::Coco,
        };
        Self::new(file, format, folders)
    }

    /// Whether its files are what their names and places made them seem.
    pub(super) fn is_sure(&self) -> bool {
        match self.format {
            Format::Coco => Kind::of(&self.labels) == Some(Kind::Coco),
            Format::Masks(_) => !holds(&self.labels, 1, is_labelme),
            Format::Via => Kind::of(&self.labels) != Some(Kind::Via3),
            _ => false,
        }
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
