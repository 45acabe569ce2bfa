//! Endless shuffled batches of detection samples, from a [`DataLoader`].

mod augment;
mod jitter;

use std::sync::Arc;

use augment::Augmentation;
use ebbtide_data::{DataLoader, Endless};
use rayon::prelude::*;

use crate::{Dataset, Error, Resize, Result, Sample};

/// Aspect ratios fall into this many groups for each doubling, from 1:2 to 2:1.
const GROUPS_IN_A_DOUBLING: f64 = 3.0;
const MAX_BATCH: usize = 1 << 16;

/// How a [`Loader`] makes its batches.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    batch: usize,
    seed: u64,
    augmentation: Augmentation,
    group_by_aspect: bool,
    first_batch: u64,
    threads: Option<usize>,
    shard: [usize; 2],
}

impl LoaderOptions {
    /// Batches of `batch` samples, with seed 0, flips, no shrinking, jitter or grouping, and a thread for each core.
    pub fn new(batch: usize) -> Self {
        Self {
            batch,
            seed: 0,
            augmentation: Augmentation { flip: true, shrink_to: None, scale_jitter: None },
            group_by_aspect: false,
            first_batch: 0,
            threads: None,
            shard: [0, 1],
        }
    }

    /// The seed of the order, the flips and the jitter.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether half of the samples, at random, are mirrored left to right.
    pub fn flip(self, flip: bool) -> Self {
        Self { augmentation: Augmentation { flip, ..self.augmentation }, ..self }
    }

    /// Shrinks the photos that `resize` would make smaller, with their objects. The others stay as they are.
    pub fn shrink_to(self, resize: Resize) -> Self {
        Self { augmentation: Augmentation { shrink_to: Some(resize), ..self.augmentation }, ..self }
    }

    /// Zooms each sample by a random factor from `least` to `most`, within 0.1 to 10, at a random place. The photo
    /// keeps its size: below 1 it is padded with grey, and above 1 it is cropped, with its objects.
    pub fn scale_jitter(self, least: f32, most: f32) -> Self {
        Self { augmentation: Augmentation { scale_jitter: Some([least, most]), ..self.augmentation }, ..self }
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
}

/// An endless iterator of full batches. Each epoch holds every sample once, in a new order; batches span epochs.
///
/// The batches depend on the data set and the options alone, whatever the number of threads. A sample that cannot be
/// read, or fails [`Target::check`](crate::Target::check), makes its batch an error, and the next batch follows as
/// usual. Dropping the loader waits only for the samples that are being read.
pub struct Loader(Endless<Sample, Augmentation>);

impl Loader {
    /// Starts loading the first batches at once.
    pub fn new(dataset: Arc<dyn Dataset>, options: LoaderOptions) -> Result<Self> {
        let LoaderOptions { batch, augmentation, shard: [rank, ranks], .. } = options;
        if dataset.is_empty() {
            return Err(Error::Loader("the data set has no photos".into()));
        }
        if !(1..=MAX_BATCH).contains(&batch) {
            return Err(Error::Loader(format!("a batch holds 1 to {MAX_BATCH} samples, not {batch}")));
        }
        if augmentation.shrink_to.is_some_and(|resize| resize.shorter.min(resize.longest) == 0) {
            return Err(Error::Loader("photos cannot shrink to 0 pixels".into()));
        }
        if let Some([least, most]) = augmentation.scale_jitter
            && !(0.1 <= least && least <= most && most <= 10.0)
        {
            return Err(Error::Loader(format!("scale jitter is a range within 0.1 to 10, not {least} to {most}")));
        }
        let groups = options.group_by_aspect.then(|| aspect_groups(&*dataset)).transpose()?;
        let mut loader = DataLoader::new(dataset.len(), batch, move |index| Ok(checked_sample(&*dataset, index)?));
        if let Some(threads) = options.threads {
            loader = loader.threads(threads);
        }
        loader.shuffle(options.seed).shard(rank, ranks).endless(options.first_batch, groups, augmentation).map(Self)
    }
}

impl Iterator for Loader {
    type Item = Result<Vec<Sample>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

/// The check comes before any resizing, which would hide a mask of the wrong size.
fn checked_sample(dataset: &dyn Dataset, index: usize) -> Result<Sample> {
    let sample = dataset.get(index)?;
    sample.target.check(sample.photo.name(), sample.photo.size(), dataset.classes().len() + 1)?;
    Ok(sample)
}

fn aspect_groups(dataset: &dyn Dataset) -> Result<Vec<i8>> {
    let group = |index| {
        let [width, height] = dataset.truth(index)?.image_size;
        Ok(((width as f64 / height as f64).log2().clamp(-1.0, 1.0) * GROUPS_IN_A_DOUBLING).round() as i8)
    };
    (0..dataset.len()).into_par_iter().map(group).collect()
}
