//! The folder that `ebbtide predict` writes. By its names it would pass for masks beside photos, which are its overlays.

use std::path::{Path, PathBuf};

use crate::labels::folder::{name_of, named};
use crate::predictions::{FOLDERS, INDEX, VERSION_KEY};
use crate::{Error, file};

/// The index is not parsed, since one that was cut short still lies beside pictures that are no photos.
pub(super) fn are_among(files: &[PathBuf]) -> bool {
    named(files, &[INDEX]).and_then(|index| file::read_text(index).ok()).is_some_and(|text| text.contains(VERSION_KEY))
}

/// Only the user knows which of these was corrected, so none is read unless it is named.
pub(super) fn is_written(folder: &Path) -> bool {
    FOLDERS.contains(&name_of(folder).as_str())
}

pub(super) fn refusal(folder: &Path) -> Error {
    let cause = "it holds predictions; name the labels to read, such as the folder that `predict --write labelme` or \
        `--write yolo` makes in it";
    Error::Annotations { path: folder.into(), cause: cause.into() }
}
