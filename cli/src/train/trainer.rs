//! One training step, and the state that leads from one to the next.

use std::{
    fmt::Display,
    iter::Take,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use ebbtide::{
    Error, Result,
    nn::Weights,
    parallel::World,
    prelude::*,
    vision::{Batch, Losses, MaskRcnn, data::Loader},
};
use serde::{Deserialize, Serialize};

use super::{
    average::{Average, WithAverage},
    micro_batcher::{AutoMicroBatch, MicroBatcher},
    recipe::Recipe,
    sets::Sets,
    soundness::{self, DivergenceCheck},
};
use crate::{choices::Precision, output::tell, run_folder::RunFolder};

const POSITION_KEY: &str = "run_position";

pub struct Trainer<'a> {
    pub model: MaskRcnn,
    pub world: &'a World,
    /// The batches that have been used, with an update or without.
    pub step: usize,
    /// The photos or the crops of an epoch.
    pub epoch: usize,
    pub micro_batcher: MicroBatcher<'a>,
    average: Option<Average>,
    optimizer: Box<dyn Optimizer>,
    schedule: Schedule,
    generator: Generator,
    /// In `f16`.
    loss_scale: Option<LossScale>,
    loader: Take<Loader>,
    staged: Option<Result<Batch>>,
    divergence: DivergenceCheck,
}

/// The schedule and the loader are functions of the step.
#[derive(Serialize, Deserialize)]
struct Position {
    step: usize,
    generator: [u64; 2],
    /// The factor and the clean steps.
    loss_scale: Option<(f32, u64)>,
    parts: Option<AutoMicroBatch>,
}

pub struct StepOutcome {
    pub losses: Vec<(&'static str, f32)>,
    pub lr: f32,
    pub mask_rois: usize,
    pub data_wait: Duration,
    /// The batch's images, if a loss or a gradient was not finite and the weights were left as they were.
    pub skipped: Option<Vec<String>>,
}

impl<'a> Trainer<'a> {
    /// At the folder's saved state, or at step 0 if it has none.
    pub fn new(
        recipe: &Recipe,
        sets: &Sets,
        folder: &RunFolder,
        mut micro_batcher: MicroBatcher<'a>,
        world: &'a World,
    ) -> Result<Self> {
        let path = folder.state_path();
        let state = path.exists().then(|| Weights::open(&path)).transpose()?;
        let position = state.as_ref().map(|state| Position::read(state, &path)).transpose()?;
        let step = position.as_ref().map_or(0, |position| position.step);
        let steps_left = recipe.steps.checked_sub(step).ok_or_else(|| {
            Error::invalid(format!("cannot resume: the run is at step {step}, past --steps {}", recipe.steps))
        })?;
        let options = recipe.loader_options().first_batch(step as u64).shard(world.rank(), world.size());
        let loader = Loader::new(Arc::new(sets.train.clone()), options)?;

        let (mut init, mut optimizer) = (Init::new(world.device(), recipe.seed), recipe.optimizer());
        let model = if let Some(state) = &state {
            soundness::check_state(state, folder)?;
            recipe.model_to_resume(&folder.model_path(), sets, &mut init)?
        } else {
            recipe.first_model(sets, &mut init)?
        };
        // A run that has given up its average goes on without one.
        let has_average = state.as_ref().is_none_or(|state| state.names().any(Average::owns));
        let average = if has_average { recipe.average(&model, world.rank())? } else { None };
        if average.is_none() {
            micro_batcher.plan_without_average();
        }
        if let Some(state) = state {
            let state = state.filter(|name| world.rank() == 0 || !Average::owns(name));
            optimizer.load(&WithAverage(&model, average.as_ref()), &state)?;
        }
        micro_batcher.resume(position.as_ref().and_then(|position| position.parts));
        let saved_scale = position.as_ref().and_then(|position| position.loss_scale);
        let loss_scale = saved_scale.map_or_else(LossScale::new, |(factor, steps)| LossScale::resume(factor, steps));
        Ok(Self {
            loss_scale: (recipe.precision_on(world.device()) == Precision::F16).then_some(loss_scale),
            model,
            world,
            step,
            epoch: sets.train.samples(recipe.tiling()),
            micro_batcher,
            average,
            optimizer,
            schedule: recipe.schedule(),
            generator: position.map_or(init.generator().clone(), |position| Generator::from_state(position.generator)),
            loader: loader.take(steps_left),
            staged: None,
            divergence: DivergenceCheck::new(&sets.train, recipe),
        })
    }

    /// Trains on the next batch. After an error of data or memory, the state is still that of the step before.
    pub fn advance(&mut self) -> Result<StepOutcome> {
        let mut data_wait = Duration::ZERO;
        let batch = self.staged.take().or_else(|| self.stage(&mut data_wait)).expect("each step has a batch");
        let batch = self.world.agree(batch)?;
        let names = batch.images.iter().map(|image| image.name().to_owned()).collect();
        self.give_up_average_for(&batch)?;
        let (losses, gradients, generator) = self.gradients(&batch)?;
        drop(batch);
        // Alone, the host stages the next photos while the device is busy with backward.
        self.staged = self.stage(&mut data_wait);
        let (values, mask_rois) = read(&losses, self.world)?;
        let (loss, lr) = (values.iter().map(|(_, value)| value).sum::<f32>(), self.schedule.at(self.step));
        let is_updated = loss.is_finite() && self.update(gradients, lr)?;
        if let Some(average) = self.average.as_mut().filter(|_| is_updated) {
            // The weights have moved on, so after an error here the last save is the only whole state.
            average.update(self.step).inspect_err(|_| self.step += 1)?;
        }
        let skipped = (!is_updated).then(|| at_fault(names, &losses, self.world)).transpose()?;
        (self.step, self.generator) = (self.step + 1, generator);
        Ok(StepOutcome { losses: values, lr, mask_rois, data_wait, skipped })
    }

