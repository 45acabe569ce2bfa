//! Lookups of rows.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{AddRows, SelectRows},
};

use crate::{
    check::{exactly, exactly_mut, row_major},
    number::{Number, add_to, with_float, with_number},
    parallel::{self, edit_tiles, items_per_task},
};

/// Each task of `add` reads all the indices, so there are few.
const MAX_ADD_TASKS: usize = 16;

pub fn select(_: &SelectRows, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([table, indices], [y]) = (exactly(inputs), exactly_mut(outputs));
    let ([_, width], [rows]) = (row_major(table), row_major(indices));
    assert_eq!(row_major(y), [rows, width]);
    let indices = indices.slice();
    if y.dtype == table.dtype {
        with_number!(y.dtype, T => select_from(table.slice(), width, indices, y.slice(), <[T]>::copy_from_slice));
    } else {
        with_float!(table.dtype, S => with_float!(y.dtype, T => {
            select_from(table.slice(), width, indices, y.slice(), cast_row::<S, T>)
        }));
    }
}

fn cast_row<S: Number, T: Number>(y: &mut [T], row: &[S]) {
    y.iter_mut().zip(row).for_each(|(y, value)| *y = T::narrow(value.widen()));
}

fn select_from<S: Number, T: Number>(
    table: &[S],
    width: usize,
    indices: &[i32],
    y: &mut [T],
    copy: fn(&mut [T], &[S]),
) {
    let (height, work) = (items_per_task(width), y.len());
    parallel::for_each(y.chunks_mut(height * width).zip(indices.chunks(height)), work, |(y, indices)| {
        for (y, &index) in y.chunks_exact_mut(width).zip(indices) {
            match usize::try_from(index).ok().and_then(|index| table.chunks_exact(width).nth(index)) {
                Some(row) => copy(y, row),
                None => y.fill(T::zeroed()),
            }
        }
    });
}

pub fn add<T: Number>(_: &AddRows, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([rows, indices], [table]) = (exactly(inputs), exactly_mut(outputs));
    let ([entries, width], [count]) = (row_major(table), row_major(indices));
    assert_eq!(row_major(rows), [count, width]);
    let (rows, indices) = (rows.slice::<T>(), indices.slice::<i32>());
    // A task owns a range of the table, so each entry gets its rows in their order.
    let tasks = (rows.len() / parallel::TASK).clamp(1, MAX_ADD_TASKS);
    let height = entries.div_ceil(tasks);
    edit_tiles(table.slice::<f32>(), width, height, rows.len() / entries, |owned, tile| {
        for (row, &index) in rows.chunks_exact(width).zip(indices) {
            if let Some(index) = usize::try_from(index).ok().filter(|index| owned.contains(index)) {
                add_to(&mut tile[(index - owned.start) * width..], row);
            }
        }
    });
}
