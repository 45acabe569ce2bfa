//! Pooling and upsampling. Each pixel that is written gathers what it needs, in the backward passes too.

use ebbtide_device::{
    Array, DType, Element, HostInput, HostOutput,
    kernels::{AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, UpsampleNearest, UpsampleNearestBackward, Window},
};

use crate::{
    check::{MapShape, exactly, exactly_mut},
    cuboid::{Cuboid, add_cuboid, each_side, for_each_in, number_in},
    number::{Number, add_to},
    parallel::{self, edit_rows, edit_rows_with_scratch, items_per_task},
};

#[track_caller]
pub fn shapes(x: &Array, y: &Array) -> (MapShape, MapShape) {
    let (x, y) = (MapShape::of(x), MapShape::of(y));
    assert_eq!((x.images, x.channels), (y.images, y.channels));
    (x, y)
}

/// The taps of the window of one position of `y` that lie within `x`.
#[inline(always)]
fn taps_within(window: &Window, x: MapShape, at: [usize; 3]) -> Cuboid {
    each_side(|axis| {
        let (start, padding) = (at[axis] * window.stride[axis], window.padding[axis]);
        let taps_before = |padded: usize| match window.dilation[axis] {
            1 => padded.saturating_sub(start),
            dilation => padded.saturating_sub(start).div_ceil(dilation),
        };
        taps_before(padding)..taps_before(padding + x.size[axis]).min(window.size[axis])
    })
}

/// Where one of those taps lies in `x`.
#[inline(always)]
fn source(window: &Window, at: [usize; 3], tap: [usize; 3]) -> [usize; 3] {
    each_side(|axis| at[axis] * window.stride[axis] + tap[axis] * window.dilation[axis] - window.padding[axis])
}

/// The positions of `y` whose windows span one position of `x`.
#[inline(always)]
fn readers(window: &Window, y: MapShape, at: [usize; 3]) -> Cuboid {
    each_side(|axis| {
        let (padded, stride) = (at[axis] + window.padding[axis], window.stride[axis]);
        let first = (padded + 1).saturating_sub(window.reach(axis));
        let (first, last) = if stride == 1 { (first, padded) } else { (first.div_ceil(stride), padded / stride) };
        first..(last + 1).min(y.size[axis])
    })
}

/// The number of the tap through which one of those reads `at`, unless that lies between its taps.
#[inline(always)]
fn tap_on(window: &Window, at: [usize; 3], reader: [usize; 3]) -> Option<usize> {
    let into = each_side(|axis| at[axis] + window.padding[axis] - reader[axis] * window.stride[axis]);
    if window.dilation == [1; 3] {
        return Some(number_in(window.size, into));
    }
    let is_tap = (0..3).all(|axis| into[axis].is_multiple_of(window.dilation[axis]));
    is_tap.then(|| number_in(window.size, each_side(|axis| into[axis] / window.dilation[axis])))
}

/// What the sum over the window of one position of `y` is divided by.
#[inline(always)]
fn divisor(window: &Window, x: MapShape, at: [usize; 3]) -> usize {
    let along = |axis: usize| {
        let (start, padding) = (at[axis] * window.stride[axis], window.padding[axis]);
        let margin = if window.counts_padding { padding } else { 0 };
        (start + window.size[axis]).min(padding + x.size[axis] + margin) - start.max(padding - margin)
    };
    along(0) * along(1) * along(2)
}

/// The number of a tap, as it is stored.
trait Winner: Element + PartialEq + Send + Sync {
    fn of(tap: u32) -> Self;
}

impl Winner for u8 {
    fn of(tap: u32) -> Self {
        tap as Self
    }
}

impl Winner for i32 {
    fn of(tap: u32) -> Self {
        tap as Self
    }
}

pub fn max<T: Number>(MaxPool(window): &MaxPool, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let run = if window.winner_dtype() == DType::U8 { max_with::<T, u8> } else { max_with::<T, i32> };
    run(window, inputs, outputs);
}

