//! Orders the streams against each other, and predicts when each will be done.
//!
//! Each stream has a clock that counts and never times, so the dry device makes the card's decisions.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::link::{Event, HostRange, Link, Stream};
use crate::Result;

/// PCIe 5, in bytes a second: one way alone, and each way while both are busy.
pub(crate) const ONE_WAY: f64 = 50e9;
const EACH_WAY: f64 = 29e9;
const SECONDS_TO_START_A_COPY: f64 = 5e-6;
/// Every launch looks through the copies that the kernels have not waited for.
const MAX_COPIES: usize = 512;

/// The end of some work in a stream.
#[derive(Clone)]
pub(super) struct Fence {
    pub stream: Stream,
    /// Later ones in a stream have higher numbers.
    number: u64,
    /// By the clocks.
    pub end: f64,
    event: Option<Arc<dyn Event>>,
}

impl Fence {
    pub fn wait(&self) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), |event| event.wait())
    }
}

#[derive(Default)]
struct Queue {
    clock: f64,
    busy_since: f64,
    last: Option<Fence>,
    /// For each stream, the number of its latest fence that this one has waited for.
    awaited: [u64; 4],
    /// The arena's offsets that its copies use, until the kernels have waited for them.
    copies: VecDeque<(Range<usize>, Fence)>,
}

#[derive(Default)]
pub(crate) struct Streams {
    queues: [Queue; 4],
    /// The seconds that the kernels have spent waiting, by the clocks.
    pub stalled: f64,
}

impl Streams {
    pub fn clock(&self, stream: Stream) -> f64 {
        self.queues[stream as usize].clock
    }

    pub fn advance(&mut self, stream: Stream, seconds: f64) {
        self.queues[stream as usize].clock += seconds;
    }

    pub(super) fn fence(&mut self, stream: Stream, link: &dyn Link) -> Result<Fence> {
        let queue = &mut self.queues[stream as usize];
        let number = queue.last.as_ref().map_or(1, |last| last.number + 1);
        Ok(queue.last.insert(Fence { stream, number, end: queue.clock, event: link.record(stream)? }).clone())
    }

    /// Makes later work in `stream` start after the fence.
    pub(super) fn follow(&mut self, stream: Stream, fence: &Fence) -> Result<()> {
        let queue = &mut self.queues[stream as usize];
        if stream == fence.stream || queue.awaited[fence.stream as usize] >= fence.number {
            return Ok(());
        }
        fence.event.iter().try_for_each(|event| event.delay(stream))?;
        queue.awaited[fence.stream as usize] = fence.number;
        let stall = fence.end - queue.clock;
        if stall > 0.0 {
            (queue.clock, queue.busy_since) = (fence.end, fence.end);
        }
        if stream == Stream::Kernels {
            self.stalled += stall.max(0.0);
            // Every copy starts after the kernels before it, so no stream needs to know of these any more.
            let copies = &mut self.queues[fence.stream as usize].copies;
            copies.drain(..copies.partition_point(|(_, earlier)| earlier.number <= fence.number));
        }
        Ok(())
    }

    /// The latest copy in each direction that must end before a range of the arena is read, or written.
    fn conflicts(&self, range: &Range<usize>, writes: bool) -> [Option<&Fence>; 2] {
        [(Stream::ToCard, true), (Stream::ToHost, writes)].map(|(stream, matters)| {
            let mut copies = self.queues[stream as usize].copies.iter().rev().take_while(|_| matters);
            copies.find(|(used, _)| used.start < range.end && range.start < used.end).map(|(_, fence)| fence)
        })
    }

    pub fn has_conflict(&self, range: &Range<usize>, writes: bool) -> bool {
        self.conflicts(range, writes).iter().any(Option::is_some)
    }

    /// When a kernel could read a range of the arena, or write it.
    pub fn ready_time(&self, range: &Range<usize>, writes: bool) -> f64 {
        self.conflicts(range, writes)
            .iter()
            .flatten()
            .map(|fence| fence.end)
            .fold(self.clock(Stream::Kernels), f64::max)
    }

    /// Makes `stream` wait for the copies that stand in the way of reading a range of the arena, or of writing it.
    pub fn wait_for_range(&mut self, stream: Stream, range: &Range<usize>, writes: bool) -> Result<()> {
        let fences = self.conflicts(range, writes).map(Option::<&Fence>::cloned);
        fences.iter().flatten().try_for_each(|fence| self.follow(stream, fence))
    }

    /// The ranges of the arena whose copies would keep a kernel waiting for more than `patience` seconds.
    pub fn busy_ranges(&self, patience: f64) -> Vec<Range<usize>> {
        let until = self.clock(Stream::Kernels) + patience;
        let busy = |queue: &'_ Queue| queue.copies.iter().rev().take_while(|(_, fence)| fence.end > until).count();
        let ranges = self.queues.iter().flat_map(|queue| queue.copies.iter().rev().take(busy(queue)));
        ranges.map(|(range, _)| range.clone()).collect()
    }

    /// If not, no range is busy.
    pub fn has_copies(&self) -> bool {
        self.queues.iter().any(|queue| !queue.copies.is_empty())
    }

    /// The end of the updates on the host, unless the kernels have waited for it.
    pub(super) fn pending_updates(&self) -> Option<Fence> {
        let awaited = self.queues[Stream::Kernels as usize].awaited[Stream::Host as usize];
        self.queues[Stream::Host as usize].last.clone().filter(|last| last.number > awaited)
    }

    /// Makes the kernels wait for all the other streams.
    pub(super) fn finish(&mut self) -> Result<()> {
        let lasts = self.queues.each_ref().map(|queue| queue.last.clone());
        lasts.iter().flatten().try_for_each(|last| self.follow(Stream::Kernels, last))
    }

    /// Enqueues a copy behind the kernels so far, and behind the copies that use its range of the arena.
    ///
    /// # Safety
    /// `base + offset` is a mapped block that no thread has pinned to write, and the stream has been made to wait for
    /// all other work on `host`.
    pub(super) unsafe fn copy(
        &mut self,
        stream: Stream,
        (base, offset): (u64, usize),
        host: HostRange,
        link: &dyn Link,
    ) -> Result<Fence> {
        let copies = &self.queues[stream as usize].copies;
        if copies.len() >= MAX_COPIES {
            self.follow(Stream::Kernels, &copies[MAX_COPIES / 4].1.clone())?;
        }
        let (range, kernels) = (offset..offset + host.bytes, self.fence(Stream::Kernels, link)?);
        self.follow(stream, &kernels)?;
        self.wait_for_range(stream, &range, stream == Stream::ToCard)?;
        // SAFETY: it follows all earlier work on both ranges, and its fence makes later work follow it.
        unsafe { link.copy(stream, base + offset as u64, host) }?;
        self.count_copy(stream, host.bytes);
        let fence = self.fence(stream, link)?;
        self.queues[stream as usize].copies.push_back((range, fence.clone()));
        Ok(fence)
    }

    /// Where it overlaps copies the other way, both slow down.
    fn count_copy(&mut self, stream: Stream, bytes: usize) {
        let opposite = if stream == Stream::ToHost { Stream::ToCard } else { Stream::ToHost };
        let (start, alone, other) = (self.clock(stream), bytes as f64 / ONE_WAY, &self.queues[opposite as usize]);
        let overlap = (other.clock.min(start + alone) - other.busy_since.max(start)).max(0.0);
        let delay = overlap * (ONE_WAY / EACH_WAY - 1.0);
        self.advance(stream, SECONDS_TO_START_A_COPY + alone + delay);
        self.advance(opposite, delay);
    }
}
