use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use super::{
    Ceilings, Phase,
    recording::{Event, STALL},
};
use crate::{Bytes, Device, DeviceKind, Error, Result};

const ROWS_SHOWN: usize = 24;

/// Where a device's time went, from [`Device::profile`]. It prints as two tables.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// From the start to the end, on the host's clock. Timing each kernel adds a little to it.
    pub wall_ms: f64,
    /// Within kernels. The rest is the device waiting for the host, or moving blocks.
    pub busy_ms: f64,
    /// The device's time in waiting for copies to and from the host, and for updates there.
    pub copy_wait_ms: f64,
    /// Kernel calls and uploads. A call into cuDNN or cuBLASLt counts once.
    pub launches: usize,
    /// Reads and syncs: each waits until the device is idle.
    pub host_waits: usize,
    /// The host's time in those.
    pub host_wait_ms: f64,
    /// Copied by the allocator in sliding blocks together.
    pub moved: Bytes,
    /// By kernel, the slowest first.
    pub by_op: Vec<ProfileRow>,
    /// By [`scope`](crate::scope) or source line, the slowest first.
    pub by_module: Vec<ProfileRow>,
    /// What the tables compare with, if it was given.
    pub ceilings: Option<Ceilings>,
}

/// The kernels of one name in one phase.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ProfileRow {
    /// The kernel, module or source line.
    pub name: String,
    /// The part of the step.
    pub phase: Phase,
    /// How many ran.
    pub launches: usize,
    /// Their time on the device.
    pub ms: f64,
    /// The size of their operands: what they would read and write if they touched each once.
    pub bytes: Bytes,
    /// The multiplications and additions of convolutions and matrix products.
    pub operations: u64,
}

impl Device {
    /// Runs `work`, and times each kernel on the device's own clock. Calls from other threads count too.
    pub fn profile<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<(R, Profile)> {
        if self.kind() == DeviceKind::Dry {
            return Err(Error::invalid("the dry device runs nothing, so it has no profile"));
        }
        let moved_before = self.memory_stats().moved;
        let (result, mut recording) = self.record(work)?;
        let copy_wait_ms = recording.stalled_ms();
        recording.events.retain(|event| event.op != STALL);
        let by_op = rows(&recording.events, |event| event.op.into());
        let profile = Profile {
            wall_ms: recording.wall.as_secs_f64() * 1e3,
            busy_ms: by_op.iter().map(|row| row.ms).sum(),
            copy_wait_ms,
            launches: recording.events.len(),
            host_waits: recording.waits,
            host_wait_ms: recording.waited.as_secs_f64() * 1e3,
            moved: Bytes(self.memory_stats().moved.0 - moved_before.0),
            by_op,
            by_module: rows(&recording.events, |event| event.place.name()),
            ceilings: None,
        };
        Ok((result, profile))
    }
}

fn rows(events: &[Event], name: impl Fn(&Event) -> String) -> Vec<ProfileRow> {
    let mut rows = BTreeMap::<_, ProfileRow>::new();
    for event in events {
        let row = rows.entry((name(event), event.place.phase)).or_default();
        row.launches += 1;
        row.ms += (event.end - event.start).as_secs_f64() * 1e3;
        row.bytes.0 += event.work.bytes;
        row.operations += event.work.operations;
    }
    let mut rows: Vec<_> = rows.into_iter().map(|((name, phase), row)| ProfileRow { name, phase, ..row }).collect();
    rows.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    rows
}

impl Profile {
    /// Adds the share of each ceiling to the tables. They come from [`Device::measure_ceilings`].
    pub fn against(self, ceilings: Ceilings) -> Self {
        Self { ceilings: Some(ceilings), ..self }
    }

    fn table(&self, f: &mut fmt::Formatter<'_>, title: &str, rows: &[ProfileRow]) -> fmt::Result {
        write!(f, "\n\n{:>8}{:>7}{:>14}{:>14}  {:<10} {title}", "ms", "calls", "GB/s", "TFLOP/s", "phase")?;
        let (shown, rest) = rows.split_at(rows.len().min(ROWS_SHOWN));
        for ProfileRow { name, phase, launches, ms, bytes, operations } in shown {
            let rate = |amount: f64, unit: f64, ceiling: Option<f64>| {
                let per_second = amount / (ms / 1e3);
                let share = ceiling.map(|ceiling| format!(" {:>4.0}%", 100.0 * per_second / ceiling));
                if amount == 0.0 {
                    String::new()
                } else {
                    format!("{:.1}{}", per_second / unit, share.unwrap_or_default())
                }
            };
            let bytes = rate(bytes.0 as f64, 1e9, self.ceilings.map(|most| most.bytes_per_second));
            let operations = rate(*operations as f64, 1e12, self.ceilings.map(|most| most.operations_per_second));
            let phase = format!("{phase:?}").to_lowercase();
            write!(f, "\n{ms:>8.2}{launches:>7}{bytes:>14}{operations:>14}  {phase:<10} {name}")?;
        }
        if !rest.is_empty() {
            let (ms, launches) = rest.iter().fold((0.0, 0), |(ms, count), row| (ms + row.ms, count + row.launches));
            write!(f, "\n{ms:>8.2}{launches:>7}{:>41}{} more", "", rest.len())?;
        }
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { wall_ms, busy_ms, launches, host_waits, host_wait_ms, moved, .. } = self;
        writeln!(
            f,
            "{wall_ms:.1} ms in all, {busy_ms:.1} ms of it in {launches} launches; {moved} moved to close gaps"
        )?;
        write!(f, "the host waited {host_waits} times, for {host_wait_ms:.1} ms")?;
        if self.copy_wait_ms > 0.0 {
            write!(f, ", and the device {:.1} ms for copies", self.copy_wait_ms)?;
        }
        if let Some(Ceilings { bytes_per_second, operations_per_second }) = self.ceilings {
            write!(
                f,
                "\nceilings: {:.0} GB/s and {:.1} TFLOP/s",
                bytes_per_second / 1e9,
                operations_per_second / 1e12
            )?;
        }
        self.table(f, "op", &self.by_op)?;
        self.table(f, "module", &self.by_module)
    }
}
