//! Choosing saved values to drop when a device runs short.
//!
//! It drops first what is cheapest to make again for each byte, and needed last (compare Dynamic Tensor
//! Rematerialization, Kirisame et al. 2021). A value's cost includes that of the evicted stretches on both sides,
//! so long stretches grow dear, and what survives between them acts as a checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use ebbtide_device::Reclaim;
use parking_lot::Mutex;

use super::{
    Recipe,
    ancestry::Ancestry,
    keeper::{Dropped, State},
    replay::ValueId,
};

/// Only the oldest candidates compete at a time, so that a choice takes no longer on a long tape.
const WINDOW: usize = 1024;
/// Ranking more candidates than this takes far longer than an op, so one ranking then frees at least 1/32 of their bytes.
const MANY_CANDIDATES: usize = 256;
const BATCH_DIVISOR: usize = 32;
/// A value is *bulky* if its replay passes through an unsaved one that is this many times larger. Evicting it can raise
/// the peak, so it goes last. Otherwise a larger budget could evict what a smaller one keeps, and fail for it.
const BULKY_RATIO: usize = 2;
/// Nor is it bulky if that one is this many times smaller than the candidates together. Sparing a recurrent net's gates
/// would leave none of its states to replay from.
const NEGLIGIBLE_RATIO: usize = 8;

/// A device's saved values that hold bytes and have a recipe.
#[derive(Default)]
pub(super) struct Evictor {
    values: Mutex<BTreeMap<ValueId, Weak<Recipe>>>,
    /// One thread chooses at a time. Two would both evict the same value, and each take the other's look at a value
    /// for a tensor that holds it.
    choosing: Mutex<()>,
    keepers: AtomicU64,
}

struct Candidate {
    recipe: Arc<Recipe>,
    output: usize,
    bytes: usize,
    /// The sequence number of the keeper that needs it first.
    needed: u64,
}

impl Evictor {
    /// The gaps between these numbers weigh in each choice, so other devices' work must not widen them.
    pub fn number_a_keeper(&self) -> u64 {
        self.keepers.fetch_add(1, Ordering::Relaxed)
    }

    /// Says whether it was a candidate already.
    pub fn offer(&self, recipe: &Arc<Recipe>, output: usize) -> bool {
        self.values.lock().insert((recipe.sequence, output), Arc::downgrade(recipe)).is_some()
    }

    pub fn forget(&self, value: ValueId) {
        self.values.lock().remove(&value);
    }

    /// Evicts among `window`, the best first, until `bytes` are free. Says how many were freed.
    fn evict_among(&self, window: &[(ValueId, Weak<Recipe>)], bytes: usize, most_cost: f64, bulky: bool) -> usize {
        let candidate = |((_, output), recipe): &(ValueId, Weak<Recipe>)| Candidate::new(recipe.upgrade()?, *output);
        let candidates: Vec<_> = window.iter().filter_map(candidate).collect();
        let evictable: usize = candidates.iter().map(|candidate| candidate.bytes).sum();
        let bytes = if candidates.len() > MANY_CANDIDATES { bytes.max(evictable / BATCH_DIVISOR) } else { bytes };
        let soonest = candidates.iter().map(|candidate| candidate.needed).max().unwrap_or(0);
        // Positive floats order as their bits do.
        let key = |index: usize, cost: f64| {
            let Candidate { bytes, needed, .. } = candidates[index];
            ((cost / (bytes as f64 * (soonest - needed + 1) as f64)).to_bits(), index)
        };
        // A call's own cost is a lower bound, so only those that reach the front need their ancestry walked.
        let mut queue: BTreeSet<_> =
            (0..candidates.len()).map(|index| key(index, candidates[index].recipe.cost)).collect();
        let mut freed = 0;
        while freed < bytes
            && let Some((_, index)) = queue.pop_first()
        {
            let candidate = &candidates[index];
            let most_between = (BULKY_RATIO * candidate.bytes).max(evictable / NEGLIGIBLE_RATIO);
            let is_allowed =
                |it: &Ancestry| (bulky || it.largest_between <= most_between) && it.cost_of_replay() <= most_cost;
            let Some(ancestry) = Ancestry::of(&candidate.recipe, candidate.output).filter(is_allowed) else {
                continue;
            };
            let true_key = key(index, ancestry.cost_with_dependants());
            if queue.first().is_some_and(|next| *next < true_key) {
                queue.insert(true_key);
            } else {
                self.forget((candidate.recipe.sequence, candidate.output));
                candidate.evict(ancestry);
                freed += candidate.bytes;
            }
        }
        freed
    }

    fn evict(&self, bytes: usize, most_cost: f64, bulky: bool) -> usize {
        let (mut freed, mut from) = (0, (0, 0));
        while freed < bytes {
            let window: Vec<_> =
                self.values.lock().range(from..).take(WINDOW).map(|(id, recipe)| (*id, recipe.clone())).collect();
            let Some(&((sequence, output), _)) = window.last() else { break };
            freed += self.evict_among(&window, bytes - freed, most_cost, bulky);
            from = (sequence, output + 1);
        }
        freed
    }
}

impl Reclaim for Evictor {
    fn reclaim(&self, bytes: usize, most_cost: Option<f64>) -> usize {
        let _choosing = self.choosing.lock();
        match self.evict(bytes, most_cost.unwrap_or(f64::INFINITY), false) {
            0 if most_cost.is_none() => self.evict(bytes, f64::INFINITY, true),
            freed => freed,
        }
    }
}

impl Candidate {
    /// `None` unless keepers alone hold the value: with a tensor still on it, evicting would free nothing.
    fn new(recipe: Arc<Recipe>, output: usize) -> Option<Self> {
        let storage = recipe.products[output].lock().live.upgrade()?;
        let keepers = recipe.keepers(output);
        let holders = keepers.iter().filter(|keeper| keeper.is_held()).count();
        let (bytes, needed) = (storage.bytes(), keepers.iter().map(|keeper| keeper.sequence).max()?);
        (bytes > 0 && Arc::strong_count(&storage) == holders + 1).then_some(Self { recipe, output, bytes, needed })
    }

    fn evict(&self, ancestry: Ancestry) {
        let holds = Some(ancestry.hold());
        let dropped = Dropped { recipe: self.recipe.clone(), output: self.output, depth: 0, holds };
        self.recipe.keepers(self.output).iter().for_each(|keeper| keeper.set(State::Dropped(dropped.clone())));
    }
}
