//! Masks that were anti-aliased, resized or saved as JPEG. One of two values can be restored, and one of more cannot.

use std::collections::BTreeMap;

use super::image::MaskImage;
use super::pieces::{Piece, Pieces};
use super::pixel_value::{BLACK, Colour};

/// Dimmer objects would be lost in a JPEG's noise, and small numbers are more likely ids.
const DIMMEST: u8 = 32;
/// So many values that lie in specks are not ids.
const MANY_VALUES: usize = 16;
const MANY_SPECKS: usize = 8;
/// A smoothed edge is thinner than a square of this many pixels a side.
const PATCH: usize = 5;

pub(super) enum Edges {
    Sharp,
    /// They lie between black and this colour.
    Smoothed(Colour),
    Lost,
}

pub(super) fn of_png(image: &MaskImage, pieces: &Pieces) -> Edges {
    let values = pieces.by_value();
    let sum = |pieces: &[&Piece], part: fn(&Piece) -> usize| pieces.iter().map(|piece| part(piece)).sum::<usize>();
    let count = |test: &dyn Fn(&[&Piece]) -> bool| values.values().filter(|pieces| test(pieces)).count();
    let lines = count(&|pieces| sum(pieces, |piece| piece.squares) * 4 < sum(pieces, |piece| piece.pixels));
    let specks = count(&|pieces| sum(pieces, |piece| piece.pixels) * 2 < sum(pieces, |piece| piece.runs) * 3);
    let is_noisy = values.values().map(Vec::len).sum::<usize>() >= values.len() + MANY_SPECKS;
    if values.len() > 1
        && lines * 4 > (values.len() - 1) * 3
        && let Some((colour, has_blends)) = only_colour(image)
        && (has_blends || is_noisy)
    {
        return Edges::Smoothed(colour);
    }
    // Steps of a single value may be a class for the objects' outlines.
    let (steps, runs) = pieces.steps();
    let has_ramps = steps.len() >= MANY_SPECKS && steps.len() * 4 > runs && steps.iter().any(|&step| step != steps[0]);
    if has_ramps || (values.len() >= MANY_VALUES && specks * 4 > values.len() * 3) { Edges::Lost } else { Edges::Sharp }
}

pub(super) fn of_jpeg(image: &MaskImage) -> Edges {
    if places(image.size).all(|[x, y]| image.value(x, y) == 0) {
        return Edges::Sharp;
    }
    only_colour(image).map_or(Edges::Lost, |(colour, _)| Edges::Smoothed(colour))
}

/// Whether a pixel is nearer to the objects' colour than to black.
pub(super) fn is_inside(pixel: Colour, colour: Colour) -> bool {
    let dot = |other: Colour| (0..3).map(|band| u32::from(other[band]) * u32::from(colour[band])).sum::<u32>();
    dot(pixel) * 2 > dot(colour)
}

/// The objects' colour, if all that is far from it and from black lies along edges, and whether there is any such.
fn only_colour(image: &MaskImage) -> Option<(Colour, bool)> {
    let at = |[x, y]: [usize; 2]| image.colour(image.value(x, y));
    let mut counts = BTreeMap::<Colour, usize>::new();
    places(image.size).map(at).filter(|&pixel| pixel != BLACK).for_each(|pixel| *counts.entry(pixel).or_default() += 1);
    let brightest = counts.keys().map(|&pixel| distance(pixel, BLACK)).max().filter(|&most| most >= DIMMEST)?;
    let bright = counts.iter().filter(|(pixel, _)| distance(**pixel, BLACK) > brightest / 4 * 3);
    let colour = *bright.max_by_key(|(_, count)| **count)?.0;
    let is_near = |pixel, other| distance(pixel, other) <= brightest / 6;
    let is_blend = |pixel| !is_near(pixel, colour) && !is_near(pixel, BLACK);
    let total = |test: &dyn Fn(Colour) -> bool| -> usize {
        counts.iter().filter(|(pixel, _)| test(**pixel)).map(|(_, count)| count).sum()
    };
    let (blends, inside) = (total(&is_blend), total(&|pixel| is_near(pixel, colour)));
    let is_patch = |[x, y]: [usize; 2]| places([PATCH; 2]).all(|[right, down]| is_blend(at([x + right, y + down])));
    let has_patch = places(image.size.map(|side| side.saturating_sub(PATCH - 1))).any(is_patch);
    (!has_patch && blends <= inside * 3 / 2).then_some((colour, blends > 0))
}

fn places([width, height]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    (0..height).flat_map(move |y| (0..width).map(move |x| [x, y]))
}

fn distance(one: Colour, other: Colour) -> u8 {
    (0..3).map(|band| one[band].abs_diff(other[band])).fold(0, u8::max)
}
