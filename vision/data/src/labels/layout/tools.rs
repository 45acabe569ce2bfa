//! Layouts in which labelling tools leave their own files.

use std::path::{Path, PathBuf};

use super::source::{Format, Layout, Source};
use super::{masks, photo_folders, yolo};
use crate::labels::folder::{Split, children, has_extension, holds, named};
use crate::labels::kind::{Kind, is_labelme};
use crate::labels::tools::cvat;
use crate::{Error, Result};

/// How deep in a folder labelme's files are looked for.
const LEVELS: usize = 3;
const ARCHIVES: [&str; 8] = ["zip", "tar", "gz", "tgz", "bz2", "xz", "7z", "rar"];

impl Layout {
    pub(super) fn of_file(file: &Path, images: Option<&Path>) -> Result<Self> {
        if has_extension(file, &ARCHIVES) {
            let cause = "it is an archive; unpack it, and name the folder".into();
            Err(Error::Annotations { path: file.into(), cause })
        } else if has_extension(file, &["yaml", "yml"]) {
            yolo::described(file, images)
        } else if has_extension(file, &["txt"]) {
            yolo::listed(file, images)
        } else if has_extension(file, &["xml"]) {
            let splits = cvat::splits(file)?;
            let source = |split| Source::new(file.into(), Format::Cvat(split), photo_folders::of(file, images));
            let first = splits.first().copied().unwrap_or(Split::Train);
            let has_valid = first == Split::Train && splits.contains(&Split::Valid);
            Ok(Self { train: source(first), valid: has_valid.then(|| source(Split::Valid)) })
        } else {
            Ok(Self { train: Source::of_file(file.into(), images), valid: None })
        }
    }

    pub(super) fn of_tools(
        folder: &Path,
        folders: &[PathBuf],
        files: &[PathBuf],
        images: Option<&Path>,
    ) -> Result<Option<Self>> {
        let alone = |train| Ok(Some(Self { train, valid: None }));
        if let Some(file) = yolo::description_among(files)? {
            return yolo::described(file, images).map(Some);
        }
        if files.iter().any(|file| is_labelme(file)) {
            return alone(labelme(folder, images));
        }
        if let Some(layout) = Self::of_exports(folder, files, images)? {
            return Ok(Some(layout));
        }
        if masks::has_folder_per_photo(folders) {
            return alone(Source::new(folder.into(), Format::FolderPerPhoto, vec![folder.into()]));
        }
        if let Some(layout) = Self::in_splits(folder, folders, images, Self::in_folder)? {
            return Ok(Some(layout));
        }
        match Vec::from_iter(folders.iter().filter(|inner| holds(inner, LEVELS, is_labelme)).take(2))[..] {
            [] => {}
            [inner] => return Self::in_folder(inner, images),
            _ => return alone(labelme(folder, images)),
        }
        if let Some(layout) = yolo::undescribed(folder, folders, images)? {
            return Ok(Some(layout));
        }
        let inside = named(folders, &["annotations"]).map(|inner| children(inner)).transpose()?;
        Self::of_exports(folder, &inside.unwrap_or_default(), images)
    }

    /// The files of CVAT or VIA, among others.
    fn of_exports(folder: &Path, files: &[PathBuf], images: Option<&Path>) -> Result<Option<Self>> {
        let mut exports = files.to_vec();
        exports
            .retain(|file| file.ends_with("annotations.xml") || matches!(Kind::of(file), Some(Kind::Cvat | Kind::Via)));
        (!exports.is_empty()).then(|| Self::among(folder, exports, images)).transpose()
    }
}

fn labelme(folder: &Path, images: Option<&Path>) -> Source {
    let format = Format::Labelme { has_given_photos: images.is_some() };
    Source::new(folder.into(), format, photo_folders::of_folder(folder, images))
}
