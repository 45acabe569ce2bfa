//! The flags that trade time for memory.

use std::{num::NonZero, str::FromStr};

use clap::Args;
use ebbtide::{Error, Result, prelude::*};
use serde::{Deserialize, Serialize};

#[derive(Args, Clone, Copy, Default, Serialize, Deserialize)]
pub struct MemoryArgs {
    /// A hard cap on reserved memory, such as 5GiB. Activations are dropped and recomputed to stay within it
    #[arg(long, value_name = "SIZE|off")]
    #[serde(skip_serializing_if = "Option::is_none")]
    budget: Option<Budget>,
    /// The most of the host's memory for tensors that do not fit even so. By default it leaves the machine an eighth
    #[arg(long, value_name = "SIZE|off")]
    #[serde(skip_serializing_if = "Option::is_none", default)]
    host_limit: Option<Budget>,
    /// Run the batch this many images at a time. `auto` takes the fastest split that fits, and is train's default
    #[arg(long, value_name = "N|auto|off")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub micro_batch: Option<MicroBatch>,
}

/// `off` is no cap on the card, or none of the host. Here and below, it takes back what a resumed run was given before.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Budget {
    Off,
    #[serde(untagged)]
    Bytes(usize),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MicroBatch {
    Off,
    Auto,
    #[serde(untagged)]
    Images(NonZero<usize>),
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "off" { Ok(Self::Off) } else { text.parse().map(|Bytes(bytes)| Self::Bytes(bytes)) }
    }
}

impl FromStr for MicroBatch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(images) => Ok(Self::Images(images)),
            _ if text == "auto" => Ok(Self::Auto),
            _ if text == "off" => Ok(Self::Off),
            _ => Err("not `auto`, `off` or a number of images from 1 up"),
        }
    }
}

impl MemoryArgs {
    /// The flags that were given, over those of an earlier start.
    pub fn over(self, earlier: Self) -> Self {
        Self {
            budget: self.budget.or(earlier.budget),
            host_limit: self.host_limit.or(earlier.host_limit),
            micro_batch: self.micro_batch.or(earlier.micro_batch),
        }
    }

    /// With `--micro-batch auto`, unless that flag was given.
    pub fn or_automatic(self) -> Self {
        self.over(Self { micro_batch: Some(MicroBatch::Auto), ..Self::default() })
    }

    pub fn budget(&self) -> Option<Bytes> {
        if let Some(Budget::Bytes(bytes)) = self.budget { Some(Bytes(bytes)) } else { None }
    }

    /// What these flags can still do for a step that does not fit.
    pub fn remedies(&self) -> Vec<&'static str> {
        let can_split = match self.micro_batch {
            None | Some(MicroBatch::Off) => true,
            Some(MicroBatch::Images(images)) => images.get() > 1,
            Some(MicroBatch::Auto) => false,
        };
        let larger = self.budget().map(|_| "a larger --budget");
        can_split
            .then_some("--micro-batch auto")
            .into_iter()
            .chain(larger)
            .chain(self.host_limit.map(|_| "a larger --host-limit"))
            .collect()
    }

    /// Sets the limits, and gives the images to run at a time. `choose` says how many fit a budget.
    pub fn apply(&self, device: &Device, batch: usize, choose: impl FnOnce(Bytes) -> Result<usize>) -> Result<usize> {
        match self.host_limit {
            Some(Budget::Bytes(bytes)) => device.set_host_limit(Bytes(bytes))?,
            Some(Budget::Off) => device.set_host_limit(Bytes(0))?,
            None => {}
        }
        self.budget().map_or(Ok(()), |budget| device.set_budget(budget))?;
        match self.micro_batch {
            None | Some(MicroBatch::Off) => Ok(batch),
            Some(MicroBatch::Images(images)) => Ok(images.get().min(batch)),
            Some(MicroBatch::Auto) if self.budget().is_none() && device.kind() == DeviceKind::Dry => {
                Err(Error::invalid("--micro-batch auto needs --budget on the dry device, which has no size of its own"))
            }
            Some(MicroBatch::Auto) => choose(device.memory_limit()),
        }
    }
}

/// An out-of-memory error ends with a line of advice for programmers, and this puts flags in its place. It goes by the
/// text, which is all that arrives of another rank's error.
pub fn advise(error: Error, remedies: &[&str]) -> Error {
    let text = error.to_string();
    match (text.rsplit_once("\nTry ").filter(|_| text.contains("out of memory on ")), remedies) {
        (Some((facts, _)), [first @ .., last]) => {
            Error::invalid(format!("{facts}\nTry {}, or {last}.", first.join(", ")))
        }
        _ => error,
    }
}

/// For a model that does not fit while it detects.
pub fn advise_on_detecting(error: Error) -> Error {
    advise(error, &["a smaller --size or --tile", "a lower --max-detections", "another --device"])
}
