//! What evicting a value would cost, for the bytes that it frees.
//!
//! It follows Dynamic Tensor Rematerialization (Kirisame et al. 2021): the cost of the replay, over the bytes and over
//! the time until they are needed. The weights were fitted on the dry device, on transformers, convolutional and
//! recurrent nets and a mixture of experts. Nothing here depends on where blocks lie, so equal steps evict alike.

use smallvec::SmallVec;

use super::{
    graph::Graph,
    records::{RecipeId, Value, ValueId},
    stretch::Totals,
};

/// These bound the time that one price takes. What lies beyond them would only raise a price that is high already.
const MAX_CALLS: usize = 64;
const MAX_READERS: usize = 16;

/// A replay needs this many times the bytes that it makes, with their gradients.
const ROOM_FOR_A_STRETCH: f64 = 1.75;
/// The stretch after a value is replayed from it, and the one before it is replayed again to make it.
const WEIGHT_AHEAD: f64 = 0.4;
/// But a value with little behind it, such as a cast weight, hardly lengthens the stretch after it.
const MAX_AHEAD: f64 = 4.0;
/// A value that is read long after its making, such as a residual stream, is where a replay can start.
const WEIGHT_OF_SPAN: f64 = 0.2;
/// Small holes have to be joined by moving blocks, which takes the longer the more blocks lie between them.
const WEIGHT_OF_HOLE: f64 = 1.5e-4;
/// A value far larger than the request is credited with only this share of all that can be evicted.
const CREDIT_DIVISOR: usize = 8;
/// A call that needs more than this share of the evictable bytes may not find room in backward.
const RISKY_SHARE: f64 = 0.85;
/// The gradients have yet to take their room.
const RISKY_SHARE_IN_FORWARD: f64 = 0.65;

/// Weights up to this many times a replay's outputs count as its layer's own.
const MAX_OWN_WEIGHTS: usize = 4;
/// From the host.
const BYTES_A_NANOSECOND: u64 = 50;

/// The lowest goes first. Equal ones go by age, since ids differ from step to step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Price {
    rank: Rank,
    time: u64,
    output: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// The bits of a positive float, which order as it does.
    Cost(u64),
    /// Its replay might not fit, so it goes last whatever it costs, and then the one that is needed last goes first.
    Risky { next_use: u64 },
}

impl Price {
    /// Of an evictable value, when `request` bytes are wanted.
    pub fn of(graph: &mut Graph, id: ValueId, request: usize) -> Self {
        let value = &graph.values[id];
        let (recipe, bytes, last_use) = (value.recipe.expect("it is evictable"), value.bytes, value.last_use);
        let (time, cost_of_call) = (graph.recipes[recipe].time, graph.recipes[recipe].cost);
        let output = graph.recipes[recipe].outputs.iter().position(|&output| output == id).unwrap_or(0);
        let [mut own, mut behind, ahead] = replay_of(graph, id);
        if graph.is_offloading {
            // Backward fetches a layer's own weights anyway, but not a whole table for a lookup, nor an earlier layer's.
            own.cost += own.lasting.saturating_sub(MAX_OWN_WEIGHTS * own.bytes) as u64 / BYTES_A_NANOSECOND;
            behind.cost += behind.lasting as u64 / BYTES_A_NANOSECOND;
        }

        // Backward has passed its last use if that lies ahead, and the next is not known.
        let next_use = if last_use <= graph.now { last_use } else { time };
        let room = graph.evictable_bytes;
        let risky_share = if graph.now == graph.clock { RISKY_SHARE_IN_FORWARD } else { RISKY_SHARE };
        if own.working_set.max(behind.working_set) as f64 > risky_share * room as f64 {
            return Self { rank: Rank::Risky { next_use }, time, output };
        }
        // Each due call runs once anyway. It runs again only if its stretch outgrows the room that backward has for it.
        let fill = (ROOM_FOR_A_STRETCH * (own.bytes + behind.bytes + ahead.bytes) as f64 / room as f64).min(1.0);
        let after = (WEIGHT_AHEAD * ahead.cost as f64).min(MAX_AHEAD * (own.cost + behind.cost) as f64);
        let again = fill * fill * (behind.cost as f64 + after);
        let moving = WEIGHT_OF_HOLE * (bytes as f64 * room as f64).sqrt();
        let cost = own.cost as f64 + again + moving + WEIGHT_OF_SPAN * (last_use - time) as f64;
        let credit = bytes.min(request.max(room / CREDIT_DIVISOR));
        let wait = graph.now.saturating_sub(next_use) + cost_of_call;
        Self { rank: Rank::Cost((cost / (credit as f64 * (wait as f64).sqrt())).to_bits()), time, output }
    }

    pub fn is_within(self, limit: f64) -> bool {
        match self.rank {
            Rank::Cost(bits) => f64::from_bits(bits) <= limit,
            Rank::Risky { .. } => limit == f64::INFINITY,
        }
    }
}

/// The calls that evicting a value would make due, and the stretches before and after it that those would join.
fn replay_of(graph: &mut Graph, id: ValueId) -> [Totals; 3] {
    let value = &graph.values[id];
    let is_due = |reader: &RecipeId| graph.recipes.get(*reader).is_some_and(|reader| reader.is_due());
    let ahead: SmallVec<[_; 4]> = value.readers.iter().rev().take(MAX_READERS).copied().filter(is_due).collect();

    // An operand that only a tensor holds would have to stay too, which is no gain unless it is the smaller.
    let bytes = value.bytes;
    let needs_replay = |operand: &Value| operand.is_absent() || (!operand.is_wanted() && operand.bytes >= bytes);
    let (mut own, mut calls, mut behind) = (Totals::default(), 0, SmallVec::new());
    graph.walk_back(value.recipe, needs_replay, |id, recipe| {
        if recipe.is_due() {
            behind.push(id);
        } else {
            own.add(recipe.totals());
            calls += 1;
        }
        !recipe.is_due() && calls < MAX_CALLS
    });

    let mut counted = SmallVec::<[_; 4]>::new();
    let [behind, ahead] = [behind, ahead].map(|recipes| {
        let mut totals = Totals::default();
        for recipe in recipes {
            let stretch = graph.stretch_of(recipe);
            if !counted.contains(&stretch) {
                counted.push(stretch);
                totals.add(*graph.stretches.totals(stretch));
            }
        }
        totals
    });
    [own, behind, ahead]
}
