//! Training on several ranks. Rank 0 runs the loop that logs, saves and scores, and the others only take its steps.

use std::time::Duration;

use clap::Args;
use ebbtide::{
    Error, Result,
    parallel::{World, WorldOptions},
    prelude::*,
};

use super::{recipe::Recipe, set::Set, signals::StopRequest, trainer::Trainer};
use crate::{
    choices::{DeviceChoice, within},
    output,
};

#[derive(Args)]
#[command(next_help_heading = "Several GPUs")]
pub struct RankArgs {
    /// Under torchrun, mpirun or srun: how long the ranks may take to meet, and how long one may be silent
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = within(1, 86_400))]
    rank_timeout: usize,
}

impl RankArgs {
    /// From here on, only rank 0 prints anything but errors.
    pub fn join(&self, device: DeviceChoice) -> Result<World> {
        let options = WorldOptions::default().timeout(Duration::from_secs(self.rank_timeout as u64));
        let world = World::join_with(match device {
            DeviceChoice::Auto => options,
            DeviceChoice::Cuda => options.device(DeviceKind::Cuda),
            DeviceChoice::Cpu => options.device(DeviceKind::Cpu),
            DeviceChoice::Dry => {
                return Err(Error::invalid(
                    "the dry device cannot train: `ebbtide bench --device dry` predicts memory",
                ));
            }
        })?;
        if world.rank() > 0 {
            output::mute();
        }
        Ok(world)
    }
}

/// Rank 0 goes first, so that it alone downloads what the model starts from.
pub fn rank_0_first<T>(world: &World, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if world.rank() == 0 {
        work().and_then(|made| world.barrier().map(|()| made))
    } else {
        world.barrier().and_then(|()| work())
    }
}

/// Gives all ranks rank 0's weights, and checks that they have read the same run.
pub fn align(world: &World, trainer: &Trainer<'_>, recipe: &Recipe, train: &Set) -> Result<()> {
    if world.size() == 1 {
        return Ok(());
    }
    let run =
        serde_json::json!([recipe, recipe.precision_on(world.device()), trainer.step, train.checksum()]).to_string();
    let own = crc32c::crc32c(run.as_bytes()) as i32;
    let first = Param::state(Tensor::from_slice(&[own], [1], world.device()));
    world.broadcast(&first)?;
    if first.tensor().item::<i32>()? != own {
        return Err(Error::invalid(
            "its flags, data or saved step are not rank 0's: all ranks need the same DATA, RUN and --dtype",
        ));
    }
    world.broadcast(&trainer.model)
}

/// The loop of every rank but the first.
pub fn follow(world: &World, trainer: &mut Trainer<'_>, stop: &StopRequest) -> Result<()> {
    while !world.any(stop.is_asked())? {
        trainer.advance()?;
    }
    Ok(())
}
