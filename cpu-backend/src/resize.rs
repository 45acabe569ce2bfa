//! Adaptive pooling and linear resizing. Each pixel that is written gathers what it needs.

use std::ops::Range;

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{AdaptiveMaxPool, AdaptiveMaxPoolBackward, Filter, Line, Resize, ResizeBackward},
};

use crate::{
    check::{MapShape, exactly, exactly_mut},
    cuboid::{Cuboid, add_cuboid, each_side, for_each_in, number_in},
    number::Number,
    parallel::{self, edit_rows, edit_rows_with_scratch, items_per_task},
    pool::shapes,
};

/// For each position that is written along an axis, those that it reads, with their weights.
type Taps = Vec<Vec<(usize, f32)>>;

/// The positions among `read` that overlap one among `written`, when both span the same length.
fn bin(position: usize, written: usize, read: usize) -> Range<usize> {
    position * read / written..((position + 1) * read).div_ceil(written)
}

fn taps(filter: Filter, old: usize, new: usize) -> Taps {
    let Line { step, offset, scale } = filter.line(old, new);
    let of_output = |output: usize| {
        if filter == Filter::Mean {
            let bin = bin(output, new, old);
            return bin.clone().map(|input| (input, 1.0 / bin.len() as f32)).collect();
        }
        let place = (output as i64 * step + offset).clamp(0, (old as i64 - 1) * scale);
        let (before, past) = ((place / scale) as usize, place % scale);
        let shares = [(before, scale - past), (before + 1, past)].into_iter().filter(|&(_, share)| share > 0);
        shares.map(|(input, share)| (input, share as f32 / scale as f32)).collect()
    };
    (0..new).map(of_output).collect()
}

fn transposed(taps: Taps, old: usize) -> Taps {
    let mut readers = vec![Vec::new(); old];
    for (output, taps) in taps.into_iter().enumerate() {
        taps.into_iter().for_each(|(input, weight)| readers[input].push((output, weight)));
    }
    readers
}

/// If it `averages`, it divides a plain sum, since the rounded weights do not add up to 1.
fn blend<T: Number>(
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
    averages: bool,
    taps: impl Fn(usize, usize) -> Taps,
) {
    let ([source], [target]) = (exactly(inputs), exactly_mut(outputs));
    let ((from, to), source) = (shapes(source, target), source.slice::<T>());
    let taps = each_side(|axis| taps(from.size[axis], to.size[axis]));
    let pixel_work = 4 * to.channels + source.len() / to.pixels();
    edit_rows_with_scratch(target.slice::<T>(), to.channels, pixel_work, |pixel, totals, scratch| {
        let (image, at) = to.locate(pixel);
        let taps = each_side(|axis| &taps[axis][at[axis]][..]);
        totals.fill(0.0);
        add_cuboid(totals, scratch, taps.map(|taps| 0..taps.len()), |totals, tap| {
            let [(slice, deep), (row, down), (column, across)] = each_side(|axis| taps[axis][tap[axis]]);
            let values = from.pixel(source, image, [slice, row, column]);
            let weight = if averages { 1.0 } else { deep * down * across };
            totals.iter_mut().zip(values).for_each(|(total, value)| *total += weight * value.widen());
        });
        if averages {
            let count = taps.iter().map(|taps| taps.len()).product::<usize>() as f32;
            totals.iter_mut().for_each(|total| *total /= count);
        }
    });
}

pub fn forward<T: Number>(&Resize(filter): &Resize, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    blend::<T>(inputs, outputs, filter == Filter::Mean, |old, new| taps(filter, old, new));
}

pub fn backward<T: Number>(kernel: &ResizeBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    blend::<T>(inputs, outputs, false, |new, old| transposed(taps(kernel.0, old, new), old));
}

fn overlapping(at: [usize; 3], written: MapShape, read: MapShape) -> Cuboid {
    each_side(|axis| bin(at[axis], written.size[axis], read.size[axis]))
}

fn place(x: MapShape, position: [usize; 3]) -> i32 {
    number_in(x.size, position) as i32
}

pub fn max<T: Number>(_: &AdaptiveMaxPool, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], (y, winners)) = (exactly(inputs), outputs.split_first_mut().expect("max pooling has an output"));
    let ((from, to), x) = (shapes(x, y), x.slice::<T>());
    let (channels, pixel_work) = (to.channels, to.channels + x.len() / to.pixels());
    let height = items_per_task(pixel_work);
    let mut winners = winners.first_mut().map(|winners| {
        assert_eq!(MapShape::of(winners), to);
        winners.slice::<i32>().chunks_mut(height * channels)
    });
    let tiles = y.slice::<T>().chunks_mut(height * channels).map(|y| (y, winners.as_mut().and_then(Iterator::next)));

    parallel::for_each(tiles.enumerate(), to.pixels() * pixel_work, |(tile, (y, mut winners))| {
        let (mut best, mut places) = (vec![0.0; channels], vec![0; channels]);
        for (index, y) in y.chunks_exact_mut(channels).enumerate() {
            let (image, at) = to.locate(tile * height + index);
            let bin = overlapping(at, to, from);
            best.fill(f32::NEG_INFINITY);
            places.fill(place(from, each_side(|axis| bin[axis].start)));
            for_each_in(bin, |source| {
                let here = place(from, source);
                for ((best, place), value) in best.iter_mut().zip(&mut places).zip(from.pixel(x, image, source)) {
                    let value = value.widen();
                    let wins = (value > *best) | (value.is_nan() & !best.is_nan());
                    (*best, *place) = (if wins { value } else { *best }, if wins { here } else { *place });
                }
            });
            y.iter_mut().zip(&best).for_each(|(y, &best)| *y = T::narrow(best));
            if let Some(winners) = &mut winners {
                winners[index * channels..][..channels].copy_from_slice(&places);
            }
        }
    });
}

pub fn max_backward<T: Number>(_: &AdaptiveMaxPoolBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([dy, winners], [dx]) = (exactly(inputs), exactly_mut(outputs));
    let (x, y) = shapes(dx, dy);
    assert_eq!(MapShape::of(winners), y);
    let (dy, winners) = (dy.slice::<T>(), winners.slice::<i32>());
    edit_rows(dx.slice::<T>(), x.channels, 4 * x.channels + dy.len() / x.pixels(), |pixel, dx| {
        let (image, at) = x.locate(pixel);
        dx.fill(0.0);
        for_each_in(overlapping(at, x, y), |reader| {
            let (dy, winners) = (y.pixel(dy, image, reader), y.pixel(winners, image, reader));
            for ((dx, dy), &winner) in dx.iter_mut().zip(dy).zip(winners) {
                *dx += if winner == place(x, at) { dy.widen() } else { 0.0 };
            }
        });
    });
}
