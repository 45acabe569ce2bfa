//! Pooling and upsampling. Each pixel that is written gathers what it needs, in the backward passes too.

use std::ops::Range;

use ebbtide_device::{
    Array, HostInput, HostOutput,
    kernels::{AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, UpsampleNearest, UpsampleNearestBackward, Window},
};

use crate::{
    check::{MapShape, exactly, exactly_mut},
    number::{Number, add_to},
    parallel::{self, edit_rows, edit_rows_with_scratch, items_per_task},
};

#[track_caller]
pub fn shapes(x: &Array, y: &Array) -> (MapShape, MapShape) {
    let (x, y) = (MapShape::of(x), MapShape::of(y));
    assert_eq!((x.images, x.channels), (y.images, y.channels));
    (x, y)
}

/// The positions of a rectangle, row by row, from its range along each axis.
pub fn rectangle(range: impl Fn(usize) -> Range<usize>) -> impl Iterator<Item = [usize; 2]> {
    let columns = range(1);
    range(0).flat_map(move |row| columns.clone().map(move |column| [row, column]))
}

/// Each row is summed apart, since one long sum would round away its later terms.
fn add_rectangle<'a, T: Number>(
    totals: &mut [f32],
    of_row: &mut [f32],
    range: impl Fn(usize) -> Range<usize>,
    pixel: impl Fn([usize; 2]) -> &'a [T],
) {
    let columns = range(1);
    for row in range(0) {
        of_row.fill(0.0);
        columns.clone().for_each(|column| add_to(of_row, pixel([row, column])));
        add_to(totals, of_row);
    }
}

/// Along each axis, the positions of `x` in the window of one position of `y`.
fn sources(window: Window, x: MapShape, at: [usize; 2]) -> impl Fn(usize) -> Range<usize> {
    move |axis| {
        let (start, padding) = (at[axis] * window.stride[axis], window.padding[axis]);
        start.saturating_sub(padding)..(start + window.size[axis]).saturating_sub(padding).min(x.size[axis])
    }
}

/// Along each axis, the positions of `y` whose windows hold one position of `x`.
fn readers(window: Window, y: MapShape, at: [usize; 2]) -> impl Fn(usize) -> Range<usize> {
    move |axis| {
        let (padded, stride) = (at[axis] + window.padding[axis], window.stride[axis]);
        (padded + 1).saturating_sub(window.size[axis]).div_ceil(stride)..(padded / stride + 1).min(y.size[axis])
    }
}

/// The place of `source` in the window of `reader`.
fn place(window: Window, source: [usize; 2], reader: [usize; 2]) -> u8 {
    let [row, column] = [0, 1].map(|axis| source[axis] + window.padding[axis] - reader[axis] * window.stride[axis]);
    (row * window.size[1] + column) as u8
}

fn area(window: Window) -> usize {
    window.size[0] * window.size[1]
}

pub fn max<T: Number>(&MaxPool(window): &MaxPool, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    assert!(area(window) <= 256 && outputs.len() <= 2);
    let ([x], (y, winners)) = (exactly(inputs), outputs.split_first_mut().expect("max pooling has an output"));
    let ((from, to), x) = (shapes(x, y), x.slice::<T>());
    let (channels, pixel_work) = (to.channels, to.channels * area(window));
    let height = items_per_task(pixel_work);
    let mut winners = winners.first_mut().map(|winners| {
        assert_eq!(MapShape::of(winners), to);
        winners.slice::<u8>().chunks_mut(height * channels)
    });
    let tiles = y.slice::<T>().chunks_mut(height * channels).map(|y| (y, winners.as_mut().and_then(Iterator::next)));

    parallel::for_each(tiles.enumerate(), to.pixels() * pixel_work, |(tile, (y, mut winners))| {
        // Places are as wide as the values here, so that one comparison selects both.
        let (mut best, mut places) = (vec![0.0; channels], vec![0_u32; channels]);
        for (index, y) in y.chunks_exact_mut(channels).enumerate() {
            let (image, at) = to.locate(tile * height + index);
            best.fill(f32::NEG_INFINITY);
            let first = rectangle(sources(window, from, at)).next();
            places.fill(first.map_or(0, |first| place(window, first, at).into()));
            for source in rectangle(sources(window, from, at)) {
                let here = u32::from(place(window, source, at));
                for ((best, place), value) in best.iter_mut().zip(&mut places).zip(from.pixel(x, image, source)) {
                    let value = value.widen();
                    let wins = (value > *best) | (value.is_nan() & !best.is_nan());
                    (*best, *place) = (if wins { value } else { *best }, if wins { here } else { *place });
                }
            }
            y.iter_mut().zip(&best).for_each(|(y, &best)| *y = T::narrow(best));
            if let Some(winners) = &mut winners {
                winners[index * channels..].iter_mut().zip(&places).for_each(|(winner, &place)| *winner = place as u8);
            }
        }
    });
}

