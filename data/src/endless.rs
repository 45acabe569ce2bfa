//! Full batches without end, for a loop that counts steps and not epochs.
//!
//! The consumer's thread draws every random number. The workers only carry the choices out, so their timing cannot
//! change a batch.

use std::sync::Arc;
use std::vec;

use ebbtide_device::Result;
use rand_chacha::ChaCha8Rng;

use crate::order::Order;
use crate::prefetch::{BATCHES_AHEAD, Prefetcher};
use crate::shard::Shard;

/// Varies items at random. It draws from the generator that also shuffles the epoch, so what it draws before the
/// shuffle changes the order, and what it draws after does not.
pub trait Augment<T>: Send + Sync + 'static {
    /// How one item is varied.
    type Choice: Copy + Send + 'static;

    /// Begins an item's choice. It is called for each, by index.
    fn draw_before_shuffle(&self, random: &mut ChaCha8Rng) -> Self::Choice;

    /// Completes an item's choice. It is called for each, in the epoch's order.
    fn draw_after_shuffle(&self, choice: Self::Choice, random: &mut ChaCha8Rng) -> Self::Choice;

    /// Runs on the loader's threads.
    fn apply(&self, item: T, choice: Self::Choice) -> Result<T>;
}

/// The batches of [`DataLoader::endless`](crate::DataLoader::endless).
pub struct Endless<T, A: Augment<T>> {
    order: Order,
    shard: Shard,
    augment: Arc<A>,
    epoch: u64,
    /// The rest of the epoch, for all ranks.
    unrequested: vec::IntoIter<(usize, A::Choice)>,
    items: Prefetcher<(usize, A::Choice), Result<T>>,
}

impl<T, A: Augment<T>> Endless<T, A> {
    pub(crate) fn start(
        order: Order,
        shard: Shard,
        augment: Arc<A>,
        items: Prefetcher<(usize, A::Choice), Result<T>>,
        first_batch: u64,
    ) -> Self {
        let (skipped, len) = (u128::from(first_batch) * order.batch as u128, order.len as u128);
        let epoch = (skipped / len) as u64;
        let unrequested = draw_epoch(&order, &*augment, epoch).split_off((skipped % len) as usize).into_iter();
        let mut batches = Self { order, shard, augment, epoch, unrequested, items };
        (0..BATCHES_AHEAD).for_each(|_| batches.request_batch());
        batches
    }

    fn request_batch(&mut self) {
        let mut batch = Vec::from_iter(self.unrequested.by_ref().take(self.order.batch));
        while batch.len() < self.order.batch {
            self.epoch = self.epoch.wrapping_add(1);
            self.unrequested = draw_epoch(&self.order, &*self.augment, self.epoch).into_iter();
            batch.extend(self.unrequested.by_ref().take(self.order.batch - batch.len()));
        }
        self.shard.select(batch.into_iter()).for_each(|job| self.items.request(job));
    }
}

impl<T, A: Augment<T>> Iterator for Endless<T, A> {
    type Item = Result<Vec<T>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.request_batch();
        Some(self.items.take(self.shard.count(self.order.batch)).collect())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (usize::MAX, None)
    }
}

/// Each index in the epoch's order, with its choice.
fn draw_epoch<T, A: Augment<T>>(order: &Order, augment: &A, epoch: u64) -> Vec<(usize, A::Choice)> {
    let random = &mut order.random(epoch);
    let choices: Vec<_> = (0..order.len).map(|_| augment.draw_before_shuffle(random)).collect();
    let indices = order.indices(epoch, random);
    indices.into_iter().map(|index| (index, augment.draw_after_shuffle(choices[index], random))).collect()
}
