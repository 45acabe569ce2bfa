//! Sharing work among threads. *Work* is counted in elements streamed through a simple loop.

use std::{ops::Range, sync::LazyLock};

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use crate::number::Number;

/// The work of one task.
pub const TASK: usize = 1 << 15;
/// Below this, waking other threads takes longer than they save.
const WORTH_SHARING: usize = 1 << 18;
/// The work of one `exp`, `ln` or the like.
pub const TRANSCENDENTAL: usize = 8;

/// Not the global pool, where a kernel would queue behind long jobs such as decoding images.
static POOL: LazyLock<Option<ThreadPool>> =
    LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|index| format!("ebbtide-cpu-{index}")).build().ok());

fn pool_for(work: usize) -> Option<&'static ThreadPool> {
    if work < WORTH_SHARING {
        return None;
    }
    // A waiting thread of another pool takes up that pool's jobs. One of them could wait in the allocator for the very
    // blocks that this launch has pinned, so such a thread does the work itself.
    let pool = POOL.as_ref()?;
    let is_foreign = rayon::current_thread_index().is_some() && pool.current_thread_index().is_none();
    (pool.current_num_threads() > 1 && !is_foreign).then_some(pool)
}

/// Runs independent tasks that take `work` in all.
pub fn for_each<T: Send>(tasks: impl ExactSizeIterator<Item = T>, work: usize, run: impl Fn(T) + Sync) {
    match if tasks.len() > 1 { pool_for(work) } else { None } {
        Some(pool) => {
            let tasks: Vec<T> = tasks.collect();
            pool.install(|| tasks.into_par_iter().with_max_len(1).for_each(&run));
        }
        None => tasks.for_each(run),
    }
}

/// How many items make up a task, if each takes `work`.
pub fn items_per_task(work: usize) -> usize {
    TASK.div_ceil(work.max(1))
}

/// Calls `edit` with the index of each row of `width` elements, and that row as `f32`. Each row takes `row_work`.
pub fn edit_rows<T: Number>(values: &mut [T], width: usize, row_work: usize, edit: impl Fn(usize, &mut [f32]) + Sync) {
    edit_tiles(values, width, items_per_task(row_work), row_work, |rows, tile| {
        rows.zip(tile.chunks_exact_mut(width)).for_each(|(index, row)| edit(index, row));
    });
}

/// Like [`edit_rows`], and lends `edit` two more rows with arbitrary contents.
pub fn edit_rows_with_scratch<T: Number>(
    values: &mut [T],
    width: usize,
    row_work: usize,
    edit: impl Fn(usize, &mut [f32], [&mut [f32]; 2]) + Sync,
) {
    edit_tiles(values, width, items_per_task(row_work), row_work, |rows, tile| {
        let mut scratch = vec![0.0; 2 * width];
        let (first, second) = scratch.split_at_mut(width);
        rows.zip(tile.chunks_exact_mut(width)).for_each(|(index, row)| edit(index, row, [first, second]));
    });
}

/// Like [`edit_rows`], for up to `height` rows at a time.
pub fn edit_tiles<T: Number>(
    values: &mut [T],
    width: usize,
    height: usize,
    row_work: usize,
    edit: impl Fn(Range<usize>, &mut [f32]) + Sync,
) {
    if values.is_empty() {
        return;
    }
    let work = (values.len() / width).saturating_mul(row_work);
    for_each(values.chunks_mut(height * width).enumerate(), work, |(index, tile)| {
        let rows = index * height..index * height + tile.len() / width;
        T::edit(tile, |tile| edit(rows, tile));
    });
}

/// Halves `items` down to `grain`, and merges the results of `leaf` up the same tree. Each item takes `item_work`.
pub fn reduce<R: Send>(
    items: Range<usize>,
    grain: usize,
    item_work: usize,
    leaf: &(impl Fn(Range<usize>) -> R + Sync),
    merge: &(impl Fn(R, R) -> R + Sync),
) -> R {
    if items.len() <= grain {
        return leaf(items);
    }
    let middle = items.start.midpoint(items.end);
    let first = || reduce(items.start..middle, grain, item_work, leaf, merge);
    let second = || reduce(middle..items.end, grain, item_work, leaf, merge);
    let (first, second) = match pool_for(items.len().saturating_mul(item_work)) {
        Some(pool) => pool.join(first, second),
        None => (first(), second()),
    };
    merge(first, second)
}

/// Consecutive parts of `range`, each of `size` but for the last.
pub fn pieces(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// A size that cuts `len` into nearly equal pieces of about `most` or fewer, and is a multiple of `unit`.
pub fn even_size(len: usize, most: usize, unit: usize) -> usize {
    let len = len.max(1);
    len.div_ceil(len.div_ceil(most)).next_multiple_of(unit)
}
