//! Detecting in a photo on the host: whole, or a few tiles at a time.

use std::slice;

use ebbtide_device::{Error, Result};
use ebbtide_vision_data::{Detection, MAX_DETECTIONS, Photo, Tiling};

use super::MaskRcnn;
use crate::Image;

/// The tiles that run together have at most this many pixels, unless one alone has more.
const PIXELS_TOGETHER: usize = 1 << 21;
const TILES_TOGETHER: usize = 8;
/// An image that fills the cap with scores above this has more objects than the cap.
const CONFIDENT: f32 = 0.5;

impl MaskRcnn {
    /// A photo's objects, the best first, in its own pixels.
    ///
    /// A model with a [tiling](Self::tiling) sees it in tiles, and merges what it finds in them. Only a few tiles are
    /// on the device at a time, and the cap on detections is for each.
    pub fn detect_photo(&self, photo: &Photo) -> Result<Vec<Detection>> {
        self.detect_up_to(photo, self.options.most_detections)
    }

    /// Like [`detect_photo`](Self::detect_photo), but the cap doubles, up to 4,096, for as long as the photo or a tile
    /// fills it with scores above 0.5.
    pub fn detect_crowded_photo(&self, photo: &Photo) -> Result<Vec<Detection>> {
        self.detect_up_to(photo, MAX_DETECTIONS)
    }

    /// Changes the tiles of [`MaskRcnnOptions::tiling`](super::MaskRcnnOptions::tiling).
    #[track_caller]
    pub fn set_tiling(&mut self, tiling: Option<Tiling>) {
        self.options = self.options.tiling(tiling);
    }

    /// The `[width, height]` to which it scales a photo of this size.
    pub fn seen_size(&self, photo_size: [usize; 2]) -> [usize; 2] {
        self.tiling().map_or_else(|| self.options.resize.apply(photo_size), |tiling| tiling.scaled(photo_size))
    }

    fn detect_up_to(&self, photo: &Photo, highest_cap: usize) -> Result<Vec<Detection>> {
        let Some(tiling) = self.tiling() else {
            return Ok(self.detect_raising_cap(&[Image::from_photo(photo, &self.device)], highest_cap)?.remove(0));
        };
        let tiles = tiling.tiles(photo)?;
        // Tiles have one size, so none is padded for another's sake.
        let [_, _, width, height] = tiles[0];
        let mut together = (PIXELS_TOGETHER / (width * height)).clamp(1, TILES_TOGETHER);
        let mut found = Vec::with_capacity(tiles.len());
        while found.len() < tiles.len() {
            let upload = |&tile| Image::from_photo(&tiling.cut(photo, tile), &self.device);
            let images: Vec<_> = tiles[found.len()..].iter().take(together).map(upload).collect();
            match self.detect_raising_cap(&images, highest_cap) {
                Err(Error::OutOfMemory(_)) if images.len() > 1 => together = 1,
                batch => found.extend(batch?),
            }
        }
        Ok(tiling.merge(photo.size(), found))
    }

    fn detect_raising_cap(&self, images: &[Image], highest_cap: usize) -> Result<Vec<Vec<Detection>>> {
        let mut lists = self.detect_in_batch(images, self.options.most_detections)?;
        for (image, found) in images.iter().zip(&mut lists) {
            let mut cap = self.options.most_detections;
            while cap < highest_cap && found.get(cap - 1).is_some_and(|last| last.score > CONFIDENT) {
                cap = highest_cap.min(2 * cap);
                *found = self.detect_in_batch(slice::from_ref(image), cap)?.remove(0);
            }
        }
        Ok(lists)
    }
}
