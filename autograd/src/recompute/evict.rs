//! Choosing saved values to drop when a device runs short.
//!
//! It drops first what is cheapest to make again for each byte, and needed last (compare Dynamic Tensor
//! Rematerialization, Kirisame et al. 2021). A value's cost includes that of its evicted neighbours on both sides, so
//! long runs of evicted values grow dear, and what survives between them acts as a checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    mem,
    sync::{Arc, Weak},
};

use ebbtide_device::{Category, Reclaim};
use parking_lot::Mutex;

use super::{
    Origin, Recipe,
    keeper::{Dropped, Keeper, State},
    recipe::Source,
    replay::ValueId,
};
use crate::{deferred_drop::drop_iteratively, storage::Storage};

/// Only the oldest candidates compete at a time, so that a choice takes no longer on a long tape.
const WINDOW: usize = 1024;
/// Ranking more candidates than this takes far longer than an op, so one ranking then frees at least 1/32 of their bytes.
const MANY_CANDIDATES: usize = 256;
const BATCH_DIVISOR: usize = 32;
/// A value that lies this many unsaved calls from the last saved one is not worth making again.
const MOST_CALLS: usize = 4096;
/// A value is *bulky* if its replay passes through an unsaved one that is this many times larger. Evicting it can raise
/// the peak, so it goes last. Otherwise a larger budget could evict what a smaller one keeps, and fail for it.
const BULKY_RATIO: usize = 2;

/// A device's saved values that hold bytes and have a recipe.
#[derive(Default)]
pub(super) struct Evictor {
    values: Mutex<BTreeMap<ValueId, Weak<Recipe>>>,
    /// One thread chooses at a time. Two would both evict the same value, and each take the other's look at a value
    /// for a tensor that holds it.
    choosing: Mutex<()>,
}

/// Keeps alive all that an evicted value's replay needs: the calls back to the nearest saved values, and those.
#[derive(Default)]
pub(super) struct Holds {
    recipes: Vec<Arc<Recipe>>,
    keepers: Vec<Arc<Keeper>>,
    /// Of the replay as things stood, evicted ancestors included.
    cost: f64,
}

impl Drop for Holds {
    fn drop(&mut self) {
        drop_iteratively((mem::take(&mut self.recipes), mem::take(&mut self.keepers)));
    }
}

struct Candidate {
    recipe: Arc<Recipe>,
    output: usize,
    bytes: usize,
    /// The sequence number of the keeper that needs it first.
    needed: u64,
}

/// What evicting a value would involve.
#[derive(Default)]
struct Ancestry {
    holds: Holds,
    /// Saved values that its replay would start from.
    starts: Vec<(Arc<Recipe>, usize)>,
    /// Those that it would start from and that have no recipe, such as weights.
    bases: Vec<Arc<Storage>>,
    /// The largest unsaved value on the way.
    largest_between: usize,
}

impl Evictor {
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
            let is_allowed = |it: &Ancestry| {
                it.holds.cost <= most_cost && (bulky || it.largest_between <= BULKY_RATIO * candidate.bytes)
            };
            let Some(ancestry) = Ancestry::of(&candidate.recipe).filter(is_allowed) else {
                continue;
            };
            let true_key = key(index, ancestry.holds.cost + candidate.cost_to_dependants());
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

    fn cost_to_dependants(&self) -> f64 {
        let mut product = self.recipe.products[self.output].lock();
        product.dependants.retain(|holds| holds.strong_count() > 0);
        let dependants: Vec<_> = product.dependants.iter().filter_map(Weak::upgrade).collect();
        drop(product);
        dependants.iter().map(|holds| holds.cost).fold(0.0, f64::max)
    }

    fn evict(&self, Ancestry { mut holds, starts, bases, .. }: Ancestry) {
        holds.keepers.extend(bases.iter().map(|base| Keeper::new(base, Category::KeptInputs)));
        let holds = Arc::new(holds);
        for (recipe, output) in starts {
            recipe.products[output].lock().dependants.push(Arc::downgrade(&holds));
        }
        let dropped = Dropped { recipe: self.recipe.clone(), output: self.output, depth: 0, holds: Some(holds) };
        self.recipe.keepers(self.output).iter().for_each(|keeper| keeper.set(State::Dropped(dropped.clone())));
    }
}

impl Ancestry {
    /// Walks back to saved values. `None` if it meets an operand that is gone for good.
    fn of(recipe: &Arc<Recipe>) -> Option<Self> {
        let (mut ancestry, mut behind) = (Self::default(), 0.0_f64);
        let (mut unvisited, mut seen) = (vec![recipe.clone()], HashSet::new());
        while let Some(recipe) = unvisited.pop() {
            if !seen.insert(recipe.sequence) {
                continue;
            }
            if seen.len() > MOST_CALLS {
                return None;
            }
            for source in recipe.sources() {
                let (maker, output) = match source {
                    Source::Inside(recipe, output) => (recipe.clone(), *output),
                    Source::Kept(keeper) => {
                        behind = behind.max(cost_of(keeper));
                        continue;
                    }
                    Source::Loose(storage, origin) => match origin.as_ref().and_then(Origin::upgrade) {
                        Some(maker) => maker,
                        None => {
                            ancestry.bases.push(storage.upgrade()?);
                            continue;
                        }
                    },
                };
                if let Some(keeper) = maker.keepers(output).pop() {
                    behind = behind.max(cost_of(&keeper));
                    ancestry.holds.keepers.push(keeper);
                    ancestry.holds.recipes.push(maker.clone());
                    ancestry.starts.push((maker, output));
                } else {
                    ancestry.largest_between = ancestry.largest_between.max(maker.outputs[output].1.bytes());
                    unvisited.push(maker);
                }
            }
            ancestry.holds.cost += recipe.cost;
            ancestry.holds.recipes.push(recipe);
        }
        // Evicted ancestors share most of their own, so a sum would count those many times over.
        ancestry.holds.cost += behind;
        Some(ancestry)
    }
}

fn cost_of(keeper: &Keeper) -> f64 {
    match keeper.state() {
        State::Held(_) => 0.0,
        State::Dropped(dropped) => dropped.holds.map_or(dropped.recipe.cost, |holds| holds.cost),
    }
}
