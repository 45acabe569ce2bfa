//! Which items follow each other. An epoch depends on the seed and its number alone, so a resumed loader starts
//! anywhere at once.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

pub(crate) struct Order {
    pub len: usize,
    pub batch: usize,
    seed: u64,
    is_shuffled: bool,
    /// Each item's group, if there are several to keep apart.
    groups: Option<Vec<i8>>,
}

impl Order {
    pub fn new(len: usize, batch: usize, seed: u64, is_shuffled: bool) -> Self {
        Self { len, batch, seed, is_shuffled, groups: None }
    }

    /// For batches that span epochs.
    pub fn grouped(self, groups: Option<Vec<i8>>) -> Self {
        Self { groups: groups.filter(|groups| groups.iter().any(|&group| group != groups[0])), ..self }
    }

    /// The source of all of an epoch's random numbers.
    pub fn random(&self, epoch: u64) -> ChaCha8Rng {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(epoch);
        random
    }

    /// Each index once.
    pub fn indices(&self, epoch: u64, random: &mut ChaCha8Rng) -> Vec<usize> {
        let mut indices: Vec<_> = (0..self.len).collect();
        self.shuffle(&mut indices, random);
        self.group(&mut indices, epoch, random);
        indices
    }

    /// Sorts the epoch by group, and shuffles its whole batches. The direction alternates, so that a batch which spans
    /// two epochs gets both of its parts from the same end.
    fn group(&self, indices: &mut [usize], epoch: u64, random: &mut ChaCha8Rng) {
        let Some(groups) = &self.groups else { return };
        let direction = if epoch.is_multiple_of(2) { 1 } else { -1 };
        indices.sort_by_key(|&index| i16::from(groups[index]) * direction);
        let before = u128::from(epoch) * self.len as u128;
        let head = ((before.next_multiple_of(self.batch as u128) - before) as usize).min(self.len);
        let mut batches: Vec<_> = indices[head..].chunks_exact(self.batch).collect();
        self.shuffle(&mut batches, random);
        let shuffled = batches.concat();
        indices[head..][..shuffled.len()].copy_from_slice(&shuffled);
    }

    fn shuffle<T>(&self, items: &mut [T], random: &mut ChaCha8Rng) {
        if self.is_shuffled {
            items.shuffle(random);
        }
    }
}
