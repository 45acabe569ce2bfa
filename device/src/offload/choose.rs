//! Choosing what leaves the card, and what comes back ahead of its use.
//!
//! A block's price is in the units of the tape's: the nanoseconds that its leaving would cost, over the bytes freed and
//! the root of the nanoseconds until they are needed. So each shortfall is met by dropping or by copying, whichever
//! is cheaper.

use parking_lot::MutexGuard;

use super::{FAR, NextUse, Offload, Residence, Stream, streams::ONE_WAY};
use crate::{
    Backend, Device, Need, Phase, Place, Result,
    arena::{Arena, BlockId, Urgency},
};

/// How many blocks are priced from each end of the order: those needed last, and those longest unused.
const CANDIDATES: usize = 24;
/// What was fetched ahead may fill this share of the card, and in backward any room that is free.
const WINDOW_DIVISOR: usize = 8;
/// Fetches are queued only this many seconds past the running call, since one that was not foreseen waits behind them.
const MAX_QUEUE: f64 = 0.002;
/// A block that is overdue by more nanoseconds than this was forecast wrongly.
const MAX_OVERDUE: u64 = 5_000_000;
/// Copies are to end this many seconds before they are needed.
const LEAD: f64 = 0.005;
/// How many of the blocks to fetch next decide whether it is time to start.
const LOOKAHEAD: usize = 128;
/// A copy also holds up others, and the link is busy for much of a step. Fitted on the dry device.
const WEIGHT_OF_COPIES: f64 = 3.0;
/// A block far larger than the request is credited with only this share of the card.
const CREDIT_DIVISOR: usize = 8;
/// Headroom only spares moves, so it sends nothing that is needed within this many nanoseconds.
const MIN_WAIT_FOR_HEADROOM: u64 = 2_000_000;
/// Keeps a price finite.
const MIN_WAIT: u64 = 100_000;

/// Of a byte that costs `seconds` to move, and is needed after `wait`.
fn price_of_a_byte(seconds: f64, wait: u64) -> f64 {
    WEIGHT_OF_COPIES * seconds * 1e9 / ((wait + MIN_WAIT) as f64).sqrt()
}

pub(crate) fn price_of_headroom() -> f64 {
    price_of_a_byte(2.0 / ONE_WAY, MIN_WAIT_FOR_HEADROOM)
}

impl Offload {
    fn wait(&self, residence: &Residence) -> u64 {
        (residence.key % FAR).abs_diff(self.forecast.now)
    }

    fn price(&self, residence: &Residence, credit: usize, now: f64) -> f64 {
        let copy = residence.size as f64 / ONE_WAY;
        let out = match residence.host.as_ref().filter(|_| residence.is_current_on_host) {
            Some(host) => host.end_of(Stream::ToHost) - now,
            None => copy,
        };
        let back = if matches!(residence.next_use, NextUse::OnHost(_)) { 0.0 } else { copy };
        price_of_a_byte((out.max(0.0) + back) / residence.size.min(credit) as f64, self.wait(residence))
    }
}

impl Arena {
    /// Once the host `has_refused`, only a block that has memory there can leave.
    fn cheapest_to_send(&mut self, request: usize, has_refused: bool, backend: &dyn Backend) -> Option<(f64, BlockId)> {
        let (limit, now) = (self.host_limit.get(backend), self.streams.clock(Stream::Kernels));
        let (offload, credit) = (self.offload.as_ref()?, request.max(self.stats.reserved.0 / CREDIT_DIVISOR));
        let can_leave = |&&(_, id): &&(u64, BlockId)| {
            let (block, residence) = (&self.blocks[id.0], &offload.residences[id.0]);
            block.pins + block.holds == 0
                && (residence.host.is_some() || (!has_refused && self.stats.on_host.0 + block.size <= limit))
        };
        offload.on_card.iter().find_map(|order| {
            let last = order.iter().rev().filter(can_leave).take(CANDIDATES);
            let candidates = last.chain(order.iter().filter(can_leave).take(CANDIDATES));
            let priced = candidates.map(|&(_, id)| (offload.price(&offload.residences[id.0], credit, now), id));
            priced.min_by(|a, b| a.0.total_cmp(&b.0))
        })
    }

