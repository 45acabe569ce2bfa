//! Tells when a tensor that was taken from a parameter no longer has the parameter's values.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// Counts a parameter's changes.
#[derive(Default)]
pub(crate) struct Changes(Arc<AtomicU64>);

/// A parameter's value between two changes.
#[derive(Clone)]
pub(crate) struct Version {
    changes: Arc<AtomicU64>,
    number: u64,
}

impl Changes {
    pub fn add_one(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn version(&self) -> Version {
        Version { changes: self.0.clone(), number: self.0.load(Ordering::Relaxed) }
    }
}

impl Version {
    pub fn is_outdated(&self) -> bool {
        self.changes.load(Ordering::Relaxed) != self.number
    }
}
