//! `ebbtide train`.

mod augmentation;
mod average;
mod defaults;
mod flags;
mod micro_batcher;
mod orientation;
mod patience;
mod ranks;
mod recipe;
mod report;
mod set;
mod sets;
mod settings;
mod signals;
mod soundness;
mod tiles;
mod trainer;
mod training_loop;
mod validator;

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ebbtide::{Error, Result, parallel::World};
use flags::RecipeFlags;
use micro_batcher::MicroBatcher;
use ranks::RankArgs;
use sets::{Sets, Sources, Split, Validation};
pub use settings::Settings;
use signals::StopRequest;
use trainer::Trainer;
use training_loop::TrainingLoop;
use validator::Validator;

use crate::{
    choices::{DeviceChoice, Precision, step_count},
    data::DataArgs,
    figures::print_json,
    memory::{self, MemoryArgs},
    output::{note, tell},
    run_folder::RunFolder,
};

/// Trains Mask R-CNN on labelled photos, and scores it
///
/// By default the recipe is AdamW with a weight decay of 0.05, a warm-up over the first tenth of the steps times a
/// cosine, augmentation, an average of the weights and early stopping. Large photos of small objects are trained on in
/// crops. It writes RUN/model.safetensors, with the best model, a log, curves and sample predictions beside it. Ctrl-C
/// saves first, and --resume goes on from there.
///
/// For several GPUs, start it with torchrun --no-python, mpirun or srun. Each batch is then shared among them.
#[derive(Args)]
pub struct Train {
    #[command(flatten)]
    data: DataArgs,
    /// The folder for the results
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    /// Go on with the run in RUN from its last save, with its own settings
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    #[arg(overrides_with = "resume")]
    resume: Option<Resume>,
    /// Resume though labels have been edited since, and go on with the new ones
    #[arg(long, requires = "resume")]
    allow_edited_labels: bool,
    /// Save and stop at this step, to go on later with --resume
    #[arg(long, value_name = "STEP", value_parser = step_count())]
    stop_at: Option<usize>,
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// End with the result as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    recipe: RecipeFlags,
    #[command(flatten, next_help_heading = "Memory")]
    memory: MemoryArgs,
    #[command(flatten)]
    ranks: RankArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Resume {
    /// It is an error if RUN holds no run. A bare --resume means this
    Always,
    /// Start the run if RUN holds none, so that a job that is restarted can keep its command line
    Auto,
}

impl Train {
    pub fn run(&self) -> Result<()> {
        let world = self.ranks.join(self.device)?;
        // No rank may end before rank 0 has saved, since a launcher then kills the rest. One that fails alone tells the
        // others in whichever call they make next, so it waits once more, for them to get here.
        let stopped = world.agree(self.train(&world)).inspect_err(|_| drop(world.barrier()))?;
        drop(world);
        stopped.inspect(StopRequest::end_process_if_asked);
        Ok(())
    }

    /// For a run that is not finished, it gives what may have stopped it.
    fn train(&self, world: &World) -> Result<Option<StopRequest>> {
        // All ranks see the same, since rank 0 writes no file before the barrier below.
        let resumes = match self.resume {
            Some(Resume::Always) => true,
            Some(Resume::Auto) => RunFolder::has_begun(&self.out),
            None => false,
        };
        // A folder that is already there is judged before the data, whose check can be long.
        let existing = (resumes || self.out.exists()).then(|| self.open_folder(world, resumes)).transpose()?;
        let earlier: Option<Settings> =
            existing.as_ref().filter(|_| resumes).map(RunFolder::read_settings).transpose()?;
        world.barrier()?;
        let data =
            earlier.as_ref().map_or_else(|| Ok(self.data.clone()), |earlier| earlier.resumed_data(&self.data))?;
        let sets = self.open_sets(&data, earlier.as_ref().zip(existing.as_ref()))?;
        let recipe = self.recipe.over(earlier.as_ref().map(|earlier| &earlier.recipe), &sets)?;
        let memory = earlier.as_ref().map_or(self.memory, |earlier| self.memory.over(earlier.memory));
        let settings = Settings::new(recipe, memory, &data, &sets);
        let recipe = &settings.recipe;
        recipe.check().map_err(Error::invalid)?;
        if recipe.batch < world.size() {
            let (batch, ranks) = (recipe.batch, world.size());
            return Err(Error::invalid(format!(
                "--batch {batch} is that of all ranks together, and there are {ranks}"
            )));
        }
        if let Some(earlier) = &earlier {
            settings.check_continues(earlier)?;
        }
        let folder = existing.map_or_else(|| self.open_folder(world, resumes), Ok)?;

        let mut remedies = memory.or_automatic().remedies();
        remedies.extend((recipe.precision_on(world.device()) == Precision::F32).then_some("--dtype bf16"));
        let smaller =
            if recipe.tile.is_some() { "a new run with a smaller --tile" } else { "a new run with a smaller --size" };
        remedies.extend([smaller, "one with a smaller --backbone"]);
        remedies.extend((recipe.ema > 0.0).then_some("one with --ema off"));
        self.go_on(world, &settings, &data, &sets, &folder).map_err(|error| memory::advise(error, &remedies))
    }

