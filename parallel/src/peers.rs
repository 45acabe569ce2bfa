//! The other ranks of a world of several.
//!
//! Note [Votes around collectives]: a rank that skipped a collective would leave the others waiting on the card. So
//! each call opens with a vote over TCP, by which time it has all the memory that it needs to take part, and closes with
//! another. A call that gives `Ok` has succeeded on every rank, and nothing is left in flight.

use std::{ops::Range, sync::Arc, thread};

use ebbtide_autograd::{Tensor, off_the_tape};
use ebbtide_device::{DType, Device, DeviceKind, Error, Result};
use ebbtide_open::OpenDevice;
use parking_lot::Mutex;

use crate::{control::Control, exchange::Exchange, launcher::Launch, options::WorldOptions, rendezvous::rendezvous};

pub(crate) struct Peers {
    pub size: usize,
    /// The most elements in one collective.
    pub capacity: usize,
    pub exchange: Exchange,
    pub control: Membership,
    turn: Mutex<()>,
}

/// Leaves the job when it is dropped.
pub(crate) struct Membership(Arc<Control>);

impl std::ops::Deref for Membership {
    type Target = Arc<Control>;

    fn deref(&self) -> &Arc<Control> {
        &self.0
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
        self.close();
    }
}

impl Peers {
    /// The ranks meet first, so that one without a device can tell the others.
    pub fn join(launch: &Launch, options: &WorldOptions) -> Result<(Self, Device)> {
        let control = Control::start(launch.rank, rendezvous(launch, options.timeout)?, options.timeout);
        let control = Membership(control.map_err(|cause| Error::JobEnded(format!("rank {}: {cause}", launch.rank)))?);
        let opened = open_device(launch, options.device);
        let place = if matches!(opened, Ok((_, Some(_)))) { "a GPU" } else { "the CPU" };
        let call = format!("its start on {place}, with buckets of {} bytes", options.bucket.0);
        control.vote(&call, opened.clone().map(|_| Vec::new()))?;
        let (device, card) = opened?;
        device.make_steps_wait();
        device.share_host(launch.local_size);
        let exchange = Exchange::connect(&control, launch.size, card)?;
        let capacity = (options.bucket.0 / size_of::<f32>()).max(1);
        let peers = Self { size: launch.size, capacity, exchange, control, turn: Mutex::default() };
        // NCCL takes its memory at the first collective, which should come before the model fills the card.
        peers.exclusively(|| {
            peers.collective("its first sum", Tensor::zeros([1], DType::F32, &device), true, |_| Ok(()))
        })?;
        Ok((peers, device))
    }

    /// Runs one of the world's calls.
    #[track_caller]
    pub fn exclusively<R>(&self, call: impl FnOnce() -> R) -> R {
        struct LeaveOnPanic<'a>(&'a Control);
        impl Drop for LeaveOnPanic<'_> {
            fn drop(&mut self) {
                if thread::panicking() {
                    self.0.leave();
                }
            }
        }
        let _turn = self.turn.try_lock().expect("a World takes one call at a time, so that all ranks keep one order");
        let _leave = LeaveOnPanic(&self.control);
        off_the_tape(call)
    }

    /// This rank's outcome, unless another's is an error.
    pub fn agree<T>(&self, call: &str, outcome: Result<T>) -> Result<T> {
        self.control.vote(call, outcome.as_ref().map(|_| Vec::new()).map_err(Clone::clone)).and(outcome)
    }

    /// Sums a tensor or takes rank 0's, and passes the result through `finish`.
    pub fn collective<T>(
        &self,
        call: &str,
        tensor: Tensor,
        sums: bool,
        finish: impl FnOnce(Tensor) -> Result<T>,
    ) -> Result<T> {
        let (dtype, is_wide) = (tensor.dtype(), tensor.has_excess_precision());
        let pieces = self.pieces(tensor.count()).collect();
        let call = format!("{call}, {dtype}{:?}", tensor.shape());
        let own = tensor.cast(if dtype == DType::I32 { dtype } else { DType::F32 }).contiguous().exclusive();
        let held = self.agree(&call, own.verify().and_then(|()| own.hold_on_device()))?;
        let result = self.exchange.start(Ok(own), pieces, sums, None).wait()?;
        drop(held);
        let result = if is_wide { result.standing_for(dtype) } else { result.cast(dtype) };
        self.agree("the end of a collective", result.check().and_then(|()| finish(result)))
    }

    /// How `count` elements are cut into collectives.
    pub fn pieces(&self, count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..count).step_by(self.capacity).map(move |start| start..count.min(start + self.capacity))
    }
}

/// With the card's number, if it is one.
fn open_device(launch: &Launch, kind: Option<DeviceKind>) -> Result<(Device, Option<usize>)> {
    let cards = match kind {
        None | Some(DeviceKind::Cuda) => ebbtide_cuda::device_count()?,
        Some(DeviceKind::Cpu) => 0,
        Some(_) => {
            return Err(Error::invalid("several ranks need the CPU or GPUs: the dry device has no values to send"));
        }
    };
    let card = match (cards, launch.local_rank) {
        (0, _) if kind != Some(DeviceKind::Cuda) => return Ok((Device::cpu()?, None)),
        // A launcher may show each rank only its own.
        (0 | 1, _) => 0,
        (_, Some(local)) if local < cards => local,
        (_, Some(local)) => {
            return Err(Error::invalid(format!(
                "local rank {local} has no GPU: it sees {cards}. Start one rank a GPU"
            )));
        }
        (_, None) => return Err(Error::invalid(format!("set LOCAL_RANK to choose among the {cards} GPUs"))),
    };
    Ok((Device::cuda(card)?, Some(card)))
}
