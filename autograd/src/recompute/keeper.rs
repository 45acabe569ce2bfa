use std::{
    mem,
    sync::{Arc, OnceLock},
};

use ebbtide_device::Category;
use parking_lot::Mutex;

use super::{
    Recipe,
    ancestry::Holds,
    evict::Evictor,
    region::{self, shared_depth},
};
use crate::storage::Storage;

/// One claim on a value, by a backward rule or by a recipe.
pub(super) struct Keeper {
    state: Mutex<State>,
    /// For a value that has its bytes back, and that nothing else would let the tape evict.
    recipe: OnceLock<Arc<Recipe>>,
    category: Category,
    /// Backward needs those with higher numbers sooner.
    pub sequence: u64,
}

#[derive(Clone)]
pub(super) enum State {
    Held(Arc<Storage>),
    Dropped(Dropped),
}

/// A value without its bytes.
#[derive(Clone)]
pub(super) struct Dropped {
    pub recipe: Arc<Recipe>,
    pub output: usize,
    /// The number of regions around both the value's making and its saving. The value comes back for good when
    /// backward reaches the innermost of them. For an evicted value it is 0, so any replay that passes brings it back.
    pub depth: usize,
    /// What an evicted value's replay needs. A region's recipes hold that themselves.
    pub holds: Option<Arc<Holds>>,
}

impl Keeper {
    pub fn new(storage: &Arc<Storage>, category: Category) -> Arc<Self> {
        let evictor = storage.device.reclaimer::<Evictor>();
        let maker = storage.maker();
        let depth = maker.as_ref().map_or(0, |(recipe, _)| shared_depth(&region::path(), &recipe.path));
        let state = match maker.clone() {
            Some((recipe, output)) if depth > 0 => State::Dropped(Dropped { recipe, output, depth, holds: None }),
            _ => State::Held(storage.clone()),
        };
        state.book(category, 1);
        let sequence = evictor.number_a_keeper();
        let keeper = Arc::new(Self { state: Mutex::new(state), recipe: OnceLock::new(), category, sequence });
        if let Some((recipe, output)) = maker {
            // The first to keep the bytes shares them with those who went without.
            if depth == 0 && !evictor.offer(&recipe, output) {
                hand_out(&recipe, output, storage, usize::MAX, false);
            }
            recipe.products[output].lock().keepers.push(Arc::downgrade(&keeper));
        }
        keeper
    }

    pub fn state(&self) -> State {
        self.state.lock().clone()
    }

    pub fn is_held(&self) -> bool {
        matches!(*self.state.lock(), State::Held(_))
    }

    pub fn set(&self, state: State) {
        state.book(self.category, 1);
        // Bound to a name, so that it is dropped after the lock.
        let old = mem::replace(&mut *self.state.lock(), state);
        old.book(self.category, -1);
    }
}

impl State {
    fn book(&self, category: Category, change: isize) {
        if let Self::Held(storage) = self
            && let Ok(buffer) = &storage.buffer
        {
            buffer.claim(category, change);
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.state.get_mut().book(self.category, -1);
    }
}

/// Gives a value to all its keepers, if one of them went without it at `most_depth` or further out.
pub(super) fn hand_out(
    recipe: &Arc<Recipe>,
    output: usize,
    storage: &Arc<Storage>,
    most_depth: usize,
    with_recipe: bool,
) {
    let keepers = recipe.keepers(output);
    if keepers.iter().any(|keeper| matches!(keeper.state(), State::Dropped(dropped) if dropped.depth <= most_depth)) {
        for keeper in keepers {
            if with_recipe {
                keeper.recipe.get_or_init(|| recipe.clone());
            }
            keeper.set(State::Held(storage.clone()));
        }
        recipe.device.reclaimer::<Evictor>().offer(recipe, output);
    }
}
