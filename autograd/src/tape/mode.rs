use std::cell::Cell;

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
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            GRAD_ENABLED.set(self.0);
        }
    }
    let _restore = Restore(GRAD_ENABLED.replace(false));
    work()
}

/// False within [`no_grad`].
pub fn is_grad_enabled() -> bool {
    GRAD_ENABLED.get()
}
