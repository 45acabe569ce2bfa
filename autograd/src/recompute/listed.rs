//! Each thread's list of the values that it has deferred, oldest first. Some may have been made, or be gone.

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{defer::Ids, records::ValueId};
use crate::flag::with_flag;

/// The most values of one device that a thread keeps track of.
const MAX_LISTED: usize = 64;

/// A graph's way to its part of the lists. It holds what ended threads have left, until another takes that over.
#[derive(Default)]
pub(super) struct Listed(Arc<Mutex<Ids>>);

#[derive(Default)]
struct List(Vec<(Weak<Mutex<Ids>>, ValueId)>);

thread_local! {
    static LIST: RefCell<List> = RefCell::default();
    static IS_ASIDE: Cell<bool> = const { Cell::new(false) };
    static IS_LAZY: Cell<bool> = const { Cell::new(false) };
}

impl Drop for List {
    fn drop(&mut self) {
        for (left, id) in &self.0 {
            left.upgrade().inspect(|left| left.lock().push(*id));
        }
    }
}

impl Listed {
    pub fn push(&self, id: ValueId) {
        let pushed = LIST.try_with(|list| {
            let List(list) = &mut *list.borrow_mut();
            // Only devices that this thread no longer uses can fill it so far.
            if list.len() >= 3 * MAX_LISTED {
                list.remove(0);
            }
            list.push((Arc::downgrade(&self.0), id));
        });
        pushed.unwrap_or_else(|_| self.0.lock().push(id));
    }

    pub fn is_crowded(&self) -> bool {
        let own = |list: &List| list.0.iter().filter(|(graph, _)| self.is(graph)).count();
        LIST.try_with(|list| own(&list.borrow()) >= MAX_LISTED).unwrap_or(false)
    }

    /// This thread's, after those of the threads that have ended.
    pub fn take(&self) -> Ids {
        let mut ids = std::mem::take(&mut *self.0.lock());
        let _ = LIST.try_with(|list| {
            ids.extend(list.borrow_mut().0.extract_if(.., |(graph, _)| self.is(graph)).map(|(_, id)| id));
        });
        ids
    }

    fn is(&self, graph: &Weak<Mutex<Ids>>) -> bool {
        graph.as_ptr() == Arc::as_ptr(&self.0)
    }
}

/// Runs `work` that is no step of the program, such as what is done with a gradient within backward. A product that it
/// does not read goes on waiting for its sum, so the program gives the same bits without it.
pub(crate) fn aside<R>(work: impl FnOnce() -> R) -> R {
    with_flag(&IS_ASIDE, true, work)
}

/// Runs `work` so that the values that it defers are not listed. They are made only if they are needed.
pub(crate) fn lazily<R>(work: impl FnOnce() -> R) -> R {
    with_flag(&IS_LAZY, true, work)
}

pub(super) fn is_aside() -> bool {
    IS_ASIDE.get()
}

pub(super) fn is_lazy() -> bool {
    IS_LAZY.get()
}
