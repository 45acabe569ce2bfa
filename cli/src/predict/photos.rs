//! The photos that `predict` was pointed at.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use ebbtide::{Error, Result};

use super::{InputPhoto, folder::PredictionFolder};
use crate::run_folder::RunFolder;

const EXTENSIONS: [&str; 8] = ["jpg", "jpeg", "jfif", "png", "tif", "tiff", "bmp", "webp"];

/// Files are taken as they are. Folders are searched in the order of their names, less what is hidden and the
/// pictures that `predict` or `train` has drawn.
pub fn list(arguments: &[PathBuf]) -> Result<Vec<InputPhoto>> {
    let mut photos = Vec::<InputPhoto>::new();
    for argument in arguments {
        let (mut paths, mut base) = (Vec::new(), argument.as_path());
        if argument.is_dir() {
            search(argument, &mut paths).map_err(|cause| Error::file(argument, cause))?;
        } else {
            base = argument.parent().unwrap_or(Path::new(""));
            paths.push(argument.clone());
        }
        let name = |path: &Path| path.strip_prefix(base).unwrap_or(path).to_string_lossy().into_owned();
        photos.extend(paths.into_iter().map(|path| InputPhoto { name: name(&path), path }));
    }
    // Results are matched to photos by name, so photos that would share one go by their whole paths.
    let mut counts = HashMap::<_, usize>::new();
    photos.iter().for_each(|photo| *counts.entry(photo.name.clone()).or_default() += 1);
    for photo in photos.iter_mut().filter(|photo| counts[&photo.name] > 1) {
        photo.name = photo.path.to_string_lossy().into_owned();
    }
    if photos.is_empty() {
        return Err(Error::file(&arguments[0], "there is no JPEG, PNG, TIFF, BMP or WebP photo in this folder"));
    }
    if let [only] = &photos[..] {
        fs::metadata(&only.path).map_err(|cause| Error::file(&only.path, cause))?;
    }
    Ok(photos)
}

fn search(folder: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut drawn = PredictionFolder::pictures_in(folder);
    drawn.extend(RunFolder::pictures_in(folder));
    for entry in entries {
        let path = entry.path();
        // A link to a folder is not followed: it could lead round in a circle.
        if !entry.file_type()?.is_dir() {
            let extension = path.extension().unwrap_or_default();
            found.extend(EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)).then_some(path));
        } else if !drawn.contains(&path) && search(&path, found).is_err() {
            // It fails again when it is opened as a photo, and is reported with those.
            found.push(path);
        }
    }
    Ok(())
}
