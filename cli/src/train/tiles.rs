//! The size at which a run sees its photos: whole, or in crops and tiles.

use clap::Args;
use ebbtide::{Error, Result, vision::data::Tiling};

use super::{defaults, set::Set};
use crate::{
    choices::{image_size, positive},
    output::note,
};

#[derive(Args)]
#[command(next_help_heading = "Size")]
pub struct SizeFlags {
    #[arg(long, value_parser = image_size(), conflicts_with_all = ["tile", "scale", "tile_overlap"], help = format!(
        "Take each photo whole, and resize its shorter side to this, or its longer side to 5/3 of it [default: {}, \
         unless the objects need tiles]",
        defaults::SIZE
    ))]
    pub size: Option<usize>,
    #[arg(long, value_name = "SIDE|auto|off", value_parser = tile, help = format!(
        "Train on crops of this side, and score in tiles of it. `auto` takes {} if the objects would be too small in \
         whole photos [default: auto]",
        defaults::SIZE
    ))]
    tile: Option<Tile>,
    /// Scale each photo by this before it is cut [default: what brings the small objects to 32 px, up to 2]
    #[arg(long, value_name = "FACTOR", value_parser = positive)]
    scale: Option<f32>,
    /// The least that neighbouring tiles share, up to half a side [default: what holds nearly every object whole]
    #[arg(long, value_name = "PIXELS")]
    tile_overlap: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Tile {
    Auto,
    Off,
    Side(usize),
}

impl SizeFlags {
    /// The flags that were given, over an earlier start's tiling.
    pub fn over(&self, earlier: Option<Tiling>, photos: &Set) -> Result<Option<Tiling>> {
        let side = if let Some(Tile::Side(side)) = self.tile { Some(side) } else { None };
        let base = match (self.wants_tiles()?, earlier) {
            (Some(false), _) | (None, None) => return Ok(None),
            (_, Some(earlier)) => earlier,
            (Some(true), None) => Tiling::fit(photos, side.unwrap_or(defaults::SIZE), self.scale)?,
        };
        Ok(Some(Tiling {
            scale: self.scale.unwrap_or(base.scale),
            side: side.unwrap_or(base.side),
            overlap: self.tile_overlap.unwrap_or(base.overlap),
        }))
    }

    /// For a new run. It says what it has chosen, and why.
    pub fn choose(&self, photos: &Set) -> Result<Option<Tiling>> {
        let (wants_tiles, size) = (self.wants_tiles()?, self.size.unwrap_or(defaults::SIZE));
        let needed = Tiling::choose(photos, size)?;
        let tiling = if wants_tiles.is_some() { self.over(None, photos)? } else { needed };
        let [own, resized] = Tiling::small_objects(photos, size)?;
        let small = format!("a quarter of the objects are under {own:.0} px, and under {resized:.0} at --size {size}");
        match tiling {
            Some(tiling @ Tiling { scale, side, overlap }) => {
                tiling.check().map_err(Error::invalid)?;
                note!(
                    "size: {small}. Photos are scaled by {scale}, trained on in crops of {side} px, and scored in \
                     tiles that overlap by {overlap}"
                );
            }
            None if needed.is_some() => note!("warning: {small}, which is too small to find. Try --tile {size}"),
            None if wants_tiles.is_none() => note!("size: {small}. Photos are taken whole"),
            None => {}
        }
        Ok(tiling)
    }

    /// `None` leaves it open.
    fn wants_tiles(&self) -> Result<Option<bool>> {
        let has_details = self.scale.is_some() || self.tile_overlap.is_some();
        match self.tile {
            Some(Tile::Off) if has_details => Err(Error::invalid("--tile off takes no --scale or --tile-overlap")),
            Some(Tile::Off) => Ok(Some(false)),
            Some(Tile::Side(_)) => Ok(Some(true)),
            _ => Ok((has_details || self.size.is_some()).then_some(has_details)),
        }
    }
}

fn tile(text: &str) -> Result<Tile, &'static str> {
    match (text, text.parse()) {
        ("auto", _) => Ok(Tile::Auto),
        ("off", _) => Ok(Tile::Off),
        (_, Ok(side @ 32..=8192)) => Ok(Tile::Side(side)),
        _ => Err("not `auto`, `off` or a side from 32 to 8192"),
    }
}
