//! Marks what is computed from backward's gradients. They have no graph, so a penalty on one would silently train nothing.
//!
//! The mark follows the tape's edges: each op that a [`TapeEntry`](super::TapeEntry) covers passes it on, whether or not
//! it is recorded, and `detach` and `no_grad` end it.

use std::{cell::Cell, marker::PhantomData};

use crate::Tensor;

thread_local! {
    static OPS_READING: Cell<usize> = const { Cell::new(0) };
}

/// While an op with a marked input runs, its calls mark their outputs.
pub(super) struct ReadingGradient {
    on_one_thread: PhantomData<*const ()>,
}

impl ReadingGradient {
    pub fn start() -> Self {
        OPS_READING.set(OPS_READING.get() + 1);
        Self { on_one_thread: PhantomData }
    }
}

impl Drop for ReadingGradient {
    fn drop(&mut self) {
        OPS_READING.set(OPS_READING.get() - 1);
    }
}

pub(crate) fn is_reading_gradient() -> bool {
    OPS_READING.get() > 0
}

impl Tensor {
    /// As backward hands it to the user.
    pub(super) fn into_gradient(self) -> Self {
        Self { edge: None, is_from_gradient: true, ..self }
    }
}
