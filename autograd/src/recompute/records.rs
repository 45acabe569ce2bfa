//! What a device remembers of each value and of each call.

use std::sync::Arc;

use ebbtide_device::{Buffer, Category, Error, block_size, kernels::MapOp};
use slotmap::new_key_type;
use smallvec::SmallVec;

use super::{KernelCall, region::Region, stretch::Totals};

new_key_type! {
    pub(super) struct ValueId;
    pub(super) struct RecipeId;
}

pub(super) enum State {
    /// The buffer is shared only with launches under way, each of which has a handle.
    Ready(Arc<Buffer>),
    Absent,
    /// A thread is running its kernel, and has a handle.
    Making,
    /// The call that should have made it failed. Whoever reads it gets the error.
    Failed(Error),
}

pub(super) struct Value {
    pub state: State,
    pub bytes: usize,
    pub recipe: Option<RecipeId>,
    pub handles: usize,
    pub saves: usize,
    /// How many of the saves are for a replay's sake, and not a rule's.
    pub saves_as_input: usize,
    /// The recipes that read it, once for each time that they do. Some may be gone.
    pub readers: SmallVec<[RecipeId; 2]>,
    pub live_readers: usize,
    pub due_readers: usize,
    pub pending_readers: usize,
    /// Whether its call was put off, and it has never had bytes.
    pub is_deferred: bool,
    /// While it is, at most this many elementwise ops compute it.
    pub ops: usize,
    /// Whether a thread has set out to run its call, which therefore must not change.
    pub is_claimed: bool,
    /// Whether its recipe counts it as missing.
    pub is_missing: bool,
    /// The innermost region around its making and all of its uses.
    pub region: Option<Arc<Region>>,
    /// Whether a region has read it from outside.
    pub is_region_input: bool,
    /// The clock at its latest save or reading.
    pub last_use: u64,
    /// Its place in the graph's list of evictable values.
    pub listed_at: Option<usize>,
    /// What reports were last told that the tape holds it as.
    pub held_as: Option<Category>,
}

pub(super) struct Recipe {
    pub call: Arc<KernelCall>,
    pub operands: SmallVec<[ValueId; 4]>,
    /// The records of some may be gone.
    pub outputs: SmallVec<[ValueId; 2]>,
    pub live_outputs: usize,
    pub missing_outputs: usize,
    /// What its operands count it as.
    pub urgency: Urgency,
    /// That of an elementwise call that was deferred. Only those are fused.
    pub op: Option<MapOp>,
    /// Whether it was deferred off the tape, and so goes once it has run.
    pub is_transient: bool,
    /// Operands' recipes have lower ones than their readers.
    pub serial: u64,
    /// Of its outputs. None for an op that only runs within the kernels of others.
    pub bytes: usize,
    /// See [`KernelCall::cost`].
    pub cost: u64,
    /// The bytes that a replay of it holds at once, not counting values that never go.
    pub working_set: usize,
    /// The bytes of those values, such as weights.
    pub lasting: usize,
    /// The clock when it was recorded.
    pub time: u64,
    /// The number of the last walk over the graph that met it.
    pub visit: u64,
    /// Its node among the evictor's stretches, while it is due.
    pub stretch: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    None,
    /// An output is missing.
    Due,
    /// Its output is deferred and held, so its operands are held too.
    Pending,
}

impl Value {
    /// With one handle.
    pub fn new(state: State, bytes: usize) -> Self {
        Self {
            state,
            bytes,
            recipe: None,
            handles: 1,
            saves: 0,
            saves_as_input: 0,
            readers: SmallVec::new(),
            live_readers: 0,
            due_readers: 0,
            pending_readers: 0,
            is_deferred: false,
            ops: 0,
            is_claimed: false,
            is_missing: false,
            region: None,
            is_region_input: false,
            last_use: 0,
            listed_at: None,
            held_as: None,
        }
    }

    pub fn note_use_in(&mut self, region: Option<&Arc<Region>>) {
        self.region = self.region.as_ref().zip(region).and_then(|(a, b)| Region::common(a, b)).cloned();
    }

    /// What evicting it frees.
    pub fn block_size(&self) -> usize {
        block_size(self.bytes)
    }

    pub fn is_on_host(&self) -> bool {
        matches!(&self.state, State::Ready(buffer) if buffer.is_on_host())
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent)
    }

    pub fn is_evictable(&self) -> bool {
        !self.is_absent() && !self.is_held() && self.recipe.is_some() && self.bytes > 0
    }

    pub fn error(&self) -> Option<Error> {
        if let State::Failed(error) = &self.state { Some(error.clone()) } else { None }
    }

    pub fn is_held(&self) -> bool {
        self.handles + self.pending_readers > 0
    }

    /// Whether one handle is all that holds it.
    pub fn is_held_once(&self) -> bool {
        self.handles == 1 && self.pending_readers == 0
    }

    pub fn is_wanted(&self) -> bool {
        self.saves > 0 || self.due_readers > 0
    }
}

impl Recipe {
    pub fn is_due(&self) -> bool {
        self.urgency != Urgency::None
    }

    /// As a stretch of its own.
    pub fn totals(&self) -> Totals {
        let working_set = if self.bytes == 0 { 0 } else { self.working_set };
        Totals { cost: self.cost, bytes: self.bytes, working_set, lasting: self.lasting }
    }
}
