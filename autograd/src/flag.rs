//! A thread's flag that holds for the length of a closure.

use std::{cell::Cell, thread::LocalKey};

/// Puts the old value back even after a panic.
pub(crate) fn with_flag<R>(flag: &'static LocalKey<Cell<bool>>, value: bool, work: impl FnOnce() -> R) -> R {
    struct Restore(&'static LocalKey<Cell<bool>>, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(flag, flag.replace(value));
    work()
}
