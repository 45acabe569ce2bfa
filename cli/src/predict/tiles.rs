//! The flags of `predict` and `eval` that say how the model sees a photo.

use clap::Args;
use ebbtide::{
    Error, Result,
    vision::{
        MaskRcnn,
        data::{Photo, Tiling},
    },
};

use crate::{output::tell, progress::Progress};

/// A photo that is shrunk to less than this share of its sides gets a note.
const MUCH_SMALLER: f64 = 0.5;

/// It goes with a flag `size`, which makes any model see photos whole.
#[derive(Args)]
#[group(id = "tiles", conflicts_with = "size")]
pub struct TileChoice {
    /// See each photo in tiles of this side, or with `off` whole [default: the model's own tiles, if it has any]
    #[arg(long, value_name = "SIDE|off", value_parser = side)]
    tile: Option<Side>,
    /// The least that neighbouring tiles share, up to half a side [default: the model's own, or a quarter of a side]
    #[arg(long, value_name = "PIXELS")]
    tile_overlap: Option<usize>,
    /// Scale each photo by this before it is cut into tiles [default: the model's own, or 1]
    #[arg(long, value_name = "FACTOR")]
    scale: Option<f32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Off,
    Pixels(usize),
}

fn side(text: &str) -> Result<Side, &'static str> {
    if text == "off" { Ok(Side::Off) } else { text.parse().map(Side::Pixels).map_err(|_| "not a number or `off`") }
}

impl TileChoice {
    /// Sets the model's tiling, and says what it is.
    pub fn apply(&self, model: &mut MaskRcnn, size: Option<usize>) -> Result<()> {
        let tiling = if size.is_some() { None } else { self.tiling(model)? };
        if let Some(tiling @ Tiling { scale, side, overlap }) = tiling {
            tiling.check().map_err(Error::invalid)?;
            tell!("photos are seen at a scale of {scale}, in tiles of {side} px that overlap by {overlap} or more");
        }
        model.set_tiling(tiling);
        Ok(())
    }

    fn tiling(&self, model: &MaskRcnn) -> Result<Option<Tiling>> {
        let (own, is_adjusted) = (model.tiling(), self.tile_overlap.is_some() || self.scale.is_some());
        let side = match (self.tile, own) {
            (Some(Side::Off), _) if is_adjusted => {
                return Err(Error::invalid("--scale and --tile-overlap are for tiles, and --tile is off"));
            }
            (Some(Side::Off), _) => return Ok(None),
            (Some(Side::Pixels(side)), _) | (None, Some(Tiling { side, .. })) => side,
            (None, None) if is_adjusted => usual_side(model),
            (None, None) => return Ok(None),
        };
        let (scale, overlap) = own.map_or((1.0, side / 4), |own| (own.scale, own.overlap.min(side / 2)));
        Ok(Some(Tiling { scale: self.scale.unwrap_or(scale), side, overlap: self.tile_overlap.unwrap_or(overlap) }))
    }
}

/// For a model without tiles: the size to which it brings a square photo.
fn usual_side(model: &MaskRcnn) -> usize {
    model.seen_size([1, 1])[0]
}

/// Speaks of the first photo that a model without tiles shrinks by much.
#[derive(Default)]
pub struct ShrinkWatch {
    has_spoken: bool,
}

impl ShrinkWatch {
    pub fn watch(&mut self, model: &MaskRcnn, photo: &Photo, progress: &Progress) {
        let ([width, height], [wide, high]) = (photo.size(), model.seen_size(photo.size()));
        if !self.has_spoken && model.tiling().is_none() && (wide as f64) < MUCH_SMALLER * width as f64 {
            self.has_spoken = true;
            progress.aside(|| tell!(
                "note: {} is shrunk from {width}x{height} to {wide}x{high}, so small objects may be missed; --tile {} \
                 looks at it in tiles",
                photo.name(),
                usual_side(model)
            ));
        }
    }
}
