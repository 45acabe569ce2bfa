//! What the values in a folder of masks stand for. One file seldom tells, so the folder is judged as a whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::file::MaskFile;
use super::pieces::Piece;
use super::pixel_value::PixelValue;

/// An object that something cuts through is seldom in more pieces than this.
const MAX_PIECES: usize = 4;
/// More values than this, with each in one piece, are taken for ids.
const FEW_VALUES: usize = 32;
const MAX_FILLING_CLASSES: usize = 3;
/// In a mask of more pieces, the search for what covers an object would grow with their square.
const MAX_COVERS: usize = 256;

/// A file, and what it shows.
pub(super) type Evidence<'a> = (&'a MaskFile, String);

fn pixel_values(files: &[&MaskFile]) -> BTreeSet<PixelValue> {
    files.iter().flat_map(|file| file.pixel_values.values()).map(|pixel_value| pixel_value.canonical()).collect()
}

/// Whether every file has one value at most, and that the same. Scripts write it as 1 or as white.
pub(super) fn are_two_valued(files: &[&MaskFile]) -> bool {
    let pixel_values = pixel_values(files);
    files.iter().all(|file| file.pixel_values.len() <= 1)
        && (pixel_values.len() <= 1
            || pixel_values.iter().all(|&pixel_value| pixel_value == PixelValue::Number(1) || pixel_value.is_white()))
}

/// Whether white is one id among others. If not, a black and white file among masks of ids is two-valued.
pub(super) fn white_is_an_id(files: &[&MaskFile]) -> bool {
    files
        .iter()
        .any(|file| file.pixel_values.len() > 1 && file.pixel_values.values().any(|pixel_value| pixel_value.is_white()))
}

/// A sign that the values are classes and not ids, with a file that shows it.
pub(super) fn sign_of_classes<'a>(files: &[&'a MaskFile]) -> Option<Evidence<'a>> {
    let files = with_objects(files);
    scattered(&files).or_else(|| recurring(&files)).or_else(|| without_background(&files))
}

/// What classes would explain as well as ids do, where the masks show too little to tell.
pub(super) fn hint_of_classes<'a>(files: &[&'a MaskFile]) -> Option<Evidence<'a>> {
    let files = with_objects(files);
    let values = spreads(&files);
    let apart = values.iter().filter(|value| value.places > 1).count();
    // Among many whole objects, a few that lie apart are just cut through.
    let spread = values.iter().find(|value| value.places > 1 && apart * 10 >= values.len()).map(Spread::evidence);
    spread.or_else(|| {
        let skipping = skipping(&files);
        let file = *skipping.first().filter(|_| skipping.len() * 4 >= files.len())?;
        Some((file, "it skips a value that other masks have".into()))
    })
}

/// A file that shows that the one value of two-valued masks lies all round, as a background does.
pub(super) fn hint_of_inversion<'a>(files: &[&'a MaskFile]) -> Option<&'a MaskFile> {
    let files = with_objects(files);
    let is_inverted = |file: &&MaskFile| {
        let [width, height] = file.pieces.size;
        let fills = |piece: &Piece| piece.bbox.map(usize::from) == [0, 0, width, height];
        file.pieces.all().iter().any(|piece| fills(piece) && piece.pixels * 2 > width * height)
    };
    let inverted: Vec<_> = files.iter().copied().filter(is_inverted).collect();
    inverted.first().copied().filter(|_| inverted.len() * 2 > files.len())
}

fn with_objects<'a>(files: &[&'a MaskFile]) -> Vec<&'a MaskFile> {
    files.iter().copied().filter(|file| !file.pixel_values.is_empty()).collect()
}

/// How one value lies in one file.
struct Spread<'a> {
    file: &'a MaskFile,
    pixel_value: PixelValue,
    /// Without crumbs.
    pieces: usize,
    places: usize,
}

impl<'a> Spread<'a> {
    fn evidence(&self) -> Evidence<'a> {
        (self.file, format!("its value {} lies in {} separate pieces", self.pixel_value, self.pieces))
    }
}

fn spreads<'a>(files: &[&'a MaskFile]) -> Vec<Spread<'a>> {
    // Among masks of ids, one that is black and white is two-valued.
    let judges_white = white_is_an_id(files) || files.iter().all(|file| file.pixel_values.len() == 1);
    let mut spreads = Vec::new();
    for &file in files {
        for (value, mut pieces) in file.pieces.by_value() {
            let pixel_value = file.pixel_values[&value];
            if judges_white || !pixel_value.is_white() {
                pieces.sort_by_key(|piece| Reverse(piece.pixels));
                let largest = pieces[0].pixels;
                pieces.retain(|piece| piece.pixels * 20 >= largest);
                spreads.push(Spread {
                    file,
                    pixel_value,
                    pieces: pieces.len(),
                    places: places(&pieces, file.pieces.all()),
                });
            }
        }
    }
    spreads
}

