//! Which mask files belong to which photo.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::coco::Problem;
use crate::coco::folder::{children, is_photo, name_of};
use crate::coco::layout::Voc;
use crate::coco::spelling::Spellings;
use crate::{Result, file};

const MASK_SUFFIXES: [&str; 8] = ["", "_mask", "_masks", "-mask", "_label", "_labels", "_instances", "_seg"];
/// Also ends a walk through links that lead in a circle.
const MAX_LEVELS: usize = 8;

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
    let levels = if voc.is_some() { MAX_LEVELS } else { 0 };
    let images = |folder: &Path| -> Result<_> {
        let mut names = image_names(folder, levels)?;
        names.retain(|name| spelled.as_ref().is_none_or(|wanted| wanted.get(stem(name)).is_some()));
        Ok(names)
    };
    let mut by_stem = BTreeMap::new();
    for name in images(photos)? {
        if let Some(other) = by_stem.insert(stem(&name).to_owned(), name.clone()) {
            let cause = format!("it would have the same masks as {other}");
            problems.push(Problem::refusal(photos.join(name).display(), cause));
        }
    }
    let indices: Spellings<_> = by_stem.keys().zip(0_usize..).collect();
    let missing = format!("its photo is missing from {}", photos.display());
    for stem in wanted.iter().flatten().filter(|stem| indices.get(stem).is_none()) {
        problems.push(Problem::warning(stem, missing.clone(), "left out"));
    }
    let classes = voc.map(|voc| &voc.classes).filter(|&classes| !mask_folders.contains(classes));
    let class_names = classes.map(|folder| images(folder)).transpose()?.unwrap_or_default();
    let class_names: Spellings<_> = class_names.iter().map(|name| (stem(name), name)).collect();
    let mut paired: Vec<_> = by_stem.into_values().map(|photo| Paired { photo, masks: Vec::new() }).collect();
    for (folder, masks) in mask_folders.iter().enumerate() {
        for name in images(masks)? {
            let (path, own) = (masks.join(&name), stem(&name));
            let class_mask = classes.zip(class_names.get(own)).map(|(folder, name)| folder.join(name));
            let mut stems = MASK_SUFFIXES.iter().filter_map(|suffix| without_suffix(own, suffix));
            match (stems.find_map(|stem| indices.get(stem)), classes.filter(|_| class_mask.is_none())) {
                (Some(&photo), None) => paired[photo].masks.push(MaskPath { folder, path, class_mask }),
                (Some(_), Some(classes)) => {
                    let cause = format!("its mask of classes is missing from {}", classes.display());
                    problems.push(Problem::refusal(path.display(), cause));
                }
                (None, _) => problems.push(Problem::refusal(path.display(), missing.clone())),
            }
        }
    }
    let unlabelled = paired.extract_if(.., |photo| photo.masks.is_empty());
    problems.extend(unlabelled.map(|one| Problem::warning(one.photo, "it has no mask file", "left out")));
    Ok(paired)
}

/// The paths from `folder` of the images in it, and in so many levels of folders below.
fn image_names(folder: &Path, levels: usize) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for path in children(folder)? {
        if is_photo(&path) {
            names.push(name_of(&path));
        } else if levels > 0 && path.is_dir() {
            names.extend(image_names(&path, levels - 1)?.iter().map(|name| format!("{}/{name}", name_of(&path))));
        }
    }
    Ok(names)
}

fn stem(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

fn without_suffix<'a>(stem: &'a str, suffix: &str) -> Option<&'a str> {
    let (rest, end) = stem.split_at_checked(stem.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(rest)
}
