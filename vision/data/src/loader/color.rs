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
/// The fractional bits of the map.
const BITS: u32 = 12;

pub(super) fn jitter(photo: Photo, strength: f32, random: &mut ChaCha8Rng) -> Result<Photo> {
    let mut draw = || random.random_range(-strength..=strength);
    let ([brightness, contrast, saturation], hue) = (from_fn(|_| 1.0 + draw()), HUE * draw());
    // Rodrigues' rotation about the grey axis. A root rounds alike on every machine, where a sine need not.
    let cos = (1.0 + hue * hue).sqrt().recip();
    let (across, along) = (hue * cos / 3.0_f32.sqrt(), (1.0 - cos) / 3.0);
    let turned = |row: usize, column: usize| along + [cos, -across, across][(3 + column - row) % 3];
    let weight = |row, column: usize| saturation * turned(row, column) + (1.0 - saturation) * LUMA[column];
    let fixed = |value: f32| (value * (1 << BITS) as f32).round() as i32;
    // What each value of a channel adds to the three.
    let tables: [[[i32; 4]; 256]; 3] = from_fn(|column| {
        let weights = [0, 1, 2, 0].map(|row| brightness * contrast * weight(row, column));
        from_fn(|value| weights.map(|weight| fixed(weight * value as f32)))
    });
    let offset = fixed(brightness * (1.0 - contrast) * mean_grey(&photo) + 0.5);

    let (name, [width, height]) = (photo.name().to_owned(), photo.size());
    let mut rgb = photo.into_rgb();
    for pixel in rgb.as_chunks_mut::<3>().0 {
        let [red, green, blue] = [0, 1, 2].map(|channel| tables[channel][usize::from(pixel[channel])]);
        let sums: [i32; 4] = from_fn(|row| ((red[row] + green[row] + blue[row] + offset) >> BITS).clamp(0, 255));
        *pixel = from_fn(|row| sums[row] as u8);
    }
    Photo::new(name, width, height, rgb)
}

fn mean_grey(photo: &Photo) -> f32 {
    let pixels = photo.rgb().as_chunks::<3>().0.iter().step_by(MEAN_SPACING);
    let sum = |channel: usize| pixels.clone().map(|pixel| u64::from(pixel[channel])).sum::<u64>() as f32;
    (0..3).map(|channel| LUMA[channel] * sum(channel)).sum::<f32>() / pixels.len() as f32
}
