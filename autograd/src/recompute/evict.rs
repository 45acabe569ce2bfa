//! Choosing values to drop when a device runs short: the lowest [`Price`] first.
//!
//! Prices change with each eviction and as the program moves on. Pricing everything each time would cost more than the
//! ops do. So a value is priced again when it comes to the front, and all are once a quarter of them have changed.

use std::{cmp::Reverse, collections::BinaryHeap};

use ebbtide_device::Need;

use super::{
    graph::Graph,
    price::Price,
    records::{State, ValueId},
};

const STALE_DIVISOR: usize = 4;
/// Headroom only spares moves, so it may take only this share of what can be evicted, and each value half of that.
const HEADROOM_DIVISOR: usize = 4;

#[derive(Default)]
pub(super) struct Evictor {
    /// Some may no longer be evictable, and a value may stand twice.
    queue: BinaryHeap<Reverse<(Price, ValueId)>>,
    /// Values that have come or gone since all were priced, and since the stretches were cleared.
    changes_since_pricing: usize,
    changes_since_clearing: usize,
}

impl Evictor {
    /// Says how many bytes it freed.
    pub fn evict(&mut self, graph: &mut Graph, bytes: usize, need: Need) -> usize {
        let is_done = |graph: &Graph, freed: usize| match need {
            Need::Headroom { free } => freed >= bytes || free + freed >= graph.evictable_bytes / HEADROOM_DIVISOR,
            Need::Required | Need::Cheaper { .. } | Need::All => freed >= bytes,
        };
        let is_in_vain = match need {
            Need::Headroom { .. } => !graph.is_under_pressure() || is_done(graph, 0),
            Need::Required => graph.evictable_bytes < bytes,
            Need::Cheaper { .. } | Need::All => false,
        };
        if is_in_vain {
            return 0;
        }
        if need != Need::All {
            graph.is_offloading = matches!(need, Need::Cheaper { .. });
        }
        self.update_queue(graph, bytes);
        let mut freed = 0;
        while !is_done(graph, freed)
            && let Some(Reverse((_, id))) = self.queue.pop()
        {
            let Some(value) = graph.values.get(id).filter(|value| value.is_evictable()) else { continue };
            let size = value.block_size();
            if matches!(need, Need::Cheaper { .. }) && value.is_on_host() {
                continue;
            }
            let price = Price::of(graph, id, bytes);
            let is_too_much = match need {
                Need::Headroom { .. } => 2 * size > graph.evictable_bytes / HEADROOM_DIVISOR,
                Need::Cheaper { price: limit } => !price.is_within(limit),
                Need::Required | Need::All => false,
            };
            let entry = Reverse((price, id));
            if self.queue.peek().is_some_and(|next| *next > entry) {
                self.queue.push(entry);
            } else if is_too_much {
                self.queue.push(entry);
                break;
            } else {
                graph.change(id, |value| value.state = State::Absent);
                graph.join_stretch(graph.values[id].recipe.expect("it was evictable"));
                self.count_changes(1);
                freed += size;
            }
        }
        freed
    }

    fn count_changes(&mut self, changes: usize) {
        self.changes_since_pricing += changes;
        self.changes_since_clearing += changes;
    }

    fn update_queue(&mut self, graph: &mut Graph, request: usize) {
        let newly_evictable = graph.newly_evictable.replace(Vec::new());
        match &newly_evictable {
            Some(new) => self.count_changes(new.len()),
            None => *self = Self::default(),
        }
        // Stretches never split, so those that replays have cut seem dearer than they are until they are found anew.
        let is_stale = self.changes_since_pricing > graph.evictable.len() / STALE_DIVISOR;
        if is_stale && self.changes_since_clearing > graph.recipes.len() / STALE_DIVISOR {
            graph.stretches.clear();
            self.changes_since_clearing = 0;
        }
        let unpriced = newly_evictable.filter(|_| !is_stale).unwrap_or_else(|| {
            self.queue.clear();
            self.changes_since_pricing = 0;
            graph.evictable.clone()
        });
        for id in unpriced {
            if graph.values.get(id).is_some_and(|value| value.is_evictable()) {
                self.queue.push(Reverse((Price::of(graph, id, request), id)));
            }
        }
    }
}
