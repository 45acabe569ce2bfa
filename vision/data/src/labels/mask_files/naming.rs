//! What an image's name says of the photo that it belongs to.

use std::collections::BTreeSet;
use std::path::Path;

use crate::labels::folder::{name_of, stem};
use crate::labels::spelling::Spellings;

/// Where a photo has several, the first is its labels. `_cp_masks` are Cellpose's predictions.
pub(super) const MASK_SUFFIXES: [&str; 9] =
    ["", "_masks", "_mask", "-mask", "_label", "_labels", "_instances", "_seg", "_cp_masks"];
/// A photo's stem may have one that its masks lack.
const PHOTO_SUFFIXES: [&str; 2] = ["_img", "_image"];
/// What else Cellpose leaves beside a photo.
const DERIVED_WORDS: [&str; 5] = ["_flows", "_cellprob", "_cp_output", "_outlines", "_dP"];

/// Whether it is named as Cellpose names a mask, which always holds ids.
pub(super) fn has_ids_suffix(path: &Path) -> bool {
    without_suffix(stem(&name_of(path)), "_masks").is_some()
}

/// The end of the stems of the masks among these images, if some are the masks of others.
pub(in crate::labels) fn suffix_among_photos(names: &[String]) -> Option<&'static str> {
    let photos = by_stem(names.iter().map(|name| stem(name)));
    let ends_a_mask = |suffix: &&str| {
        names.iter().filter_map(|name| without_suffix(stem(name), suffix)).any(|own| photos.get(own).is_some())
    };
    MASK_SUFFIXES[1..].iter().copied().find(ends_a_mask)
}

/// The place of each stem, which is also found without a photo's suffix.
pub(super) fn by_stem<'a>(stems: impl Iterator<Item = &'a str> + Clone) -> Spellings<usize> {
    let whole: BTreeSet<_> = stems.clone().collect();
    let short =
        |stem| PHOTO_SUFFIXES.iter().find_map(|end| without_suffix(stem, end)).filter(|own| !whole.contains(own));
    stems.zip(0..).flat_map(|(stem, at)| [stem].into_iter().chain(short(stem)).map(move |own| (own, at))).collect()
}

/// The photos and the masks of a folder that holds both.
pub(super) fn told_apart(names: Vec<String>) -> (Vec<String>, Vec<String>) {
    let suffix = suffix_among_photos(&names);
    let own_suffix = |name: &str| {
        let suffixes = MASK_SUFFIXES[1..].iter().copied().filter(|end| without_suffix(stem(name), end).is_some());
        suffixes.max_by_key(|end| end.len())
    };
    let stems = by_stem(names.iter().map(|name| stem(name)));
    let is_derived = |name: &&String| {
        DERIVED_WORDS.iter().any(|word| name.rsplit_once(word).is_some_and(|(own, _)| stems.get(own).is_some()))
    };
    let (photos, mut masks): (Vec<_>, Vec<_>) =
        names.iter().filter(|name| !is_derived(name)).cloned().partition(|name| own_suffix(name).is_none());
    masks.retain(|name| own_suffix(name) == suffix);
    (photos, masks)
}

pub(super) fn photo_of(mask_stem: &str, photos: &Spellings<usize>) -> Option<usize> {
    MASK_SUFFIXES.iter().find_map(|suffix| photos.get(without_suffix(mask_stem, suffix)?)).copied()
}

pub(super) fn without_suffix<'a>(stem: &'a str, suffix: &str) -> Option<&'a str> {
    let (rest, end) = stem.split_at_checked(stem.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(rest)
}
