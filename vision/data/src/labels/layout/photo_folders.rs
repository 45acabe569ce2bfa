//! Where the photos of a file or a folder of labels may be.

use std::path::{Path, PathBuf};

use crate::labels::folder::{Split, children, has_extension, holds, is_photo, mentions, name_of, only, or_current};

pub(super) const PHOTO_WORDS: [&str; 3] = ["image", "photo", "img"];
/// The images in such a folder often have the photos' names and sizes.
const DERIVED_WORDS: [&str; 4] = ["mask", "visual", "overlay", "depth"];
/// Such a folder may hold masks, or the photos that were labelled.
const LABEL_WORDS: [&str; 4] = ["label", "segmentation", "instance", "annotat"];

/// The likeliest come first. With `images`, they all lie in that.
pub(super) fn of(file: &Path, images: Option<&Path>) -> Vec<PathBuf> {
    let beside = file.parent().unwrap_or(Path::new(""));
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let split = stem.strip_prefix("instances_").unwrap_or(&stem);
    let mut folders = Vec::new();
    if let Some(images) = images {
        folders.extend([images.join(split), images.join(name_of(beside)), images.into()]);
    } else {
        folders.extend([beside.join(split), beside.join("images").join(split), beside.into(), beside.join("images")]);
        // COCO and CVAT keep `annotations/instances_SPLIT.json` apart from the photos.
        let is_apart = split != stem || name_of(beside).eq_ignore_ascii_case("annotations");
        let root = is_apart.then(|| beside.join(".."));
        if let Some(root) = &root {
            folders.extend([root.join(split), root.join("images").join(split), root.join("images"), root.clone()]);
        }
        let own_split = Split::of(file).or(Split::of(beside));
        for home in [beside].into_iter().chain(root.as_deref()) {
            let found = only_folder_of_photos(home, own_split);
            let inner = found.as_ref().and_then(|outer| only_folder_of_photos(outer, own_split));
            folders.extend(found.into_iter().chain(inner.filter(|inner| Split::of(inner).is_some())));
        }
    }
    folders
}

/// For a folder with a file for each photo. Other folders count only if it has no photos itself.
pub(super) fn of_folder(labels: &Path, images: Option<&Path>) -> Vec<PathBuf> {
    if let Some(images) = images {
        return vec![images.join(name_of(labels)), images.into()];
    }
    let (mut folders, split) = (vec![labels.to_owned()], Split::of(labels));
    if !holds(labels, 0, is_photo) {
        let within = |home: &str| only_folder_of_photos(&labels.join(home), split);
        let near = within(".").or_else(|| within(".."));
        // `labels/NAME` mirrors `images/NAME`, and splits may share one folder.
        let outer = near.clone().or_else(|| within("../.."));
        folders.extend(outer.iter().map(|outer| outer.join(name_of(labels))));
        folders.extend(near.or(outer.filter(|_| split.is_some())));
        folders.push(labels.join(".."));
    }
    folders
}

/// Of several, it takes the only one that is named for the split or for photos, or else `data`.
fn only_folder_of_photos(home: &Path, split: Option<Split>) -> Option<PathBuf> {
    let mut folders = children(or_current(home)).ok()?;
    folders.retain(|folder| {
        let is_of_another_split = split.is_some() && Split::of(folder).is_some_and(|own| Some(own) != split);
        !is_photo(folder) && !is_of_another_split && !mentions(folder, &DERIVED_WORDS) && holds(folder, 1, is_photo)
    });
    let is_plain = |folder: &PathBuf| !mentions(folder, &LABEL_WORDS);
    match folders.iter().any(is_plain) {
        true => folders.retain(is_plain),
        false => folders.retain(|folder| holds(folder, 1, |path| has_extension(path, &["jpg", "jpeg"]))),
    }
    let such = |test: &dyn Fn(&Path) -> bool| only(folders.iter().filter(|folder| test(folder)));
    let found = such(&|_| true)
        .or_else(|| such(&|folder| split.is_some() && Split::of(folder) == split))
        .or_else(|| such(&|folder| name_of(folder).eq_ignore_ascii_case("data")))
        .or_else(|| such(&|folder| mentions(folder, &PHOTO_WORDS)))?;
    Some(home.join(found.file_name()?))
}
