//! What surrounds a thread's calls: the open checkpoints and the open tape entries, and the operands that they save.

use std::{cell::RefCell, marker::PhantomData, mem, sync::Arc};

use super::{Handle, KernelCall, Save, claims::Purpose, region::Region, store::with_graph};

/// An op's entry saves an operand that is this many times smaller than the outputs. Otherwise the loss of an uploaded
/// bias or list of indices would stop a large value from being evicted.
const SMALL_OPERAND_RATIO: usize = 16;

#[derive(Default)]
struct Recording {
    is_off: bool,
    region: Option<Arc<Region>>,
    /// Kept until the outermost region ends, since a later op may still save what was made from them.
    region_inputs: Vec<Save>,
    open_entries: usize,
    small_operands: Vec<Save>,
}

thread_local! {
    static RECORDING: RefCell<Recording> = RefCell::default();
}

/// Runs `work` in a new region.
pub(crate) fn in_region<R>(work: impl FnOnce() -> R) -> R {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            let _inputs = RECORDING.with_borrow_mut(|recording| {
                recording.region = recording.region.take().and_then(|region| region.outer());
                recording.region.is_none().then(|| mem::take(&mut recording.region_inputs))
            });
        }
    }
    RECORDING.with_borrow_mut(|recording| recording.region = Some(Region::within(recording.region.take())));
    let _leave = Leave;
    work()
}

/// Runs `work` outside any region, and leaves no recipes for its calls.
pub(crate) fn unrecorded<R>(work: impl FnOnce() -> R) -> R {
    struct Resume(Recording);
    impl Drop for Resume {
        fn drop(&mut self) {
            drop(RECORDING.replace(mem::take(&mut self.0)));
        }
    }
    let _resume = Resume(RECORDING.replace(Recording { is_off: true, ..Recording::default() }));
    work()
}

/// The time from making a tape entry to recording it.
pub(crate) struct EntrySpan {
    on_one_thread: PhantomData<*const ()>,
}

impl EntrySpan {
    pub fn open() -> Self {
        RECORDING.with_borrow_mut(|recording| recording.open_entries += 1);
        Self { on_one_thread: PhantomData }
    }

    /// The outermost entry gets them all, since its op may drop an inner one's result, and so that entry.
    pub fn take_small_operands(&self) -> Vec<Save> {
        RECORDING.with_borrow_mut(|recording| match recording.open_entries {
            1 => mem::take(&mut recording.small_operands),
            _ => Vec::new(),
        })
    }
}

impl Drop for EntrySpan {
    fn drop(&mut self) {
        let _unowned = RECORDING.with_borrow_mut(|recording| {
            recording.open_entries = recording.open_entries.saturating_sub(1);
            (recording.open_entries == 0).then(|| mem::take(&mut recording.small_operands))
        });
    }
}

/// Saves a value for a backward rule.
pub(crate) fn save(handle: &Handle) -> Save {
    Save::new(handle, Purpose::Rule, region())
}

/// Saves those operands of a call that its region or its entry must keep. False if the call is not to be recorded.
pub(super) fn save_operands(call: &KernelCall, operands: &[Handle]) -> bool {
    let (is_off, is_in_entry) = RECORDING.with_borrow(|recording| (recording.is_off, recording.open_entries > 0));
    if is_off {
        return false;
    }
    let small = call.outputs.iter().map(|output| output.view.bytes()).sum::<usize>() / SMALL_OPERAND_RATIO;
    for (index, operand) in operands.iter().enumerate() {
        let is_region_input = would_keep(operand);
        if is_region_input {
            let save = Save::new(operand, Purpose::Input, region());
            RECORDING.with_borrow_mut(|recording| recording.region_inputs.push(save));
        }
        let is_small = is_in_entry && index < call.inputs.len() && operand.bytes() <= small;
        if is_small && (is_region_input || !is_in_checkpoint()) {
            let save = Save::new(operand, Purpose::Input, region());
            RECORDING.with_borrow_mut(|recording| recording.small_operands.push(save));
        }
    }
    true
}

/// Whether a call that read this value now would save it, as an input of the open region.
pub(crate) fn would_keep(handle: &Handle) -> bool {
    region().is_some_and(|open| {
        with_graph(&handle.device, |graph| {
            let value = &graph.values[handle.id];
            value.recipe.is_none() || value.region.as_ref().is_none_or(|own| !open.encloses(own))
        })
    })
}

/// Whether calls leave no recipes, as in backward.
pub(super) fn is_off() -> bool {
    RECORDING.with_borrow(|recording| recording.is_off)
}

pub(crate) fn is_in_checkpoint() -> bool {
    RECORDING.with_borrow(|recording| recording.region.is_some())
}

pub(super) fn region() -> Option<Arc<Region>> {
    RECORDING.with_borrow(|recording| recording.region.clone())
}
