//! Sets with a mask file for each object.

use std::path::{Path, PathBuf};

use super::naming::{MASK_SUFFIXES, without_suffix};
use super::pairing::{MaskPath, Paired};
use crate::Result;
use crate::labels::Problem;
use crate::labels::folder::{children, files_in, is_photo, name_of, named, only, relative};
use crate::labels::listing::ONLY_CLASS;
use crate::labels::spelling::Spellings;

const SEPARATORS: [char; 4] = ['_', '-', '.', ' '];
const PLAIN_WORDS: [&str; 4] = ["obj", "inst", "instance", "id"];

/// The folders of a photo and of its masks, in a folder that is the photo's own.
pub(in crate::labels) fn own_folders(folder: &Path) -> Option<[PathBuf; 2]> {
    let inner = children(folder).ok()?;
    let photos = named(&inner, &["images", "image"]).map_or(folder, PathBuf::as_path);
    Some([photos.into(), named(&inner, &["masks", "mask"])?.clone()])
}

pub(in crate::labels) fn only_photo(folder: &Path) -> Option<PathBuf> {
    only(children(folder).ok()?.into_iter().filter(|path| is_photo(path)))
}

/// `ID/images/ID.png` beside `ID/masks/*.png`, as the 2018 Data Science Bowl has them.
pub(super) fn in_own_folders(root: &Path, problems: &mut Vec<Problem>) -> Result<Vec<Paired>> {
    let mut paired = Vec::new();
    for folder in children(root)?.into_iter().filter(|path| path.is_dir()) {
        let Some([photos, masks]) = own_folders(&folder) else {
            problems.push(Problem::warning(folder.display(), "it has no folder of masks", "left out"));
            continue;
        };
        match only_photo(&photos) {
            Some(photo) => paired.push(Paired { photo: relative(root, &photo), masks: objects_in(&masks)? }),
            None => problems.push(Problem::refusal(photos.display(), "it must hold one photo, as the others do")),
        }
    }
    Ok(paired)
}

/// The masks in a folder that is one photo's. Each folder inside it is a class.
pub(super) fn objects_in(masks: &Path) -> Result<Vec<MaskPath>> {
    let object = |path: PathBuf| {
        let class = path.parent().filter(|folder| *folder != masks).map_or_else(|| ONLY_CLASS.into(), name_of);
        MaskPath { folder: 0, path, class_mask: None, object_class: Some(class) }
    };
    Ok(files_in(masks, is_photo)?.into_iter().map(object).collect())
}

/// The photo that a stem such as `a_1`, `a_mask_1` or `a_bolt_1` means, and the class if it has one.
pub(super) fn numbered<'a>(stem: &'a str, photos: &Spellings<usize>) -> Option<(usize, Option<&'a str>)> {
    let stem = MASK_SUFFIXES[1..].iter().find_map(|suffix| without_suffix(stem, suffix)).unwrap_or(stem);
    let named = Some(stem.trim_end_matches(|c: char| c.is_ascii_digit())).filter(|rest| rest.len() < stem.len())?;
    let mut cuts = named.rmatch_indices(SEPARATORS).map(|(at, _)| (&named[..at], named[at..].trim_matches(SEPARATORS)));
    let (photo, word) = cuts.find_map(|(own, word)| Some((*photos.get(own)?, word)))?;
    let mut plain = MASK_SUFFIXES.iter().map(|suffix| suffix.trim_matches(SEPARATORS)).chain(PLAIN_WORDS);
    Some((photo, Some(word).filter(|word| !plain.any(|plain| word.eq_ignore_ascii_case(plain)))))
}
