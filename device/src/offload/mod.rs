//! The host's memory as one more place for a block. "The card" stands for any device's own memory.
//!
//! It starts when an allocation would fail although the tape has dropped all that it can. Until all fits again, a block lies on
//! the card, on the host, or on both:
//! - A copy on the card is always current. One on the host is current until a kernel writes the block on the card.
//! - A block keeps its memory on the host until it is freed, current or not. If it is on the card too, it gives that
//!   up when the host runs short.
//! - A block that is pinned or held stays on the card.
//!
//! The [`Forecast`] says what to fetch ahead and what to write back early. It is a hint: a launch fetches what it lacks.

mod call;
mod choose;
mod forecast;
mod limit;
mod link;
mod pool;
mod settings;
mod site;
mod streams;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::BTreeSet;

pub use call::Secured;
pub(crate) use choose::price_of_headroom;
use forecast::{Forecast, History, NextUse};
pub(crate) use limit::HostLimit;
pub use link::{Event, HostRange, Link, Stream};
use pool::HostBlock;
pub(crate) use pool::Pool;
use site::Shares;
pub(crate) use streams::Streams;

use crate::arena::{Arena, BlockId};

/// A smaller block takes longer to start copying than to copy, so it leaves only when no larger one can.
const SMALL_BLOCK: usize = 64 << 10;
/// Puts the blocks that the card will not need again after all others.
const FAR: u64 = 1 << 62;

pub(crate) struct Offload {
    forecast: Forecast,
    /// By block id.
    residences: Vec<Residence>,
    /// The large and the small blocks on the card, by their keys.
    on_card: [BTreeSet<(u64, BlockId)>; 2],
    /// The blocks off the card that a kernel there will want, by their keys.
    to_fetch: BTreeSet<(u64, BlockId)>,
    /// The bytes that were fetched ahead, and have not been used yet.
    fetched_ahead: usize,
    shares: Shares,
    /// The steps that have ended since a block last left the card.
    idle_steps: usize,
}

struct Residence {
    size: usize,
    is_on_card: bool,
    host: Option<HostBlock>,
    is_current_on_host: bool,
    is_fetched_ahead: bool,
    /// It is expected to leave the card before it is next written.
    will_leave: bool,
    next_use: NextUse,
    /// It was fetched ahead in vain, and is not again before this time.
    fetch_from: u64,
    /// The time of its next use or, if that is unknown, of its last.
    key: u64,
    history: History,
}

impl Offload {
    fn new(host_cores: usize) -> Self {
        Self {
            forecast: Forecast::default(),
            residences: Vec::new(),
            on_card: Default::default(),
            to_fetch: BTreeSet::new(),
            fetched_ahead: 0,
            shares: Shares::new(host_cores),
            idle_steps: 0,
        }
    }

    /// Notes a new block, which is on the card.
    pub fn open(&mut self, id: BlockId, size: usize) {
        let now = self.forecast.now;
        self.residences.resize_with(self.residences.len().max(id.0 + 1), || Residence::new(0, now));
        self.residences[id.0] = Residence::new(size, now);
        self.list(id, true);
    }

    pub fn close(&mut self, id: BlockId, pool: &mut Pool) {
        self.list(id, false);
        let residence = &mut self.residences[id.0];
        self.forecast.note_free(&residence.history);
        residence.host.take().into_iter().for_each(|host| pool.give_back(host));
    }

    /// A kernel on the card is about to write it.
    pub fn outdate_host(&mut self, id: BlockId) {
        self.residences[id.0].is_current_on_host = false;
    }

    fn change(&mut self, id: BlockId, change: impl FnOnce(&mut Residence, &mut Forecast)) {
        self.list(id, false);
        change(&mut self.residences[id.0], &mut self.forecast);
        self.list(id, true);
    }

    /// Puts a block into the order and the total that it belongs to, or takes it out.
    fn list(&mut self, id: BlockId, is_in: bool) {
        let Residence { size, is_on_card, is_fetched_ahead, next_use, key, .. } = self.residences[id.0];
        if is_fetched_ahead {
            self.fetched_ahead = if is_in { self.fetched_ahead + size } else { self.fetched_ahead - size };
        }
        let order = match (is_on_card, next_use) {
            (true, _) => &mut self.on_card[usize::from(size < SMALL_BLOCK)],
            (false, NextUse::OnCard(_)) => &mut self.to_fetch,
            (false, _) => return,
        };
        let _ = if is_in { order.insert((key, id)) } else { order.remove(&(key, id)) };
    }
}

impl Residence {
    fn new(size: usize, now: u64) -> Self {
        Self {
            size,
            is_on_card: true,
            host: None,
            is_current_on_host: false,
            is_fetched_ahead: false,
            will_leave: false,
            next_use: NextUse::Unknown,
            fetch_from: 0,
            key: now,
            history: History::default(),
        }
    }

    /// After a use at `now`.
    fn expect(&mut self, next_use: NextUse, now: u64) {
        (self.next_use, self.is_fetched_ahead, self.fetch_from) = (next_use, false, 0);
        self.key = match next_use {
            NextUse::Unknown => now,
            NextUse::OnCard(time) => time,
            NextUse::OnHost(time) => time + FAR,
        };
    }
}

impl Arena {
    fn offload(&mut self) -> &mut Offload {
        self.offload.as_mut().expect("offloading has started")
    }
}
