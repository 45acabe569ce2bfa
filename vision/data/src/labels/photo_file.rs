//! The file that holds a photo of a data set: its own, or labelme's file of its labels.

use std::path::Path;

use super::kind::is_labelme;
use super::tools::labelme::embedded_photo;
use crate::photo::{Header, MAX_FILE_BYTES, PhotoFile};
use crate::{Result, file};

pub(super) fn bytes(path: &Path) -> Result<Vec<u8>> {
    if is_labelme(path) { embedded_photo(path) } else { file::read(path, MAX_FILE_BYTES) }
}

pub(super) fn length(path: &Path) -> Option<u64> {
    if is_labelme(path) { Some(bytes(path).ok()?.len() as u64) } else { Some(path.metadata().ok()?.len()) }
}

pub(super) fn open(path: &Path) -> Result<PhotoFile> {
    PhotoFile::of(path, bytes(path)?)
}

pub(super) fn header(path: &Path) -> Result<Header> {
    if is_labelme(path) { Ok(open(path)?.header) } else { Header::read(path) }
}
