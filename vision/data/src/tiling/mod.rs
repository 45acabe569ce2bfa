//! How a detector sees a photo that is too large to take whole.

mod choice;
mod grid;
mod merge;
mod piece;
mod stitch;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::bilinear::Tap;
use crate::score::box_tree::BoxTree;
use crate::{Dataset, Detection, Error, Photo};
use grid::Grid;

const MAX_TILES: usize = 1_000_000;

/// Scales every photo by one factor, and cuts it into square tiles that overlap.
///
/// `MaskRcnn` does this by itself. For another detector:
///
/// ```
/// # use ebbtide_vision_data::{Dataset, Detection, Photo, Shapes, Tiling};
/// # let photo = Shapes::new(1, 300, 0).get(0)?.photo;
/// # let detect = |_: &Photo| Vec::<Detection>::new();
/// let tiling = Tiling { scale: 1.0, side: 128, overlap: 32 };
/// let found = tiling.tiles(&photo)?.into_iter().map(|tile| detect(&tiling.cut(&photo, tile)));
/// let objects = tiling.merge(photo.size(), found.collect());
/// # Ok::<(), ebbtide_vision_data::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tiling {
    /// The model's pixels for each of the photo's.
    pub scale: f32,
    /// A tile's side, in the model's pixels.
    pub side: usize,
    /// The least that neighbouring tiles share, in the model's pixels.
    pub overlap: usize,
}

impl Tiling {
    /// Says what is wrong with it, if anything.
    pub fn check(&self) -> Result<(), String> {
        let Self { scale, side, overlap } = *self;
        if !(0.01..=8.0).contains(&scale) {
            return Err(format!("the scale is from 0.01 to 8, not {scale}"));
        }
        if !(32..=8192).contains(&side) {
            return Err(format!("a tile's side is from 32 to 8192, not {side}"));
        }
        if overlap > side / 2 {
            return Err(format!("tiles of {side} overlap by at most {}, not {overlap}", side / 2));
        }
        Ok(())
    }

    /// The `[width, height]` of a photo once it is scaled.
    pub fn scaled(&self, photo_size: [usize; 2]) -> [usize; 2] {
        photo_size.map(|side| ((side as f64 * f64::from(self.scale)).round() as usize).max(1))
    }

    /// Each tile's left, top, width and height in the scaled photo, row by row. They have one size, which is no more
    /// than the scaled photo's. It is an error if there would be over a million.
    pub fn tiles(&self, photo: &Photo) -> crate::Result<Vec<[usize; 4]>> {
        Ok(self.grid(photo.name(), photo.size())?.tiles().map(|tile| tile.window).collect())
    }

    /// One of the [`tiles`](Self::tiles), with the pixels that [`Photo::resize`] would give it. Only those are made.
    pub fn cut(&self, photo: &Photo, [left, top, width, height]: [usize; 4]) -> Photo {
        let (scaled, source, stride) = (self.scaled(photo.size()), photo.rgb(), photo.width() * 3);
        let columns: Vec<_> = (left..left + width).map(|x| Tap::new(x, photo.width(), scaled[0])).collect();
        let mut rgb = vec![0; width * height * 3];
        rgb.par_chunks_exact_mut(width * 3).zip(top..top + height).for_each(|(line, y)| {
            if scaled == photo.size() {
                return line.copy_from_slice(&source[y * stride + left * 3..][..width * 3]);
            }
            let row = Tap::new(y, photo.height(), scaled[1]);
            for (pixel, column) in line.as_chunks_mut::<3>().0.iter_mut().zip(&columns) {
                let blend =
                    |channel: usize| row.blend(|y| column.blend(|x| source[y * stride + x * 3 + channel].into()));
                *pixel = [0, 1, 2].map(|channel| (blend(channel) + 0.5) as u8);
            }
        });
        Photo::new(photo.name(), width, height, rgb).expect("a tile has a size that a photo may have")
    }

    /// The photo's objects in its own pixels, the best first, from what was found in each of its
    /// [`tiles`](Self::tiles), in the tile's pixels. An object that several tiles see is given once and whole.
    #[track_caller]
    pub fn merge(&self, photo_size: [usize; 2], found: Vec<Vec<Detection>>) -> Vec<Detection> {
        let (grid, scaled) = (Grid::new(self, photo_size), self.scaled(photo_size));
        assert!(found.len() == grid.count(), "Tiling::merge: {} lists for {} tiles", found.len(), grid.count());
        let place = |(bbox, detection): ([f64; 4], Detection)| {
            let edge = |edge: usize| (bbox[edge] * photo_size[edge % 2] as f64 / scaled[edge % 2] as f64) as f32;
            detection.placed(std::array::from_fn(edge), photo_size)
        };
        let mut merged: Vec<_> = merge::merge(&Vec::from_iter(grid.tiles()), found).into_iter().map(place).collect();
        merged.sort_by(|a, b| b.score.total_cmp(&a.score));
        merged
    }

    /// The most objects that one tile of any photo sees, whole or in part.
    /// [`detections_for`](crate::detections_for) makes a cap of it.
    pub fn max_objects(&self, dataset: &dyn Dataset) -> crate::Result<usize> {
        let fullest = |index| {
            let truth = dataset.truth(index)?;
            let (size, scaled) = (truth.image_size, self.scaled(truth.image_size));
            let scale = |edge: usize| scaled[edge % 2] as f64 / size[edge % 2] as f64;
            let boxes = truth.objects.boxes.iter();
            let tree = BoxTree::new(boxes.map(|bbox| std::array::from_fn(|edge| f64::from(bbox[edge]) * scale(edge))));
            Ok(self.grid(&truth.image_name, size)?.tiles().map(|tile| tree.near(tile.view).len()).fold(0, usize::max))
        };
        (0..dataset.len()).into_par_iter().map(fullest).try_reduce(|| 0, |a, b| Ok(a.max(b)))
    }

    fn grid(&self, name: &str, photo_size: [usize; 2]) -> crate::Result<Grid> {
        self.check().map_err(Error::invalid)?;
        let grid = Grid::new(self, photo_size);
        if grid.count() > MAX_TILES {
            let cause = format!("{} tiles are past the limit of {MAX_TILES}: take larger ones", grid.count());
            return Err(Error::Photo { name: name.into(), cause });
        }
        Ok(grid)
    }
}
