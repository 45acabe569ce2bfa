//! Batches of any type of item, an epoch at a time.

use std::iter::FusedIterator;
use std::sync::Arc;
use std::{error, fmt, vec};

use ebbtide_device::Result;
use rand::seq::SliceRandom;

use super::check_shard;
use super::order::random_of_epoch;
use super::prefetch::{BATCHES_AHEAD, Prefetcher, thread_for_each_core};
use crate::Error;

/// Loads batches of any type of item ahead of time, on threads of its own.
///
/// ```
/// # use ebbtide_data::DataLoader;
/// let loader = DataLoader::new(10, 4, |index| Ok(index * index)).shuffle(7);
/// for epoch in 0..3 {
///     let batches = loader.epoch(epoch)?.collect::<Result<Vec<_>, _>>()?;
///     assert_eq!(batches.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2]);
///     assert_eq!(batches.concat().iter().sum::<usize>(), 285);
/// }
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[must_use]
pub struct DataLoader<T> {
    len: usize,
    batch: usize,
    load: Arc<dyn Fn(usize) -> Result<T> + Send + Sync>,
    seed: Option<u64>,
    drop_last: bool,
    threads: usize,
    shard: [usize; 2],
}

impl<T: Send + 'static> DataLoader<T> {
    /// Batches of `batch` items, from `load(0)` to `load(len - 1)` in order, with a thread for each core.
    ///
    /// `load` may use `?` on any error that is `Send + Sync + 'static`, so pass a function with its own error type as
    /// `|index| Ok(load(index)?)`. Errors of ebbtide reach the loop as they are, and any other as the source of an
    /// [`Error::Item`](ebbtide_device::Error::Item).
    pub fn new(
        len: usize,
        batch: usize,
        load: impl Fn(usize) -> Result<T, Box<dyn error::Error + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        let load = move |index| load(index).map_err(|error| unbox(error, index));
        let threads = thread_for_each_core();
        Self { len, batch, load: Arc::new(load), seed: None, drop_last: false, threads, shard: [0, 1] }
    }

    /// Gives each epoch its own order, which depends on `seed` and the epoch's number alone.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether an epoch's last batch is left out if it is short. By default it is kept.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// The most threads to load on. The batches do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Loads only this rank's share of each batch, for data-parallel training. The batch size stays that of all `ranks`
    /// together, and must be a multiple of their number.
    ///
    /// All ranks get equally many batches of equal sizes. For that, a short last batch is filled up to a multiple of
    /// `ranks` with the epoch's first items.
    pub fn shard(self, rank: usize, ranks: usize) -> Self {
        Self { shard: [rank, ranks], ..self }
    }

    /// One pass over the items. It is an error if the batch size or the number of threads is 0, or the shard does not
    /// fit the batch.
    pub fn epoch(&self, number: u64) -> Result<Epoch<T>> {
        if self.batch == 0 {
            return Err(Error::Loader("a batch holds at least one item".into()).into());
        }
        let [rank, ranks] = check_shard(self.shard, self.batch)?;
        if !self.batch.is_multiple_of(ranks) {
            return Err(Error::Loader(format!("a batch of {} does not divide among {ranks} ranks", self.batch)).into());
        }
        let mut order: Vec<_> = (0..self.len).collect();
        if let Some(seed) = self.seed {
            order.shuffle(&mut random_of_epoch(seed, number));
        }
        if self.drop_last {
            order.truncate(self.len - self.len % self.batch);
        }
        let positions = (rank..order.len().next_multiple_of(ranks)).step_by(ranks);
        let (order, batch) = (Vec::from_iter(positions.map(|at| order[at % order.len()])), self.batch / ranks);
        let items = Prefetcher::start(self.threads, batch.min(order.len()), self.load.clone())?;
        Ok(Epoch { batch, unrequested: order.into_iter(), items })
    }
}

fn unbox(error: Box<dyn error::Error + Send + Sync>, index: usize) -> ebbtide_device::Error {
    let own = error.downcast::<ebbtide_device::Error>().map(|own| *own);
    let own = own.or_else(|other| other.downcast::<Error>().map(|of_data| (*of_data).into()));
    own.unwrap_or_else(|foreign| ebbtide_device::Error::item(index, foreign))
}

impl<T> fmt::Debug for DataLoader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataLoader").field("len", &self.len).field("batch", &self.batch).finish_non_exhaustive()
    }
}

/// The batches of one [`DataLoader::epoch`].
///
/// Loading starts when the first batch is asked for, and then stays two batches ahead. So `skip` resumes an epoch,
/// and loads at most one skipped batch. An item's error is its batch's, and the next batch follows as usual; a panic
/// reaches the thread that iterates. A drop waits only for the items that are being loaded.
#[must_use]
pub struct Epoch<T> {
    batch: usize,
    unrequested: vec::IntoIter<usize>,
    items: Prefetcher<usize, Result<T>>,
}

impl<T> Iterator for Epoch<T> {
    type Item = Result<Vec<T>>;

    fn next(&mut self) -> Option<Self::Item> {
        let room = self.batch.saturating_mul(1 + BATCHES_AHEAD) - self.items.pending();
        self.unrequested.by_ref().take(room).for_each(|index| self.items.request(index));
        let count = self.batch.min(self.items.pending());
        (count > 0).then(|| self.items.take(count).collect())
    }

    fn nth(&mut self, batches: usize) -> Option<Self::Item> {
        let skipped = batches.saturating_mul(self.batch);
        let requested = skipped.min(self.items.pending());
        drop(self.items.take(requested));
        self.unrequested.by_ref().take(skipped - requested).for_each(drop);
        self.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let batches = (self.items.pending() + self.unrequested.len()).div_ceil(self.batch);
        (batches, Some(batches))
    }
}

impl<T> ExactSizeIterator for Epoch<T> {}

impl<T> FusedIterator for Epoch<T> {}

impl<T> fmt::Debug for Epoch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").field("batches_left", &self.len()).finish_non_exhaustive()
    }
}
