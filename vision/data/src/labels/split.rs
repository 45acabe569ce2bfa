//! Keeps validation photos apart from those that are trained on.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::entry::Entry;
use super::{CocoDataset, Problem, photo_file};
use crate::Dataset;

impl CocoDataset {
    /// Takes out `count` photos, chosen by `seed`, as a validation set. Every class keeps a photo to train on, so
    /// there may be fewer. At least one of them has objects, or else there are none.
    pub fn hold_out(&mut self, count: usize, seed: u64) -> Self {
        let mut order: Vec<_> = (0..self.len()).collect();
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        let mut photos_left: Vec<_> = self.counts().iter().map(|count| count.images).collect();
        let can_spare = |classes: &BTreeSet<usize>, left: &[usize]| classes.iter().all(|&class| left[class] > 1);
        let first = order.iter().position(|&index| {
            let classes = self.entries[index].classes();
            !classes.is_empty() && can_spare(&classes, &photos_left)
        });
        let (mut held, mut wanted) = (vec![false; self.len()], first.map_or(0, |_| count));
        order.rotate_left(first.unwrap_or(0));
        for index in order {
            let classes = self.entries[index].classes();
            if wanted > 0 && can_spare(&classes, &photos_left) {
                classes.into_iter().for_each(|class| photos_left[class] -= 1);
                (held[index], wanted) = (true, wanted - 1);
            }
        }
        self.split_off(|index| held[index])
    }

    /// Takes out the photos whose indices are `chosen`, as a set with the same classes and contrast.
    pub fn split_off(&mut self, chosen: impl FnMut(usize) -> bool) -> Self {
        let mut chosen = (0..self.len()).map(chosen);
        let entries = self.entries.extract_if(.., |_| chosen.next() == Some(true)).collect();
        Self { entries, classes: self.classes.clone(), contrast: self.contrast, problems: Vec::new() }
    }

    /// Leaves out each photo whose file has the same bytes as one of `train`, since its score would flatter a model.
    /// Gives the warnings that this adds to [`CocoDataset::problems`].
    pub fn leave_out_photos_of(&mut self, train: &Self) -> &[Problem] {
        let [own, trained] = [&*self, train].map(|set| set.entries.par_iter().map(length).collect::<Vec<_>>());
        // Only files of equal length can be equal, which spares reading most of them.
        let digests = |set: &Self, lengths: &[Option<u64>], others: &[Option<u64>]| -> Vec<_> {
            let others: HashSet<_> = others.iter().collect();
            let digest = |(entry, length)| if others.contains(length) { digest(entry) } else { None };
            set.entries.par_iter().zip(lengths).map(digest).collect()
        };
        let originals = digests(train, &trained, &own).into_iter().zip(&train.entries);
        let originals: HashMap<_, _> = originals.filter_map(|(digest, entry)| Some((digest?, entry))).collect();
        let twins: Vec<_> = digests(self, &own, &trained).into_iter().map(|digest| originals.get(&digest?)).collect();
        let (copies, known) = (self.split_off(|index| twins[index].is_some()), self.problems.len());
        for (copy, original) in copies.entries.iter().zip(twins.into_iter().flatten()) {
            let cause = format!("it has the same bytes as the training photo {}", original.path.display());
            self.problems.push(Problem::warning(&copy.name, cause, "left out of the validation set"));
        }
        &self.problems[known..]
    }
}

fn length(entry: &Entry) -> Option<u64> {
    photo_file::length(&entry.path)
}

fn digest(entry: &Entry) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    hasher.write(&photo_file::bytes(&entry.path).ok()?);
    Some(hasher.finish())
}
