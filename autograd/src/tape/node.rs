//! The entries of the tape, and the edges between them.

use std::{
    cell::Cell,
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use ebbtide_device::{DType, Place, Shape};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Slots, version::Version};
use crate::{Tensor, deferred_drop::drop_iteratively, recompute::Save};

/// Running an entry early may start a replay early, so it overtakes only so many.
const NEAR: u64 = 16;

/// Counts this thread's entries, which other threads cannot change from step to step.
fn next_turn() -> u64 {
    thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
    NEXT.replace(NEXT.get() + 1)
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Where a tensor's gradient goes. It owns no data.
#[derive(Clone)]
pub(crate) enum Edge {
    Leaf(Leaf, Option<Version>),
    Output(Arc<Entry>, usize),
}

impl Edge {
    /// For a parameter's value, or a view of one.
    pub(super) fn version(&self) -> Option<&Version> {
        match self {
            Self::Leaf(_, version) => version.as_ref(),
            Self::Output(entry, _) => entry.version.as_ref(),
        }
    }
}

/// A parameter or a tracked input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Leaf {
    pub id: u64,
    pub is_param: bool,
}

impl Leaf {
    pub fn new(is_param: bool) -> Self {
        Self { id: next_id(), is_param }
    }
}

/// An op on the tape.
pub(crate) struct Entry {
    /// Later ops have higher numbers, so newest first is a valid order for backward.
    pub(super) sequence: u64,
    turn: u64,
    pub(super) outputs: usize,
    /// That of the parameter which its outputs are views of.
    version: Option<Version>,
    /// Where its output's gradient is kept for the user: see [`Tensor::tracked`].
    pub(super) retained: Option<Leaf>,
    /// For an op that ends in a ReLU.
    pub(super) gate: Option<Gate>,
    /// Gone once backward has run it, or one of the entries that its gradients lead to.
    pub(super) pending: Mutex<Option<Pending>>,
    /// The later entries that have one of its outputs as an input. Some may be gone.
    readers: Mutex<SmallVec<[Weak<Entry>; 2]>>,
}

/// Whether the gradient of a ReLU's output is already zero where that output is: see [`Slots::can_gate`].
pub(super) type Gate = Arc<AtomicBool>;
pub(super) type Rule = Box<dyn FnOnce(Vec<Option<Tensor>>, &mut Slots<'_>) + Send>;
pub(super) type Renewal = Arc<dyn Fn() -> Rule + Send + Sync>;

pub(super) struct Pending {
    pub inputs: Vec<Option<Input>>,
    pub rule: Rule,
    pub place: Place,
    /// Kept so that its outputs can be made again.
    pub small_operands: Vec<Save>,
    /// Gives the rule again, for an entry that backward does not use up.
    pub renewal: Option<Renewal>,
    /// Gives a rule that is written in tracked ops: see `second_order.rs`.
    pub second_order: Option<Renewal>,
    /// Whether its rule is one elementwise op.
    pub is_elementwise: bool,
}

/// An input whose gradient is wanted.
#[derive(Clone)]
pub(super) struct Input {
    pub edge: Edge,
    pub shape: Shape,
    pub dtype: DType,
    pub has_excess_precision: bool,
    /// Its parameter had changed before the op read it. A change after that does no harm.
    pub is_outdated: bool,
}

impl Input {
    pub(super) fn new(tensor: &Tensor, edge: Edge, is_outdated: bool) -> Self {
        let has_excess_precision = tensor.has_excess_precision();
        Self { edge, shape: tensor.shape(), dtype: tensor.dtype(), has_excess_precision, is_outdated }
    }
}

impl Entry {
    pub(super) fn new(outputs: usize, retained: Option<Leaf>, gate: Option<Gate>, pending: Pending) -> Arc<Self> {
        let viewed = pending.inputs[0].as_ref().filter(|_| pending.renewal.is_some());
        let version = viewed.and_then(|input| input.edge.version()).cloned();
        let (slot, readers) = Default::default();
        let (sequence, turn) = (next_id(), next_turn());
        let entry = Arc::new(Self { sequence, turn, outputs, version, retained, gate, pending: slot, readers });
        let mut can_run = true;
        for input in pending.inputs.iter().flatten() {
            if let Edge::Output(earlier, _) = &input.edge {
                can_run &= earlier.add_reader(&entry);
            }
        }
        *entry.pending.lock() = can_run.then_some(pending);
        entry
    }

    /// False if this entry is used up.
    fn add_reader(&self, reader: &Arc<Self>) -> bool {
        let mut readers = self.readers.lock();
        if readers.len() == readers.capacity() {
            readers.retain(|reader| reader.upgrade().is_some());
            // Room for as many again, so that sweeping stays rare.
            let live = readers.len();
            readers.reserve(live);
        }
        readers.push(Arc::downgrade(reader));
        self.pending.lock().is_some()
    }

    /// Whether it is an elementwise op shortly before `reader` that is best run right after it, so that their gradients
    /// come from one kernel. No gradient on either side of it is a sum, so running it early changes no bits.
    pub(super) fn can_follow(&self, reader: &Self) -> bool {
        let has_one_reader = |entry: &Self| entry.readers.lock().len() == 1;
        let feeds_no_sum = |input: &Input| matches!(&input.edge, Edge::Output(earlier, _) if has_one_reader(earlier));
        let is_link = |pending: &Pending| pending.is_elementwise && pending.inputs.iter().flatten().all(feeds_no_sum);
        reader.turn.abs_diff(self.turn) <= NEAR
            && has_one_reader(self)
            && self.pending.lock().as_ref().is_some_and(is_link)
    }

    /// Whether a rule that has yet to start may still add to its outputs' gradients.
    pub(super) fn has_unrun_readers(&self) -> bool {
        // Oldest first, since those run last. No reader is locked or dropped under the list's lock.
        let readers = (0..).map_while(|index| self.readers.lock().get(index).map(Weak::upgrade));
        readers.flatten().any(|reader| reader.pending.lock().is_some())
    }

    /// Uses the entry up, unless it can renew its rule.
    pub(super) fn take_pending(&self) -> Option<Pending> {
        let mut slot = self.pending.lock();
        let mut pending = slot.take()?;
        // It shares the rule's saves, which must go as the rule takes them.
        let second_order = pending.second_order.take();
        *slot = pending.renewal.clone().map(|renewal| {
            let (inputs, place) = (pending.inputs.clone(), pending.place.clone());
            Pending {
                inputs,
                rule: renewal(),
                place,
                small_operands: Vec::new(),
                renewal: Some(renewal),
                second_order: second_order.clone(),
                is_elementwise: false,
            }
        });
        drop(slot);
        if pending.renewal.is_none() {
            self.use_up_readers();
        }
        Some(pending)
    }

    /// Backward from a reader would now fail here, so it keeps nothing for that. This is what lets a running total of
    /// losses forget its steps.
    fn use_up_readers(&self) {
        let mut unvisited = mem::take(&mut *self.readers.lock());
        while let Some(reader) = unvisited.pop() {
            let Some(reader) = reader.upgrade() else { continue };
            let pending = reader.pending.lock().take();
            unvisited.append(&mut reader.readers.lock());
            drop(pending);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some(pending) = self.pending.get_mut().take() {
            drop_iteratively(pending);
        }
    }
}
