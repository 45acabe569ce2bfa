//! A loader's settings, and the two ways to iterate over it.

use std::num::NonZero;
use std::sync::Arc;
use std::{error, fmt, thread};

use ebbtide_device::{Error, Result};

use crate::endless::{Augment, Endless};
use crate::epoch::Epoch;
use crate::order::Order;
use crate::prefetch::Prefetcher;
use crate::shard::Shard;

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
    seed: u64,
    is_shuffled: bool,
    drop_last: bool,
    threads: usize,
    shard: Shard,
}

impl<T: Send + 'static> DataLoader<T> {
    /// Batches of `batch` items, from `load(0)` to `load(len - 1)` in order, with a thread for each core.
    ///
    /// `load` may use `?` on any error that is `Send + Sync + 'static`, so pass a function with its own error type as
    /// `|index| Ok(load(index)?)`. Errors of ebbtide reach the loop as they are, and any other as the source of an
    /// [`Error::Item`].
    pub fn new(
        len: usize,
        batch: usize,
        load: impl Fn(usize) -> Result<T, Box<dyn error::Error + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        let load = move |index| load(index).map_err(|error| unbox(error, index));
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            len,
            batch,
            load: Arc::new(load),
            seed: 0,
            is_shuffled: false,
            drop_last: false,
            threads,
            shard: Shard::WHOLE,
        }
    }

    /// Gives each epoch its own order, which depends on `seed` and the epoch's number alone.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed, is_shuffled: true, ..self }
    }

    /// Seeds the augmentation of [`endless`](Self::endless), and keeps the order.
    #[doc(hidden)]
    pub fn in_order(self, seed: u64) -> Self {
        Self { seed, is_shuffled: false, ..self }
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
        Self { shard: Shard { rank, ranks }, ..self }
    }

    /// One pass over the items. It is an error if the batch size or the number of threads is 0, or the shard does not
    /// fit the batch.
    pub fn epoch(&self, number: u64) -> Result<Epoch<T>> {
        self.check_batch()?;
        let (order, ranks) = (Order::new(self.len, self.batch, self.seed, self.is_shuffled), self.shard.ranks);
        if !self.batch.is_multiple_of(ranks) {
            return Err(Error::Loader(format!("a batch of {} does not divide among {ranks} ranks", self.batch)));
        }
        let mut indices = order.indices(number, &mut order.random(number));
        if self.drop_last {
            indices.truncate(self.len - self.len % self.batch);
        }
        let filled = indices.iter().copied().cycle().take(indices.len().next_multiple_of(ranks));
        let (indices, batch) = (Vec::from_iter(self.shard.select(filled)), self.batch / ranks);
        let items = Prefetcher::start(self.threads, batch.min(indices.len()), self.load.clone())?;
        Ok(Epoch::new(indices, batch, items))
    }

    /// Full batches without end, which span epochs, from batch number `first_batch` on. It starts loading at once.
    ///
    /// Each item passes through `augment`. Where `groups` gives each item's group, a batch holds items of one, or of
    /// neighbouring ones. Where a batch does not divide among the ranks, the lower ranks get one item more.
    #[doc(hidden)]
    pub fn endless<A: Augment<T>>(
        &self,
        first_batch: u64,
        groups: Option<Vec<i8>>,
        augment: A,
    ) -> Result<Endless<T, A>> {
        self.check_batch()?;
        if self.len == 0 {
            return Err(Error::Loader("there are no items to repeat".into()));
        }
        let order = Order::new(self.len, self.batch, self.seed, self.is_shuffled).grouped(groups);
        let (load, augment) = (self.load.clone(), Arc::new(augment));
        let of_workers = augment.clone();
        let work = move |(index, choice)| of_workers.apply(load(index)?, choice);
        let items = Prefetcher::start(self.threads, self.batch, Arc::new(work))?;
        Ok(Endless::start(order, self.shard, augment, items, first_batch))
    }

    fn check_batch(&self) -> Result<()> {
        if self.batch == 0 {
            return Err(Error::Loader("a batch holds at least one item".into()));
        }
        self.shard.check(self.batch)
    }
}

fn unbox(error: Box<dyn error::Error + Send + Sync>, index: usize) -> Error {
    error.downcast::<Error>().map_or_else(|foreign| Error::item(index, foreign), |own| *own)
}

impl<T> fmt::Debug for DataLoader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataLoader").field("len", &self.len).field("batch", &self.batch).finish_non_exhaustive()
    }
}
