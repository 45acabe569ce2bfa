//! Predicting a step's GPU memory, with no GPU.
//!
//! Each function takes the step as a closure, and runs it on new [dry devices](Device::dry). The closure builds the
//! model, the optimiser and a batch on the device that it is given, and trains for two steps, so that the optimiser's
//! state exists during one of them. It must read no values.
//!
//! They assume that none of the host's memory can be used, unless the closure sets a
//! [host limit](Device::set_host_limit). [`offloading`] predicts a step that does use it.
//!
//! ```
//! use ebbtide::{plan, prelude::*};
//!
//! let step = |device: &Device, batch: usize| {
//!     let mut model = Conv2d::new(3, 64, 3, &mut Init::new(device, 0));
//!     let mut optimizer = Sgd::new(0.1).momentum(0.9);
//!     for _ in 0..2 {
//!         let images = Tensor::zeros([batch, 3, 224, 224], DType::F32, device);
//!         let gradients = model.forward(images).relu().mean_all().backward()?;
//!         optimizer.step(&mut model, gradients)?;
//!     }
//!     Ok(())
//! };
//! assert!(plan::peak(|device| step(device, 32))? < "1GiB".parse()?);
//! assert!(plan::largest_batch(plan::usable("8GiB".parse()?), plan::Recompute::Never, 4096, step)? > 200);
//! # Ok::<(), ebbtide::Error>(())
//! ```

use std::iter;

use ebbtide_device::next_budget;

use crate::{Bytes, Device, Error, Result};

/// The CUDA context and the libraries' kernels, and the room that the allocator leaves the driver.
const OUTSIDE_ALLOCATOR: usize = 640 << 20;
/// This many budgets above the least must fit too, each at least 1/64 above the last.
const BUDGETS_CHECKED: usize = 32;
const STRIDE_DIVISOR: usize = 64;
/// As on an H100, where small kernels leave the card partly idle.
const MS_BETWEEN_KERNELS: f64 = 0.005;
const MS_TO_MOVE_A_GIB: f64 = 0.72;
/// The host's time for a kernel, which is what the smallest parts wait for.
const MS_TO_LAUNCH: f64 = 0.02;
/// Over PCIe 4, which most cards have.
const MS_TO_COPY_A_GIB: f64 = 43.0;
/// A split that takes this many times the best one's time ends the search.
const HOPELESS: f64 = 1.25;
/// An offloading step follows the one before, which must have done so too.
const STEPS_TO_SETTLE: usize = 4;

/// Whether a step counts as fitting when the tape has to evict and recompute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// Only the step's own checkpoints recompute, so it runs at full speed.
    Never,
    /// Slower is fine.
    AsNeeded,
}

/// The budget that a card of this size leaves for tensors, if nothing else runs on it.
pub fn usable(card: Bytes) -> Bytes {
    Bytes(card.0.saturating_sub(OUTSIDE_ALLOCATOR))
}

/// The step's peak reserved bytes, with no budget.
pub fn peak(step: impl Fn(&Device) -> Result<()>) -> Result<Bytes> {
    let device = Device::dry();
    step(&device).and(device.sync())?;
    Ok(device.memory_stats().peak_reserved)
}

