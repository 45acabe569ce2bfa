//! CUDA graphs of short calls into cuDNN and cuBLASLt. The context must be current.
//!
//! Such a call takes the host longer than the card, and a steady step repeats it on the same addresses. So one that keeps
//! coming back is captured, and its graph is launched in its place. The addresses are part of what names a call, so blocks
//! that move, as under a budget, only make it another.

use std::{hash::Hash, num::NonZero, ptr, sync::Arc};

use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
use ebbtide_device::{Array, Result};
use foldhash::fast::RandomState;
use lru::LruCache;

use crate::stream::{During, Stream};

/// Up to these, a call takes an H100 about as long as it takes the host. A graph costs the card a microsecond more.
const MAX_OPERATIONS: usize = 12_000_000_000;
const MAX_BYTES: usize = 48 << 20;
/// A capture costs as much as several calls.
const RUNS_BEFORE_CAPTURE: usize = 2;
/// How many calls are remembered. A graph that none of the last so many has used gives up its place.
const WINDOW: NonZero<usize> = NonZero::new(4096).unwrap();

/// Whether a call with this arithmetic and these arrays gains from a graph.
pub(crate) fn is_short<'a>(operations: usize, arrays: impl IntoIterator<Item = &'a Array>) -> bool {
    operations <= MAX_OPERATIONS
        && arrays.into_iter().map(|array| array.count() * array.dtype.size()).sum::<usize>() <= MAX_BYTES
}

pub(crate) struct Graphs<Call> {
    /// Each with the `clock` of its last use. `None` where the library would not be captured.
    graphs: LruCache<Call, (Option<Graph>, usize), RandomState>,
    /// How often the others have run.
    runs: LruCache<Call, usize, RandomState>,
    /// Counts calls.
    clock: usize,
    stream: Arc<Stream>,
    /// The device's own stream would capture other threads' work too.
    capturing: Stream,
}

struct Graph(sys::CUgraphExec);

// SAFETY: any thread may use a graph, one at a time.
unsafe impl Send for Graph {}

impl<Call: Copy + Hash + Eq> Graphs<Call> {
    /// Each graph takes about 100 KiB of the card, outside the allocator, so it keeps at most so many.
    pub fn new(stream: &Arc<Stream>, most: NonZero<usize>) -> Result<Self> {
        let (graphs, runs) =
            (LruCache::with_hasher(most, <_>::default()), LruCache::with_hasher(WINDOW, <_>::default()));
        Ok(Self { graphs, runs, clock: 0, stream: stream.clone(), capturing: stream.sibling()? })
    }

    /// Has the effect of `enqueue` on the device's stream. Equal calls must enqueue the same work.
    pub fn run(&mut self, call: Call, enqueue: impl Fn(&Stream) -> Result<()>) -> Result<()> {
        self.clock += 1;
        if let Some((graph, used)) = self.graphs.get_mut(&call) {
            *used = self.clock;
            return graph.as_ref().map_or_else(|| enqueue(&self.stream), |graph| graph.launch(&self.stream));
        }
        let runs = self.runs.get_or_insert_mut(call, || 0);
        *runs += 1;
        if *runs <= RUNS_BEFORE_CAPTURE || !self.has_room() {
            return enqueue(&self.stream);
        }
        self.runs.pop(&call);
        self.graphs.put(call, (Graph::capture(&self.capturing, &enqueue).ok(), self.clock));
        self.run(call, enqueue)
    }

    /// A step with more calls than fit must not capture each of them anew.
    fn has_room(&self) -> bool {
        self.graphs.len() < self.graphs.cap().get()
            || self.graphs.peek_lru().is_some_and(|(_, (_, used))| self.clock - used > WINDOW.get())
    }

    /// A graph may refer to the plan that it was captured from, so all go before any plan does.
    pub fn clear(&mut self) {
        self.graphs.clear();
    }
}

impl Graph {
    fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: it does what the call would, on the same addresses.
        unsafe { sys::cuGraphLaunch(self.0, stream.raw()) }.during("cuGraphLaunch")
    }

    /// Runs nothing.
    fn capture(stream: &Stream, enqueue: impl Fn(&Stream) -> Result<()>) -> Result<Self> {
        let (mut captured, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: nothing else uses the stream, and each call writes one pointer. An instance outlives its source.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream.raw(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).during("a capture")?;
            let enqueued = enqueue(stream);
            sys::cuStreamEndCapture(stream.raw(), &mut captured).during("cuStreamEndCapture")?;
            let made =
                enqueued.and_then(|()| sys::cuGraphInstantiateWithFlags(&mut raw, captured, 0).during("a graph"));
            sys::cuGraphDestroy(captured);
            made.map(|()| Self(raw))
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver frees it only once its launches have ended.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}
