//! Keeping one bit an element of a ReLU's output, where only its own rule wants it.
//!
//! The rule's save starts as any other, since a later op may yet save the same value. Each thread *watches* its saves of
//! this kind. One that turns out to be all that keeps the bytes moves to a new value, the packed signs, before the next
//! kernel allocates. That value has a recipe, so a budget can evict it too.

use std::{
    cell::RefCell,
    sync::{Arc, Weak},
};

use ebbtide_device::{
    DType, Device, Error, Layout, Place,
    kernels::{MapOp, PackSigns},
};
use parking_lot::Mutex;

use super::{
    Handle, KernelCall, Output, Save, View,
    graph::Graph,
    recording,
    records::{State, ValueId},
    replay::dropped_behind,
    restore,
    run::launch,
    store::with_graph,
};

/// A smaller output is not worth a launch.
const MIN_BYTES: usize = 1 << 20;
/// The most saves that a thread watches, since it looks at each before every kernel.
const MAX_WATCHED: usize = 32;

/// A save of a ReLU's output, for a rule that asks only where that is positive. Its clones share one claim.
#[derive(Clone)]
pub(crate) struct SignsSave(Arc<Mutex<Kept<Save>>>);

/// What stands for a ReLU's output.
pub(crate) enum Kept<T> {
    Output(T),
    /// From [`PackSigns`].
    Signs(T),
}

struct Watched {
    save: Weak<Mutex<Kept<Save>>>,
    dtype: DType,
    place: Place,
}

enum Verdict {
    /// A tensor holds the output, so an op may yet save it.
    Wait,
    Leave,
    /// Packing this value's signs lets its bytes go.
    Pack(ValueId),
}

thread_local! {
    static WATCHED: RefCell<Vec<Watched>> = RefCell::default();
}

impl SignsSave {
    /// `output` is dense, and stored as `dtype`.
    #[track_caller]
    pub fn new(output: &Handle, dtype: DType) -> Self {
        let save = Self::whole(output);
        if output.bytes() >= MIN_BYTES {
            let new = Watched { save: Arc::downgrade(&save.0), dtype, place: Place::here() };
            WATCHED.with_borrow_mut(|watched| {
                watched.drain(..watched.len().saturating_sub(MAX_WATCHED - 1));
                watched.push(new);
            });
        }
        save
    }

    /// One that is never packed.
    pub fn whole(output: &Handle) -> Self {
        Self(Arc::new(Mutex::new(Kept::Output(recording::save(output)))))
    }

    /// See [`restore`].
    pub fn restore(self) -> Kept<Handle> {
        match &*self.0.lock() {
            Kept::Output(save) => Kept::Output(restore(save)),
            Kept::Signs(save) => Kept::Signs(restore(save)),
        }
    }
}

/// Packs the outputs that only this thread's watched saves keep. Backward packs none: it is about to read them.
pub(super) fn pack_signs(device: &Device) {
    let is_watching = WATCHED.try_with(|watched| !watched.borrow().is_empty()).unwrap_or(false);
    if is_watching && !recording::is_off() {
        let mut watched = WATCHED.take();
        watched.retain(|watched| watched.pack_or_wait(device));
        WATCHED.set(watched);
    }
}

impl Watched {
    /// True if it has to wait.
    fn pack_or_wait(&self, device: &Device) -> bool {
        let Some(shared) = self.save.upgrade() else { return false };
        // Only a rule that is taking it has the lock.
        let Some(mut kept) = shared.try_lock() else { return false };
        let Kept::Output(save) = &*kept else { return false };
        if save.device != *device {
            return true;
        }
        let source = with_graph(device, |graph| match graph.verdict_on(save.id) {
            Verdict::Pack(id) => Ok(Handle::claim(device, graph, id)),
            other => Err(other),
        });
        match source.map(|source| self.pack(source)) {
            Ok(Some(signs)) => *kept = Kept::Signs(save.for_stand_in(&signs)),
            Err(Verdict::Wait) => return true,
            Ok(None) | Err(_) => {}
        }
        false
    }

    /// Unlike `run`, it leaves a waiting product alone, and its result belongs to no open checkpoint or entry.
    fn pack(&self, source: Handle) -> Option<Handle> {
        let (device, count) = (source.device.clone(), source.bytes() / self.dtype.size());
        let flat = |dtype, count| View { dtype, layout: Layout::contiguous([count].into()) };
        let view = flat(DType::U8, count.div_ceil(8));
        let (inputs, outputs) =
            (vec![flat(self.dtype, count)], vec![Output { view, bytes: view.bytes(), is_update: false }]);
        let call = KernelCall { kernel: Box::new(PackSigns), place: self.place.clone(), inputs, outputs };
        let mut operands = [source];
        match self.place.clone().enter(|| launch(&device, &call, &mut operands)) {
            Ok(mut buffers) => Some(with_graph(&device, |graph| {
                let signs = Handle::insert(&device, graph, Ok(buffers.remove(0)));
                graph.record(call, &[operands[0].id], &[signs.id], None);
                signs
            })),
            // The step can go on with the whole output.
            Err(Error::OutOfMemory(_)) => None,
            Err(error) => {
                device.defer_error(&error);
                None
            }
        }
    }
}

impl Graph {
    fn verdict_on(&self, output: ValueId) -> Verdict {
        let value = &self.values[output];
        if value.saves - value.saves_as_input > 1 {
            return Verdict::Leave;
        }
        if value.is_held() {
            return Verdict::Wait;
        }
        if value.saves + value.due_readers > 1 || !self.keeps_bytes(value) {
            return Verdict::Leave;
        }
        match (&value.state, self.op_of(output)) {
            (State::Ready(_), _) => Verdict::Pack(output),
            // It ran within the kernel of a later op, so the save keeps its input. That is positive in the same places.
            // Bits are not worth a replay, which could also fail.
            (_, Some(MapOp::Relu)) if dropped_behind(self, output).is_empty() => {
                self.operand_kept_for(output).map_or(Verdict::Leave, Verdict::Pack)
            }
            _ => Verdict::Leave,
        }
    }

    /// An operand that lies like this deferred value, and is kept for it alone. It has bytes, or can be made in the
    /// bytes of such an operand of its own.
    fn operand_kept_for(&self, id: ValueId) -> Option<ValueId> {
        let recipe = self.recipe_of(id);
        let output = recipe.call.outputs[0];
        let is_kept_for_it = |&(&id, view): &(&ValueId, &View)| {
            let operand = &self.values[id];
            let is_alike = view.dtype == output.view.dtype && view.layout.matches(&output.view.layout);
            let is_alone = !operand.is_held() && operand.saves == 0 && operand.due_readers == 1;
            let has_room = || match self.op_of(id) {
                Some(_) => self.operand_kept_for(id).is_some(),
                None => matches!(operand.state, State::Ready(_)),
            };
            is_alike && operand.bytes == output.bytes && is_alone && has_room()
        };
        recipe.operands.iter().zip(&recipe.call.inputs).find(is_kept_for_it).map(|(&id, _)| id)
    }
}