/// Whether the step runs within a budget.
pub fn fits(budget: Bytes, recompute: Recompute, step: impl Fn(&Device) -> Result<()>) -> Result<bool> {
    let device = without_host(budget)?;
    match step(&device).and(device.sync()) {
        Ok(()) => Ok(recompute == Recompute::AsNeeded || has_had_room(&device)),
        Err(Error::OutOfMemory(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The smallest budget from which on the step fits by recomputing alone, with nothing on the host.
///
/// Equal steps evict alike, so a budget that holds the closure's two steps holds any number of them.
pub fn least_budget(step: impl Fn(&Device) -> Result<()>) -> Result<Bytes> {
    let peak = peak(&step)?;
    let budgets: Vec<_> =
        iter::successors(Some(Bytes(0)), |&budget| (budget < peak).then(|| next_budget(budget))).collect();
    let fails = |index: usize| fits(budgets[index], Recompute::AsNeeded, &step).map(|fits| !fits);
    let last = budgets.len() - 1;
    let mut least = last.min(last_where(last, fails)? + 1);

    // A step can fit by what it happened to keep. A replay from nothing needs at most what forward did, so twice the
    // budget is safe from that.
    let (mut index, mut checked) = (least, 0);
    while checked < BUDGETS_CHECKED && budgets[index].0 < 2 * budgets[least].0 {
        index += (index / STRIDE_DIVISOR).max(1);
        if index >= last {
            break;
        }
        checked += 1;
        if fails(index)? {
            while index + 1 < last && fails(index + 1)? {
                index += 1;
            }
            (least, checked) = (index + 1, 0);
        }
    }
    Ok(budgets[least])
}

/// The largest batch, up to `most`, that runs within a budget, or 0 if none does. The closure gets the batch's size.
pub fn largest_batch(
    budget: Bytes,
    recompute: Recompute,
    most: usize,
    step: impl Fn(&Device, usize) -> Result<()>,
) -> Result<usize> {
    last_where(most, |batch| fits(budget, recompute, |device| step(device, batch)))
}

/// How many of a batch's samples to run at a time within a budget. The closure gets that number.
///
/// It is the whole batch if that fits without recomputing. Otherwise it is the even split with the shortest estimated
/// time, which may still be the whole: fewer parts launch fewer kernels, and recompute more. If none fits, it is 1.
pub fn micro_batch(budget: Bytes, batch: usize, step: impl Fn(&Device, usize) -> Result<()>) -> Result<usize> {
    let evened = |size: usize| batch.div_ceil(batch.div_ceil(size));
    let mut best = (f64::INFINITY, 1);
    for size in iter::successors((batch > 1).then_some(batch), |&size| (size > 1).then(|| evened(size - 1))) {
        let device = without_host(budget)?;
        let points = match device.timeline(|| step(&device, size).and(device.sync())) {
            Ok(((), timeline)) => timeline.points,
            Err(Error::OutOfMemory(_)) => continue,
            Err(error) => return Err(error),
        };
        let (stats, kernels) = (device.memory_stats(), points.len() as f64);
        let in_kernels = points.last().map_or(0.0, |point| point.ms);
        let on_card = in_kernels + kernels * MS_BETWEEN_KERNELS + stats.moved.gib() * MS_TO_MOVE_A_GIB;
        let on_link = stats.sent_to_host.max(stats.fetched_from_host).gib() * MS_TO_COPY_A_GIB;
        let ms = on_card.max(kernels * MS_TO_LAUNCH).max(on_link);
        if ms < best.0 {
            best = (ms, size);
        }
        // Once nothing is recomputed, smaller parts can only be slower.
        if has_had_room(&device) || ms > HOPELESS * best.0 {
            break;
        }
    }
    Ok(best.1)
}

/// What a steady step takes of the host.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Offloading {
    /// The host's memory that it reserves.
    pub host: Bytes,
    /// The time in which the card waits for copies and for updates on the host, with PCIe 5 and 16 cores.
    pub copy_wait_ms: f64,
}

/// Predicts a step within a budget, with no limit on the host. The closure builds the model, and gives one step of it.
pub fn offloading<S: FnMut() -> Result<()>>(
    budget: Bytes,
    build: impl FnOnce(&Device) -> Result<S>,
) -> Result<Offloading> {
    let device = with_host(budget)?;
    let mut step = build(&device)?;
    (0..STEPS_TO_SETTLE).try_for_each(|_| step().and(device.sync()))?;
    let copy_wait_ms = device.timeline(step)?.1.copy_wait_ms;
    Ok(Offloading { host: device.memory_stats().reserved_on_host, copy_wait_ms })
}

fn has_had_room(device: &Device) -> bool {
    let stats = device.memory_stats();
    stats.evicted == Bytes(0) && stats.sent_to_host == Bytes(0)
}

/// A dry device that has the budget, and no limit on the host.
fn with_host(budget: Bytes) -> Result<Device> {
    let device = Device::dry();
    device.keep_quiet();
    device.set_budget(budget).map(|()| device)
}

fn without_host(budget: Bytes) -> Result<Device> {
    let device = with_host(budget)?;
    device.set_host_limit(Bytes(0)).map(|()| device)
}

/// The last of `1..=most` for which `holds`, or 0, given that it holds up to some point and not after.
/// It works up from small numbers, which are the quick ones to try.
fn last_where(most: usize, holds: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let (mut low, mut high) = (0, most);
    while low < high {
        let probe = (low + (high - low).div_ceil(2)).min(4 * low + 4);
        if holds(probe)? { low = probe } else { high = probe - 1 }
    }
    Ok(low)
}
