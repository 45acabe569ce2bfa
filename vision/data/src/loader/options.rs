//! What a loader can be asked for.

use crate::{Resize, Tiling};

const MAX_BATCH: usize = 1 << 16;

/// How a [`Loader`](super::Loader) makes its batches.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    pub(super) batch: usize,
    pub(super) seed: u64,
    pub(super) flip: bool,
    pub(super) vertical_flip: bool,
    pub(super) quarter_turns: bool,
    pub(super) color_jitter: f32,
    pub(super) copy_paste: f32,
    pub(super) scale_jitter: Option<[f32; 2]>,
    pub(super) shrink_to: Option<Resize>,
    pub(super) crops: Option<Tiling>,
    pub(super) crops_on_objects: f32,
    pub(super) cache_bytes: usize,
    pub(super) group_by_aspect: bool,
    pub(super) first_batch: u64,
    pub(super) threads: Option<usize>,
    pub(super) shard: [usize; 2],
}

impl LoaderOptions {
    /// Batches of `batch` whole photos, with seed 0, flips from left to right and nothing else, and a thread for each
    /// core.
    pub fn new(batch: usize) -> Self {
        Self {
            batch,
            seed: 0,
            flip: true,
            vertical_flip: false,
            quarter_turns: false,
            color_jitter: 0.0,
            copy_paste: 0.0,
            scale_jitter: None,
            shrink_to: None,
            crops: None,
            crops_on_objects: 0.5,
            cache_bytes: 2 << 30,
            group_by_aspect: false,
            first_batch: 0,
            threads: None,
            shard: [0, 1],
        }
    }

    /// The seed of the order, the crops and the augmentation.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether half of the samples, at random, are mirrored left to right.
    pub fn flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Whether half of the samples, at random, are mirrored top to bottom.
    pub fn vertical_flip(self, vertical_flip: bool) -> Self {
        Self { vertical_flip, ..self }
    }

    /// Whether each sample is turned by 0, 90, 180 or 270 degrees. A photo that is not square keeps its size: on its
    /// side, it is cropped one way and padded the other.
    pub fn quarter_turns(self, quarter_turns: bool) -> Self {
        Self { quarter_turns, ..self }
    }

    /// Multiplies each sample's brightness, contrast and saturation by random factors within `strength` of 1, and turns
    /// its hues by up to 17 degrees times `strength`, which is from 0 to 1. Grey photos stay grey.
    pub fn color_jitter(self, strength: f32) -> Self {
        Self { color_jitter: strength, ..self }
    }

    /// The chance that a sample gets about half of another's objects pasted over it, but for any that would cover over
    /// an eighth of it. Its own objects lose what is covered, and go if under a tenth is left.
    pub fn copy_paste(self, chance: f32) -> Self {
        Self { copy_paste: chance, ..self }
    }

    /// Zooms each sample by a random factor from `least` to `most`, within 0.1 to 10, at a random place. The photo
    /// keeps its size: below 1 it is padded with grey, and above 1 it is cropped, with its objects.
    pub fn scale_jitter(self, least: f32, most: f32) -> Self {
        Self { scale_jitter: Some([least, most]), ..self }
    }

    /// Shrinks the photos that `resize` would make smaller, with their objects. The others stay as they are.
    pub fn shrink_to(self, resize: Resize) -> Self {
        Self { shrink_to: Some(resize), ..self }
    }

    /// Gives crops of a tile's size at the tiling's scale, in place of whole photos: [`Tiling::crops`] of each in an
    /// epoch. They are padded with grey where a photo is smaller, and objects keep what is in sight.
    /// [`shrink_to`](Self::shrink_to) and [`group_by_aspect`](Self::group_by_aspect) then do nothing.
    pub fn crops(self, tiling: Tiling) -> Self {
        Self { crops: Some(tiling), ..self }
    }

    /// The chance that a crop is placed on one of its photo's objects, and not just anywhere; a half by default.
    pub fn crops_on_objects(self, chance: f32) -> Self {
        Self { crops_on_objects: chance, ..self }
    }

    /// The most bytes of pixels that are kept to cut crops from, unless four photos have more; 2 GiB by default. A
    /// batch mixes the photos of 3/8 of that, so it changes the order.
    pub fn cache_bytes(self, cache_bytes: usize) -> Self {
        Self { cache_bytes, ..self }
    }

    /// Whether a batch holds photos of like proportions, which need little padding. An epoch still holds each sample
    /// once, so a batch is mixed where one group runs out and its neighbour begins.
    pub fn group_by_aspect(self, group_by_aspect: bool) -> Self {
        Self { group_by_aspect, ..self }
    }

    /// Starts as if this many batches had been taken, without loading them: for resuming a run.
    pub fn first_batch(self, first_batch: u64) -> Self {
        Self { first_batch, ..self }
    }

    /// The most threads to load on.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Loads only this rank's share of each batch, for data-parallel training. The `ranks` together get the very
    /// batches of one loader. Where those do not divide evenly, the lower ranks get one sample more.
    pub fn shard(self, rank: usize, ranks: usize) -> Self {
        Self { shard: [rank, ranks], ..self }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if !(1..=MAX_BATCH).contains(&self.batch) {
            return Err(format!("a batch holds 1 to {MAX_BATCH} samples, not {}", self.batch));
        }
        if self.shrink_to.is_some_and(|resize| resize.shorter.min(resize.longest) == 0) {
            return Err("photos cannot shrink to 0 pixels".into());
        }
        if let Some([least, most]) = self.scale_jitter
            && !(0.1 <= least && least <= most && most <= 10.0)
        {
            return Err(format!("scale jitter is a range within 0.1 to 10, not {least} to {most}"));
        }
        for (what, value) in [
            ("the strength of colour jitter", self.color_jitter),
            ("the chance of copy-paste", self.copy_paste),
            ("the chance of a crop on an object", self.crops_on_objects),
        ] {
            if !(0.0..=1.0).contains(&value) {
                return Err(format!("{what} is from 0 to 1, not {value}"));
            }
        }
        Ok(())
    }
}