    /// The block that is wanted first among those off the card, once it or a later one would otherwise come late.
    /// Fetching sooner would only take room from what comes in between.
    fn next_to_fetch(&self, backend: &dyn Backend) -> Option<BlockId> {
        let offload = self.offload.as_ref()?;
        let now = offload.forecast.now;
        let wanted = offload.to_fetch.range((now.saturating_sub(MAX_OVERDUE), BlockId(0))..);
        let &(_, first) = wanted.clone().next()?;
        let residence = &offload.residences[first.0];
        let kernels = self.streams.clock(Stream::Kernels);
        let start = self.streams.clock(Stream::ToCard).max(kernels);
        // One that the host is still updating would hold up the copies behind it.
        let is_ready = residence.host.as_ref().is_some_and(|host| host.end_of(Stream::Host) <= start);
        // In forward, the activations to come would only push it out again.
        let has_room = offload.fetched_ahead < self.full(backend) / WINDOW_DIVISOR
            || (Place::current().phase != Phase::Forward && self.lack_with_headroom(residence.size, backend) == 0);
        if !is_ready || residence.fetch_from > now || !has_room {
            return None;
        }
        let mut end = start - kernels + LEAD;
        let is_due = wanted.take(LOOKAHEAD).any(|&(key, id)| {
            end += self.blocks[id.0].size as f64 / ONE_WAY;
            end * 1e9 >= key.saturating_sub(now) as f64
        });
        is_due.then_some(first)
    }
}

impl Device {
    /// Frees `bytes` of the card by the cheapest means, as far as those cost less than `max_price`. Says how many it did.
    pub(crate) fn drop_or_send(
        &self,
        arena: &mut MutexGuard<'_, Arena>,
        bytes: usize,
        max_price: f64,
    ) -> Result<usize> {
        let (backend, mut freed, mut has_refused) = (&*self.0.backend, 0, false);
        while freed < bytes {
            let of_sending =
                arena.cheapest_to_send(bytes - freed, has_refused, backend).map_or(f64::INFINITY, |(price, _)| price);
            let need = Need::Cheaper { price: of_sending.min(max_price) };
            freed += MutexGuard::unlocked(arena, || self.reclaim(bytes - freed, need));
            if freed >= bytes {
                break;
            }
            // Chosen again, since the lock was open.
            let cheapest =
                arena.cheapest_to_send(bytes - freed, has_refused, backend).filter(|&(price, _)| price < max_price);
            let Some((_, id)) = cheapest else { break };
            if !arena.write_back(id, backend)? {
                has_refused = true;
                continue;
            }
            arena.leave_card(id);
            freed += arena.blocks[id.0].size;
        }
        Ok(freed)
    }

    /// Fetches blocks in the order of their next use, to keep the link busy until the running call's `end`. It makes room
    /// only at the cost of what is needed later.
    pub(super) fn fetch_ahead(&self, arena: &mut MutexGuard<'_, Arena>, end: f64) -> Result<()> {
        let backend = &*self.0.backend;
        while arena.streams.clock(Stream::ToCard) < end + MAX_QUEUE
            && let Some(id) = arena.next_to_fetch(backend)
        {
            let (size, offload) = (arena.blocks[id.0].size, &*arena.offload());
            let wait = offload.residences[id.0].key.saturating_sub(offload.forecast.now);
            let price = price_of_a_byte(1.0 / ONE_WAY, wait);
            let lack = arena.lack_with_headroom(size, backend);
            if self.drop_or_send(arena, lack, price)? < lack
                || arena.next_to_fetch(backend) != Some(id)
                || !arena.fetch(id, Urgency::Ahead, backend)?
            {
                break;
            }
            arena.offload().change(id, |residence, _| residence.is_fetched_ahead = true);
        }
        Ok(())
    }
}
