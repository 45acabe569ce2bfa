//! Catches panics quietly, so that a failure is reported once, under the name of its case.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

thread_local! {
    /// `Some` while a panic would be caught, and then the file that it blames.
    static BLAMED: Cell<Option<String>> = const { Cell::new(None) };
}

pub struct Failure {
    pub message: String,
    pub file: String,
}

pub fn catch<R>(work: impl FnOnce() -> R) -> Option<Failure> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| match BLAMED.take() {
            Some(_) => BLAMED.set(info.location().map(|location| location.file().to_owned())),
            None => usual(info),
        }));
    });
    let outer = BLAMED.replace(Some(String::new()));
    let (outcome, file) = (panic::catch_unwind(AssertUnwindSafe(work)), BLAMED.replace(outer).unwrap_or_default());
    let message = match outcome.err()?.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().copied().unwrap_or_default().to_owned(),
    };
    Some(Failure { message, file })
}

/// What went wrong, if anything, after `label`.
pub fn attempt(label: &str, work: impl FnOnce()) -> Option<String> {
    let Failure { message, file } = catch(work)?;
    let place = if file.starts_with("test") { String::new() } else { format!(" (in {file})") };
    Some(format!("{label}: {message}{place}"))
}

/// Puts `label` before the message of a failure.
#[track_caller]
pub fn named(label: impl AsRef<str>, work: impl FnOnce()) {
    if let Some(failure) = attempt(label.as_ref(), work) {
        panic!("{failure}");
    }
}
