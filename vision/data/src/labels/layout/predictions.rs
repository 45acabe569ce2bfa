//! The folder that `ebbtide predict` writes. By its names it would pass for masks beside photos, which are its overlays.

use std::path::{Path, PathBuf};

use crate::labels::folder::{name_of, named};
use crate::{Error, file};

const FOLDERS: [&str; 4] = ["overlays", "masks", "labelme", "yolo"];

pub(super) fn are_among(files: &[PathBuf]) -> bool {
    let index = named(files, &["photos.json"]).and_then(|index| file::read_text(index).ok());
    index.is_some_and(|text| text.contains("\"predict_format_version\""))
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
