//! Running an optimiser's update where its state lies. The host's cores and the link work side by side, so they
//! share the updates.

use std::mem;

use super::{Stream, transfer::link_of};
use crate::{
    Array, Backend, Kernel, Phase, Result,
    arena::{Arena, BlockId},
    buffer::Access,
};

/// The bytes of operands that a core updates in a second, up to as many cores as the host's memory can feed.
const BYTES_A_CORE: f64 = 2.8e9;
const MAX_CORES: usize = 16;

/// The bytes of operands that the link streams in a second. They cross it twice, beside weights and gradients.
const BYTES_OVER_THE_LINK: f64 = 24e9;
/// The share of the card that holds operands from step to step.
const RESIDENT_SHARE: f64 = 0.65;

/// Deals a step's updates out. They come in backward's order, and the host takes the first: their gradients have the
/// longest to get there, and their weights to come back. The deal rests on sizes alone, so each step repeats it.
pub(super) struct Shares {
    host_rate: f64,
    this_step: Totals,
    last_step: Totals,
}

/// Bytes of operands.
#[derive(Clone, Copy, Default)]
struct Totals {
    all: usize,
    /// Of updates that take too much of the card to stream through it.
    oversized: usize,
    /// Of updates within backward.
    in_backward: usize,
}

impl Shares {
    pub fn new(host_cores: usize) -> Self {
        let host_rate = BYTES_A_CORE * host_cores.clamp(1, MAX_CORES) as f64;
        Self { host_rate, this_step: Totals::default(), last_step: Totals::default() }
    }

    pub fn end_step(&mut self) {
        if self.this_step.all > 0 {
            self.last_step = mem::take(&mut self.this_step);
        }
    }

    /// Whether the host takes the next update. Until a step has been seen, all `live` bytes count as operands.
    pub fn assign(&mut self, bytes: usize, card: usize, live: usize, phase: Phase) -> bool {
        let dealt = self.this_step.all - self.this_step.oversized;
        let is_oversized = bytes > card / 2;
        self.this_step.all += bytes;
        self.this_step.oversized += if is_oversized { bytes } else { 0 };
        self.this_step.in_backward += if phase == Phase::Backward { bytes } else { 0 };
        let Totals { all, oversized, in_backward } =
            if self.last_step.all > 0 { self.last_step } else { Totals { all: live, ..Totals::default() } };
        if all <= card || is_oversized {
            return all > card;
        }
        // Within backward an oversized one may come last, as an embedding does, with nothing left to run beside it.
        let (all, oversized) = if in_backward > 0 { (all - oversized, 0) } else { (all, oversized) };
        let off_card = all as f64 - RESIDENT_SHARE * card as f64;
        let for_host = off_card * self.host_rate / (self.host_rate + BYTES_OVER_THE_LINK);
        ((oversized + dealt + bytes / 2) as f64) < for_host
    }
}

impl Arena {
    /// Runs a kernel on the host's copies, which exist. The arrays' addresses count from the start of their blocks.
    pub(super) fn launch_on_host(
        &mut self,
        kernel: Box<dyn Kernel>,
        accesses: &[Access],
        arrays: &[Array],
        backend: &dyn Backend,
    ) -> Result<()> {
        for access in accesses {
            assert!(self.write_back(access.block, backend)?, "it has memory on the host");
        }
        let (link, offload) = (link_of(backend), self.offload.as_mut().expect("offloading has started"));
        let (mut inputs, mut outputs, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (&Access { block: BlockId(id), writes }, array) in accesses.iter().zip(arrays) {
            let host = offload.residences[id].host.as_ref().expect("it was written back");
            host.hand_to(Stream::Host, &mut self.streams)?;
            let array = Array { address: host.address() + array.address, ..*array };
            if writes { &mut outputs } else { &mut inputs }.push(array);
            bytes += offload.residences[id].size;
        }
        // SAFETY: each array lies in its block's memory. The stream follows all earlier work on those, and the fence
        // makes later work and their release follow it.
        unsafe { link.launch_on_host(kernel, inputs, outputs) }?;
        self.streams.advance(Stream::Host, bytes as f64 / offload.shares.host_rate);
        let fence = self.streams.fence(Stream::Host, link)?;
        for access in accesses {
            self.offload().residences[access.block.0].host.iter_mut().for_each(|host| host.note(fence.clone()));
            if access.writes && self.is_on_card(access.block) {
                self.leave_card(access.block);
            }
            self.offload().residences[access.block.0].history.has_left = true;
        }
        self.stats.updated_on_host.0 += bytes;
        Ok(())
    }
}
