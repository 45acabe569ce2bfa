//! Which photos a run trains and validates on: chosen at its start, and found again by a resume.

use std::collections::BTreeSet;

use ebbtide::{
    Error, Result,
    vision::data::{CocoDataset, Contrast, Dataset},
};
use serde::{Deserialize, Serialize};

use super::{
    cannot_resume,
    set::{PhotoRecord, Set},
};
use crate::{
    data::{CheckedSets, DataArgs, accept, has_objects, hold_out},
    output::note,
};

/// The data as it is on the disk.
pub struct Sources {
    train: CocoDataset,
    valid: Option<CocoDataset>,
}

pub struct Sets {
    pub train: Set,
    pub valid: Set,
    pub validation: Validation,
    /// The training data's photos, before any were held out.
    photos: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Validation {
    /// The data has a validation set.
    Given,
    HeldOut,
    /// There were too few photos to hold any out.
    Training,
}

/// What the run folder keeps of [`Sets`].
#[derive(Serialize, Deserialize)]
pub struct Split {
    pub validation: Validation,
    photos: usize,
    train: Vec<PhotoRecord>,
    valid: Vec<PhotoRecord>,
}

impl Sources {
    /// Checks the data. Without a contrast, the training photos decide it.
    pub fn open(data: &DataArgs, contrast: Option<Contrast>) -> Result<Self> {
        let CheckedSets { train, valid } = data.check(&data.layout()?, contrast);
        let (train, valid) = (accept(train), valid.map(accept).transpose());
        Ok(Self { train: train?, valid: valid?.filter(has_objects) })
    }

    pub fn classes(&self) -> &[String] {
        self.train.classes()
    }

    pub fn train_photos(&self) -> usize {
        self.train.len()
    }

    pub fn without_validation(self) -> Self {
        Self { valid: None, ..self }
    }

    /// If there is no validation set, `seed` picks one.
    pub fn divide(self, seed: u64) -> Result<Sets> {
        let (photos, Self { mut train, valid }) = (self.train.len(), self);
        let (valid, validation) = match valid {
            Some(valid) => (valid, Validation::Given),
            None => (hold_out(&mut train, seed), Validation::HeldOut),
        };
        let train = Set::new(train)?;
        if !has_objects(&valid) {
            note!("warning: too few photos to hold any out; the scores are those of the training photos");
            return Ok(Sets { valid: train.clone(), train, validation: Validation::Training, photos });
        }
        if validation == Validation::HeldOut {
            note!("no validation set: seed {seed} holds out {} of {photos} photos", valid.len());
        }
        Ok(Sets { train, valid: Set::new(valid)?, validation, photos })
    }

    /// The sets of an earlier start, in whatever order the data lists their photos now.
    pub fn restore(self, split: &Split, allows_edits: bool) -> Result<Sets> {
        let Split { validation, photos, .. } = *split;
        let given = if validation == Validation::Given { split.valid.len() } else { 0 };
        let counts = [(photos, given), (self.train.len(), self.valid.as_ref().map_or(0, Dataset::len))];
        let [then, now] = counts.map(|(train, valid)| format!("{train} training and {valid} validation"));
        if now != then {
            return Err(cannot_resume(format!("the run has {then} photos, and the data {now}")));
        }
        let (mut pool, mut edited) = (Pool::new(self.train)?, Vec::new());
        let train = pool.take(&split.train, &mut edited)?;
        let valid = match self.valid {
            Some(valid) => Pool::new(valid)?.take(&split.valid, &mut edited)?,
            None if validation == Validation::HeldOut => pool.take(&split.valid, &mut edited)?,
            None => train.clone(),
        };
        if let Some(first) = edited.first() {
            let cause = format!("the labels have changed in {} of the run's photos, such as {first}", edited.len());
            if !allows_edits {
                let advice = "--allow-edited-labels goes on with the new ones";
                return Err(Error::invalid(format!("cannot resume: {cause}. {advice}")));
            }
            note!("{cause}");
        }
        Ok(Sets { train, valid, validation, photos })
    }
}

impl Sets {
    pub fn split(&self) -> Split {
        Split { validation: self.validation, photos: self.photos, train: self.train.list(), valid: self.valid.list() }
    }
}

/// A data set's photos, each of which can be taken once. One name can be listed several times.
struct Pool {
    all: Set,
    /// Names, labels and places.
    left: BTreeSet<(String, u32, usize)>,
}

impl Pool {
    fn new(dataset: CocoDataset) -> Result<Self> {
        let all = Set::new(dataset)?;
        let left = all.list().into_iter().zip(0..).map(|(PhotoRecord { name, labels }, place)| (name, labels, place));
        Ok(Self { left: left.collect(), all })
    }

    /// Adds the names of those whose labels differ to `edited`.
    fn take(&mut self, wanted: &[PhotoRecord], edited: &mut Vec<String>) -> Result<Set> {
        let mut places = Vec::new();
        for PhotoRecord { name, labels } in wanted {
            let within = |low, high| self.left.range((name.clone(), low, 0)..(name.clone(), high, usize::MAX)).next();
            let found = within(*labels, *labels).or_else(|| within(0, u32::MAX)).cloned();
            let found =
                found.ok_or_else(|| cannot_resume(format!("the run has the photo {name}, and the data has not")))?;
            self.left.remove(&found);
            edited.extend((found.1 != *labels).then_some(found.0));
            places.push(found.2);
        }
        Ok(self.all.select(&places))
    }
}
