//! Kernels that visit strided arrays in the order of their output's memory.

mod cell;
mod chain;
mod gather;
mod walk;

use std::ops::Range;

pub use chain::{chain, map};
use ebbtide_device::Array;
pub use gather::{gather, scatter_add};
use walk::Walk;

use crate::parallel::{items_per_task, pieces};

/// A short chain's blocks fit the first-level cache.
const BLOCK: usize = 512;

/// Each task's positions, and its offsets in the output. Those rise with the position, so no two tasks share one.
fn shares(output: &Array, walk: &Walk, work: usize) -> impl ExactSizeIterator<Item = (Range<usize>, Range<usize>)> {
    let (count, span) = (output.count(), output.layout().span());
    let offset = move |position| if position < count { walk.offset(position) } else { span };
    pieces(0..count, items_per_task(work)).map(move |share| (share.clone(), offset(share.start)..offset(share.end)))
}
