//! The loop around the steps: logging, saving and scoring.
//!
//! A process can die between any two writes, so their order matters. The log reaches the disk before the state, and
//! the state before the models. A score is logged last, after its model and its pictures, so a resume that does not
//! find it in the log makes them all again.

use std::time::Instant;

use ebbtide::{Error, Result};

use super::{
    recipe::Recipe,
    report::Report,
    signals::StopRequest,
    trainer::{StepOutcome, Trainer},
    validator::Validator,
};
use crate::{
    choices::Precision,
    figures::{gib, rounded},
    output::tell,
    progress::Progress,
    run_folder::{History, Journal, Record, RunFolder, Skip, Step, unix_time},
};

const MAX_SKIPS_IN_A_ROW: usize = 10;

pub struct TrainingLoop<'a> {
    trainer: Trainer<'a>,
    recipe: &'a Recipe,
    validator: Validator<'a>,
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
        mut trainer: Trainer<'a>,
        recipe: &'a Recipe,
        validator: Validator<'a>,
        folder: &'a RunFolder,
        stop: &'a StopRequest,
    ) -> Result<Self> {
        let (saved_step, journal) = (trainer.step, folder.journal(trainer.step)?);
        if saved_step > 0 {
            tell!("resuming at step {saved_step} of {}", recipe.steps);
            trainer.with_result(|model| validator.save_model(model, &folder.model_path()))?;
        }
        let last = journal.history().steps().next_back();
        let (train_s, data_wait_s) = last.map_or((0.0, 0.0), |last| (last.train_s, last.data_wait_s));
        Ok(Self { trainer, recipe, validator, folder, stop, journal, saved_step, train_s, data_wait_s })
    }

    pub fn report(&self) -> Report {
        let Trainer { step, micro_batcher, world, .. } = &self.trainer;
        Report::new(
            self.history(),
            self.validator.best(),
            [*step, self.recipe.steps],
            self.has_stopped_early(),
            micro_batcher.micro_batch(),
            world,
        )
    }

    /// Trains to the end, to an early stop, to `stop_at` or to a signal, and leaves everything saved.
    pub fn run(&mut self, stop_at: Option<usize>) -> Result<()> {
        let (recipe, steps) = (self.recipe, self.recipe.steps);
        let progress = Progress::new("step", steps).starting_at(self.step());
        loop {
            let step = self.step();
            let is_due = |every| step > 0 && step.is_multiple_of(every);
            let scores = is_due(recipe.eval_interval()) || step == steps;
            let stops = step >= stop_at.unwrap_or(steps).min(steps);
            if is_due(recipe.save_interval()) || scores || stops {
                match self.save_if_sound()? {
                    Some(doubt) if stops => return Err(self.set_aside(&doubt)),
                    Some(doubt) => progress.aside(|| tell!("warning: {}", self.stays_saved(&doubt))),
                    None if scores && self.history().score_at(step).is_none() => progress.aside(|| self.score())?,
                    None => {}
                }
            }
            // The other ranks wait here before each step, and a signal to any of them stops all.
            let is_over = self.trainer.world.any(stops || self.has_stopped_early() || self.stop.is_asked());
            if is_over.inspect_err(|error| progress.aside(|| self.rescue(error)))? {
                return self.save_if_sound()?.map_or(Ok(()), |doubt| Err(self.set_aside(&doubt)));
            }
            self.advance(&progress)?;
        }
    }

    fn history(&self) -> &History {
        self.journal.history()
    }

    fn has_stopped_early(&self) -> bool {
        self.recipe.patience.has_run_out(self.history(), [self.step(), self.recipe.steps])
    }

    fn step(&self) -> usize {
        self.trainer.step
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

    fn log_step(&mut self, outcome: &StepOutcome, step_s: f64, progress: &Progress) -> Result<()> {
        let (batch, peak) = (self.recipe.batch, self.trainer.world.device().memory_stats().peak_reserved);
        let (loss, speed) = (outcome.losses.iter().map(|(_, value)| value).sum::<f32>(), batch as f64 / step_s);
        let parts: Vec<_> = outcome.losses.iter().map(|(name, value)| format!("{name} {value:.3}")).collect();
        progress.advance(format!("loss {loss:.3} ({})  {speed:.1} images/s  peak {peak}", parts.join(", ")));
        self.journal.add(Record::Step(Step {
            step: self.step(),
            time: unix_time(),
            epoch: rounded((self.step() * batch) as f64 / self.trainer.epoch as f64, 3),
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
        let cause = match losses.iter().map(|(_, value)| value).sum::<f32>() {
            sum if sum.is_finite() => "the gradients are not finite".into(),
            _ if causes.is_empty() => "the sum of the losses overflows".into(),
            _ => causes.join(", "),
        };
        let message =
            format!("{cause} at step {}, so no update was applied. Images: {}", self.step(), images.join(", "));
        self.journal.add(Record::Skip(Skip { step: self.step(), time: unix_time(), cause, images }))?;
        let skips = self.history().skips_in_a_row();
        if skips >= MAX_SKIPS_IN_A_ROW.min(self.recipe.steps.div_ceil(2)) {
            return Err(Error::invalid(format!("{message}\nSteps like it in a row: {skips}. {}", self.advice())));
        }
        progress.aside(|| tell!("warning: {message}"));
        progress.advance("no update".into());
        Ok(())
    }

    /// For a run that diverges. The learning rate can be at fault only once it has been used.
    fn advice(&self) -> &'static str {
        let is_f16 = self.recipe.precision_on(self.trainer.world.device()) == Precision::F16;
        match (is_f16, self.history().steps().next().is_some()) {
            (true, true) => "f16 holds at most 65,504: try --dtype f32 or bf16, or a lower --lr",
            (true, false) => "f16 holds at most 65,504: try --dtype f32 or bf16",
            (false, true) => "Try a lower --lr",
            (false, false) => "No step has applied an update, so check the weights that the run starts from",
        }
    }

    fn stays_saved(&self, doubt: &str) -> String {
        match self.saved_step {
            0 => format!("{doubt}, so step {} is not saved", self.step()),
            step => format!("{doubt}, so the run stays saved at step {step}"),
        }
    }

    /// Ends a run whose weights are in doubt. They may be ruined or sound, so both they and the last save stay.
    fn set_aside(&self, doubt: &str) -> Error {
        let path = self.folder.unconfirmed_path();
        let weights = match self.validator.save_model(&self.trainer.model, &path) {
            Ok(()) => format!("The present weights are in {}", path.display()),
            Err(error) => format!("The present weights could not be kept: {error}"),
        };
        Error::invalid(format!("{}. {weights}\n{}", self.stays_saved(doubt), self.advice()))
    }

    /// Keeps the steps so far when the next one fails, unless the device itself is in doubt.
    fn rescue(&mut self, error: &Error) {
        if self.step() > self.saved_step && !matches!(error, Error::Driver(_)) {
            match self.save_if_sound() {
                Ok(None) => tell!("saved at step {}: mend what follows, and add --resume to go on", self.step()),
                Ok(Some(doubt)) => tell!("warning: {}", self.stays_saved(&doubt)),
                Err(error) => tell!("warning: the run could not be saved: {error}"),
            }
        }
    }

    /// If the weights may be ruined, it leaves the last save and gives the reason.
    fn save_if_sound(&mut self) -> Result<Option<String>> {
        if self.step() == self.saved_step {
            return Ok(None);
        }
        let last = self.history().steps().next_back().filter(|last| last.step == self.step());
        let Some((first, last)) = self.history().steps().next().zip(last) else {
            return Ok(Some("the last step's loss or gradients were not finite".into()));
        };
        if let Some(loss) = self.trainer.diverged_loss([first.loss, last.loss])? {
            return Ok(Some(format!("the loss has diverged from {:.3} to {loss:.2e}", first.loss)));
        }
        self.journal.sync()?;
        self.trainer.save(&self.folder.state_path())?;
        self.saved_step = self.step();
        self.trainer.with_result(|model| self.validator.save_model(model, &self.folder.model_path()))?;
        self.folder.draw_losses(self.history()).map(|()| None)
    }

    fn score(&mut self) -> Result<()> {
        let step = self.step();
        let Some(score) = self.trainer.with_result(|model| self.validator.score(model, step))? else { return Ok(()) };
        let [boxes, masks] = [score.box_ap, score.mask_ap].map(|ap| ap.unwrap_or(f64::NAN));
        tell!("step {step}: box AP {boxes:.3}, mask AP {masks:.3}");
        self.folder.draw_losses(self.history())?;
        let scores: Vec<_> = self.history().scores().chain([&score]).collect();
        self.folder.draw_scores(&scores, self.validator.classes())?;
        self.journal.add(Record::Score(score))?;
        self.journal.sync()
    }
}
