use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use super::recipe::Recipe;
use crate::{is_grad_enabled, storage::Storage};

/// The ids of the regions around a point in the program, outermost first.
pub(super) type Path = Arc<[u64]>;

struct Open {
    path: Path,
    /// A later op of the outermost region may still save what any of these made.
    recipes: Vec<Arc<Recipe>>,
}

thread_local! {
    static OPEN: RefCell<Option<Open>> = const { RefCell::new(None) };
}

/// Runs `region` once, and keeps for backward only what it read from outside. Backward makes the rest again.
///
/// It replays kernel calls, not the closure. So the closure may borrow anything, dropout draws the same mask,
/// running statistics move once, and the gradients are those of the plain pass. Regions nest. A region covers the
/// calling thread, and under [`no_grad`](crate::no_grad) it does nothing.
pub fn checkpoint<R>(region: impl FnOnce() -> R) -> R {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);

    struct Leave(Option<Path>);
    impl Drop for Leave {
        fn drop(&mut self) {
            let open = OPEN.take();
            OPEN.set(self.0.take().zip(open).map(|(path, open)| Open { path, recipes: open.recipes }));
        }
    }

    if !is_grad_enabled() {
        return region();
    }
    let outer = current();
    let path = outer.iter().flat_map(|path| path.iter().copied()).chain([NEXT_ID.fetch_add(1, Ordering::Relaxed)]);
    OPEN.set(Some(Open { path: path.collect(), recipes: OPEN.take().map(|open| open.recipes).unwrap_or_default() }));
    let _leave = Leave(outer);
    region()
}

/// Runs `work` as if no region were open.
pub(crate) fn outside_regions<R>(work: impl FnOnce() -> R) -> R {
    struct Reopen(Option<Open>);
    impl Drop for Reopen {
        fn drop(&mut self) {
            OPEN.set(self.0.take());
        }
    }
    let _reopen = Reopen(OPEN.take());
    work()
}

/// Whether a call that reads this storage now would keep its bytes, as an input of the open region.
pub(crate) fn would_keep(storage: &Storage) -> bool {
    current().is_some_and(|path| storage.maker().is_none_or(|(recipe, _)| shared_depth(&path, &recipe.path) == 0))
}

pub(super) fn current() -> Option<Path> {
    OPEN.with_borrow(|open| Some(open.as_ref()?.path.clone()))
}

pub(super) fn keep_while_open(recipe: Arc<Recipe>) {
    OPEN.with_borrow_mut(|open| open.as_mut().expect("a region is open").recipes.push(recipe));
}

/// The number of regions that enclose both.
pub(super) fn shared_depth(a: &[u64], b: &[u64]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
