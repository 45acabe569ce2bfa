//! What a thread's ops leave on the tape.

use std::cell::Cell;

use crate::{flag::with_flag, recompute};

thread_local! {
    static GRAD_ENABLED: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work` with the tape off on this thread: ops save nothing, and their results have no gradient.
///
/// ```
/// # use ebbtide_autograd::*;
/// # use ebbtide_device::{DType, Device};
/// # let device = Device::dry();
/// let weight = Param::new(Tensor::ones([3], DType::F32, &device));
/// assert!(weight.tensor().exp().is_tracked());
/// assert!(!no_grad(|| weight.tensor().exp()).is_tracked());
/// ```
pub fn no_grad<R>(work: impl FnOnce() -> R) -> R {
    with_flag(&GRAD_ENABLED, false, work)
}

/// False within [`no_grad`].
pub fn is_grad_enabled() -> bool {
    GRAD_ENABLED.get()
}

/// Runs `region` once, and keeps for backward only what it read from outside. Backward makes the rest again.
///
/// It replays kernel calls, not the closure. So the closure may borrow anything, dropout draws the same mask,
/// running statistics move once, and the gradients are those of the plain pass. Regions nest. A region covers the
/// calling thread, and under [`no_grad`](crate::no_grad) it does nothing.
///
/// ```
/// # use ebbtide_autograd::*;
/// # use ebbtide_device::{DType, Device};
/// # let device = Device::dry();
/// let x = Tensor::ones([1 << 18], DType::F32, &device).tracked();
/// let y = checkpoint(|| x.clone().tanh().exp().sin());
/// assert_eq!(device.memory_stats().allocated, "2MiB".parse()?, "x and y, and nothing between them");
/// let gradients = y.sum_all().backward()?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
pub fn checkpoint<R>(region: impl FnOnce() -> R) -> R {
    if is_grad_enabled() { recompute::in_region(region) } else { region() }
}

/// Runs `work` without gradients, and outside any checkpoint, so that none of its kernels is ever replayed.
pub fn off_the_tape<R>(work: impl FnOnce() -> R) -> R {
    recompute::unrecorded(|| no_grad(work))
}
