//! Colour jitter. Brightness, contrast, saturation and hue together are one affine map, and so one pass.

use std::array::from_fn;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::{Photo, Result};

/// BT.601's share of each channel in a pixel's grey.
const LUMA: [f32; 3] = [0.299, 0.587, 0.114];
/// The tangent of the angle that hues turn by at a strength of 1. It is small, since colour often tells the class.
const HUE: f32 = 0.3;
/// The mean is that of every so many pixels. A prime does not keep to a few columns.
const MEAN_SPACING: usize = 61;
/// A pixel's three sums lie side by side in one word, with this many whole and fractional bits each. They count from
/// the middle of their range, which no map leaves.
const WHOLE: usize = 13;
const FRACTION: usize = 8;
const ZERO: usize = 1 << (WHOLE - 1);

pub(super) fn jitter(photo: Photo, strength: f32, random: &mut ChaCha8Rng) -> Result<Photo> {
    let mut draw = || random.random_range(-strength..=strength);
    let ([brightness, contrast, saturation], hue) = (from_fn(|_| 1.0 + draw()), HUE * draw());
    // Rodrigues' rotation about the grey axis. A root rounds alike on every machine, where a sine need not.
    let cos = (1.0 + hue * hue).sqrt().recip();
    let (across, along) = (hue * cos / 3.0_f32.sqrt(), (1.0 - cos) / 3.0);
    let turned = |row: usize, column: usize| along + [cos, -across, across][(3 + column - row) % 3];
    let weight = |row, column: usize| saturation * turned(row, column) + (1.0 - saturation) * LUMA[column];
    let packed = |sums: [f32; 3]| -> i64 {
        (0..3).map(|row| ((sums[row] * (1 << FRACTION) as f32).round() as i64) << (row * (WHOLE + FRACTION))).sum()
    };
    // What each value of a channel adds to the three.
    let tables: [[i64; 256]; 3] = from_fn(|column| {
        from_fn(|value| packed(from_fn(|row| brightness * contrast * weight(row, column) * value as f32)))
    });
    let offset = packed([ZERO as f32 + brightness * (1.0 - contrast) * mean_grey(&photo) + 0.5; 3]);
    let clamped: [u8; 1 << WHOLE] = from_fn(|sum| sum.saturating_sub(ZERO).min(255) as u8);

    let (name, [width, height]) = (photo.name().to_owned(), photo.size());
    let mut rgb = photo.into_rgb();
    for pixel in rgb.as_chunks_mut::<3>().0 {
        let sums = (0..3).fold(offset, |sums, channel| sums + tables[channel][usize::from(pixel[channel])]);
        *pixel = from_fn(|row| clamped[(sums >> (row * (WHOLE + FRACTION) + FRACTION)) as usize % (1 << WHOLE)]);
    }
    Photo::new(name, width, height, rgb)
}

fn mean_grey(photo: &Photo) -> f32 {
    let pixels = photo.rgb().as_chunks::<3>().0.iter().step_by(MEAN_SPACING);
    let sum = |channel: usize| pixels.clone().map(|pixel| u64::from(pixel[channel])).sum::<u64>() as f32;
    (0..3).map(|channel| LUMA[channel] * sum(channel)).sum::<f32>() / pixels.len() as f32
}
