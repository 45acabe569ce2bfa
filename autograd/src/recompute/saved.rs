use std::{mem, sync::Arc};

use parking_lot::Mutex;

use super::{
    recipe::Recipe,
    region::{self, shared_depth},
    replay::replay,
};
use crate::{
    Tensor,
    storage::{Storage, View},
};

/// A tensor that a backward rule will need. Within a checkpoint it holds no bytes until then.
pub struct Saved {
    keeper: Arc<Keeper>,
    view: View,
}

impl Tensor {
    /// Keeps it for a backward rule. A rule that captured the tensor itself would defeat checkpoints.
    pub fn save(&self) -> Saved {
        Saved { keeper: Keeper::new(&self.storage), view: self.view }
    }
}

impl Saved {
    /// The tensor, off the tape, made again if need be. Drop it as soon as the rule is done with it.
    pub fn take(self) -> Tensor {
        let storage = match self.keeper.state() {
            State::Held(storage) => storage,
            State::Dropped { recipe, output, depth } => replay(recipe, output, depth),
        };
        Tensor { storage, view: self.view, edge: None }
    }
}

/// One claim on a value.
pub(super) struct Keeper(Mutex<State>);

#[derive(Clone)]
pub(super) enum State {
    Held(Arc<Storage>),
    /// The innermost region around both the value's making and its saving is `recipe.path[depth - 1]`.
    /// The value comes back for good when backward reaches that region.
    Dropped {
        recipe: Arc<Recipe>,
        output: usize,
        depth: usize,
    },
}

impl Keeper {
    pub fn new(storage: &Arc<Storage>) -> Arc<Self> {
        if let Some((recipe, output)) = storage.maker() {
            let depth = region::current().map_or(0, |path| shared_depth(&path, &recipe.path));
            if depth > 0 {
                let keeper = Arc::new(Self(Mutex::new(State::Dropped { recipe: recipe.clone(), output, depth })));
                recipe.products[output].lock().waiting.push(Arc::downgrade(&keeper));
                return keeper;
            }
            // The bytes stay anyway, so those who went without may as well share them.
            hand_out(&recipe, output, storage, usize::MAX);
        }
        Arc::new(Self(Mutex::new(State::Held(storage.clone()))))
    }

    pub fn state(&self) -> State {
        self.0.lock().clone()
    }
}

/// Gives a value to everyone who waits for it, if one of them does so at `most_depth` or further out.
pub(super) fn hand_out(recipe: &Recipe, output: usize, storage: &Arc<Storage>, most_depth: usize) {
    let keepers: Vec<_> = recipe.products[output].lock().waiting.iter().filter_map(|weak| weak.upgrade()).collect();
    let is_due = |keeper: &Arc<Keeper>| matches!(keeper.state(), State::Dropped { depth, .. } if depth <= most_depth);
    if keepers.iter().any(is_due) {
        recipe.products[output].lock().waiting.clear();
        for keeper in keepers {
            // Bound to a name, so that the recipe is dropped after the lock.
            let _dropped = mem::replace(&mut *keeper.0.lock(), State::Held(storage.clone()));
        }
    }
}
