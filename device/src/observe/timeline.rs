use std::collections::BTreeMap;

use serde::Serialize;

use super::{Category, MemoryReport, Phase};
use crate::{Bytes, Device, DeviceKind, Result};

/// A device's memory over a piece of work, from [`Device::timeline`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timeline {
    /// The layout of its JSON: 1.
    pub format_version: u32,
    /// The device's name.
    pub device: String,
    /// True on the dry device, whose times are estimates from counted work.
    pub predicted: bool,
    /// One for each kernel call, and for each wait for a copy to or from the host.
    pub points: Vec<TimelinePoint>,
    /// The time in those waits.
    pub copy_wait_ms: f64,
    /// Every byte, when the most was allocated.
    pub at_peak: MemoryReport,
}

/// The memory while one kernel ran.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TimelinePoint {
    /// When it ended, in milliseconds from the start.
    pub ms: f64,
    /// The kernel.
    pub op: &'static str,
    /// Its module or source line.
    pub name: String,
    /// Its part of the step.
    pub phase: Phase,
    /// The allocated bytes.
    pub categories: BTreeMap<Category, Bytes>,
    /// With the cache.
    pub reserved: Bytes,
    /// The bytes that lie in the host's memory alone.
    pub on_host: Bytes,
}

impl Device {
    /// Runs `work`, and records the memory at each kernel call. Calls from other threads count too.
    pub fn timeline<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<(R, Timeline)> {
        let (result, recording) = self.record(work)?;
        let (at_peak, copy_wait_ms) = (recording.at_peak(self), recording.stalled_ms());
        let points = recording.events.into_iter().map(|event| TimelinePoint {
            ms: event.end.as_secs_f64() * 1e3,
            op: event.op,
            name: event.place.name(),
            phase: event.place.phase,
            categories: event.categories,
            reserved: event.reserved,
            on_host: event.on_host,
        });
        let predicted = self.kind() == DeviceKind::Dry;
        Ok((
            result,
            Timeline {
                format_version: 1,
                device: self.name(),
                predicted,
                points: points.collect(),
                copy_wait_ms,
                at_peak,
            },
        ))
    }
}

impl Timeline {
    /// All its fields as JSON, with sizes in bytes.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a timeline is plain data")
    }

    /// A chart of one or more timelines, side by side on the same scales, as SVG.
    pub fn chart(titled: &[(&str, &Timeline)]) -> String {
        super::chart::draw(titled)
    }
}
