use ebbtide_device::Place;

/// Books the ops of `work` to the caller's line. `#[track_caller]` does not reach into a closure, so reports would name
/// a line of this crate.
#[track_caller]
pub(crate) fn as_caller<R>(work: impl FnOnce() -> R) -> R {
    Place::here().enter(work)
}
