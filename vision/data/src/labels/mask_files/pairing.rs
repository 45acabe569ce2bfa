//! Which mask files belong to which photo.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::naming::{by_stem, photo_of, told_apart};
use super::per_object::{numbered, objects_in};
use crate::labels::Problem;
use crate::labels::folder::{children, files_in, folders_and_files, is_photo, name_of, relative, stem};
use crate::labels::layout::Voc;
use crate::labels::listing::ONLY_CLASS;
use crate::labels::spelling::Spellings;
use crate::{Result, file};

pub(super) struct Paired {
    pub(super) photo: String,
    pub(super) masks: Vec<MaskPath>,
}

pub(super) struct MaskPath {
    /// The index of its folder.
    pub(super) folder: usize,
    pub(super) path: PathBuf,
    /// The file that gives the classes of its objects.
    pub(super) class_mask: Option<PathBuf>,
    /// The class of the object, if the file is one object's.
    pub(super) object_class: Option<String>,
}

/// The folders in `masks`, unless each is one photo's. Then there are none, and [`pair`] finds them.
pub(super) fn class_folders(photos: &Path, masks: &Path) -> Result<Vec<PathBuf>> {
    let folders = if photos == masks { Vec::new() } else { folders_and_files(masks)?.0 };
    if folders.is_empty() {
        return Ok(folders);
    }
    let names = image_names(photos, false)?;
    let stems = by_stem(names.iter().map(|name| stem(name)));
    let is_a_photos = |path: &PathBuf| stems.get(&name_of(path)).or(stems.get(stem(&name_of(path)))).is_some();
    // Classes and photos may both be named by numbers.
    let holds_others = |folder: &PathBuf| {
        image_names(folder, false).unwrap_or_default().iter().any(|name| photo_of(stem(name), &stems).is_none())
    };
    let own = folders.iter().filter(|folder| is_a_photos(folder)).count();
    let are_photos = own * 2 > folders.len() && (own * 2 > names.len() || folders.iter().any(holds_others));
    Ok(if are_photos { Vec::new() } else { folders })
}

/// Pairs files by their stems, and gives the photos that have masks in the order of those.
pub(super) fn pair(
    photos: &Path,
    mask_folders: &[PathBuf],
    voc: Option<&Voc>,
    problems: &mut Vec<Problem>,
) -> Result<Vec<Paired>> {
    let list = voc.and_then(|voc| voc.list.as_deref());
    let wanted: Option<BTreeSet<_>> = list.map(file::read_lines).transpose()?.map(BTreeSet::from_iter);
    let spelled: Option<Spellings<_>> = wanted.as_ref().map(|stems| stems.iter().map(|stem| (stem, stem)).collect());
    // CVAT keeps the folders in which the photos were uploaded.
    let images = |folder: &Path| -> Result<_> {
        let mut names = image_names(folder, voc.is_some())?;
        names.retain(|name| spelled.as_ref().is_none_or(|wanted| wanted.get(stem(name)).is_some()));
        Ok(names)
    };
    let (photo_names, among_photos) = match mask_folders {
        [masks] if masks == photos => {
            let (own, masks) = told_apart(images(photos)?);
            (own, Some(masks))
        }
        _ => (images(photos)?, None),
    };
    let mut names = BTreeMap::new();
    for name in photo_names {
        if let Some(other) = names.insert(stem(&name).to_owned(), name.clone()) {
            let cause = format!("it would have the same masks as {other}");
            problems.push(Problem::refusal(photos.join(name).display(), cause));
        }
    }
    let indices = by_stem(names.keys().map(String::as_str));
    let missing = format!("its photo is missing from {}", photos.display());
    for stem in wanted.iter().flatten().filter(|stem| indices.get(stem).is_none()) {
        problems.push(Problem::warning(stem, missing.clone(), "left out"));
    }
    let classes = voc.map(|voc| &voc.classes).filter(|&classes| !mask_folders.contains(classes));
    let class_names = classes.map(|folder| images(folder)).transpose()?.unwrap_or_default();
    let class_names: Spellings<_> = class_names.iter().map(|name| (stem(name), name)).collect();
    let mut paired: Vec<_> = names.into_values().map(|photo| Paired { photo, masks: Vec::new() }).collect();
    for (folder, masks) in mask_folders.iter().enumerate() {
        let names = among_photos.clone().map_or_else(|| images(masks), Ok)?;
        let count = |test: &dyn Fn(&str) -> bool| names.iter().filter(|name| test(stem(name))).count();
        let whole = count(&|own| photo_of(own, &indices).is_some());
        let are_numbered =
            voc.is_none() && whole < names.len() && count(&|own| numbered(own, &indices).is_some()) > whole;
        let folder_class = if folder + 1 == mask_folders.len() { ONLY_CLASS.into() } else { name_of(masks) };
        for name in &names {
            let (path, own) = (masks.join(name), stem(name));
            let class_mask = classes.zip(class_names.get(own)).map(|(folder, name)| folder.join(name));
            let found = match are_numbered {
                true => {
                    numbered(own, &indices).map(|(photo, class)| (photo, Some(class.unwrap_or(&folder_class).into())))
                }
                false => photo_of(own, &indices).map(|photo| (photo, None)),
            };
            match (found, classes.filter(|_| class_mask.is_none())) {
                (Some((photo, object_class)), None) => {
                    paired[photo].masks.push(MaskPath { folder, path, class_mask, object_class });
                }
                (Some(_), Some(classes)) => {
                    let cause = format!("its mask of classes is missing from {}", classes.display());
                    problems.push(Problem::refusal(path.display(), cause));
                }
                (None, _) => problems.push(Problem::refusal(path.display(), missing.clone())),
            }
        }
    }
    if let ([masks], None, None) = (mask_folders, voc, among_photos) {
        for folder in folders_and_files(masks)?.0 {
            match indices.get(&name_of(&folder)).or(indices.get(stem(&name_of(&folder)))) {
                Some(&photo) => paired[photo].masks.extend(objects_in(&folder)?),
                None => problems.push(Problem::refusal(folder.display(), missing.clone())),
            }
        }
    }
    let unlabelled = paired.extract_if(.., |photo| photo.masks.is_empty());
    problems.extend(unlabelled.map(|one| Problem::warning(one.photo, "it has no mask file", "left out")));
    Ok(paired)
}

/// The paths from `folder` of the images in it, and in the folders below if those count.
fn image_names(folder: &Path, with_inner: bool) -> Result<Vec<String>> {
    let paths = if with_inner { files_in(folder, is_photo)? } else { children(folder)? };
    Ok(paths.iter().filter(|path| is_photo(path)).map(|path| relative(folder, path)).collect())
}
