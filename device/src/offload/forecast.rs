//! Predicts when each block will next be used, from what happened in the step before.
//!
//! A call is known again by its kernel, its source line and how many such calls came since the last backward pass. So
//! shapes may change. Time is the calls' cost in nanoseconds. It stands still in replays, since those can differ from step
//! to step.

use std::{collections::HashMap, ptr};

use crate::Place;

/// Calls past this many are not remembered.
const MAX_CALLS: usize = 1 << 17;

/// A kernel's name, the address of its source line, and its phase.
type Signature = (&'static str, usize, u8);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CallId(usize);

#[derive(Default)]
struct Call {
    operands: Vec<Sequel>,
    runs_on_host: bool,
}

/// What followed a call for one of its operands.
#[derive(Clone, Copy, Default)]
struct Sequel {
    /// The time until its next use, by a replay too.
    any_use: Option<u64>,
    /// The time until the next call that is no replay, and that call.
    next_call: Option<(u64, Option<CallId>)>,
    /// Whether the host needed what the call wrote.
    was_sent: bool,
}

/// A block's part in the forecast.
#[derive(Default)]
pub(super) struct History {
    /// The last call that used it and was no replay, with its place among the operands.
    last_call: Option<(CallId, usize)>,
    last_time: Option<u64>,
    /// When a replay first used it after that.
    replayed_at: Option<u64>,
    /// The time of the next call that is no replay, and whether that runs on the host.
    next_call: Option<(u64, bool)>,
    /// The last call that wrote it, likewise.
    last_write: Option<(CallId, usize)>,
    /// Since then.
    pub has_left: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NextUse {
    Unknown,
    OnCard(u64),
    OnHost(u64),
}

#[derive(Default)]
pub(super) struct Forecast {
    pub now: u64,
    /// The cost of the call just begun.
    running: u64,
    /// The calls of each signature in their order, and how many of them this step has made.
    by_signature: HashMap<Signature, (Vec<CallId>, usize)>,
    calls: Vec<Call>,
}

impl Forecast {
    /// If it gives true, it has forgotten all calls, and no [`History`] holds any more.
    pub fn end_step(&mut self) -> bool {
        // A long inference can fill the table, and the training that follows must still be learnt.
        let is_full = self.calls.len() == MAX_CALLS;
        if is_full {
            *self = Self { now: self.now, ..Self::default() };
        }
        self.by_signature.values_mut().for_each(|(_, made)| *made = 0);
        is_full
    }

    /// Counts a call that is no replay.
    pub fn begin_call(&mut self, kernel: &'static str, place: &Place, seconds: f64) -> Option<CallId> {
        self.now += std::mem::replace(&mut self.running, (seconds * 1e9) as u64);
        let line = place.line.map_or(0, |line| ptr::from_ref(line).addr());
        let (calls, made) = self.by_signature.entry((kernel, line, place.phase as u8)).or_default();
        if *made == calls.len() && self.calls.len() < MAX_CALLS {
            calls.push(CallId(self.calls.len()));
            self.calls.push(Call::default());
        }
        *made += 1;
        calls.get(*made - 1).copied()
    }

    /// Notes where a call is meant to run.
    pub fn plan(&mut self, call: Option<CallId>, runs_on_host: bool) {
        call.inspect(|call| self.calls[call.0].runs_on_host = runs_on_host);
    }

    /// Notes a use by the call just begun. Gives the next one, and whether the host will need what it writes.
    pub fn note_use(
        &mut self,
        history: &mut History,
        call: Option<CallId>,
        operand: usize,
        writes: bool,
    ) -> (NextUse, bool) {
        let gap = history.last_time.map(|time| self.now - time);
        self.close(history, gap.map(|gap| (gap, call)), writes);
        // A call that is new says nothing, but a weight that serves one request after another has a rhythm.
        let mut sequel = Sequel { any_use: gap, next_call: gap.map(|gap| (gap, None)), was_sent: false };
        if let Some(CallId(call)) = call {
            let operands = &mut self.calls[call].operands;
            operands.resize(operands.len().max(operand + 1), sequel);
            sequel = operands[operand];
        }
        let runs_on_host = |call: Option<CallId>| call.is_some_and(|call| self.calls[call.0].runs_on_host);
        let last_call = call.map(|call| (call, operand));
        *history = History {
            last_call,
            last_write: if writes { last_call } else { history.last_write },
            has_left: history.has_left && !writes,
            last_time: Some(self.now),
            next_call: sequel.next_call.map(|(gap, call)| (self.now + gap, runs_on_host(call))),
            replayed_at: None,
        };
        let replay = sequel.any_use.filter(|&gap| sequel.next_call.is_none_or(|(until_call, _)| gap < until_call));
        (replay.map_or(history.after_replays(), |gap| NextUse::OnCard(self.now + gap)), writes && sequel.was_sent)
    }

    pub fn note_replay(&self, history: &mut History) -> NextUse {
        history.replayed_at.get_or_insert(self.now);
        history.after_replays()
    }

    pub fn note_free(&mut self, history: &History) {
        self.close(history, None, true);
    }

    /// Tells the block's last call what followed it, and its last writer too if its contents end here.
    fn close(&mut self, history: &History, next_call: Option<(u64, Option<CallId>)>, ends: bool) {
        if let (Some((CallId(call), operand)), Some(time)) = (history.last_call, history.last_time) {
            let any_use = history.replayed_at.map(|at| at - time).or(next_call.map(|(gap, _)| gap));
            let sequel = &mut self.calls[call].operands[operand];
            (sequel.any_use, sequel.next_call) = (any_use, next_call);
        }
        if let Some((CallId(call), operand)) = history.last_write.filter(|_| ends) {
            self.calls[call].operands[operand].was_sent = history.has_left;
        }
    }
}

impl History {
    fn after_replays(&self) -> NextUse {
        match self.next_call {
            None => NextUse::Unknown,
            Some((time, false)) => NextUse::OnCard(time),
            Some((time, true)) => NextUse::OnHost(time),
        }
    }
}
