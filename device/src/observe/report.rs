use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use super::Ledger;
use crate::{Bytes, Device, MemoryStats};

const HOLDERS_SHOWN: usize = 8;

/// What allocated memory is for. Each byte is in exactly one category.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Category {
    /// Parameters, and state such as running means.
    Weights,
    /// Momentum and the like.
    OptimizerState,
    /// Made by backward: the gradients of weights, and those of activations on their way.
    Gradients,
    /// Kept by the tape for a backward rule.
    SavedActivations,
    /// Kept only so that other values can be made again, such as a checkpoint's inputs.
    KeptInputs,
    /// Held by the program alone: the batch, and activations in passing.
    OtherTensors,
    /// A running kernel's scratch.
    Workspace,
}

impl Category {
    pub(super) const ALL: [Self; 7] = [
        Self::Weights,
        Self::OptimizerState,
        Self::Gradients,
        Self::SavedActivations,
        Self::KeptInputs,
        Self::OtherTensors,
        Self::Workspace,
    ];
}

impl fmt::Display for Category {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weights => "weights",
            Self::OptimizerState => "optimiser state",
            Self::Gradients => "gradients",
            Self::SavedActivations => "saved activations",
            Self::KeptInputs => "kept to recompute",
            Self::OtherTensors => "other tensors",
            Self::Workspace => "workspace",
        })
    }
}

/// The memory of one category that one module or source line made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// The [`scope`](crate::scope), or else the file and line. Weights and optimiser state go by `all`.
    pub name: String,
    /// What it is for.
    pub category: Category,
    /// How much.
    pub bytes: Bytes,
    /// In how many buffers.
    pub tensors: usize,
}

/// Every byte of a device at one moment. The categories add up to `stats.on_device()`, and with the cache to
/// `stats.reserved`. It prints as a table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The allocator's counters.
    pub stats: MemoryStats,
    /// The allocated bytes, by what they are for.
    pub categories: BTreeMap<Category, Bytes>,
    /// The same bytes by module or source line too, the largest first.
    pub holders: Vec<Holder>,
    /// The bytes that lie in the host's memory alone, by what they are for. They add up to `stats.on_host`.
    pub on_host: BTreeMap<Category, Bytes>,
    /// Reserved and free.
    pub cache: Bytes,
    /// See [`Device::memory_outside_allocator`](crate::Device::memory_outside_allocator).
    pub outside_allocator: Option<Bytes>,
    /// The reserved bytes, and all else on the card, other processes included. `None` off a card.
    pub in_use_on_card: Option<Bytes>,
}

impl MemoryReport {
    pub(crate) fn new(stats: MemoryStats, ledger: &Ledger, device: &Device) -> Self {
        let cache = Bytes(stats.reserved.0 - stats.on_device().0);
        let outside_allocator = device.memory_outside_allocator();
        // The counters may be those of an earlier peak.
        let beside =
            device.0.backend.used_on_card().map(|used| used.saturating_sub(device.0.arena.lock().stats().reserved.0));
        let in_use_on_card = beside.map(|beside| Bytes(stats.reserved.0 + beside));
        let (categories, holders, on_host) = (ledger.totals(), ledger.holders(), ledger.totals_on_host());
        Self { stats, categories, holders, on_host, cache, outside_allocator, in_use_on_card }
    }

    /// What would help most, going by the largest category.
    pub(crate) fn advice(&self) -> &'static str {
        let sum = |wanted: &[Category]| {
            let all = self.categories.iter().chain(&self.on_host);
            all.filter(|(category, _)| wanted.contains(category)).map(|(_, bytes)| bytes.0).sum::<usize>()
        };
        let lasting = sum(&[Category::Weights, Category::OptimizerState]);
        let tape = sum(&[Category::SavedActivations, Category::KeptInputs]);
        let passing = sum(&[Category::OtherTensors, Category::Gradients]);
        if lasting > tape.max(passing) {
            "a larger budget, a smaller model, freezing layers, or an optimiser with less state"
        } else if tape > passing {
            "no_grad where no gradient is needed, detaching tensors that are kept, bf16, or a smaller batch"
        } else {
            "bf16, micro-batches or a smaller batch, and dropping tensors that are no longer needed"
        }
    }
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (category, bytes) in &self.categories {
            writeln!(f, "  {category:<22}{bytes:>12}")?;
        }
        writeln!(f, "{:<24}{:>12}", "allocated", self.stats.on_device())?;
        writeln!(f, "  {:<22}{:>12}", "cache", self.cache)?;
        write!(f, "{:<24}{:>12}", "reserved", self.stats.reserved)?;
        if let Some(outside) = self.outside_allocator {
            write!(f, "\n  {:<22}{outside:>12}", "outside the allocator")?;
        }
        if let Some(in_use) = self.in_use_on_card {
            write!(f, "\n{:<24}{in_use:>12}", "in use on the card")?;
        }
        for (category, bytes) in &self.on_host {
            write!(f, "\n  {category:<22}{bytes:>12}  on the host")?;
        }
        if self.stats.reserved_on_host.0 > 0 {
            write!(f, "\n{:<24}{:>12}", "reserved on the host", self.stats.reserved_on_host)?;
        }
        if !self.holders.is_empty() {
            write!(f, "\nlargest holders:")?;
        }
        for Holder { name, category, bytes, tensors } in self.holders.iter().take(HOLDERS_SHOWN) {
            write!(f, "\n  {category:<22}{bytes:>12}{tensors:>6}×  {name}")?;
        }
        Ok(())
    }
}
