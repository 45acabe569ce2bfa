//! A set of labelled photos that has been checked.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::Problem;
use super::entry::Entry;
use crate::{Contrast, Dataset, Result, Sample, Truth};

/// Photos on disk with their labels: as COCO, YOLO, labelme, CVAT or VIA writes them, or as image files.
///
/// Opening checks every annotation and every photo's header. A quirk that leaves the meaning clear is worked round and
/// listed in [`CocoDataset::problems`]; what would train on wrong labels is an error.
/// [`Source::check`](super::Source::check) has more options, and lists every refusal.
#[derive(Default)]
pub struct CocoDataset {
    pub(super) entries: Vec<Entry>,
    pub(super) classes: Vec<String>,
    pub(super) contrast: Contrast,
    pub(super) problems: Vec<Problem>,
}

impl CocoDataset {
    /// What was mended or left out.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// A photo's name as the labels give it, which stays the same when the data moves.
    pub fn name(&self, index: usize) -> &str {
        &self.entries[index].name
    }

    /// A photo's file, which is labelme's JSON file if the photo is read from there.
    pub fn path(&self, index: usize) -> &Path {
        &self.entries[index].path
    }

    /// The most objects in one photo, without crowds. [`detections_for`](crate::detections_for) makes a cap of it.
    pub fn max_objects(&self) -> usize {
        let count = |entry: &Entry| entry.objects.iter().filter(|object| !object.crowd).count();
        self.entries.iter().map(count).max().unwrap_or(0)
    }

    /// How much there is of each class.
    pub fn counts(&self) -> Vec<ClassCount> {
        let blank = |name: &String| ClassCount { name: name.clone(), ..ClassCount::default() };
        let mut counts: Vec<_> = self.classes.iter().map(blank).collect();
        for entry in &self.entries {
            entry.classes().into_iter().for_each(|class| counts[class].images += 1);
            for object in &entry.objects {
                let count = &mut counts[object.class as usize - 1];
                if object.crowd {
                    count.crowds += 1;
                } else {
                    count.objects += 1;
                    count.mask_pixels += u64::from(object.pixels);
                }
            }
        }
        counts
    }
}

impl Dataset for CocoDataset {
    fn len(&self) -> usize {
        self.entries.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let entry = &self.entries[index];
        Ok(Sample { photo: entry.photo(self.contrast)?, target: entry.truth(false)?.objects })
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }

    fn contrast(&self) -> Contrast {
        self.contrast
    }

    fn truth(&self, index: usize) -> Result<Truth> {
        self.entries[index].truth(true)
    }
}

impl fmt::Debug for CocoDataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CocoDataset").field("len", &self.len()).field("classes", &self.classes).finish_non_exhaustive()
    }
}

/// How much of one class a data set holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ClassCount {
    /// The class.
    pub name: String,
    /// Its objects, without crowds.
    pub objects: usize,
    /// The photos that hold any of them.
    pub images: usize,
    /// The sum of their masks' areas.
    pub mask_pixels: u64,
    /// Its crowd regions.
    pub crowds: usize,
}
