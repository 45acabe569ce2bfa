//! Labelled photos on disk. A folder of masks is read into the same form as a COCO file.

mod check;
mod classes;
mod contrast;
mod entry;
mod folder;
mod json;
mod layout;
mod listing;
mod locate;
mod mask_files;
mod object;
mod outline;
mod problem;
mod repeats;
mod results;
mod scalar;
mod spelling;
mod split;

use std::fmt;
use std::path::Path;

use crate::{Contrast, Dataset, Result, Sample, Truth};
pub use check::{CheckOptions, Checked, ClassCount};
use entry::Entry;
pub use layout::{Layout, Source};
pub use problem::Problem;
pub use results::{ScoredResults, score_results};

/// Photos on disk with COCO annotations (polygons, run lengths and crowd regions), or with masks as image files.
///
/// Opening checks every annotation and every photo's header. A quirk that leaves the meaning clear is worked round and
/// listed in [`CocoDataset::problems`]; what would train on wrong labels is an error. [`Source::check`] has more
/// options, and lists every refusal.
#[derive(Default)]
pub struct CocoDataset {
    entries: Vec<Entry>,
    classes: Vec<String>,
    contrast: Contrast,
    problems: Vec<Problem>,
}

impl CocoDataset {
    /// Opens an annotation file, or the training set that [`Layout::find`] finds in a folder.
    /// The classes are the categories that have objects, in the order of their ids.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), &CheckOptions::default())
    }

    /// Opens a data set under the classes and the contrast of another, as a validation set must be.
    pub fn open_like(path: impl AsRef<Path>, other: &dyn Dataset) -> Result<Self> {
        Self::read(path.as_ref(), &CheckOptions::default().classes(other.classes()).contrast(other.contrast()))
    }

    /// Opens a data set under the given classes, such as a trained model's. Categories are matched to them by name,
    /// and the objects of any other category are left out and listed in [`CocoDataset::problems`].
    /// It chooses its own contrast: [`CheckOptions::contrast`] gives it a model's.
    pub fn open_with_classes(path: impl AsRef<Path>, classes: &[String]) -> Result<Self> {
        Self::read(path.as_ref(), &CheckOptions::default().classes(classes))
    }

    /// What was mended or left out.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// A photo's name as the labels give it, which stays the same when the data moves.
    pub fn name(&self, index: usize) -> &str {
        &self.entries[index].name
    }

    /// A photo's file.
    pub fn path(&self, index: usize) -> &Path {
        &self.entries[index].path
    }

    /// The most objects in one photo, without crowds. [`detections_for`](crate::detections_for) makes a cap of it.
    pub fn most_objects(&self) -> usize {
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

    fn read(path: &Path, options: &CheckOptions) -> Result<Self> {
        Layout::find(path, None)?.train.check(options, |_| ()).into_dataset()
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