    /// A budget that holds the steps must not fail for the average, which training does not need.
    fn give_up_average_for(&mut self, batch: &Batch) -> Result<()> {
        if self.average.is_some() && !self.micro_batcher.has_room_for_average(&self.model, batch)? {
            tell!("warning: --budget has no room for an average of the weights, so the model is the last step's");
            self.average = None;
            self.micro_batcher.plan_without_average();
        }
        Ok(())
    }

    /// False if the optimiser found a gradient that is not finite, and changed nothing. All ranks have the same gradients.
    fn update(&mut self, gradients: Gradients, lr: f32) -> Result<bool> {
        if self.loss_scale.is_none() {
            // The log needs the verdict now. Backward has just ended, so the wait is for one kernel.
            self.world.device().make_steps_wait();
        }
        self.optimizer.set_lr(lr);
        match self.optimizer.step(&mut self.model, gradients) {
            Err(Error::NotFinite(_)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Also gives the generator's next state. It takes the step again for as long as scaled gradients overflow.
    fn gradients(&mut self, batch: &Batch) -> Result<(Losses, Gradients, Generator)> {
        loop {
            let (world, mut generator) = (self.world, self.generator.clone());
            let factor = self.loss_scale.as_ref().map_or(1.0, LossScale::factor);
            let (losses, gradients) = self.micro_batcher.gradients(&self.model, batch, factor, &mut generator)?;
            let gradients = match &mut self.loss_scale {
                // A loss that is not finite is no fault of the scale, and its step is skipped.
                Some(scale) if world.all_reduce(losses.total())?.item::<f32>()?.is_finite() => {
                    scale.unscale(gradients)?
                }
                _ => Some(gradients),
            };
            if let Some(gradients) = gradients {
                return Ok((losses, gradients, generator));
            }
        }
    }

    /// It makes no call that the other ranks must join, and draws none of the run's random numbers.
    pub fn diverged_loss(&self, first_and_last: [f32; 2]) -> Result<Option<f32>> {
        self.divergence.diverged_loss(&self.model, self.world.device(), first_and_last)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let loss_scale = self.loss_scale.as_ref().map(|scale| (scale.factor(), scale.clean_steps()));
        let (generator, parts) = (self.generator.state(), self.micro_batcher.parts());
        let position = serde_json::json!(Position { step: self.step, generator, loss_scale, parts });
        let weights = WithAverage(&self.model, self.average.as_ref());
        self.optimizer.save(&weights, path, &[(POSITION_KEY, &position.to_string())])
    }

    /// Lends the model that the run gives its user: that of the average, if it keeps one.
    pub fn with_result<T>(&mut self, work: impl FnOnce(&mut MaskRcnn) -> Result<T>) -> Result<T> {
        let swap = || self.average.as_ref().map_or(Ok(()), Average::swap);
        swap()?;
        let outcome = work(&mut self.model);
        swap().and(outcome)
    }

    fn stage(&mut self, wait: &mut Duration) -> Option<Result<Batch>> {
        let started = Instant::now();
        let samples = self.loader.next()?;
        *wait += started.elapsed();
        Some(samples.map(|samples| Batch::from_samples(samples, self.world.device())))
    }
}

/// The five losses' means over the ranks, and the mask RoIs of all, in one wait for the device.
fn read(losses: &Losses, world: &World) -> Result<(Vec<(&'static str, f32)>, usize)> {
    let mask_rois = Tensor::full([1], losses.mask_rois as f64, DType::F32, world.device());
    let own = losses.named().map(|(_, loss)| loss.clone().detach().reshape([1])).chain([mask_rois]);
    let sums = world.all_reduce(Tensor::cat(own, 0))?.to_vec::<f32>()?;
    let means = losses.named().zip(&sums).map(|((name, _), sum)| (name, sum / world.size() as f32));
    Ok((means.collect(), sums[sums.len() - 1] as usize))
}

/// For rank 0's log: the images of the first rank whose own loss is not finite.
fn at_fault(own: Vec<String>, losses: &Losses, world: &World) -> Result<Vec<String>> {
    let is_finite = losses.total().item::<f32>()?.is_finite();
    match world.agree(if is_finite { Ok(()) } else { Err(Error::invalid(own.join("\n"))) }) {
        Ok(()) | Err(Error::Invalid(_)) => Ok(own),
        Err(Error::RankFailed { cause, .. }) => Ok(cause.lines().map(String::from).collect()),
        Err(other) => Err(other),
    }
}

impl Position {
    fn read(state: &Weights, path: &Path) -> Result<Self> {
        let text = state.metadata(POSITION_KEY).ok_or_else(|| Error::file(path, "it is no saved state of a run"))?;
        let damaged = |cause: &dyn Display| Error::file(path, format!("its {POSITION_KEY} is damaged: {cause}"));
        let position: Self = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        let has_sound_scale = position.loss_scale.is_none_or(|(factor, _)| factor.is_normal() && factor > 0.0);
        has_sound_scale.then_some(position).ok_or_else(|| damaged(&"the loss scale is not positive"))
    }
}
