//! Collectives between cards, on a second stream.
//!
//! Note [A collective is a kernel that waits]: its launch returns only when the card has finished it, and it is
//! launched from a thread of its own. So its one block is pinned exactly while the second stream uses it, the allocator
//! treats that like any other thread's pin, and whatever is enqueued afterwards sees the result.

mod communicator;

use std::{ops::Range, sync::Arc};

pub use communicator::Communicator;
use cudarc::driver::sys;
use ebbtide_device::{CudaCall, Kernel, Result};
use parking_lot::Mutex;

use crate::{event::Event, stream::Stream};

/// A kernel that notes the point in the device's stream at which its one output is written. A collective on that
/// output waits for this point, and not for all that has been enqueued by the time that its turn comes.
#[derive(Clone, Default)]
pub struct Written(Arc<Mutex<Option<Point>>>);

struct Point {
    event: Event,
    address: u64,
    /// How many moves the device had enqueued by then.
    moves: u64,
}

impl Written {
    /// The point holds only until the next move, since a block can leave its address and come back to it.
    pub(crate) fn note(&self, call: &CudaCall<'_>, stream: &Stream, moves: u64) -> Result<sys::CUevent> {
        let (mut noted, address) = (self.0.lock(), call.outputs[0].address);
        if let Some(point) = noted.as_ref().filter(|point| point.address == address && point.moves == moves) {
            return Ok(point.event.raw());
        }
        Ok(noted.insert(Point { event: Event::after(stream)?, address, moves }).event.raw())
    }
}

impl Kernel for Written {
    fn name(&self) -> &'static str {
        "handing over to the second stream"
    }
}

/// A kernel that replaces some elements of its one output, which is dense, on every rank.
pub struct Collective {
    /// The ranks.
    pub communicator: Arc<Communicator>,
    /// When the output was written.
    pub written: Written,
    /// In memory order.
    pub elements: Range<usize>,
    /// Whether they become the sum over the ranks, in `f32` or `i32`, or else rank 0's.
    pub sums: bool,
}

impl Collective {
    pub(crate) fn run(&self, call: &CudaCall<'_>, stream: &Stream, moves: u64) -> Result<()> {
        let (array, Range { start, end }) = (&call.outputs[0], self.elements.clone());
        assert!(array.layout().is_dense() && start <= end && end <= array.count(), "a collective passes its array");
        let (written, address) =
            (self.written.note(call, stream, moves)?, array.address + (start * array.dtype.size()) as u64);
        // SAFETY: the elements lie in the launch's output, and `self.written` keeps the event alive.
        unsafe { self.communicator.exchange(address, end - start, array.dtype, self.sums, written) }
    }
}

impl Kernel for Collective {
    fn name(&self) -> &'static str {
        "a collective"
    }
}
