//! What the values in a folder of masks stand for. One file seldom tells, so the folder is judged as a whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::file::MaskFile;
use super::pieces::Piece;
use super::shade::Shade;

/// An object that something cuts through is seldom in more pieces than this.
const MOST_PIECES: usize = 4;
/// More values than this, with each in one piece, are taken for ids.
const FEW_VALUES: usize = 32;
const MOST_FILLING_CLASSES: usize = 3;

fn shades(files: &[&MaskFile]) -> BTreeSet<Shade> {
    files.iter().flat_map(|file| file.shades.values()).map(|shade| shade.canonical()).collect()
}

/// Whether every file has one value at most, and that the same. Scripts write it as 1 or as white.
pub(super) fn are_two_valued(files: &[&MaskFile]) -> bool {
    let shades = shades(files);
    files.iter().all(|file| file.shades.len() <= 1)
        && (shades.len() <= 1 || shades.iter().all(|&shade| shade == Shade::Number(1) || shade.is_white()))
}

/// Whether white is one id among others. If not, a black and white file among masks of ids is two-valued.
pub(super) fn white_is_an_id(files: &[&MaskFile]) -> bool {
    files.iter().any(|file| file.shades.len() > 1 && file.shades.values().any(|shade| shade.is_white()))
}

/// A sign that the values are classes and not ids, with a file that shows it.
pub(super) fn sign_of_classes<'a>(files: &[&'a MaskFile]) -> Option<(&'a MaskFile, String)> {
    let files: Vec<_> = files.iter().copied().filter(|file| !file.shades.is_empty()).collect();
    scattered(&files).or_else(|| recurring(&files)).or_else(|| without_background(&files))
}

/// An object's pieces lie close together, and a class's all over the photo.
fn scattered<'a>(files: &[&'a MaskFile]) -> Option<(&'a MaskFile, String)> {
    let white_is_an_id = white_is_an_id(files);
    let mut values = Vec::new();
    for &file in files {
        let judged = file.pieces.by_value().into_iter();
        let judged = judged.filter(|(value, _)| white_is_an_id || !file.shades[value].is_white());
        values.extend(judged.map(|(value, pieces)| (file, file.shades[&value], places(pieces))));
    }
    let scattered = values.iter().filter(|(.., places)| *places > 1).count();
    let strays: usize = values.iter().map(|(.., places)| places.min(&MOST_PIECES) - 1).sum();
    // A large set shows it by a smaller share.
    let is_usual = (scattered >= 2 && strays * 2 > values.len()) || (scattered >= 6 && strays * 4 > values.len());
    let &(file, shade, places) = values.iter().rev().max_by_key(|(.., places)| places).filter(|_| is_usual)?;
    Some((file, format!("its value {shade} lies in {places} separate places")))
}

/// In how many places the pieces of one value lie, leaving crumbs aside.
fn places(mut pieces: Vec<&Piece>) -> usize {
    pieces.sort_by_key(|piece| Reverse(piece.pixels));
    let largest = pieces[0].pixels;
    pieces.retain(|piece| piece.pixels * 20 >= largest);
    if pieces.len() > MOST_PIECES {
        return pieces.len();
    }
    let is_near = |one: &Piece, other: &Piece| {
        let gap = |axis: usize| {
            one.bbox[axis].max(other.bbox[axis]).saturating_sub(one.bbox[axis + 2].min(other.bbox[axis + 2]))
        };
        usize::from(gap(0).max(gap(1))) * 2 <= largest.isqrt()
    };
    let links = (0..pieces.len()).map(|at| pieces[..at].iter().filter(|other| is_near(pieces[at], other)).count());
    pieces.len().saturating_sub(links.sum()).max(1)
}

/// Ids are dealt out in order, so files with as many objects have the same ones. Classes come in any selection.
fn recurring<'a>(files: &[&'a MaskFile]) -> Option<(&'a MaskFile, String)> {
    let (distinct, uses) = (shades(files).len(), files.iter().map(|file| file.shades.len()).sum::<usize>());
    // Among many ids, some are likely to have been deleted or covered.
    if distinct > FEW_VALUES || uses < distinct * 3 || uses > files.len() * 4 {
        return None;
    }
    let mut by_count = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for &file in files {
        by_count.entry(file.shades.len()).or_default().entry(shades(&[file])).or_default().push(file);
    }
    let mut unusual = Vec::new();
    for selections in by_count.into_values() {
        let mut selections = Vec::from_iter(selections.into_values());
        selections.sort_by_key(|files| Reverse(files.len()));
        unusual.extend(selections.into_iter().skip(1).flatten());
    }
    let sign = format!("it has its own selection of the {distinct} values that recur in the set");
    (unusual.len() * 4 >= files.len()).then_some((*unusual.first()?, sign))
}

fn without_background<'a>(files: &[&'a MaskFile]) -> Option<(&'a MaskFile, String)> {
    let filled: Vec<_> = files.iter().filter(|file| !file.pieces.has_background()).collect();
    // Ids fill a photo too, in a tissue or among grains, but they are many.
    let is_usual = filled.len() * 2 > files.len() && shades(files).len() <= MOST_FILLING_CLASSES;
    is_usual.then(|| (*filled[0], "none of its pixels is background".into()))
}
