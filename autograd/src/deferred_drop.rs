//! Drops long chains in a loop, since a recursive drop of a million entries would overflow the stack.

use std::{any::Any, cell::RefCell};

thread_local! {
    /// `Some` while an outer call is draining it.
    static QUEUE: RefCell<Option<Vec<Box<dyn Any>>>> = const { RefCell::new(None) };
}

/// Drops `links` before the outermost call on this thread returns.
pub(crate) fn drop_iteratively(links: impl Any) {
    let outermost = QUEUE.try_with(|queue| {
        let mut queue = queue.borrow_mut();
        let outermost = queue.is_none();
        queue.get_or_insert_default().push(Box::new(links));
        outermost
    });
    if outermost != Ok(true) {
        return;
    }
    struct Close;
    impl Drop for Close {
        fn drop(&mut self) {
            drop(QUEUE.take());
        }
    }
    let _close = Close;
    while let Some(links) = QUEUE.with_borrow_mut(|queue| queue.as_mut()?.pop()) {
        drop(links);
    }
}