/// In how many places the pieces of one value lie. The largest comes first.
fn places(pieces: &[&Piece], all: &[Piece]) -> usize {
    if pieces.len() > MAX_PIECES {
        return pieces.len();
    }
    let covers = if all.len() <= MAX_COVERS { all } else { &[] };
    let are_linked = |one: &Piece, other: &Piece| {
        let cuts = |cover: &Piece, own: &Piece| cover.value != own.value && cover.gap(own) == 0 && !cover.spans(own);
        one.gap(other) * 2 <= pieces[0].pixels.isqrt()
            || covers.iter().any(|cover| cuts(cover, one) && cuts(cover, other))
    };
    let mut places = Vec::<Vec<&Piece>>::new();
    for &piece in pieces {
        let linked = places.extract_if(.., |place| place.iter().any(|other| are_linked(piece, other)));
        let joined = linked.flatten().chain([piece]).collect();
        places.push(joined);
    }
    places.len()
}

/// An object's pieces lie close together or beside what covers it, and a class's all over the photo.
fn scattered<'a>(files: &[&'a MaskFile]) -> Option<Evidence<'a>> {
    let values = spreads(files);
    let count = |test: fn(&Spread) -> bool| values.iter().filter(|value| test(value)).count();
    let (all, apart) = (values.len(), count(|value| value.places > 1));
    let strays: usize = values.iter().map(|value| value.places.min(MAX_PIECES) - 1).sum();
    let counts_up =
        |file: &&MaskFile| pixel_values(&[file]).into_iter().zip(1..).all(|(own, at)| own == PixelValue::Number(at));
    // A smaller share shows it in a large set, and where the values do not look like ids either.
    let is_usual = (apart >= 2 && strays * 2 > all)
        || (apart >= 6 && strays * 4 > all)
        || (apart >= 2 && strays * 2 >= all && do_recur(files) && !files.iter().all(counts_up))
        || (apart >= 1 && strays * 4 > all && skipping(files).len() * 4 > files.len())
        || (all >= 4 && count(|value| value.pieces > 2) * 4 > all * 3);
    values.iter().rev().max_by_key(|value| (value.places, value.pieces)).filter(|_| is_usual).map(Spread::evidence)
}

/// Whether a few values come again and again.
fn do_recur(files: &[&MaskFile]) -> bool {
    let (distinct, uses) = (pixel_values(files).len(), files.iter().map(|file| file.pixel_values.len()).sum::<usize>());
    distinct <= FEW_VALUES && uses * 2 >= distinct * 3
}

/// The files whose recurring values are not those that would be dealt out first.
fn skipping<'a>(files: &[&'a MaskFile]) -> Vec<&'a MaskFile> {
    if !do_recur(files) {
        return Vec::new();
    }
    let own: Vec<_> = files.iter().map(|file| pixel_values(&[file])).collect();
    let mut order = Vec::from_iter(pixel_values(files));
    // Only small numbers show their order. Of other ids, the first is in the most files.
    if order.iter().any(|&pixel_value| pixel_value > PixelValue::Number(FEW_VALUES as u64)) {
        order.sort_by_cached_key(|pixel_value| Reverse(own.iter().filter(|own| own.contains(pixel_value)).count()));
    }
    let skips = |own: &BTreeSet<PixelValue>| order[..own.len()].iter().any(|pixel_value| !own.contains(pixel_value));
    files.iter().zip(&own).filter(|(_, own)| skips(own)).map(|(&file, _)| file).collect()
}

/// Ids are dealt out in order, so files with as many objects have the same ones. Classes come in any selection.
fn recurring<'a>(files: &[&'a MaskFile]) -> Option<Evidence<'a>> {
    let (distinct, uses) = (pixel_values(files).len(), files.iter().map(|file| file.pixel_values.len()).sum::<usize>());
    // Among many ids, some are likely to have been deleted or covered.
    if distinct > FEW_VALUES || uses < distinct * 3 || uses > files.len() * 4 {
        return None;
    }
    let mut by_count = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for &file in files {
        by_count.entry(file.pixel_values.len()).or_default().entry(pixel_values(&[file])).or_default().push(file);
    }
    let mut unusual = Vec::new();
    for selections in by_count.into_values() {
        let mut selections = Vec::from_iter(selections.into_values());
        selections.sort_by_key(|files| Reverse(files.len()));
        unusual.extend(selections.into_iter().skip(1).flatten());
    }
    let evidence = format!("it has its own selection of the {distinct} values that recur in the set");
    (unusual.len() > 1 && unusual.len() * 4 >= files.len()).then_some((*unusual.first()?, evidence))
}

fn without_background<'a>(files: &[&'a MaskFile]) -> Option<Evidence<'a>> {
    let filled: Vec<_> = files.iter().filter(|file| !file.pieces.has_background()).collect();
    // Ids fill a photo too, in a tissue or among grains, but they are many.
    let is_usual = filled.len() * 2 > files.len() && pixel_values(files).len() <= MAX_FILLING_CLASSES;
    is_usual.then(|| (*filled[0], "none of its pixels is background".into()))
}
