//! When a thread records recipes, and who gets them.

use std::{
    cell::RefCell,
    marker::PhantomData,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use super::Recipe;
use crate::{is_grad_enabled, storage::Storage};

/// The ids of the regions around a point in the program, outermost first.
pub(super) type Path = Arc<[u64]>;

#[derive(Default)]
struct Recording {
    path: Path,
    /// A later op of the outermost region may still save what any of these made.
    of_regions: Vec<Arc<Recipe>>,
    open_entries: usize,
    of_entries: Vec<Arc<Recipe>>,
}

thread_local! {
    static RECORDING: RefCell<Recording> = RefCell::default();
}

/// Runs `region` once, and keeps for backward only what it read from outside. Backward makes the rest again.
///
/// It replays kernel calls, not the closure. So the closure may borrow anything, dropout draws the same mask,
/// running statistics move once, and the gradients are those of the plain pass. Regions nest. A region covers the
/// calling thread, and under [`no_grad`](crate::no_grad) it does nothing.
///
/// ```
/// # use ebbtide_autograd::*;
/// # use ebbtide_device::{DType, Device};
/// # let device = Device::dry();
/// let x = Tensor::ones([1 << 18], DType::F32, &device).tracked();
/// let y = checkpoint(|| x.clone().tanh().exp().sin());
/// assert_eq!(device.memory_stats().allocated, "2MiB".parse()?, "x and y, and nothing between them");
/// let gradients = y.sum_all().backward()?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
pub fn checkpoint<R>(region: impl FnOnce() -> R) -> R {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);

    struct Leave(Path);
    impl Drop for Leave {
        fn drop(&mut self) {
            let _recipes = RECORDING.with_borrow_mut(|recording| {
                recording.path = self.0.clone();
                self.0.is_empty().then(|| mem::take(&mut recording.of_regions))
            });
        }
    }

    if !is_grad_enabled() {
        return region();
    }
    let _leave = RECORDING.with_borrow_mut(|recording| {
        let path = recording.path.iter().copied().chain([NEXT_ID.fetch_add(1, Ordering::Relaxed)]).collect();
        Leave(mem::replace(&mut recording.path, path))
    });
    region()
}

/// Runs `work` as if no region and no entry were open.
pub(crate) fn unrecorded<R>(work: impl FnOnce() -> R) -> R {
    struct Resume(Recording);
    impl Drop for Resume {
        fn drop(&mut self) {
            RECORDING.set(mem::take(&mut self.0));
        }
    }
    let _resume = Resume(RECORDING.take());
    work()
}

/// The time from making a tape entry to recording it. The entry owns the recipes of the calls in between.
pub(crate) struct EntrySpan {
    first: usize,
    on_one_thread: PhantomData<*const ()>,
}

impl EntrySpan {
    pub fn open() -> Self {
        RECORDING.with_borrow_mut(|recording| {
            recording.open_entries += 1;
            Self { first: recording.of_entries.len(), on_one_thread: PhantomData }
        })
    }

    /// An entry that is open around this one shares them, since its op may drop this one's result and so this entry.
    pub fn take_recipes(&self) -> Vec<Arc<Recipe>> {
        RECORDING.with_borrow_mut(|Recording { of_entries, open_entries, .. }| {
            let first = self.first.min(of_entries.len());
            if *open_entries > 1 { of_entries[first..].to_vec() } else { of_entries.split_off(first) }
        })
    }
}

impl Drop for EntrySpan {
    fn drop(&mut self) {
        let _unowned = RECORDING.with_borrow_mut(|Recording { of_entries, open_entries, .. }| {
            *open_entries = open_entries.saturating_sub(1);
            (*open_entries == 0).then(|| mem::take(of_entries))
        });
    }
}

/// Whether a call that overwrote this storage now would have to keep its bytes, as an input of the open region.
pub(crate) fn would_keep(storage: &Storage) -> bool {
    let path = path();
    !path.is_empty() && storage.maker().is_none_or(|(recipe, _)| shared_depth(&path, &recipe.path) == 0)
}

pub(crate) fn is_in_checkpoint() -> bool {
    !path().is_empty()
}

pub(super) fn path() -> Path {
    RECORDING.with_borrow(|recording| recording.path.clone())
}

pub(super) fn is_recording() -> bool {
    RECORDING.with_borrow(|recording| !recording.path.is_empty() || recording.open_entries > 0)
}

pub(super) fn hand_to_owner(recipe: Arc<Recipe>) {
    RECORDING.with_borrow_mut(|Recording { of_regions, of_entries, .. }| {
        if recipe.path.is_empty() { of_entries } else { of_regions }.push(recipe);
    });
}

/// The number of regions that enclose both.
pub(super) fn shared_depth(a: &[u64], b: &[u64]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
