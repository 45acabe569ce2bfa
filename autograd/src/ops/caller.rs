use ebbtide_device::Place;

/// Puts the ops of `work` down to the caller's line. `#[track_caller]` does not reach into a closure, so reports would name
/// a line of this crate.
#[track_caller]
pub(crate) fn as_caller<R>(work: impl FnOnce() -> R) -> R {
    Place::here().enter(work)
}
