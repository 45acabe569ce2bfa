//! Errors that depend on values, such as an index past its axis. A GPU learns of them after the op has returned.
//!
//! A kernel boils the values down to one number, which is copied to the host without a wait. Whoever needs the outcome
//! later waits for that copy alone, so the work that was enqueued behind it keeps the card busy.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use crate::{Buffer, Device, Error, READ_SLOTS, Result};

/// The checks that a value rests on, oldest first. Those that are known to have passed drop out.
#[derive(Clone, Debug, Default)]
pub struct Checks(Option<Arc<[Arc<Check>]>>);

#[derive(Debug)]
pub(crate) struct Check {
    /// Its place among its device's checks.
    number: u64,
    /// The optimiser whose step it guards, if it is no op's.
    pub optimizer: Option<u64>,
    outcome: OnceLock<Result<()>>,
}

type Judge = Box<dyn FnOnce(i32) -> Result<()> + Send>;

/// A device's checks whose numbers are on their way to the host.
#[derive(Default)]
pub(crate) struct InFlight {
    started: u64,
    waiting: VecDeque<(Arc<Check>, Judge)>,
}

impl Checks {
    /// Those of both. Of the ones that are known to have failed, the first stands for all.
    #[must_use]
    pub fn join(&self, other: &Self) -> Self {
        match (&self.0, &other.0) {
            (_, None) => return self.clone(),
            (None, _) => return other.clone(),
            (Some(a), Some(b)) if Arc::ptr_eq(a, b) => return self.clone(),
            _ => {}
        }
        let mut all: Vec<_> = self.iter().chain(other.iter()).collect();
        all.sort_by_key(|check| check.number);
        all.dedup_by_key(|check| check.number);
        let mut has_failed = false;
        all.retain(|check| match check.outcome.get() {
            Some(outcome) => outcome.is_err() && !std::mem::replace(&mut has_failed, true),
            None => true,
        });
        Self::of(all)
    }

    /// Whether the outcome of each is in, so that asking for it will not wait.
    pub fn are_known(&self) -> bool {
        self.iter().all(|check| check.outcome.get().is_some())
    }

    /// Those that `picks`, and the rest.
    pub(crate) fn partition(&self, picks: impl Fn(&Check) -> bool) -> (Self, Self) {
        let (picked, rest) = self.iter().partition(|check| picks(check));
        (Self::of(picked), Self::of(rest))
    }

    pub(crate) fn contains(&self, check: &Check) -> bool {
        self.iter().any(|own| own.number == check.number)
    }

    fn of(checks: Vec<&Arc<Check>>) -> Self {
        Self((!checks.is_empty()).then(|| checks.into_iter().cloned().collect()))
    }

    fn iter(&self) -> impl Iterator<Item = &Arc<Check>> {
        self.0.iter().flat_map(|checks| checks.iter())
    }
}

impl Device {
    /// Has `judge` look at the `i32` at the start of `number`, once the device has made it. If that fails, this thread
    /// is told by [`settle`](Self::settle). On the dry device every check passes.
    #[doc(hidden)]
    pub fn start_check(
        &self,
        number: &Buffer,
        optimizer: Option<u64>,
        judge: impl FnOnce(i32) -> Result<()> + Send + 'static,
    ) -> Result<Checks> {
        let mut in_flight = self.0.checks.lock();
        let check = Arc::new(Check { number: in_flight.started, optimizer, outcome: OnceLock::new() });
        if let Some(readback) = self.0.backend.readback() {
            if in_flight.waiting.len() == READ_SLOTS {
                self.finish_oldest_check(&mut in_flight);
            }
            // SAFETY: the address is that of four pinned bytes, and the slot's last copy was taken by now.
            number.with_address(size_of::<i32>(), |address| unsafe { readback.start(address, slot_of(&check)) })?;
            in_flight.waiting.push_back((check.clone(), Box::new(judge)));
        } else {
            let mut bytes = [0; size_of::<i32>()];
            // SAFETY: the address is that of four pinned bytes, and a writer would need their buffer exclusively.
            match number.with_address(bytes.len(), |address| unsafe { self.0.backend.download(address, &mut bytes) }) {
                Err(Error::NoData) => return Ok(Checks::default()),
                read => read?,
            }
            let Err(error) = judge(i32::from_ne_bytes(bytes)) else { return Ok(Checks::default()) };
            check.outcome.get_or_init(|| Err(error));
        }
        in_flight.started += 1;
        let checks = Checks::of(vec![&check]);
        self.defer_checks(&checks);
        Ok(checks)
    }

    /// Waits for the checks, and gives the first failure. That does not count as telling the user.
    #[doc(hidden)]
    pub fn outcome(&self, checks: &Checks) -> Result<()> {
        checks.iter().try_for_each(|check| {
            loop {
                if let Some(outcome) = check.outcome.get() {
                    return outcome.clone();
                }
                let mut in_flight = self.0.checks.lock();
                if check.outcome.get().is_none() {
                    self.finish_oldest_check(&mut in_flight);
                }
            }
        })
    }

    fn finish_oldest_check(&self, in_flight: &mut InFlight) {
        let (check, judge) = in_flight.waiting.pop_front().expect("a check without an outcome is in flight");
        let readback = self.0.backend.readback().expect("only such a device has checks in flight");
        check.outcome.get_or_init(|| readback.finish(slot_of(&check)).and_then(judge));
    }
}

fn slot_of(check: &Check) -> usize {
    check.number as usize % READ_SLOTS
}
