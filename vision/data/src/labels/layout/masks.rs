//! Layouts in which the labels are images.

use std::path::{Path, PathBuf};

use super::photo_folders::PHOTO_WORDS;
use super::source::{Format, Layout, Source, Voc};
use crate::labels::folder::{
    Split, children, folders_and_files, has_extension, holds, is_photo, mentions, name_of, named, only,
};
use crate::labels::mask_files::{only_photo, own_folders, suffix_among_photos};
use crate::{Error, Result};

const MASK_WORDS: [&str; 4] = ["mask", "segmentationobject", "instance", "label"];
const SAMPLED_FOLDERS: usize = 16;

/// Itself, or in a folder for a class or a split.
fn holds_png(folder: &Path) -> bool {
    holds(folder, 2, |path| has_extension(path, &["png"]))
}

pub(super) fn holds_lossless(folder: &Path) -> bool {
    holds(folder, 2, |path| has_extension(path, &["png", "tif", "tiff", "bmp"]))
}

pub(super) fn source(masks: &Path, photos: &Path, voc: Option<Voc>) -> Source {
    Source {
        labels: masks.into(),
        format: Format::Masks(voc),
        photo_folders: vec![photos.into()],
        warnings: Vec::new(),
    }
}

/// Among the photos, as Cellpose keeps them, or as TIFF files beside a JSON file that is something else.
pub(super) fn elsewhere(
    folder: &Path,
    folders: &[PathBuf],
    files: &[PathBuf],
    images: Option<&Path>,
) -> Result<Option<Layout>> {
    let names = Vec::from_iter(files.iter().filter(|file| is_photo(file)).map(|file| name_of(file)));
    if images.is_none() && suffix_among_photos(&names).is_some() {
        return Ok(Some(Layout { train: source(folder, folder, None), valid: None }));
    }
    Ok(beside_photos(folders, images, false)?.filter(|layout| holds_lossless(layout.train.path())))
}

/// Whether most of the first folders each hold one photo and a folder of masks.
pub(super) fn has_folder_per_photo(folders: &[PathBuf]) -> bool {
    let first = &folders[..folders.len().min(SAMPLED_FOLDERS)];
    let holds_one = |folder: &&PathBuf| own_folders(folder).is_some_and(|[photos, _]| only_photo(&photos).is_some());
    let is_split = |folder: &PathBuf| Split::named(&name_of(folder)).is_some();
    !first.is_empty() && !first.iter().any(is_split) && first.iter().filter(holds_one).count() * 2 >= first.len()
}

pub(super) fn voc(folder: &Path, folders: &[PathBuf], images: Option<&Path>) -> Result<Option<Layout>> {
    // Older versions of labelme keep arrays under the plain name.
    let masks = |name: &str| {
        [&format!("{name}PNG"), name].into_iter().find_map(|name| named(folders, &[name]).filter(|own| holds_png(own)))
    };
    let Some(classes) = masks("SegmentationClass") else { return Ok(None) };
    let Some(photos) = images.or_else(|| photos_among(folders, None)) else {
        let cause = "it holds Pascal VOC's masks, but no JPEGImages folder; name the photos' folder with --images";
        return Err(Error::Annotations { path: folder.into(), cause: cause.into() });
    };
    let labels = masks("SegmentationObject").unwrap_or(classes);
    let lists = children(&folder.join("ImageSets/Segmentation")).unwrap_or_default();
    let list = |split: Split| only(split.among(&lists)).cloned();
    let source = |list| source(labels, photos, Some(Voc { classes: classes.clone(), list }));
    // CVAT lists the photos of no named subset as `default`, and those of the other splits must not join them.
    let default = || list(Split::Valid).or(list(Split::Test)).and(named(&lists, &["default.txt"]).cloned());
    let train = list(Split::Train).or_else(default);
    let valid = list(Split::Valid).filter(|_| train.is_some());
    Ok(Some(Layout { train: source(train), valid: valid.map(|list| source(Some(list))) }))
}

/// A folder of masks beside one of photos. Both may hold splits, or there may be such a pair for each split.
pub(super) fn beside_photos(folders: &[PathBuf], images: Option<&Path>, needs_png: bool) -> Result<Option<Layout>> {
    let pair = |folders: &[PathBuf], images: Option<&Path>| {
        let masks = mentioning(folders, &MASK_WORDS, None)?;
        let photos = images.or_else(|| photos_among(folders, Some(masks)))?;
        let holds_masks = if needs_png { holds_png(masks) } else { holds(masks, 2, is_photo) };
        holds_masks.then(|| (masks.to_owned(), photos.to_owned()))
    };
    let of_split = |split| {
        let own: Vec<_> = folders.iter().filter(|folder| Split::of(folder) == Some(split)).cloned().collect();
        pair(&own, None).filter(|_| images.is_none()).map(|(masks, photos)| source(&masks, &photos, None))
    };
    if let Some(train) = of_split(Split::Train) {
        return Ok(Some(Layout { train, valid: of_split(Split::Valid) }));
    }
    let Some((masks, photos)) = pair(folders, images) else { return Ok(None) };
    let (inner_masks, inner_photos) = (folders_and_files(&masks)?.0, folders_and_files(&photos)?.0);
    let inside = |split: Split| Some(source(only(split.among(&inner_masks))?, only(split.among(&inner_photos))?, None));
    Ok(Some(match inside(Split::Train) {
        Some(train) => Layout { train, valid: inside(Split::Valid) },
        None => Layout { train: source(&masks, &photos, None), valid: None },
    }))
}

/// The folder that is named for photos, or else the only one that has any.
pub(super) fn photos_among<'a>(folders: &'a [PathBuf], masks: Option<&Path>) -> Option<&'a Path> {
    let is_other = |folder: &&PathBuf| !mentions(folder, &MASK_WORDS) && !mentions(folder, &["segmentation"]);
    let others = || folders.iter().filter(is_other).filter(|folder| holds(folder, 1, is_photo));
    let by_name = named(folders, &["JPEGImages"]).map(PathBuf::as_path).or(mentioning(folders, &PHOTO_WORDS, masks));
    by_name.or_else(|| only(others()).map(PathBuf::as_path))
}

/// `ImageSets` holds Pascal VOC's lists, and no photos.
fn mentioning<'a>(folders: &'a [PathBuf], words: &[&str], except: Option<&Path>) -> Option<&'a Path> {
    let folders =
        || folders.iter().map(PathBuf::as_path).filter(|&own| Some(own) != except && !own.ends_with("ImageSets"));
    words.iter().find_map(|word| folders().find(|folder| mentions(folder, &[word])))
}
