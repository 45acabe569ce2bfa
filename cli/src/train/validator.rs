//! Scores a run's model, and keeps the best one.

use std::{ops::ControlFlow, path::Path};

use ebbtide::{
    Error, Result,
    vision::{MaskRcnn, data::Dataset},
};

use super::{
    recipe::Recipe,
    set::Set,
    sets::{Sets, Validation},
    signals::StopRequest,
};
use crate::{
    data::{DataArgs, progress_by_photo},
    output::tell,
    provenance::Provenance,
    run_folder::{RunFolder, Score},
};

const SAMPLES: usize = 4;
/// Along each side of a sample. A whole large photo takes seconds to write, and shows nothing on a screen.
const TILES_DRAWN: f32 = 2.0;

pub struct Validator<'a> {
    valid: &'a Set,
    folder: &'a RunFolder,
    stop: &'a StopRequest,
    /// It follows the validation photos alone, as `eval`'s does.
    cap_for_scores: usize,
    /// It suits the training photos too.
    cap_of_model: usize,
    provenance: String,
    /// That of the best model's file, once this process has scored it.
    best: Option<Score>,
}

impl<'a> Validator<'a> {
    pub fn new(
        sets: &'a Sets,
        data: &DataArgs,
        recipe: &Recipe,
        folder: &'a RunFolder,
        stop: &'a StopRequest,
    ) -> Result<Self> {
        let Sets { train, valid, .. } = sets;
        let apart = if sets.validation == Validation::Training { Vec::new() } else { valid.paths() };
        Ok(Self {
            valid,
            folder,
            stop,
            cap_for_scores: recipe.detections(&[valid])?,
            cap_of_model: recipe.detections(&[train, valid])?,
            provenance: serde_json::json!(Provenance::new(data, &train.paths(), &apart)?).to_string(),
            best: None,
        })
    }

    pub fn classes(&self) -> &[String] {
        self.valid.classes()
    }

    pub fn best(&self) -> Option<&Score> {
        self.best.as_ref()
    }

    /// With a note of the photos that it is scored on.
    pub fn save_model(&self, model: &MaskRcnn, path: &Path) -> Result<()> {
        model.save_trained(path, self.classes(), Some(&self.provenance))
    }

    /// Scores the model that was last saved, and keeps it if it is the best so far. `None` if a signal cut it short.
    pub fn score(&mut self, model: &mut MaskRcnn, step: usize) -> Result<Option<Score>> {
        model.set_most_detections(self.cap_for_scores);
        if self.best.is_none() && self.folder.best_path().exists() {
            self.best = self.score_earlier_best(model)?;
        }
        let score = self.detect_in_all(model, Some(step));
        model.set_most_detections(self.cap_of_model);
        let Some(mut score) = score? else { return Ok(None) };
        let is_best = self.best.as_ref().is_none_or(|best| score.beats(best));
        score.is_best = Some(is_best);
        if is_best {
            self.save_model(model, &self.folder.best_path())?;
            self.best = Some(score.clone());
        }
        Ok(Some(score))
    }

    /// Its logged score may be lost, or be that of another cap, precision or labels, so only a new one compares.
    /// It borrows the model's memory, since a budget may have no room for a second one.
    fn score_earlier_best(&self, model: &mut MaskRcnn) -> Result<Option<Score>> {
        let path = self.folder.best_path();
        let scored = model.reload(&path).map(|()| self.detect_in_all(model, None));
        model.reload(&self.folder.model_path())?;
        match scored {
            Err(error @ Error::File { .. }) => {
                tell!("warning: the best model so far cannot be read, so any other beats it: {error}");
                Ok(None)
            }
            Ok(Err(error @ (Error::Invalid(_) | Error::Target { .. }))) => {
                Err(Error::file(path, format!("it cannot be scored: {error}. To go on without it, move it away")))
            }
            score => score?,
        }
    }

    /// For a model at a known step, it draws a few of the photos on the way.
    fn detect_in_all(&self, model: &MaskRcnn, step: Option<usize>) -> Result<Option<Score>> {
        if self.stop.is_asked() {
            return Ok(None);
        }
        let (count, progress) = (self.valid.len(), progress_by_photo("score"));
        let spacing = count.div_ceil(SAMPLES);
        let scores = model.score_with(self.valid, |index, photo, found| {
            if step.is_some() && index.is_multiple_of(spacing) {
                let longest = model.tiling().map(|tiling| (TILES_DRAWN * tiling.side as f32 / tiling.scale) as usize);
                self.folder.draw_sample(index / spacing, photo, found, longest, self.classes())?;
            }
            progress(count);
            let stops = index + 1 < count && self.stop.is_asked();
            Ok(if stops { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(scores.map(|scores| Score::new(step.unwrap_or_default(), &scores, self.cap_for_scores)))
    }
}
