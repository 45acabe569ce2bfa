//! The folder that `ebbtide predict` writes. By its names it would pass for masks beside photos, which are its overlays.

use std::path::{Path, PathBuf};

use crate::Error;
use crate::labels::folder::{name_of, named};
use crate::predictions::{FOLDERS, INDEX, read_version};

pub(super) fn are_among(files: &[PathBuf]) -> bool {
    named(files, &[INDEX]).is_some_and(|index| read_version(index).is_some())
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
