//! Finding, checking and opening a data set in one call.

use std::path::Path;

use super::{CheckOptions, CocoDataset, Layout};
use crate::{Dataset, Result};

impl CocoDataset {
    /// Opens a file of labels, or the training set that [`Layout::find`] finds in a folder.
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

    fn read(path: &Path, options: &CheckOptions) -> Result<Self> {
        Layout::find(path, None)?.train.check(options, |_| ()).into_dataset()
    }
}
