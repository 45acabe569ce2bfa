//! The errors that a thread's ops have met, and that it has not been told of. Other threads never get them.

use std::{
    cell::RefCell,
    mem,
    sync::{Arc, Weak},
};

use crate::{Checks, Device, Error, Result, device::Shared};

/// One thread's, on one device.
#[derive(Default)]
struct Unread {
    /// From an op that could not run.
    error: Option<Error>,
    of_ops: Checks,
    of_steps: Checks,
}

thread_local! {
    static UNREAD: RefCell<Vec<(Weak<Shared>, Unread)>> = RefCell::default();
}

impl Device {
    /// Keeps an error that an op could not return, for `sync`.
    #[doc(hidden)]
    pub fn defer_error(&self, error: &Error) {
        self.with_unread(|unread| unread.error = unread.error.take().or_else(|| Some(error.clone())));
    }

    /// Notes that a deferred error has reached the user, and gives it.
    #[doc(hidden)]
    pub fn acknowledge_error(&self) -> Option<Error> {
        self.with_unread(|unread| unread.error.take())
    }

    /// Keeps an op's checks for [`settle`](Self::settle).
    #[doc(hidden)]
    pub fn defer_op_checks(&self, checks: &Checks) {
        self.with_unread(|unread| unread.of_ops = unread.of_ops.unreported().join(checks));
    }

    /// Keeps a step's checks for `sync`.
    #[doc(hidden)]
    pub fn defer_step_checks(&self, checks: &Checks) {
        self.with_unread(|unread| unread.of_steps = unread.of_steps.unreported().join(checks));
    }

    /// Verifies the checks that a value carries, and then those of all this thread's ops.
    #[doc(hidden)]
    pub fn settle(&self, carried: &Checks) -> Result<()> {
        self.verify(carried)?;
        self.verify(&self.with_unread(|unread| mem::take(&mut unread.of_ops)).unreported())
    }

    /// One of this thread's unread errors, of any kind.
    pub(crate) fn report_unread(&self) -> Result<()> {
        self.acknowledge_error().map_or(Ok(()), Err)?;
        self.settle(&Checks::default())?;
        self.verify(&self.with_unread(|unread| mem::take(&mut unread.of_steps)).unreported())
    }

    fn with_unread<R: Default>(&self, work: impl FnOnce(&mut Unread) -> R) -> R {
        let find = |all: &RefCell<Vec<(Weak<Shared>, Unread)>>| {
            let mut all = all.borrow_mut();
            all.retain(|(device, _)| device.strong_count() > 0);
            let index = all.iter().position(|(device, _)| device.as_ptr() == Arc::as_ptr(&self.0));
            let index = index.unwrap_or_else(|| {
                all.push((Arc::downgrade(&self.0), Unread::default()));
                all.len() - 1
            });
            work(&mut all[index].1)
        };
        // A thread that is ending has nobody left to tell.
        UNREAD.try_with(find).unwrap_or_default()
    }
}
