//! One mask file, read before it is known what its values stand for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::image::MaskImage;
use super::pieces::Pieces;
use super::shade::Shade;
use super::smoothing::{self, Edges};
use crate::{Error, Result};

pub(super) struct MaskFile {
    pub(super) path: PathBuf,
    pub(super) pieces: Pieces,
    /// Of each value: its own, or the commonest that lies under it in its mask of classes.
    pub(super) shades: BTreeMap<u64, Shade>,
    pub(super) was_smoothed: bool,
}

impl MaskFile {
    pub(super) fn read(path: &Path, class_mask: Option<&Path>) -> Result<Self> {
        let refuse = |cause: String| Error::Annotations { path: path.into(), cause };
        let image = MaskImage::read(path)?;
        let exact = || Pieces::find(image.size, |x, y| image.value(x, y)).map_err(refuse);
        let pieces = (!image.is_jpeg).then(exact).transpose()?;
        let edges = pieces.as_ref().map_or_else(|| smoothing::of_jpeg(&image), |all| smoothing::of_png(&image, all));
        let (pieces, mut shades) = match edges {
            Edges::Sharp => {
                let pieces = pieces.map_or_else(exact, Ok)?;
                let shades = pieces.by_value().keys().map(|&value| (value, image.shade(value))).collect();
                (pieces, shades)
            }
            Edges::Smoothed(colour) => {
                let inside = |x, y| smoothing::is_inside(image.colour(image.value(x, y)), colour).into();
                // Compression shifts the colour a little, and differently in each file.
                let rounded = colour.map(|level| [0, 128, 128, 255][usize::from(level / 64)]);
                (Pieces::find(image.size, inside).map_err(refuse)?, BTreeMap::from([(1, Shade::Colour(rounded))]))
            }
            Edges::Lost => {
                let cause = "its values run into each other; ids and classes must not be smoothed or pass through JPEG";
                return Err(refuse(cause.into()));
            }
        };
        if let Some(class_mask) = class_mask {
            let classes = MaskImage::read(class_mask)?;
            if classes.size != image.size {
                let ([width, height], [wide, high]) = (image.size, classes.size);
                return Err(refuse(format!("it is {width}x{height}, but {} is {wide}x{high}", class_mask.display())));
            }
            shades = commonest_under(&pieces, &classes);
        }
        Ok(Self { path: path.into(), pieces, shades, was_smoothed: matches!(edges, Edges::Smoothed(_)) })
    }
}

fn commonest_under(pieces: &Pieces, classes: &MaskImage) -> BTreeMap<u64, Shade> {
    let mut counts = BTreeMap::<_, usize>::new();
    pieces.pixels().for_each(|(value, x, y)| *counts.entry((value, classes.value(x, y))).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    // Of a value's entries, the last is kept.
    counts.sort_by_key(|&(_, count)| count);
    counts.into_iter().map(|((value, class), _)| (value, classes.shade(class))).collect()
}
