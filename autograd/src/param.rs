use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use ebbtide_device::{Category, Checks, Layout, Result};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    Tensor,
    tape::{Changes, Edge, Leaf},
};

/// A tensor that lasts from step to step: a weight, or state such as a running mean.
///
/// Clones are the same parameter, which is how weights are tied.
#[derive(Clone)]
pub struct Param(Arc<Shared>);

/// Tells whether a parameter still exists, without keeping it.
#[derive(Debug)]
pub struct WeakParam(Weak<Shared>);

/// Keeps every other thread from reading a parameter, so that it can be overwritten.
pub struct ParamLock<'a> {
    value: MutexGuard<'a, Option<Tensor>>,
    changes: &'a Changes,
}

struct Shared {
    leaf: Leaf,
    /// Empty only while it is being replaced.
    value: Mutex<Option<Tensor>>,
    /// Read and counted under the value's lock.
    changes: Changes,
    trainable: AtomicBool,
    is_state: bool,
}

impl Param {
    /// A trainable weight.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        value.expect_float("Param::new");
        Self::with_role(value, false)
    }

    /// State that is saved with a model and never gets a gradient.
    pub fn state(value: Tensor) -> Self {
        Self::with_role(value, true)
    }

    fn with_role(value: Tensor, is_state: bool) -> Self {
        let layout = value.layout().packed();
        let value = Mutex::new(Some(as_weight(own_buffer(value, layout))));
        let trainable = AtomicBool::new(!is_state);
        Self(Arc::new(Shared { leaf: Leaf::new(true), value, changes: Changes::default(), trainable, is_state }))
    }

    /// A number that no other parameter of this process has.
    pub fn id(&self) -> u64 {
        self.0.leaf.id
    }

    /// The present value, on the tape if it is trainable.
    ///
    /// The tensor and its views do not follow an optimiser's step or [`set`](Self::set), so take them anew after one.
    /// Backward through an op that read them later gives [`Error::OutdatedWeight`](ebbtide_device::Error::OutdatedWeight).
    pub fn tensor(&self) -> Tensor {
        let slot = self.0.value.lock();
        let value = slot.clone().expect("a panic in an optimiser step lost this parameter");
        Tensor { edge: self.is_trainable().then(|| Edge::Leaf(self.0.leaf, Some(self.0.changes.version()))), ..value }
    }

    /// Replaces the value with one of the same shape, dtype and device. It keeps the old one, and gives the error, if
    /// the new one carries an error.
    #[track_caller]
    pub fn set(&self, value: Tensor) -> Result<()> {
        let old = self.tensor();
        assert!(value.is_like(&old), "Param::set: {value:?} cannot replace {old:?}");
        let value = own_buffer(value, old.layout().packed());
        value.verify()?;
        let mut slot = self.0.value.lock();
        self.0.changes.add_one();
        *slot = Some(as_weight(value));
        Ok(())
    }

    /// Like `set`, for a value that takes the old one's dtype and device. As with `new`, an error comes out later.
    #[doc(hidden)]
    #[track_caller]
    pub fn initialize(&self, value: Tensor) {
        let old = self.tensor();
        let value = own_buffer(value.detach().cast(old.dtype()).to_device(old.device()), old.layout().packed());
        self.update(|_| value);
    }

    /// Hands the value over without keeping a handle, so that a kernel can overwrite it.
    #[doc(hidden)]
    pub fn update(&self, change: impl FnOnce(Tensor) -> Tensor) {
        let mut value = self.0.value.lock();
        self.0.changes.add_one();
        // A failed check would stay with the parameter, and make it unreadable for good.
        let new = |old| Tensor { checks: Checks::default(), ..as_weight(change(old).detach()) };
        *value = value.take().map(new);
    }

    /// Whoever locks several must do so in the order of their ids.
    #[doc(hidden)]
    pub fn lock(&self) -> ParamLock<'_> {
        ParamLock { value: self.0.value.lock(), changes: &self.0.changes }
    }

    #[doc(hidden)]
    pub fn downgrade(&self) -> WeakParam {
        WeakParam(Arc::downgrade(&self.0))
    }

    /// Whether it gets a gradient.
    pub fn is_trainable(&self) -> bool {
        self.0.trainable.load(Ordering::Relaxed)
    }

    /// Whether it was made by [`state`](Self::state).
    pub fn is_state(&self) -> bool {
        self.0.is_state
    }

    /// Freezes or thaws a weight. Ops save nothing for a frozen one. State stays frozen.
    pub fn set_trainable(&self, trainable: bool) {
        self.0.trainable.store(trainable && !self.0.is_state, Ordering::Relaxed);
    }

    pub(crate) fn leaf(&self) -> Leaf {
        self.0.leaf
    }
}

impl WeakParam {
    /// Whether any clone of the parameter is left.
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl ParamLock<'_> {
    /// Gives the parameter a buffer that nothing else can reach, by a copy if need be. Its values stay, also on an error.
    #[track_caller]
    pub fn make_exclusive(&mut self) -> Result<()> {
        self.value.as_mut().expect("the lock was free").make_exclusive(Category::Weights)
    }

    /// Like `make_exclusive`, and gives false where that would copy.
    pub fn try_make_exclusive(&mut self) -> bool {
        self.value.as_mut().expect("the lock was free").value.isolate()
    }

    /// The value, off the tape.
    pub fn tensor(&self) -> &Tensor {
        self.value.as_ref().expect("the lock was free")
    }

    /// An output for [`Tensor::overwrite`], once it was made exclusive. It counts as changed from here on.
    pub fn to_overwrite(&mut self) -> &mut Tensor {
        self.changes.add_one();
        self.value.as_mut().expect("the lock was free")
    }
}

/// Replays start from a parameter, and never go back to how it was made.
fn as_weight(value: Tensor) -> Tensor {
    value.value.forget_recipe();
    value.reported_as(Category::Weights)
}

/// A slice is copied, so that a parameter does not keep its source alive.
fn own_buffer(value: Tensor, layout: Layout) -> Tensor {
    let dtype = value.dtype();
    if value.fills_buffer() && !value.has_excess_precision() {
        value.detach().to_layout(layout)
    } else {
        value.copy_as(dtype, layout)
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", if self.is_trainable() { "trainable" } else { "frozen" }, self.tensor())
    }
}