    fn open_sets(&self, data: &DataArgs, earlier: Option<(&Settings, &RunFolder)>) -> Result<Sets> {
        let mut sources = Sources::open(data, earlier.map(|(settings, _)| settings.contrast))?;
        let Some((settings, folder)) = earlier else { return sources.divide(self.recipe.seed()) };
        settings.check_classes(sources.classes())?;
        let split: Option<Split> = folder.read_split()?;
        let had_validation = split
            .as_ref()
            .map_or(sources.train_photos() == settings.train_photos, |split| split.validation == Validation::Given);
        // The first release did not know a folder such as `my_val`, and held photos out beside it.
        if data.literal_labels && !had_validation {
            sources = sources.without_validation();
        }
        let Some(split) = split else {
            note!("warning: this run has no list of its photos, so their order and their labels are taken on trust");
            return sources.divide(settings.recipe.seed);
        };
        sources.restore(&split, self.allow_edited_labels)
    }

    /// From the folder's last save, or from step 0.
    fn go_on(
        &self,
        world: &World,
        settings: &Settings,
        data: &DataArgs,
        sets: &Sets,
        folder: &RunFolder,
    ) -> Result<Option<StopRequest>> {
        let Settings { recipe, classes, train_photos, .. } = settings;
        let ranks = if world.size() > 1 { format!(", as {} ranks", world.size()) } else { String::new() };
        note!("training on {}{ranks}: {train_photos} photos, {} classes", world.device().name(), classes.len());

        let micro_batcher = MicroBatcher::new(settings.memory.or_automatic(), recipe, world)?;
        let mut trainer = ranks::rank_0_first(world, || Trainer::new(recipe, sets, folder, micro_batcher, world))?;
        let stop = StopRequest::listen()?;
        ranks::align(world, &trainer, recipe, &sets.train)?;
        if world.rank() > 0 {
            ranks::follow(world, &mut trainer, &stop)?;
            return Ok((trainer.step < recipe.steps).then_some(stop));
        }
        folder.write_settings(settings)?;
        folder.write_split(&sets.split())?;
        let validator = Validator::new(sets, data, recipe, folder, &stop)?;
        let mut training = TrainingLoop::new(trainer, recipe, validator, folder, &stop)?;
        training.run(self.stop_at)?;

        let report = training.report();
        if self.json {
            print_json(&report);
        } else {
            report.print(folder);
        }
        if !report.finished {
            tell!("stopped and saved at step {} of {}: add --resume to go on", report.step, recipe.steps);
        }
        drop(training);
        Ok((!report.finished).then_some(stop))
    }

    fn open_folder(&self, world: &World, resumes: bool) -> Result<RunFolder> {
        match (world.rank(), resumes) {
            (0, true) => RunFolder::reopen(&self.out),
            (0, false) => RunFolder::create(&self.out),
            _ => Ok(RunFolder::to_read(&self.out)),
        }
    }
}

fn cannot_resume(cause: String) -> Error {
    Error::invalid(format!("cannot resume: {cause}. To go on from its model in a new run, use --weights"))
}
