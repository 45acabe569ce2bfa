//! `ebbtide train`.

mod flags;
mod recipe;
mod report;
mod settings;
mod signals;
mod splitter;
mod trainer;
mod training_loop;

use std::path::PathBuf;

use clap::Args;
use ebbtide::{Error, Result};
use flags::RecipeFlags;
use report::Report;
use settings::Settings;
use signals::StopRequest;
use splitter::Splitter;
use trainer::Trainer;
use training_loop::TrainingLoop;

use crate::{
    choices::{DeviceChoice, step_count},
    data::DataArgs,
    figures::print_json,
    memory::MemoryArgs,
    run_folder::RunFolder,
};

/// Trains Mask R-CNN on labelled photos, and scores it
///
/// By default the recipe is AdamW with a weight decay of 0.05, a warm-up over the first tenth of the steps times a
/// cosine, and horizontal flips. It writes RUN/model.safetensors, with the best model, a log, curves and sample
/// predictions beside it. Ctrl-C saves first, and --resume goes on from there.
#[derive(Args)]
pub struct Train {
    #[command(flatten)]
    data: DataArgs,
    /// The folder for the results
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    /// Go on with the run in RUN from its last save, with its own settings
    #[arg(long)]
    resume: bool,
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
    #[command(flatten)]
    memory: MemoryArgs,
}

impl Train {
    pub fn run(&self) -> Result<()> {
        if self.device == DeviceChoice::Dry {
            return Err(Error::invalid("the dry device cannot train: `ebbtide bench --device dry` predicts memory"));
        }
        // A folder that is already there is judged before the data, whose check can be long.
        let existing = (self.resume || self.out.exists()).then(|| self.open_folder()).transpose()?;
        let earlier: Option<Settings> =
            existing.as_ref().filter(|_| self.resume).map(RunFolder::read_settings).transpose()?;
        let seed = earlier.as_ref().map_or(self.recipe.seed(), |earlier| earlier.recipe.seed);
        let (train, valid) = self.data.open_for_training(seed)?;
        let recipe = self.recipe.over(earlier.as_ref().map(|earlier| &earlier.recipe), train.len());
        let settings = Settings::new(recipe, &self.data.data, &*train, &*valid);
        let Settings { recipe, classes, .. } = &settings;
        recipe.check().map_err(Error::invalid)?;
        if let Some(earlier) = &earlier {
            settings.check_continues(earlier)?;
        }
        let (folder, device) = (existing.map_or_else(|| self.open_folder(), Ok)?, self.device.open()?);
        eprintln!("training on {}: {} photos, {} classes", device.name(), train.len(), classes.len());

        let trainer = Trainer::new(recipe, train, &folder, Splitter::new(self.memory, recipe, &device)?, &device)?;
        folder.write_settings(&settings)?;
        let stop = StopRequest::listen()?;
        let mut training = TrainingLoop::new(trainer, recipe, &*valid, &folder, &stop)?;
        training.run(self.stop_at)?;

        let report = Report::new(training.history(), training.step(), recipe.steps, training.micro_batch(), &device);
        if self.json {
            print_json(&report);
        } else {
            report.print(&folder);
        }
        if !report.finished {
            eprintln!("stopped and saved at step {} of {}: add --resume to go on", training.step(), recipe.steps);
            stop.end_process_if_asked();
        }
        Ok(())
    }

    fn open_folder(&self) -> Result<RunFolder> {
        if self.resume { RunFolder::reopen(&self.out) } else { RunFolder::create(&self.out) }
    }
}
