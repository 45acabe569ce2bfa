//! What the loader does to each sample: it shrinks, zooms and mirrors it.

use ebbtide_data::Augment;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::jitter::Jitter;
use crate::{Resize, Result, Sample};

#[derive(Clone, Copy, Debug)]
pub(super) struct Augmentation {
    pub flip: bool,
    pub shrink_to: Option<Resize>,
    pub scale_jitter: Option<[f32; 2]>,
}

#[derive(Clone, Copy)]
pub(super) struct Choice {
    flip: bool,
    jitter: Option<Jitter>,
}

impl Augment<Sample> for Augmentation {
    type Choice = Choice;

    /// It draws with flips off too, so that the option leaves the order as it is.
    fn draw_before_shuffle(&self, random: &mut ChaCha8Rng) -> Choice {
        Choice { flip: random.random::<bool>() && self.flip, jitter: None }
    }

    fn draw_after_shuffle(&self, choice: Choice, random: &mut ChaCha8Rng) -> Choice {
        Choice { jitter: self.scale_jitter.map(|scales| Jitter::draw(scales, random)), ..choice }
    }

    fn apply(&self, mut sample: Sample, Choice { flip, jitter }: Choice) -> Result<Sample> {
        let size = sample.photo.size();
        let shrunk = self.shrink_to.map(|resize| resize.apply(size));
        let frame = shrunk.filter(|new| new[0] <= size[0] && new[1] <= size[1]).unwrap_or(size);
        if let Some(jitter) = jitter {
            sample = jitter.apply(sample, frame)?;
        } else if frame != size {
            sample = sample.resize(frame);
        }
        Ok(if flip { sample.flip() } else { sample })
    }
}
