//! Watching the kernels of a piece of work, for profiles and timelines.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::{Category, Ledger, MemoryReport, Place};
use crate::{Bytes, Device, DeviceKind, Error, MemoryStats, Result, Work, buffer::calls_under_way};

/// The name of the events in which kernels wait for the link.
pub(super) const STALL: &str = "a wait for a copy";

/// One kernel call, upload or wait for a copy.
pub(super) struct Event {
    pub op: &'static str,
    pub place: Place,
    pub work: Work,
    /// From the start of the recording, by the device's clock. On the dry device, estimated from the work.
    pub start: Duration,
    pub end: Duration,
    pub categories: BTreeMap<Category, Bytes>,
    pub reserved: Bytes,
    pub on_host: Bytes,
}

pub(super) struct Recording {
    pub events: Vec<Event>,
    pub wall: Duration,
    pub waits: usize,
    pub waited: Duration,
    started: Instant,
    /// The streams' count at the last event.
    stalled: f64,
    peak: (MemoryStats, Ledger),
}

#[derive(Default)]
pub(crate) struct Recorder {
    is_on: AtomicBool,
    recording: Mutex<Option<Recording>>,
}

impl Recorder {
    /// `None` unless it is on. The ops that a kernel itself uses count as that kernel, which holds the lock.
    fn lock(&self) -> Option<MutexGuard<'_, Option<Recording>>> {
        (self.is_on.load(Ordering::Acquire) && calls_under_way() <= 1).then(|| self.recording.lock())
    }
}

impl Recording {
    pub fn stalled_ms(&self) -> f64 {
        let stalls = self.events.iter().filter(|event| event.op == STALL);
        stalls.map(|event| event.end - event.start).sum::<Duration>().as_secs_f64() * 1e3
    }

    pub fn at_peak(&self, device: &Device) -> MemoryReport {
        MemoryReport::new(self.peak.0, &self.peak.1, device)
    }
}

impl Device {
    /// Records all that the device does until `work` ends, on any thread.
    pub(super) fn record<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<(R, Recording)> {
        struct Stop<'a>(&'a Device);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.0.recorder.recording.lock().take();
                let _ = self.0.0.backend.take_marks();
                self.0.0.recorder.is_on.store(false, Ordering::Release);
            }
        }

        self.run_deferred();
        let (recorder, backend) = (&self.0.recorder, &self.0.backend);
        if recorder.is_on.swap(true, Ordering::AcqRel) {
            return Err(Error::invalid("this device is already recording a profile or a timeline"));
        }
        let _stop = Stop(self);
        self.follow_host_updates()?;
        backend.sync()?;
        backend.mark()?;
        let stalled = self.0.arena.lock().streams.stalled;
        let (peak, started, zero) = (self.0.arena.lock().snapshot(), Instant::now(), Duration::ZERO);
        *recorder.recording.lock() =
            Some(Recording { events: Vec::new(), wall: zero, waits: 0, waited: zero, started, stalled, peak });
        let result = work()?;
        self.run_deferred();
        self.follow_host_updates()?;
        backend.sync()?;

        let mut recording = recorder.recording.lock().take().expect("only this call ends the recording");
        recording.wall = started.elapsed();
        if let [_start, marks @ ..] = &backend.take_marks()?[..] {
            for (event, &[start, end]) in recording.events.iter_mut().zip(marks.as_chunks().0) {
                (event.start, event.end) = (start, end);
            }
        }
        Ok((result, recording))
    }

    /// Runs `enqueue`, and notes it if a recording is on. The caller must not hold the arena's lock.
    pub(crate) fn observe(
        &self,
        op: &'static str,
        work: impl FnOnce() -> Work,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(mut guard) = self.0.recorder.lock() else { return enqueue() };
        let Some(recording) = guard.as_mut() else { return enqueue() };
        let arena = self.0.arena.lock();
        let (stats, categories) = (arena.stats(), arena.ledger.totals());
        if stats.on_device() > recording.peak.0.on_device() {
            recording.peak = arena.snapshot();
        }
        drop(arena);

        let (work, mut start) = (work(), recording.started.elapsed());
        self.0.backend.mark()?;
        let result = enqueue();
        self.0.backend.mark()?;
        let mut end = recording.started.elapsed();
        if self.kind() == DeviceKind::Dry {
            let stalled = self.0.arena.lock().streams.stalled;
            let stall = Duration::from_secs_f64(stalled - std::mem::replace(&mut recording.stalled, stalled));
            let last = recording.events.last().map_or(Duration::ZERO, |last| last.end);
            // Before a kernel, it was a move that waited.
            start = if op == STALL { last } else { last + stall };
            end = start + if op == STALL { stall } else { Duration::from_secs_f64(work.cost()) };
        }
        let (place, MemoryStats { reserved, on_host, .. }) = (Place::current(), stats);
        recording.events.push(Event { op, place, work, start, end, categories, reserved, on_host });
        result
    }

    /// Runs `enqueue`, which makes the kernels wait for other streams.
    pub(crate) fn observe_stall(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.observe(STALL, Work::default, enqueue)
    }

    /// Runs `wait`, which blocks until the device is idle, and counts it if a recording is on.
    pub(crate) fn observe_wait(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let started = Instant::now();
        let result = wait();
        if let Some(recording) = self.0.recorder.lock().as_mut().and_then(|guard| guard.as_mut()) {
            recording.waits += 1;
            recording.waited += started.elapsed();
        }
        result
    }
}
