//! What a model's file keeps of its run's data, so that `eval` knows that data wherever the two have moved.

use std::{collections::HashSet, fs, path::Path};

use ebbtide::{Error, Result};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::data::DataArgs;

/// Enough to tell the training set from other data.
const TRAINING_PHOTOS_NOTED: usize = 64;

/// The length and the CRC-32C of a photo's file. A model is passed around, so it keeps no names.
type Fingerprint = (u64, u32);

#[derive(Serialize, Deserialize)]
pub struct Provenance {
    pub crowds_as_objects: bool,
    pub masks_as_classes: bool,
    pub literal_labels: bool,
    /// Empty if the run was scored on its training photos.
    valid: Vec<Fingerprint>,
    some_trained: Vec<Fingerprint>,
}

impl Provenance {
    pub fn new(data: &DataArgs, train: &[&Path], valid: &[&Path]) -> Result<Self> {
        let fingerprints = |paths: &[&Path]| paths.par_iter().map(|path| fingerprint(path)).collect::<Result<_>>();
        let some: Vec<_> = train.iter().copied().step_by(train.len().div_ceil(TRAINING_PHOTOS_NOTED).max(1)).collect();
        Ok(Self {
            crowds_as_objects: data.crowds_as_objects,
            masks_as_classes: data.masks_as_classes,
            literal_labels: data.literal_labels,
            valid: fingerprints(valid)?,
            some_trained: fingerprints(&some)?,
        })
    }

    pub fn parse(text: &str, model: &Path) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| Error::file(model, format!("its `provenance` is damaged: {cause}")))
    }

    pub fn valid_photos(&self) -> usize {
        self.valid.len()
    }

    /// Which of these the run validated on, if most of its validation photos are among them.
    pub fn validated(&self, paths: &[&Path]) -> Option<Vec<bool>> {
        Some(among(&self.valid, paths)).filter(|found| 2 * found.iter().filter(|&&is| is).count() > self.valid.len())
    }

    pub fn has_trained_on_any(&self, paths: &[&Path]) -> bool {
        among(&self.some_trained, paths).contains(&true)
    }
}

fn fingerprint(path: &Path) -> Result<Fingerprint> {
    let bytes = fs::read(path).map_err(|cause| Error::file(path, cause))?;
    Ok((bytes.len() as u64, crc32c::crc32c(&bytes)))
}

/// It reads only the files whose length is a known one.
fn among(known: &[Fingerprint], paths: &[&Path]) -> Vec<bool> {
    let (lengths, known): (HashSet<_>, HashSet<_>) = known.iter().map(|&print| (print.0, print)).unzip();
    let is_known = |path: &&Path| {
        path.metadata().is_ok_and(|file| lengths.contains(&file.len()))
            && fingerprint(path).is_ok_and(|print| known.contains(&print))
    };
    paths.par_iter().map(is_known).collect()
}
