//! Which samples follow each other, and how each is varied. An epoch depends on the seed and its number alone, so a
//! resumed loader starts anywhere at once.

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::LoaderOptions;
use super::jitter::Jitter;
use crate::{Dataset, Result};

/// Aspect ratios fall into this many groups for each doubling, from 1:2 to 2:1.
const GROUPS_IN_A_DOUBLING: f64 = 3.0;

#[derive(Clone, Copy)]
pub(super) struct Draw {
    pub index: usize,
    pub flip: bool,
    pub jitter: Option<Jitter>,
}

/// The endless sequence of draws.
pub(super) struct Order {
    options: LoaderOptions,
    len: usize,
    /// Each sample's group, if there are several to keep apart.
    groups: Option<Vec<i8>>,
    epoch: u64,
    draws: Vec<Draw>,
    taken: usize,
}

impl Order {
    pub fn new(dataset: &dyn Dataset, options: &LoaderOptions) -> Result<Self> {
        let len = dataset.len();
        let groups = options.group_by_aspect.then(|| aspect_groups(dataset)).transpose()?;
        let groups = groups.filter(|groups| groups.iter().any(|&group| group != groups[0]));
        let skipped = u128::from(options.first_batch) * options.batch as u128;
        let (epoch, taken) = ((skipped / len as u128) as u64, (skipped % len as u128) as usize);
        let mut order = Self { options: options.clone(), len, groups, epoch, draws: Vec::new(), taken };
        order.shuffle();
        Ok(order)
    }

    pub fn draw(&mut self) -> Draw {
        if self.taken == self.len {
            (self.epoch, self.taken) = (self.epoch.wrapping_add(1), 0);
            self.shuffle();
        }
        self.taken += 1;
        self.draws[self.taken - 1]
    }

    /// Options that are off draw no numbers, or draw them all the same, so they leave the order as it is.
    fn shuffle(&mut self) {
        let mut random = random_of_epoch(self.options.seed, self.epoch);
        let draw = |index| Draw { index, flip: random.random::<bool>() && self.options.flip, jitter: None };
        self.draws = (0..self.len).map(draw).collect();
        self.draws.shuffle(&mut random);
        self.group(&mut random);
        if let Some(scales) = self.options.scale_jitter {
            self.draws.iter_mut().for_each(|draw| draw.jitter = Some(Jitter::draw(scales, &mut random)));
        }
    }

    /// Sorts the epoch by group, and shuffles its whole batches. The direction alternates, so that a batch which spans
    /// two epochs gets both of its parts from the same end.
    fn group(&mut self, random: &mut ChaCha8Rng) {
        let Some(groups) = &self.groups else { return };
        let direction = if self.epoch.is_multiple_of(2) { 1 } else { -1 };
        self.draws.sort_by_key(|draw| groups[draw.index] * direction);
        let batch = self.options.batch;
        let before = u128::from(self.epoch) * self.len as u128;
        let head = ((before.next_multiple_of(batch as u128) - before) as usize).min(self.len);
        let mut batches: Vec<_> = self.draws[head..].chunks_exact(batch).collect();
        batches.shuffle(random);
        let shuffled = batches.concat();
        self.draws[head..][..shuffled.len()].copy_from_slice(&shuffled);
    }
}

pub(super) fn random_of_epoch(seed: u64, epoch: u64) -> ChaCha8Rng {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    random.set_stream(epoch);
    random
}

fn aspect_groups(dataset: &dyn Dataset) -> Result<Vec<i8>> {
    let group = |index| {
        let [width, height] = dataset.truth(index)?.image_size;
        Ok(((width as f64 / height as f64).log2().clamp(-1.0, 1.0) * GROUPS_IN_A_DOUBLING).round() as i8)
    };
    (0..dataset.len()).into_par_iter().map(group).collect()
}
