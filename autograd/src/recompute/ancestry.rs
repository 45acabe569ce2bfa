//! What evicting one value would cost, and what its replay would need kept.

use std::{
    collections::HashSet,
    mem,
    sync::{Arc, Weak},
};

use ebbtide_device::Category;

use super::{
    Recipe,
    keeper::{Dropped, Keeper, State},
    recipe::Source,
    stretch::{Share, Stretch},
};
use crate::{deferred_drop::drop_iteratively, storage::Storage};

/// A value that lies this many unsaved calls from the last saved one is not worth making again.
const MAX_CALLS: usize = 4096;

/// Keeps alive all that an evicted value's replay needs: the calls back to the nearest saved values, and those.
pub(super) struct Holds {
    recipes: Vec<Arc<Recipe>>,
    keepers: Vec<Arc<Keeper>>,
    share: Share,
}

impl Drop for Holds {
    fn drop(&mut self) {
        drop_iteratively((mem::take(&mut self.recipes), mem::take(&mut self.keepers)));
    }
}

#[derive(Default)]
pub(super) struct Ancestry {
    recipes: Vec<Arc<Recipe>>,
    /// Saved values that its replay would start from, each with one of its keepers.
    starts: Vec<(Arc<Recipe>, usize, Arc<Keeper>)>,
    /// Those that it would start from and that have no recipe, such as weights.
    bases: Vec<Arc<Storage>>,
    /// Of the calls back to those.
    cost: f64,
    /// Where the starts are evicted themselves.
    behind: Vec<Arc<Stretch>>,
    /// Those of the evicted values whose replay starts from it.
    ahead: Vec<Arc<Stretch>>,
    /// The largest unsaved value on the way.
    pub largest_between: usize,
}

impl Ancestry {
    /// Walks back to saved values. `None` if it meets an operand that is gone for good.
    pub fn of(recipe: &Arc<Recipe>, output: usize) -> Option<Self> {
        let mut ancestry = Self { ahead: dependants(recipe, output), ..Self::default() };
        let (mut unvisited, mut seen) = (vec![recipe.clone()], HashSet::new());
        while let Some(recipe) = unvisited.pop() {
            if !seen.insert(recipe.sequence) {
                continue;
            }
            if seen.len() > MAX_CALLS {
                return None;
            }
            for source in recipe.sources() {
                let (maker, output) = match source {
                    Source::Inside(recipe, output) => (recipe.clone(), *output),
                    Source::Kept(keeper) => {
                        ancestry.start_from(keeper);
                        continue;
                    }
                    Source::Loose(storage, origin) => match origin.to_remake(storage) {
                        Some(maker) => maker,
                        None => {
                            ancestry.bases.push(storage.upgrade()?);
                            continue;
                        }
                    },
                };
                if let Some(keeper) = maker.keepers(output).pop() {
                    ancestry.start_from(&keeper);
                    ancestry.starts.push((maker, output, keeper));
                } else {
                    ancestry.largest_between = ancestry.largest_between.max(maker.outputs[output].1.bytes());
                    unvisited.push(maker);
                }
            }
            ancestry.cost += recipe.cost;
            ancestry.recipes.push(recipe);
        }
        Some(ancestry)
    }

    fn start_from(&mut self, keeper: &Keeper) {
        match keeper.state() {
            State::Held(_) => {}
            State::Dropped(Dropped { holds: Some(holds), .. }) => self.behind.push(holds.share.stretch()),
            State::Dropped(Dropped { recipe, .. }) => self.cost += recipe.cost,
        }
    }

    pub fn cost_of_replay(&self) -> f64 {
        self.cost + Stretch::cost_of(&self.behind)
    }

    /// The cost of the stretch that evicting it would make.
    pub fn cost_with_dependants(&self) -> f64 {
        self.cost + Stretch::cost_of(&self.neighbours())
    }

    fn neighbours(&self) -> Vec<Arc<Stretch>> {
        [&self.behind[..], &self.ahead].concat()
    }

    /// Commits to the eviction.
    pub fn hold(self) -> Arc<Holds> {
        let share = Share::join(self.cost, &self.neighbours());
        let Self { mut recipes, starts, bases, .. } = self;
        recipes.extend(starts.iter().map(|(recipe, ..)| recipe.clone()));
        let bases = bases.iter().map(|base| Keeper::new(base, Category::KeptInputs));
        let keepers = starts.iter().map(|(.., keeper)| keeper.clone()).chain(bases).collect();
        let holds = Arc::new(Holds { recipes, keepers, share });
        for (recipe, output, _) in starts {
            recipe.products[output].lock().dependants.push(Arc::downgrade(&holds));
        }
        holds
    }
}

fn dependants(recipe: &Recipe, output: usize) -> Vec<Arc<Stretch>> {
    let mut product = recipe.products[output].lock();
    product.dependants.retain(|holds| holds.strong_count() > 0);
    let dependants: Vec<_> = product.dependants.iter().filter_map(Weak::upgrade).collect();
    // One of them may be the last handle, and must not drop under the lock.
    drop(product);
    dependants.iter().map(|holds| holds.share.stretch()).collect()
}
