//! The span of one checkpoint.

use std::{
    iter,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// A value that is made and saved within a region gives up its bytes at once, until backward reaches the region.
pub(super) struct Region {
    outer: Option<Arc<Region>>,
    depth: usize,
    /// The device's clock when backward last ran a rule from within it.
    reached_at: AtomicU64,
}

impl Region {
    pub fn within(outer: Option<Arc<Self>>) -> Arc<Self> {
        let depth = outer.as_ref().map_or(0, |outer| outer.depth + 1);
        Arc::new(Self { outer, depth, reached_at: AtomicU64::new(0) })
    }

    pub fn outer(&self) -> Option<Arc<Self>> {
        self.outer.clone()
    }

    /// The innermost region that encloses both.
    pub fn common<'a>(mut a: &'a Arc<Self>, mut b: &'a Arc<Self>) -> Option<&'a Arc<Self>> {
        while !Arc::ptr_eq(a, b) {
            let deeper = if a.depth > b.depth { &mut a } else { &mut b };
            *deeper = deeper.outer.as_ref()?;
        }
        Some(a)
    }

    pub fn encloses(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        Self::common(self, other).is_some_and(|common| Arc::ptr_eq(common, self))
    }

    /// Notes that backward is within it, and so within those around it.
    pub fn reach(&self, clock: u64) {
        for region in iter::successors(Some(self), |region| region.outer.as_deref()) {
            region.reached_at.fetch_max(clock, Ordering::Relaxed);
        }
    }

    /// Whether it drops a value made at `time`. A region that runs a backward pass of its own goes on dropping after it.
    pub fn drops(&self, time: u64) -> bool {
        time > self.reached_at.load(Ordering::Relaxed)
    }
}
