//! Labelled photos on disk. A folder of instance-id masks is read into the same form as a COCO file.

mod check;
mod entry;
mod id_masks;
mod json;
mod layout;
mod listing;
mod object;
mod outline;
mod problem;
mod results;
mod scalar;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::{Dataset, Result, Sample, Truth};
pub use check::{CheckOptions, Checked, ClassCount};
use entry::Entry;
pub use layout::{Layout, Source};
pub use problem::Problem;
pub use results::{ScoredResults, score_results};

/// Photos on disk with COCO annotations (polygons, run lengths and crowd regions), or with PNG files of instance ids.
///
/// Opening checks every annotation and every photo's header. A quirk that leaves the meaning clear is worked round and
/// listed in [`CocoDataset::problems`]; what would train on wrong labels is an error. [`Source::check`] has more
/// options, and lists every refusal.
pub struct CocoDataset {
    entries: Vec<Entry>,
    classes: Vec<String>,
    problems: Vec<Problem>,
}

impl CocoDataset {
    /// Opens an annotation file, or the training set that [`Layout::find`] finds in a folder.
    /// The classes are the categories that have objects, in the order of their ids.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), &CheckOptions::default())
    }

    /// Opens a data set under the classes of another, as a validation set must be.
    pub fn open_like(path: impl AsRef<Path>, other: &dyn Dataset) -> Result<Self> {
        Self::open_with_classes(path, other.classes())
    }

    /// Opens a data set under the given classes, such as a trained model's. Categories are matched to them by name,
    /// and the objects of any other category are left out and listed in [`CocoDataset::problems`].
    pub fn open_with_classes(path: impl AsRef<Path>, classes: &[String]) -> Result<Self> {
        Self::read(path.as_ref(), &CheckOptions::default().classes(classes))
    }

    /// What was mended or left out.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// How much there is of each class.
    pub fn counts(&self) -> Vec<ClassCount> {
        let blank = |name: &String| ClassCount { name: name.clone(), ..ClassCount::default() };
        let mut counts: Vec<_> = self.classes.iter().map(blank).collect();
        for entry in &self.entries {
            classes_in(entry).into_iter().for_each(|class| counts[class].images += 1);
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

    /// Takes out `count` photos, chosen by `seed`, as a validation set. Every class keeps a photo to train on, so
    /// there may be fewer. At least one of them has objects, or else there are none.
    pub fn hold_out(&mut self, count: usize, seed: u64) -> Self {
        let mut order: Vec<_> = (0..self.len()).collect();
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        let mut photos_left: Vec<_> = self.counts().iter().map(|count| count.images).collect();
        let can_spare = |classes: &BTreeSet<usize>, left: &[usize]| classes.iter().all(|&class| left[class] > 1);
        let first = order.iter().position(|&index| {
            let classes = classes_in(&self.entries[index]);
            !classes.is_empty() && can_spare(&classes, &photos_left)
        });
        let (mut held, mut wanted) = (vec![false; self.len()], first.map_or(0, |_| count));
        order.rotate_left(first.unwrap_or(0));
        for index in order {
            let classes = classes_in(&self.entries[index]);
            if wanted > 0 && can_spare(&classes, &photos_left) {
                classes.into_iter().for_each(|class| photos_left[class] -= 1);
                (held[index], wanted) = (true, wanted - 1);
            }
        }
        let mut held = held.into_iter();
        let entries = self.entries.extract_if(.., |_| held.next() == Some(true)).collect();
        Self { entries, classes: self.classes.clone(), problems: Vec::new() }
    }

    fn read(path: &Path, options: &CheckOptions) -> Result<Self> {
        Layout::find(path, None)?.train.check(options, |_| ()).into_dataset()
    }
}

/// The indices of the classes of a photo's objects.
fn classes_in(entry: &Entry) -> BTreeSet<usize> {
    entry.objects.iter().filter(|object| !object.crowd).map(|object| object.class as usize - 1).collect()
}

impl Dataset for CocoDataset {
    fn len(&self) -> usize {
        self.entries.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let entry = &self.entries[index];
        Ok(Sample { photo: entry.photo()?, target: entry.truth(false)?.objects })
    }

    fn classes(&self) -> &[String] {
        &self.classes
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
