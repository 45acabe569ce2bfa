//! Training on crops of large photos: which photo each crop is from, and where in it.
//!
//! Decoding a photo takes as long as a hundred crops, so its crops follow each other closely. The photos are shuffled
//! and laid in a ring by their bytes, and each one's crops are strewn over the stretch that follows its start. An epoch
//! goes round once. So a batch mixes as many photos as a stretch holds, and each is decoded once an epoch at most.

use std::sync::Arc;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::view::View;
use super::{LoaderOptions, cache::Cache, checked_sample};
use crate::{Dataset, Error, Result, Sample, Tiling};

const MAX_CROPS: usize = 1 << 26;
/// The stretch's share of the cache. As much again is decoded ahead, and the rest is slack.
const STRETCH: f64 = 0.375;
/// No epoch has this number, so the ring has random numbers of its own.
const STREAM: u64 = u64::MAX;

pub(super) struct Crops {
    /// The photo of each crop of an epoch.
    photos: Vec<usize>,
    /// How many crops before its own a photo starts to be decoded.
    lead: usize,
    cache: Cache,
    /// The part of the scale that the cached photos still lack. They are shrunk once, but only crops are enlarged.
    zoom: f32,
    side: usize,
}

impl Crops {
    pub fn new(dataset: Arc<dyn Dataset>, tiling: Tiling, options: &LoaderOptions) -> Result<Self> {
        tiling.check().map_err(Error::Loader)?;
        let sizes = (0..dataset.len()).into_par_iter().map(|index| Ok(dataset.truth(index)?.image_size));
        let sizes: Vec<_> = sizes.collect::<Result<_>>()?;
        let counts: Vec<_> = sizes.iter().map(|&size| tiling.crops(size)).collect();
        let count: usize = counts.iter().sum();
        if count > MAX_CROPS {
            let cause = format!("an epoch of {count} crops is past the limit of {MAX_CROPS}: take larger ones");
            return Err(Error::Loader(cause));
        }
        let cached_size = move |size| if tiling.scale < 1.0 { tiling.scaled(size) } else { size };
        let bytes: Vec<_> = sizes.into_iter().map(cached_size).map(|[width, height]| width * height * 3).collect();
        let ring = bytes.iter().sum::<usize>() as f64;
        let stretch = ring.min(options.cache_bytes as f64 * STRETCH);
        let load = move |index| {
            let sample = checked_sample(&*dataset, index)?;
            let (part, size) = (sample.photo.size(), cached_size(sample.photo.size()));
            if size == part {
                Ok(sample)
            } else {
                View { from: [0; 2], part, to: [0; 2], size, frame: size }.sample(&sample)
            }
        };
        Ok(Self {
            photos: strew(&counts, &bytes, stretch, options.seed),
            // In whole batches, so that a rank looks at crops of its own.
            lead: ((count as f64 * stretch / ring) as usize).next_multiple_of(options.batch),
            cache: Cache::new(bytes, options.cache_bytes, options.threads, load)?,
            zoom: tiling.scale.max(1.0),
            side: tiling.side,
        })
    }

    /// The crops of an epoch.
    pub fn len(&self) -> usize {
        self.photos.len()
    }

    /// The whole photo of the crop at this position.
    pub fn photo(&self, position: usize) -> Result<Sample> {
        self.cache.get(self.photos[position % self.len()])
    }

    /// Starts decoding the photo that a later crop needs.
    pub fn look_ahead(&self, position: usize) {
        self.cache.prefetch(self.photos[(position + self.lead) % self.len()]);
    }

    /// A crop that holds the middle of one of the objects, or else lies anywhere.
    pub fn cut(&self, sample: &Sample, jitter: f32, is_on_object: bool, random: &mut ChaCha8Rng) -> Result<Sample> {
        let size = sample.photo.size();
        let view = View::new(size, self.zoom * jitter, [self.side; 2], [0.0; 2]);
        let point = match sample.target.masks.choose(random).filter(|mask| is_on_object && mask.area() > 0) {
            // The centre of a ring's box, or a bent road's, may be far from any of its pixels.
            Some(mask) => {
                let [left, top, width, height] = mask.window();
                let mut rows = (top + height / 2..top + height).map(|y| (y, Vec::from_iter(mask.columns_in_row(y))));
                let middle = rows.find_map(|(y, columns)| Some([*columns.get(columns.len() / 2)?, y]));
                middle.unwrap_or([left + width / 2, top])
            }
            None => size.map(|side| random.random_range(0..side)),
        };
        // Around a point, and then moved inside, so that a photo's edges are seen as often as its middle.
        let from = [0, 1].map(|axis| {
            let part = view.part[axis];
            point[axis].saturating_sub(random.random_range(0..part)).min(size[axis] - part)
        });
        View { from, ..view }.sample(sample)
    }
}

fn strew(counts: &[usize], bytes: &[usize], stretch: f64, seed: u64) -> Vec<usize> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    random.set_stream(STREAM);
    let mut photos: Vec<_> = (0..counts.len()).collect();
    photos.shuffle(&mut random);
    let (ring, mut start, mut crops) = (bytes.iter().sum::<usize>() as f64, 0, Vec::new());
    for photo in photos {
        crops.extend((0..counts[photo]).map(|_| ((start as f64 + stretch * random.random::<f64>()) % ring, photo)));
        start += bytes[photo];
    }
    crops.sort_by(|a, b| a.0.total_cmp(&b.0));
    crops.into_iter().map(|(_, photo)| photo).collect()
}
