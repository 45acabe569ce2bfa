//! The flags that trade time for memory.

use std::str::FromStr;

use clap::Args;
use ebbtide::{Error, Result, prelude::*};
use serde::Serialize;

#[derive(Args, Clone, Copy, Serialize)]
pub struct MemoryArgs {
    /// A hard cap on reserved memory, such as 5GiB. Activations are dropped and recomputed to stay within it
    #[arg(long, value_name = "SIZE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Bytes>,
    /// Run the batch this many images at a time. `auto` splits it only if the whole cannot fit the budget
    #[arg(long, value_name = "N|auto")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub micro_batch: Option<MicroBatch>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MicroBatch {
    Auto,
    #[serde(untagged)]
    Images(usize),
}

impl FromStr for MicroBatch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(images @ 1..) => Ok(Self::Images(images)),
            _ if text == "auto" => Ok(Self::Auto),
            _ => Err("not `auto` or a number of images from 1 up"),
        }
    }
}

impl MemoryArgs {
    /// Sets the budget, and gives the images to run at a time. `choose` says how many fit a budget.
    pub fn apply(&self, device: &Device, batch: usize, choose: impl FnOnce(Bytes) -> Result<usize>) -> Result<usize> {
        self.budget.map_or(Ok(()), |budget| device.set_budget(budget))?;
        match self.micro_batch {
            None => Ok(batch),
            Some(MicroBatch::Images(images)) => Ok(images.min(batch)),
            Some(MicroBatch::Auto) if self.budget.is_none() && device.kind() == DeviceKind::Dry => {
                Err(Error::invalid("--micro-batch auto needs --budget on the dry device, which has no size of its own"))
            }
            Some(MicroBatch::Auto) => choose(device.memory_limit()),
        }
    }
}
