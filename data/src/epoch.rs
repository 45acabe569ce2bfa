//! The batches of one pass over the items.

use std::iter::FusedIterator;
use std::{fmt, vec};

use ebbtide_device::Result;

use crate::prefetch::{BATCHES_AHEAD, Prefetcher};

/// The batches of one [`DataLoader::epoch`](crate::DataLoader::epoch).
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

impl<T> Epoch<T> {
    pub(crate) fn new(indices: Vec<usize>, batch: usize, items: Prefetcher<usize, Result<T>>) -> Self {
        Self { batch, unrequested: indices.into_iter(), items }
    }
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
