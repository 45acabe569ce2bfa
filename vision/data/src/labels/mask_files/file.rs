//! One mask file, read before it is known what its values stand for.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::image::MaskImage;
use super::pairing::MaskPath;
use super::pieces::{Piece, Pieces};
use super::pixel_value::{IGNORED, PixelValue};
use super::smoothing::{self, Edges};
use crate::{Error, Result};

pub(super) struct MaskFile {
    pub(super) path: PathBuf,
    pub(super) pieces: Pieces,
    /// Of each value: its own, or the commonest that lies under it in its mask of classes.
    pub(super) pixel_values: BTreeMap<u64, PixelValue>,
    pub(super) was_smoothed: bool,
    /// The class of the object, if the file is one object's.
    pub(super) object_class: Option<String>,
}

impl MaskFile {
    /// A literal reading keeps every value of a PNG file.
    pub(super) fn read(MaskPath { path, class_mask, object_class, .. }: &MaskPath, is_literal: bool) -> Result<Self> {
        let refuse = |cause: String| Error::Annotations { path: path.into(), cause };
        let image = MaskImage::read(path, is_literal)?;
        let exact = || Pieces::find(image.size, |x, y| image.value(x, y)).map_err(refuse);
        let pieces = (!image.is_jpeg).then(exact).transpose()?;
        let edges = match &pieces {
            Some(_) if is_literal => Edges::Sharp,
            Some(pieces) => smoothing::of_png(&image, pieces),
            None => smoothing::of_jpeg(&image),
        };
        let (pieces, mut pixel_values) = match edges {
            Edges::Sharp => {
                let mut pieces = pieces.map_or_else(exact, Ok)?;
                if !is_literal && image.pixel_value(IGNORED) == PixelValue::Number(IGNORED) && has_void_rims(&pieces) {
                    let value = |x, y| Some(image.value(x, y)).filter(|&value| value != IGNORED).unwrap_or(0);
                    pieces = Pieces::find(image.size, value).map_err(refuse)?;
                }
                let pixel_values = pieces.by_value().keys().map(|&value| (value, image.pixel_value(value))).collect();
                (pieces, pixel_values)
            }
            Edges::Smoothed(colour) => {
                let inside = |x, y| smoothing::is_inside(image.colour(image.value(x, y)), colour).into();
                // Compression shifts the colour a little, and differently in each file.
                let rounded = colour.map(|level| [0, 128, 128, 255][usize::from(level / 64)]);
                (Pieces::find(image.size, inside).map_err(refuse)?, BTreeMap::from([(1, PixelValue::Colour(rounded))]))
            }
            Edges::Lost => {
                let cause = "its values run into each other; ids and classes must not be smoothed or pass through JPEG";
                return Err(refuse(cause.into()));
            }
        };
        if let Some(class_mask) = class_mask {
            let classes = MaskImage::read(class_mask, is_literal)?;
            if classes.size != image.size {
                let ([width, height], [wide, high]) = (image.size, classes.size);
                return Err(refuse(format!("it is {width}x{height}, but {} is {wide}x{high}", class_mask.display())));
            }
            pixel_values = commonest_under(&pieces, &classes);
        }
        let was_smoothed = matches!(edges, Edges::Smoothed(_));
        Ok(Self { path: path.into(), pieces, pixel_values, was_smoothed, object_class: object_class.clone() })
    }
}

/// A Pascal VOC mask that was saved again as grey has lost the colour of its void, but that still rims its small values.
fn has_void_rims(pieces: &Pieces) -> bool {
    let mut values = pieces.by_value();
    let Some(rims) = values.remove(&IGNORED) else { return false };
    let is_rimmed = |own: &&Vec<&Piece>| {
        own.iter().max_by_key(|piece| piece.pixels).is_some_and(|piece| rims.iter().any(|rim| rim.spans(piece)))
    };
    pieces.has_background()
        && values.keys().all(|&value| value < IGNORED / 4)
        && values.values().filter(is_rimmed).count() * 2 > values.len()
}

fn commonest_under(pieces: &Pieces, classes: &MaskImage) -> BTreeMap<u64, PixelValue> {
    let mut counts = BTreeMap::<_, usize>::new();
    pieces.pixels().for_each(|(value, x, y)| *counts.entry((value, classes.value(x, y))).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    // Of a value's entries, the last is kept.
    counts.sort_by_key(|&(_, count)| count);
    counts.into_iter().map(|((value, class), _)| (value, classes.pixel_value(class))).collect()
}
