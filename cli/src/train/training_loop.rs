//! The loop around the steps: logging, saving and scoring.
//!
//! A process can die between any two writes, so their order matters. The log reaches the disk before the state, and
//! the state before the models. A score is logged last, after its model and its pictures, so a resume that does not
//! find it in the log makes them all again.

use std::time::Instant;

use ebbtide::{
    Error, Result,
    vision::{
        Image,
        data::{Dataset, Scorer, Scores},
    },
};

use super::{
    recipe::Recipe,
    signals::StopRequest,
    trainer::{Outcome, Trainer},
};
use crate::{
    choices::Precision,
    figures::{gib, rounded},
    output::tell,
    progress::Progress,
    run_folder::{History, Journal, Record, RunFolder, Score, Skip, Step, unix_time},
};

const MOST_SKIPS_IN_A_ROW: usize = 10;
const SAMPLES: usize = 4;

pub struct TrainingLoop<'a> {
    trainer: Trainer<'a>,
    recipe: &'a Recipe,
    valid: &'a dyn Dataset,
    folder: &'a RunFolder,
    stop: &'a StopRequest,
    journal: Journal,
    saved_step: usize,
    /// Totals over the whole run, resumes included.
    train_s: f64,
    data_wait_s: f64,
}

impl<'a> TrainingLoop<'a> {
    pub fn new(
        trainer: Trainer<'a>,
        recipe: &'a Recipe,
        valid: &'a dyn Dataset,
        folder: &'a RunFolder,
        stop: &'a StopRequest,
    ) -> Result<Self> {
        let (saved_step, journal) = (trainer.step, folder.journal(trainer.step)?);
        if saved_step > 0 {
            tell!("resuming at step {saved_step} of {}", recipe.steps);
            trainer.model.save_model(folder.model_path(), valid.classes())?;
        }
        let last = journal.history().steps().next_back();
        let (train_s, data_wait_s) = last.map_or((0.0, 0.0), |last| (last.train_s, last.data_wait_s));
        Ok(Self { trainer, recipe, valid, folder, stop, journal, saved_step, train_s, data_wait_s })
    }

    pub fn history(&self) -> &History {
        self.journal.history()
    }

    pub fn step(&self) -> usize {
        self.trainer.step
    }

    pub fn micro_batch(&self) -> Option<usize> {
        self.trainer.splitter.micro_batch()
    }

    /// Trains to the end, to `stop_at` or to a signal, and leaves everything saved.
    pub fn run(&mut self, stop_at: Option<usize>) -> Result<()> {
        let Recipe { steps, save_every, eval_every, .. } = *self.recipe;
        let progress = Progress::new("step", steps).starting_at(self.step());
        loop {
            let step = self.step();
            // Weights whose loss was not finite may be ruined, so they do not replace a save in passing.
            let is_due = |every| step > 0 && step.is_multiple_of(every) && self.history().skips_in_a_row() == 0;
            let (saves, scores) = (is_due(save_every), is_due(eval_every) || step == steps);
            let stops = step >= stop_at.unwrap_or(steps).min(steps);
            let is_in_doubt = self.history().skips_in_a_row() > 0 && step > self.saved_step;
            if stops && is_in_doubt {
                return Err(self.set_aside()?);
            }
            if saves || scores || stops {
                self.save()?;
            }
            if scores && self.history().score_at(step).is_none() {
                progress.aside(|| self.score())?;
            }
            // The other ranks wait here before each step, and a signal to any of them stops all.
            let is_over = self.trainer.world.any(stops || self.stop.is_asked());
            if is_over.inspect_err(|error| progress.aside(|| self.rescue(error)))? {
                return if is_in_doubt { Err(self.set_aside()?) } else { self.save() };
            }
            self.advance(&progress)?;
        }
    }

    fn advance(&mut self, progress: &Progress) -> Result<()> {
        let started = Instant::now();
        let outcome = self.trainer.advance().inspect_err(|error| progress.aside(|| self.rescue(error)))?;
        if self.step() == self.recipe.steps {
            self.trainer.world.device().sync()?;
        }
        let step_s = started.elapsed().as_secs_f64();
        self.train_s += step_s;
        self.data_wait_s += outcome.data_wait.as_secs_f64();
        match outcome.skipped {
            Some(images) => self.log_skip(&outcome.losses, images, progress),
            None => self.log_step(&outcome, step_s, progress),
        }
    }

    fn log_step(&mut self, outcome: &Outcome, step_s: f64, progress: &Progress) -> Result<()> {
        let (batch, peak) = (self.recipe.batch, self.trainer.world.device().memory_stats().peak_reserved);
        let (loss, speed) = (outcome.losses.iter().map(|(_, value)| value).sum::<f32>(), batch as f64 / step_s);
        let parts: Vec<_> = outcome.losses.iter().map(|(name, value)| format!("{name} {value:.3}")).collect();
        progress.advance(format!("loss {loss:.3} ({})  {speed:.1} images/s  peak {peak}", parts.join(", ")));
        self.journal.add(Record::Step(Step {
            step: self.step(),
            time: unix_time(),
            epoch: rounded((self.step() * batch) as f64 / self.trainer.photos as f64, 3),
            lr: outcome.lr,
            loss,
            losses: outcome.losses.iter().map(|&(name, value)| (name.into(), value)).collect(),
            mask_rois: outcome.mask_rois,
            images_per_s: rounded(speed, 2),
            peak_reserved_gib: gib(peak),
            train_s: rounded(self.train_s, 3),
            data_wait_s: rounded(self.data_wait_s, 3),
        }))
    }

