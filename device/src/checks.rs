//! Errors that depend on values, such as an index past its axis. A GPU learns of them after the op has returned.
//!
//! A kernel boils the values down to one number, which is copied to the host without a wait. Whoever needs the outcome
//! later waits for that copy alone, so the work that was enqueued behind it keeps the card busy.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::{Buffer, Device, DeviceKind, READ_SLOTS, Result};

/// A loop that fails at each turn and never asks must not pile up errors.
const MAX_FAILURES_KEPT: usize = 8;

/// The checks that a value rests on, oldest first. Those that are known to have passed drop out.
#[derive(Clone, Debug, Default)]
pub struct Checks(Option<Arc<[Arc<Check>]>>);

#[derive(Debug)]
struct Check {
    /// Its place among its device's checks.
    number: u64,
    outcome: OnceLock<Result<()>>,
    /// Whether the user has had its error, or one that stands for it.
    is_reported: AtomicBool,
}

type Judge = Box<dyn FnOnce(i32) -> Result<()> + Send>;

/// A device's checks whose numbers are on their way to the host.
#[derive(Default)]
pub(crate) struct InFlight {
    started: u64,
    waiting: VecDeque<(Arc<Check>, Judge)>,
    steps_wait: bool,
}

impl Checks {
    /// Those of both.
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
        let mut failures = 0;
        all.retain(|check| {
            let Some(outcome) = check.outcome.get() else { return true };
            failures += usize::from(outcome.is_err());
            outcome.is_err() && failures <= MAX_FAILURES_KEPT
        });
        Self::of(all)
    }

    /// Those that the user has not been told of.
    #[must_use]
    pub fn unreported(&self) -> Self {
        Self::of(self.iter().filter(|check| !check.is_reported.load(Ordering::Relaxed)).collect())
    }

    fn of(checks: Vec<&Arc<Check>>) -> Self {
        Self((!checks.is_empty()).then(|| checks.into_iter().cloned().collect()))
    }

    fn iter(&self) -> impl Iterator<Item = &Arc<Check>> {
        self.0.iter().flat_map(|checks| checks.iter())
    }
}

impl Device {
    /// Has `judge` look at the `i32` at the start of `number`, once the device has made it. On the dry device every
    /// check passes.
    #[doc(hidden)]
    pub fn start_check(
        &self,
        number: &Buffer,
        judge: impl FnOnce(i32) -> Result<()> + Send + 'static,
    ) -> Result<Checks> {
        let Some(readback) = self.0.backend.readback() else { return Ok(Checks::default()) };
        let mut in_flight = self.0.checks.lock();
        if in_flight.waiting.len() == READ_SLOTS {
            self.finish_oldest_check(&mut in_flight);
        }
        let check = Check { number: in_flight.started, outcome: OnceLock::new(), is_reported: AtomicBool::new(false) };
        let check = Arc::new(check);
        // SAFETY: the address is that of four pinned bytes, and the slot's last copy was taken by now.
        number.with_address(size_of::<i32>(), |address| unsafe { readback.start(address, slot_of(&check)) })?;
        in_flight.started += 1;
        in_flight.waiting.push_back((check.clone(), Box::new(judge)));
        Ok(Checks::of(vec![&check]))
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

    /// The [`outcome`](Self::outcome), for the user. One bad batch can fail several checks, and the first stands for all.
    #[doc(hidden)]
    pub fn verify(&self, checks: &Checks) -> Result<()> {
        let report = |check: &Arc<Check>| check.is_reported.store(true, Ordering::Relaxed);
        self.outcome(checks).inspect_err(|_| checks.iter().for_each(report))
    }

    /// Whether an optimiser's step waits for its own check. Only on a GPU would that cost time.
    #[doc(hidden)]
    pub fn steps_wait(&self) -> bool {
        self.kind() != DeviceKind::Cuda || self.0.checks.lock().steps_wait
    }

    /// For one of several ranks, which must all hear of a skipped step in the same call.
    #[doc(hidden)]
    pub fn make_steps_wait(&self) {
        self.0.checks.lock().steps_wait = true;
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