fn max_with<T: Number, W: Winner>(window: &Window, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    assert!(outputs.len() <= 2);
    let ([x], (y, winners)) = (exactly(inputs), outputs.split_first_mut().expect("max pooling has an output"));
    let ((from, to), x) = (shapes(x, y), x.slice::<T>());
    let (channels, pixel_work) = (to.channels, to.channels * window.taps());
    let height = items_per_task(pixel_work);
    let mut winners = winners.first_mut().map(|winners| {
        assert_eq!(MapShape::of(winners), to);
        winners.slice::<W>().chunks_mut(height * channels)
    });
    let tiles = y.slice::<T>().chunks_mut(height * channels).map(|y| (y, winners.as_mut().and_then(Iterator::next)));

    parallel::for_each(tiles.enumerate(), to.pixels() * pixel_work, |(tile, (y, mut winners))| {
        // Places are as wide as the values here, so that one comparison selects both.
        let (mut best, mut places) = (vec![0.0; channels], vec![0_u32; channels]);
        for (index, y) in y.chunks_exact_mut(channels).enumerate() {
            let (image, at) = to.locate(tile * height + index);
            let taps = taps_within(window, from, at);
            best.fill(f32::NEG_INFINITY);
            places.fill(number_in(window.size, each_side(|axis| taps[axis].start)) as u32);
            for_each_in(taps, |tap| {
                let (here, values) =
                    (number_in(window.size, tap) as u32, from.pixel(x, image, source(window, at, tap)));
                for ((best, place), value) in best.iter_mut().zip(&mut places).zip(values) {
                    let value = value.widen();
                    let wins = (value > *best) | (value.is_nan() & !best.is_nan());
                    (*best, *place) = (if wins { value } else { *best }, if wins { here } else { *place });
                }
            });
            y.iter_mut().zip(&best).for_each(|(y, &best)| *y = T::narrow(best));
            if let Some(winners) = &mut winners {
                winners[index * channels..].iter_mut().zip(&places).for_each(|(winner, &place)| *winner = W::of(place));
            }
        }
    });
}

pub fn max_backward<T: Number>(kernel: &MaxPoolBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let run = if kernel.0.winner_dtype() == DType::U8 { to_winners::<T, u8> } else { to_winners::<T, i32> };
    run(&kernel.0, inputs, outputs);
}

fn to_winners<T: Number, W: Winner>(window: &Window, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([dy, winners], [dx]) = (exactly(inputs), exactly_mut(outputs));
    let (x, y) = shapes(dx, dy);
    assert_eq!(MapShape::of(winners), y);
    let (dy, winners) = (dy.slice::<T>(), winners.slice::<W>());
    edit_rows(dx.slice::<T>(), x.channels, 4 * x.channels, |pixel, dx| {
        let (image, at) = x.locate(pixel);
        dx.fill(0.0);
        for_each_in(readers(window, y, at), |reader| {
            let Some(here) = tap_on(window, at, reader).map(|tap| W::of(tap as u32)) else { return };
            let (dy, winners) = (y.pixel(dy, image, reader), y.pixel(winners, image, reader));
            for ((dx, dy), &winner) in dx.iter_mut().zip(dy).zip(winners) {
                let dy = dy.widen();
                *dx += if winner == here { dy } else { 0.0 };
            }
        });
    });
}

pub fn average<T: Number>(AvgPool(window): &AvgPool, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    let ((from, to), x) = (shapes(x, y), x.slice::<T>());
    edit_rows_with_scratch(y.slice::<T>(), to.channels, to.channels * window.taps(), |pixel, y, scratch| {
        let (image, at) = to.locate(pixel);
        y.fill(0.0);
        let sources = each_side(|axis| {
            let (start, padding) = (at[axis] * window.stride[axis], window.padding[axis]);
            start.saturating_sub(padding)..(start + window.size[axis] - padding).min(from.size[axis])
        });
        add_cuboid(y, scratch, sources, |totals, source| add_to(totals, from.pixel(x, image, source)));
        let divisor = divisor(window, from, at) as f32;
        y.iter_mut().for_each(|y| *y /= divisor);
    });
}

pub fn average_backward<T: Number>(kernel: &AvgPoolBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (window, [dy], [dx]) = (&kernel.0, exactly(inputs), exactly_mut(outputs));
    let ((x, y), dy, taps) = (shapes(dx, dy), dy.slice::<T>(), window.taps() as f32);
    // Only the windows at the ends can be cut short.
    let are_whole =
        [[0; 3], y.size.map(|side| side.saturating_sub(1))].iter().all(|&at| divisor(window, x, at) == window.taps());
    edit_rows_with_scratch(dx.slice::<T>(), x.channels, 4 * x.channels, |pixel, dx, scratch| {
        let (image, at) = x.locate(pixel);
        dx.fill(0.0);
        add_cuboid(dx, scratch, readers(window, y, at), |totals, reader| {
            let weight = if are_whole { 1.0 } else { taps / divisor(window, x, reader) as f32 };
            totals.iter_mut().zip(y.pixel(dy, image, reader)).for_each(|(total, dy)| *total += weight * dy.widen());
        });
        dx.iter_mut().for_each(|dx| *dx /= taps);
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
        let source = each_side(|axis| at[axis] * from.size[axis] / to.size[axis]);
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
    edit_rows_with_scratch(dx.slice::<T>(), x.channels, x.channels + dy.len() / x.pixels(), |pixel, dx, scratch| {
        let (image, at) = x.locate(pixel);
        if !kernel.accumulate {
            dx.fill(0.0);
        }
        let readers = each_side(|axis| first_reader(axis, at[axis])..first_reader(axis, at[axis] + 1));
        add_cuboid(dx, scratch, readers, |totals, reader| add_to(totals, y.pixel(dy, image, reader)));
    });
}
