//! Values that several commands take.

use clap::{ValueEnum, builder::RangedU64ValueParser};
use ebbtide::{Result, prelude::*, vision::data::MAX_DETECTIONS};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// The GPU if there is one, or else the CPU
    Auto,
    /// The first NVIDIA card
    Cuda,
    /// The host's cores
    Cpu,
    /// No computation: predicts the GPU's memory
    Dry,
}

impl DeviceChoice {
    pub fn open(self) -> Result<Device> {
        match self {
            Self::Auto => Device::best(),
            Self::Cuda => Device::cuda(0),
            Self::Cpu => Device::cpu(),
            Self::Dry => Ok(Device::dry()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    Bf16,
    /// For cards without bf16. Training scales the loss
    F16,
}

impl Precision {
    /// The default for training and predicting: the fastest on this device.
    pub fn usual_on(device: &Device) -> Self {
        match device.preferred_dtype() {
            DType::BF16 => Self::Bf16,
            DType::F16 => Self::F16,
            _ => Self::F32,
        }
    }
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
            Precision::F16 => Self::F16,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerChoice {
    /// With a weight decay of 0.05
    Adamw,
    /// With a momentum of 0.9 and a weight decay of 0.0001
    Sgd,
}

impl OptimizerChoice {
    pub fn usual_lr(self, batch: usize) -> f32 {
        match self {
            Self::Adamw => 4e-4,
            // The paper's 0.02 for 16 images, scaled in line with the batch.
            Self::Sgd => 0.02 * batch as f32 / 16.0,
        }
    }

    pub fn build(self, lr: f32) -> Box<dyn Optimizer> {
        match self {
            Self::Adamw => Box::new(AdamW::new(lr).weight_decay(0.05)),
            Self::Sgd => Box::new(Sgd::new(lr).momentum(0.9).weight_decay(1e-4)),
        }
    }
}

pub fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

pub fn batch_size() -> RangedU64ValueParser<usize> {
    within(1, 1024)
}

pub fn image_size() -> RangedU64ValueParser<usize> {
    within(32, 8192)
}

pub fn detection_count() -> RangedU64ValueParser<usize> {
    within(1, MAX_DETECTIONS as u64)
}

pub fn step_count() -> RangedU64ValueParser<usize> {
    within(1, 100_000_000)
}

pub fn positive(text: &str) -> Result<f32, &'static str> {
    text.trim().parse().ok().filter(|number: &f32| number.is_finite() && *number > 0.0).ok_or("not a positive number")
}

/// `off` is 0.
pub fn fraction(text: &str) -> Result<f32, &'static str> {
    let number = if text == "off" { Some(0.0) } else { text.trim().parse().ok() };
    number.filter(|number| (0.0..=1.0).contains(number)).ok_or("not `off` or a number from 0 to 1")
}
