//! How values of more than 8 bits become a photo's 256 levels.

use serde::{Deserialize, Serialize};

/// The share of the values at each end that may be hot or dead pixels.
const TAIL: f64 = 0.002;
/// What saturated sensors give, and what rasters fill their gaps with: the ends of the integer types, and rows of nines.
const MARKS: [f32; 9] =
    [65_535.0, 32_767.0, -32_767.0, -32_768.0, u32::MAX as f32, i32::MAX as f32, i32::MIN as f32, -9999.0, -99_999.0];

/// How a *deep* photo becomes 8-bit: one of more than 8 bits a sample, or with signed or float samples. Other photos
/// are taken as they are.
///
/// A model must see photos under the rule that it was trained with, so store [`Dataset::contrast`] with it and give
/// that to [`Photo::open_with`].
///
/// [`Dataset::contrast`]: crate::Dataset::contrast
/// [`Photo::open_with`]: crate::Photo::open_with
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Contrast {
    /// As viewers show them: 16 bits run from 0 to 65,535, and RGB in 32-bit floats from 0 to 1. Other kinds have no
    /// customary range, and are taken as under `PerPhoto`. Of a TIFF file's pages, only the first is shown.
    #[default]
    FullRange,
    /// Each photo is stretched over its own values. A set without deep photos has this rule.
    PerPhoto,
    /// One linear scale for every photo and band. Values beyond it are clipped.
    Window {
        /// The value that becomes 0.
        black: f32,
        /// The value that becomes 255.
        white: f32,
    },
}

/// The least and the greatest of some finite values, without the few that lie far from the rest, and without marks
/// that would leave the rest under a quarter of the levels.
pub(crate) fn bounds(mut values: Vec<f32>) -> Option<[f32; 2]> {
    values.sort_unstable_by(f32::total_cmp);
    let all = without_tails(&values)?;
    values.retain(|value| !MARKS.contains(value));
    let is_squeezed = |&[low, high]: &[f32; 2]| low < high && (high - low) * 4.0 < all[1] - all[0];
    Some(without_tails(&values).filter(is_squeezed).unwrap_or(all))
}

/// Of sorted values.
fn without_tails(values: &[f32]) -> Option<[f32; 2]> {
    let (&least, &greatest) = values.first().zip(values.last())?;
    let tail = (values.len() as f64 * TAIL) as usize;
    let (low, high) = (values[tail], values[values.len() - 1 - tail]);
    // On a flat ground, the few that differ are all that there is to see.
    if low == high {
        return Some([least, greatest]);
    }
    let reach = (high - low) / 2.0;
    let first = values.partition_point(|&value| value < low - reach);
    let end = values.partition_point(|&value| value <= high + reach);
    Some([values[first], values[end - 1]])
}

/// The level of a value between `[black, white]`. NaN is black.
pub(crate) fn level(value: f32, [black, white]: [f32; 2]) -> u8 {
    ((value - black) / (white - black) * 255.0).round() as u8
}