pub fn max_backward<T: Number>(kernel: &MaxPoolBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (window, [dy, winners], [dx]) = (kernel.0, exactly(inputs), exactly_mut(outputs));
    let (x, y) = shapes(dx, dy);
    assert_eq!(MapShape::of(winners), y);
    let (dy, winners) = (dy.slice::<T>(), winners.slice::<u8>());
    edit_rows(dx.slice::<T>(), x.channels, 4 * x.channels, |pixel, dx| {
        let (image, at) = x.locate(pixel);
        dx.fill(0.0);
        for reader in rectangle(readers(window, y, at)) {
            let here = place(window, at, reader);
            for ((dx, dy), &winner) in
                dx.iter_mut().zip(y.pixel(dy, image, reader)).zip(y.pixel(winners, image, reader))
            {
                let dy = dy.widen();
                *dx += if winner == here { dy } else { 0.0 };
            }
        }
    });
}

pub fn average<T: Number>(&AvgPool(window): &AvgPool, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    let ((from, to), x) = (shapes(x, y), x.slice::<T>());
    edit_rows_with_scratch(y.slice::<T>(), to.channels, to.channels * area(window), |pixel, y, of_row| {
        let (image, at) = to.locate(pixel);
        y.fill(0.0);
        add_rectangle(y, of_row, sources(window, from, at), |source| from.pixel(x, image, source));
        y.iter_mut().for_each(|y| *y /= area(window) as f32);
    });
}

pub fn average_backward<T: Number>(kernel: &AvgPoolBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (window, [dy], [dx]) = (kernel.0, exactly(inputs), exactly_mut(outputs));
    let ((x, y), dy) = (shapes(dx, dy), dy.slice::<T>());
    edit_rows_with_scratch(dx.slice::<T>(), x.channels, 4 * x.channels, |pixel, dx, of_row| {
        let (image, at) = x.locate(pixel);
        dx.fill(0.0);
        add_rectangle(dx, of_row, readers(window, y, at), |reader| y.pixel(dy, image, reader));
        dx.iter_mut().for_each(|dx| *dx /= area(window) as f32);
    });
}

pub fn upsample<T: Number>(_: &UpsampleNearest, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    let ((from, to), x) = (shapes(x, y), x.slice::<T>());
    if x.is_empty() {
        return y.slice().fill(T::zeroed());
    }
    edit_rows(y.slice::<T>(), to.channels, to.channels, |pixel, y| {
        let (image, at) = to.locate(pixel);
        let source = [0, 1].map(|axis| at[axis] * from.size[axis] / to.size[axis]);
        y.iter_mut().zip(from.pixel(x, image, source)).for_each(|(y, x)| *y = x.widen());
    });
}

pub fn upsample_backward<T: Number>(
    kernel: &UpsampleNearestBackward,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    let ([dy], [dx]) = (exactly(inputs), exactly_mut(outputs));
    let ((x, y), dy) = (shapes(dx, dy), dy.slice::<T>());
    let first_reader = |axis: usize, position: usize| (position * y.size[axis]).div_ceil(x.size[axis]);
    edit_rows_with_scratch(dx.slice::<T>(), x.channels, x.channels + dy.len() / x.pixels(), |pixel, dx, of_row| {
        let (image, at) = x.locate(pixel);
        if !kernel.accumulate {
            dx.fill(0.0);
        }
        let readers = |axis: usize| first_reader(axis, at[axis])..first_reader(axis, at[axis] + 1);
        add_rectangle(dx, of_row, readers, |reader| y.pixel(dy, image, reader));
    });
}
