//! Endless shuffled batches of detection samples, made ahead of time on threads of their own.
//!
//! The consumer's thread draws every random number. The workers only carry the draws out, so their timing cannot change
//! a batch.

mod general;
mod jitter;
mod order;
mod prefetch;

use std::sync::Arc;

pub use general::{DataLoader, Epoch};
use order::{Draw, Order};
use prefetch::{BATCHES_AHEAD, Prefetcher, thread_for_each_core};

use crate::{Dataset, Error, Resize, Result, Sample};

const MAX_BATCH: usize = 1 << 16;

/// How a [`Loader`] makes its batches.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    batch: usize,
    seed: u64,
    flip: bool,
    shrink_to: Option<Resize>,
    scale_jitter: Option<[f32; 2]>,
    group_by_aspect: bool,
    first_batch: u64,
    threads: usize,
    shard: [usize; 2],
}

impl LoaderOptions {
    /// Batches of `batch` samples, with seed 0, flips, no shrinking, jitter or grouping, and a thread for each core.
    pub fn new(batch: usize) -> Self {
        Self {
            batch,
            seed: 0,
            flip: true,
            shrink_to: None,
            scale_jitter: None,
            group_by_aspect: false,
            first_batch: 0,
            threads: thread_for_each_core(),
            shard: [0, 1],
        }
    }

    /// The seed of the order, the flips and the jitter.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether half of the samples, at random, are mirrored left to right.
    pub fn flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Shrinks the photos that `resize` would make smaller, with their objects. The others stay as they are.
    pub fn shrink_to(self, resize: Resize) -> Self {
        Self { shrink_to: Some(resize), ..self }
    }

    /// Zooms each sample by a random factor from `least` to `most`, within 0.1 to 10, at a random place. The photo
    /// keeps its size: below 1 it is padded with grey, and above 1 it is cropped, with its objects.
    pub fn scale_jitter(self, least: f32, most: f32) -> Self {
        Self { scale_jitter: Some([least, most]), ..self }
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
        Self { threads, ..self }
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
pub struct Loader {
    batch: usize,
    shard: [usize; 2],
    order: Order,
    samples: Prefetcher<Draw, Result<Sample>>,
}

impl Loader {
    /// Starts loading the first batches at once.
    pub fn new(dataset: Arc<dyn Dataset>, options: LoaderOptions) -> Result<Self> {
        let batch = options.batch;
        if dataset.is_empty() {
            return Err(Error::Loader("the data set has no photos".into()));
        }
        if !(1..=MAX_BATCH).contains(&batch) {
            return Err(Error::Loader(format!("a batch holds 1 to {MAX_BATCH} samples, not {batch}")));
        }
        if options.shrink_to.is_some_and(|resize| resize.shorter.min(resize.longest) == 0) {
            return Err(Error::Loader("photos cannot shrink to 0 pixels".into()));
        }
        if let Some([least, most]) = options.scale_jitter
            && !(0.1 <= least && least <= most && most <= 10.0)
        {
            return Err(Error::Loader(format!("scale jitter is a range within 0.1 to 10, not {least} to {most}")));
        }
        let shard = check_shard(options.shard, batch)?;
        let order = Order::new(&*dataset, &options)?;
        let shrink_to = options.shrink_to;
        let samples =
            Prefetcher::start(options.threads, batch, Arc::new(move |draw| load(&*dataset, draw, shrink_to)))?;
        let mut loader = Self { batch, shard, order, samples };
        (0..BATCHES_AHEAD).for_each(|_| loader.request_batch());
        Ok(loader)
    }

    fn request_batch(&mut self) {
        let [rank, ranks] = self.shard;
        for position in 0..self.batch {
            let draw = self.order.draw();
            if position % ranks == rank {
                self.samples.request(draw);
            }
        }
    }
}

impl Iterator for Loader {
    type Item = Result<Vec<Sample>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.request_batch();
        let [rank, ranks] = self.shard;
        Some(self.samples.take((self.batch - rank).div_ceil(ranks)).collect())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (usize::MAX, None)
    }
}

fn check_shard([rank, ranks]: [usize; 2], batch: usize) -> Result<[usize; 2]> {
    if rank >= ranks {
        Err(Error::Loader(format!("there is no rank {rank} among {ranks}")))
    } else if batch < ranks {
        Err(Error::Loader(format!("a batch of {batch} is too small for {ranks} ranks")))
    } else {
        Ok([rank, ranks])
    }
}

fn load(dataset: &dyn Dataset, Draw { index, flip, jitter }: Draw, shrink_to: Option<Resize>) -> Result<Sample> {
    let mut sample = dataset.get(index)?;
    let size = sample.photo.size();
    // Resizing would hide a mask of the wrong size.
    sample.target.check(sample.photo.name(), size, dataset.classes().len() + 1)?;
    let shrunk = shrink_to.map(|resize| resize.apply(size)).filter(|new| new[0] <= size[0] && new[1] <= size[1]);
    let frame = shrunk.unwrap_or(size);
    if let Some(jitter) = jitter {
        sample = jitter.apply(sample, frame)?;
    } else if frame != size {
        sample = sample.resize(frame);
    }
    Ok(if flip { sample.flip() } else { sample })
}
