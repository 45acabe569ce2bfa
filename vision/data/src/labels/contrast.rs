//! Chooses one contrast for all the photos of a set.

use rayon::prelude::*;

use super::entry::Entry;
use super::{Problem, photo_file};
use crate::Contrast;
use crate::photo::{Pixels, bounds, level};

const SAMPLED_PHOTOS: usize = 64;
/// A photo that keeps fewer of the 256 levels than this shows next to nothing.
const MIN_LEVELS: u8 = 4;

/// The given rule, or else a window around the values of the deep photos. Names the sampled ones that it leaves flat.
pub(super) fn settle(entries: &[Entry], given: Option<Contrast>, problems: &mut Vec<Problem>) -> Contrast {
    let mut deep: Vec<_> = entries.iter().filter(|entry| entry.is_deep).collect();
    // The order of the listing must not matter.
    deep.sort_by_key(|entry| &entry.name);
    let count = deep.len().min(SAMPLED_PHOTOS);
    // A photo that cannot be decoded is reported where it is needed whole.
    let sample = |entry: &Entry| match photo_file::open(&entry.path).and_then(|file| file.pixels(given)) {
        Ok(Pixels::Deep(pixels)) => pixels.sample(),
        _ => Vec::new(),
    };
    let sampled: Vec<_> = (0..count).map(|at| deep[at * deep.len() / count]).collect();
    let samples: Vec<_> = sampled.par_iter().map(|entry| sample(entry)).collect();
    let contrast = given.unwrap_or_else(|| match bounds(samples.concat()) {
        Some([black, white]) if black < white => Contrast::Window { black, white },
        _ => Contrast::PerPhoto,
    });
    let Contrast::Window { black, white } = contrast else { return contrast };
    for (entry, values) in sampled.into_iter().zip(samples) {
        if let Some([low, high]) = bounds(values).filter(|[low, high]| low < high)
            && level(high, [black, white]).abs_diff(level(low, [black, white])) < MIN_LEVELS
        {
            let cause = format!("its values run from {low} to {high}, and black to white is {black} to {white}");
            problems.push(Problem::warning(&entry.name, cause, "it looks flat"));
        }
    }
    contrast
}
