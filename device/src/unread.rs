//! The errors that a thread's ops have met, and that it has not been told of. Other threads never get them.

use std::{
    cell::RefCell,
    sync::{Arc, Weak},
};

use crate::{Checks, Device, Error, Result, checks::Check, device::Shared};

/// One thread's, on one device.
#[derive(Default)]
struct Unread {
    /// From an op that could not run.
    error: Option<Error>,
    checks: Checks,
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

    pub(crate) fn defer_checks(&self, checks: &Checks) {
        self.with_unread(|unread| unread.checks = unread.checks.join(checks));
    }

    /// The [`outcome`](Self::outcome) of the checks that a value carries, for the user.
    #[doc(hidden)]
    pub fn verify(&self, carried: &Checks) -> Result<()> {
        self.outcome(carried).inspect_err(|_| drop(self.take_checks(|check| carried.contains(check))))
    }

    /// Like [`verify`](Self::verify), and then the same for all of this thread's unread checks.
    #[doc(hidden)]
    pub fn settle(&self, carried: &Checks) -> Result<()> {
        self.verify(carried)?;
        self.outcome(&self.take_checks(|_| true))
    }

    /// Like [`settle`](Self::settle), without other optimisers' checks. Those may be the last work that was enqueued, so
    /// waiting for them would leave the card idle.
    #[doc(hidden)]
    pub fn settle_for_step(&self, carried: &Checks, optimizer: u64) -> Result<()> {
        self.verify(carried)?;
        self.outcome(&self.take_checks(|check| check.optimizer.is_none_or(|owner| owner == optimizer)))
    }

    fn take_checks(&self, picks: impl Fn(&Check) -> bool) -> Checks {
        self.with_unread(|unread| {
            let (picked, rest) = unread.checks.partition(picks);
            unread.checks = rest;
            picked
        })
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
