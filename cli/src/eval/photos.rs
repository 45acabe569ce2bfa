//! The photos that `eval` scores a model on.

use std::path::Path;

use clap::Args;
use ebbtide::{
    Error, Result,
    vision::{
        OpenedMaskRcnn,
        data::{CocoDataset, Dataset, Layout},
    },
};
use serde::Serialize;

use crate::{
    data::{DataArgs, accept, hold_out},
    output::tell,
    provenance::Provenance,
    run_folder::RunFolder,
    train::Settings,
};

#[derive(Args)]
pub struct PhotoChoice {
    /// Score every photo of the set, though the model's run validated on only some of them
    #[arg(long)]
    all: bool,
    /// Score only the photos that `train --seed SEED` holds out of data without a validation set
    #[arg(long, value_name = "SEED", conflicts_with = "all")]
    held_out: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    Validation,
    HeldOut,
    /// Every photo of the data's only set.
    All,
}

/// Which photos were scored.
#[derive(Serialize)]
pub struct Scored {
    set: Part,
    source: String,
}

impl Scored {
    /// The validation set, or else the only set.
    pub fn whole(layout: &Layout) -> Self {
        let (set, source) = layout.valid.as_ref().map_or((Part::All, &layout.train), |valid| (Part::Validation, valid));
        Self { set, source: source.path().display().to_string() }
    }

    pub fn describe(&self, photos: usize) -> String {
        match self.set {
            Part::Validation => format!("{photos} photos of the validation set {}", self.source),
            Part::HeldOut => format!("{photos} photos that were held out of {}", self.source),
            Part::All => format!("all {photos} photos of {}", self.source),
        }
    }
}

impl PhotoChoice {
    pub fn choose(
        &self,
        data: &DataArgs,
        layout: &Layout,
        (weights, opened): (&Path, &OpenedMaskRcnn),
        classes: &[String],
    ) -> Result<(CocoDataset, Scored)> {
        if layout.valid.is_some() && self.held_out.is_some() {
            return Err(Error::file(&data.data, "it has a validation set, so nothing was held out of it"));
        }
        let source = layout.valid.as_ref().unwrap_or(&layout.train);
        let check = |data: &DataArgs| data.check_one(source, Some(classes), Some(opened.contrast));
        let run = opened.provenance.as_ref().map(|text| Provenance::parse(text, weights)).transpose()?;

        // The run's own data is read as the run read it, and other data as the flags say.
        let mut as_in_run = data.clone();
        as_in_run.crowds_as_objects |= run.as_ref().is_some_and(|run| run.crowds_as_objects);
        as_in_run.masks_as_classes |= run.as_ref().is_some_and(|run| run.masks_as_classes);
        as_in_run.literal_labels = run.as_ref().is_some_and(|run| run.literal_labels);
        let mut checked = check(&as_in_run);
        let paths = paths_of(checked.usable());
        let validated = run.as_ref().and_then(|run| run.validated(&paths));
        let mut has_trained = run.as_ref().is_some_and(|run| run.has_trained_on_any(&paths));
        let flags = |data: &DataArgs| [data.crowds_as_objects, data.masks_as_classes, data.literal_labels];
        if validated.is_none() && !has_trained && flags(&as_in_run) != flags(data) {
            checked = check(data);
        }

        let (mut dataset, mut scored) = (accept(checked)?, Scored::whole(layout));
        let listed = dataset.len();
        let asks_folder = run.is_none() && !self.all && layout.valid.is_none();
        if let Some(seed) = self.held_out.or_else(|| seed_of_run(weights, &dataset).filter(|_| asks_folder)) {
            if self.held_out.is_none() {
                tell!(
                    "warning: the model does not note its photos. This data has its run's classes and number of \
                     photos, so it is taken to be that run's, in the same order"
                );
            }
            (dataset, scored.set) = (hold_out(&mut dataset, seed), Part::HeldOut);
            if dataset.is_empty() {
                return Err(Error::file(source.path(), "it has too few photos to hold any out"));
            }
            // Another seed than the run's holds out photos that it trained on.
            let validated = run.and_then(|run| run.validated(&paths_of(&dataset)));
            has_trained &= validated.is_none_or(|validated| validated.contains(&false));
        } else if let Some((validated, run)) = validated.zip(run).filter(|_| !self.all) {
            dataset = dataset.split_off(|index| validated[index]);
            if dataset.len() < run.valid_photos() {
                tell!("warning: only {} of the run's {} validation photos are here", dataset.len(), run.valid_photos());
            }
            if dataset.len() < listed && scored.set == Part::All {
                scored.set = Part::HeldOut;
            }
            has_trained = false;
        }
        if has_trained {
            tell!("warning: the model was trained on photos of this set, so its scores are too good");
        }
        let rest = if dataset.len() < listed { format!(" (--all scores all {listed})") } else { String::new() };
        tell!("scoring {}{rest}", scored.describe(dataset.len()));
        Ok((dataset, scored))
    }
}

fn paths_of(dataset: &CocoDataset) -> Vec<&Path> {
    (0..dataset.len()).map(|index| dataset.path(index)).collect()
}

/// For a model that does not note its photos: the seed of the run folder that it lies in, if that run divided this data.
fn seed_of_run(weights: &Path, dataset: &CocoDataset) -> Option<u64> {
    let run: Settings = RunFolder::to_read(weights.parent()?).read_settings().ok()?;
    let is_its_data =
        run.train_photos.checked_add(run.valid_photos)? == dataset.len() && run.classes == dataset.classes();
    is_its_data.then_some(run.recipe.seed)
}