    fn log_skip(&mut self, losses: &[(&str, f32)], images: Vec<String>, progress: &Progress) -> Result<()> {
        let at_fault = losses.iter().filter(|(_, value)| !value.is_finite());
        let causes: Vec<_> = at_fault.map(|(name, value)| format!("the {name} loss is {value}")).collect();
        let cause = if causes.is_empty() { "the sum of the losses overflows".into() } else { causes.join(", ") };
        let message =
            format!("{cause} at step {}, so no update was applied. Images: {}", self.step(), images.join(", "));
        self.journal.add(Record::Skip(Skip { step: self.step(), time: unix_time(), cause, images }))?;
        let skips = self.history().skips_in_a_row();
        if skips >= MOST_SKIPS_IN_A_ROW.min(self.recipe.steps.div_ceil(2)) {
            return Err(Error::invalid(format!("{message}\nSteps like it in a row: {skips}. {}", self.advice())));
        }
        progress.aside(|| tell!("warning: {message}"));
        progress.advance("no update".into());
        Ok(())
    }

    /// For losses that stay not finite. The learning rate can be at fault only once it has been used.
    fn advice(&self) -> &'static str {
        let is_f16 = self.recipe.precision_on(self.trainer.world.device()) == Precision::F16;
        match (is_f16, self.history().steps().next().is_some()) {
            (true, true) => "f16 holds at most 65,504: try --dtype f32 or bf16, or a lower --lr",
            (true, false) => "f16 holds at most 65,504: try --dtype f32 or bf16",
            (false, true) => "Try a lower --lr",
            (false, false) => "No step has applied an update, so check the weights that the run starts from",
        }
    }

    /// Ends a run whose last loss was not finite. Its weights may be ruined or sound, so both they and the last save stay.
    fn set_aside(&self) -> Result<Error> {
        let path = self.folder.model_path().with_file_name("unconfirmed.safetensors");
        self.trainer.model.save_model(&path, self.valid.classes())?;
        Ok(Error::invalid(format!(
            "the last loss was not finite, so the run stays saved at step {}. The present weights are in {}",
            self.saved_step,
            path.display()
        )))
    }

    /// Keeps the steps so far when the next one fails, unless the device itself is in doubt.
    fn rescue(&mut self, error: &Error) {
        let is_sound = self.history().skips_in_a_row() == 0;
        if is_sound && self.step() > self.saved_step && !matches!(error, Error::Driver(_)) {
            match self.save() {
                Ok(()) => tell!("saved at step {}: mend what follows, and add --resume to go on", self.step()),
                Err(error) => tell!("warning: the run could not be saved: {error}"),
            }
        }
    }

    fn save(&mut self) -> Result<()> {
        if self.step() == self.saved_step {
            return Ok(());
        }
        self.journal.sync()?;
        self.trainer.save(&self.folder.state_path())?;
        self.saved_step = self.step();
        self.trainer.model.save_model(self.folder.model_path(), self.valid.classes())?;
        self.folder.draw_losses(self.history())
    }

    fn score(&mut self) -> Result<()> {
        let Some(scores) = self.detect_in_all()? else { return Ok(()) };
        let (score, classes) = (Score::new(self.step(), &scores), self.valid.classes());
        let is_best = self.history().best().is_none_or(|best| score.beats(best));
        tell!("step {}: box AP {:.3}, mask AP {:.3}", self.step(), scores.box_ap, scores.mask_ap);
        if is_best {
            self.trainer.model.save_model(self.folder.best_path(), classes)?;
        }
        self.folder.draw_losses(self.history())?;
        self.folder.draw_scores(&self.history().scores().chain([&score]).collect::<Vec<_>>(), classes)?;
        self.journal.add(Record::Score(score))?;
        self.journal.sync()
    }

    /// Draws a few of the photos on the way. `None` if a signal cut it short.
    fn detect_in_all(&self) -> Result<Option<Scores>> {
        let Self { valid, trainer: Trainer { model, world, .. }, .. } = self;
        let (mut scorer, progress) = (Scorer::new(*valid), Progress::new("score", valid.len()));
        let spacing = valid.len().div_ceil(SAMPLES);
        for index in 0..valid.len() {
            if self.stop.is_asked() {
                return Ok(None);
            }
            let photo = valid.get(index)?.photo;
            let found = model.detect(&[Image::from_photo(&photo, world.device())])?.remove(0);
            scorer.add(index, &found)?;
            if index.is_multiple_of(spacing) {
                self.folder.draw_sample(index / spacing, photo, found, valid.classes())?;
            }
            progress.advance(String::new());
        }
        Ok(Some(scorer.finish()))
    }
}
