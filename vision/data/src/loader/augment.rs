//! What the loader does to each sample: it shrinks or crops it, zooms it, pastes into it, turns, mirrors and tints it.

use std::sync::Arc;

use ebbtide_data::Augment;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{LoaderOptions, checked_sample, color, crops::Crops, jitter::Jitter, paste, view::View};
use crate::{Dataset, Result, Sample};

/// Where samples come from.
#[derive(Clone)]
pub(super) enum Source {
    Photos(Arc<dyn Dataset>),
    Crops(Arc<Crops>),
}

impl Source {
    /// The samples of an epoch.
    pub fn len(&self) -> usize {
        match self {
            Self::Photos(dataset) => dataset.len(),
            Self::Crops(crops) => crops.len(),
        }
    }

    /// The whole photo that a sample is made of.
    pub fn load(&self, index: usize) -> Result<Sample> {
        match self {
            Self::Photos(dataset) => checked_sample(&**dataset, index),
            Self::Crops(crops) => {
                crops.look_ahead(index);
                crops.photo(index)
            }
        }
    }
}

pub(super) struct Augmentation {
    pub source: Source,
    pub options: LoaderOptions,
}

#[derive(Clone, Copy)]
pub(super) struct Choice {
    flip: bool,
    jitter: Option<Jitter>,
    /// Of all else that is drawn for the sample.
    seed: u64,
}

/// Each has random numbers of its own, so that turning one on leaves the others as they are.
enum Stream {
    Crop,
    Paste,
    Turn,
    Color,
}

/// A sample comes with its index.
impl Augment<(usize, Sample)> for Augmentation {
    type Choice = Choice;

    /// It draws with flips off too, and only peeks for the seed, so that no option changes the order.
    fn draw_before_shuffle(&self, random: &mut ChaCha8Rng) -> Choice {
        let seed = random.clone().random();
        Choice { flip: random.random::<bool>() && self.options.flip, jitter: None, seed }
    }

    fn draw_after_shuffle(&self, choice: Choice, random: &mut ChaCha8Rng) -> Choice {
        Choice { jitter: self.options.scale_jitter.map(|scales| Jitter::draw(scales, random)), ..choice }
    }

    fn apply(&self, (index, whole): (usize, Sample), choice: Choice) -> Result<(usize, Sample)> {
        let random = |stream: Stream| {
            let mut random = ChaCha8Rng::seed_from_u64(choice.seed);
            random.set_stream(stream as u64);
            random
        };
        let mut sample = self.frame(whole, choice.jitter, &mut random(Stream::Crop))?;
        if let Some(donor) = self.donor(index, sample.photo.size(), &mut random(Stream::Paste))? {
            sample = paste::paste(sample, donor)?;
        }
        sample = self.orient(sample, choice.flip, &mut random(Stream::Turn))?;
        if self.options.color_jitter > 0.0 {
            sample.photo = color::jitter(sample.photo, self.options.color_jitter, &mut random(Stream::Color))?;
        }
        Ok((index, sample))
    }
}

impl Augmentation {
    /// Brings a photo to the size that it trains at.
    fn frame(&self, sample: Sample, jitter: Option<Jitter>, random: &mut ChaCha8Rng) -> Result<Sample> {
        if let Source::Crops(crops) = &self.source {
            let is_on_object = random.random::<f32>() < self.options.crops_on_objects;
            return crops.cut(&sample, jitter.map_or(1.0, |jitter| jitter.scale), is_on_object, random);
        }
        let size = sample.photo.size();
        let shrunk = self.options.shrink_to.map(|resize| resize.apply(size));
        let frame = shrunk.filter(|new| new[0] <= size[0] && new[1] <= size[1]).unwrap_or(size);
        match jitter {
            Some(jitter) => jitter.apply(sample, frame),
            None if frame == size => Ok(sample),
            None => Ok(sample.resize(frame)),
        }
    }

    /// For a sample that gets any, the objects to paste: some of another's, with a zoom of their own.
    fn donor(&self, index: usize, frame: [usize; 2], random: &mut ChaCha8Rng) -> Result<Option<Sample>> {
        let count = self.source.len();
        if random.random::<f32>() >= self.options.copy_paste || count == 1 {
            return Ok(None);
        }
        let Jitter { scale, place } = Jitter::draw(self.options.scale_jitter.unwrap_or([1.0; 2]), random);
        let donor = match &self.source {
            Source::Photos(dataset) => {
                let other = checked_sample(&**dataset, (index + random.random_range(1..count)) % count)?;
                let [own, wanted] = [other.photo.size(), frame].map(|[width, height]| (width * height) as f32);
                let view = View::new(other.photo.size(), scale * (wanted / own).sqrt(), frame, place);
                view.sample(&paste::pick(other, random))
            }
            Source::Crops(crops) => {
                // A near one's photo is in the cache.
                let other = crops.photo(index + random.random_range(1..=self.options.batch))?;
                crops.cut(&paste::pick(other, random), scale, true, random)
            }
        };
        donor.map(Some)
    }

    fn orient(&self, mut sample: Sample, flip: bool, random: &mut ChaCha8Rng) -> Result<Sample> {
        let [upside_down, quarter_turn, half_turn]: [bool; 3] = random.random();
        let [quarter_turn, half_turn] = [quarter_turn, half_turn].map(|turn| turn && self.options.quarter_turns);
        if quarter_turn {
            let frame = sample.photo.size();
            sample = sample.turn();
            // An upright photo among wide ones would have the whole batch padded to a square.
            if sample.photo.size() != frame {
                sample = View::new(sample.photo.size(), 1.0, frame, random.random()).sample(&sample)?;
            }
        }
        // A half turn is both flips.
        if (upside_down && self.options.vertical_flip) != half_turn {
            sample = sample.flip_vertically();
        }
        Ok(if flip != half_turn { sample.flip() } else { sample })
    }
}
