//! The fixtures, and the two checks that every model goes through.

use std::collections::BTreeMap;

use ebbtide::{Error, Result, nn::Weights, prelude::*};
use ebbtide_testing::{assert_values_close, tolerance};

const MIB: usize = 1 << 20;

pub trait Model: Module {
    fn loss(&self, batch: &Batch) -> Result<Tensor>;
}

/// A fixture's inputs and targets, each with the samples on its first axis.
pub struct Batch(BTreeMap<String, Tensor>);

impl Batch {
    pub fn floats(&self, name: &str) -> Tensor {
        self.0[name].clone()
    }

    pub fn integers(&self, name: &str) -> Tensor {
        self.floats(name).cast(DType::I32)
    }
}

/// The models name attention's projections in three ways, and share one layer here.
fn open(fixture: &str) -> Weights {
    let names = [("q", "q_proj"), ("k", "k_proj"), ("v", "v_proj"), ("o", "out_proj"), ("o_proj", "out_proj")];
    let path = format!("{}/tests/models/fixtures/{fixture}.safetensors", env!("CARGO_MANIFEST_DIR"));
    Weights::open(path).unwrap().rename(|name| {
        names.iter().fold(name.to_owned(), |name, (old, new)| name.replace(&format!(".{old}."), &format!(".{new}.")))
    })
}

/// Loads the weights, and gives so many copies of the samples as one batch.
fn load(fixture: &str, model: &impl Model, copies: usize, device: &Device) -> Batch {
    let is_weight = |name: &str| name != "loss" && !name.starts_with("batch.") && !name.starts_with("gradient.");
    open(fixture).filter(is_weight).load_into(model).unwrap();
    let file = open(fixture);
    let entries = file.names().filter_map(|name| {
        let key = name.strip_prefix("batch.")?;
        let samples = Tensor::from_slice(&file.floats(name).unwrap(), file.shape(name).unwrap(), device);
        Some((key.to_owned(), Tensor::cat(vec![samples; copies], 0)))
    });
    Batch(entries.collect())
}

/// The loss and every gradient, under their names in a fixture.
fn step(model: &impl Model, batch: &Batch) -> Result<BTreeMap<String, Vec<f32>>> {
    let loss = model.loss(batch)?;
    let gradients = loss.clone().backward()?;
    let mut results = BTreeMap::from([("loss".to_owned(), loss.to_vec()?)]);
    for (name, param) in model.parameters() {
        if let Some(gradient) = gradients.get(&param) {
            results.insert(format!("gradient.{name}"), gradient.to_vec()?);
        }
    }
    Ok(results)
}

fn largest(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap()
}

/// The loss and each gradient are within 1e-4 of their own largest value. A gradient that is zero in theory, such as
/// that of a bias on the keys, has only rounding errors. It must stay under 1e-6 of the model's largest.
pub fn assert_matches_pytorch(fixture: &str, model: &impl Model, device: &Device) {
    let results = step(model, &load(fixture, model, 1, device)).unwrap();
    let file = open(fixture).filter(|name| name == "loss" || name.starts_with("gradient."));
    let expected = BTreeMap::from_iter(file.names().map(|name| (name.to_owned(), file.floats(name).unwrap())));
    assert_eq!(Vec::from_iter(results.keys()), Vec::from_iter(expected.keys()));

    let gradients = expected.iter().filter(|(name, _)| *name != "loss");
    let largest_gradient = largest(gradients.flat_map(|(_, values)| values).copied());
    for ((name, actual), expected) in results.iter().zip(expected.values()) {
        assert_eq!(actual.len(), expected.len(), "{name}");
        let size = largest(expected.iter().copied());
        let allowed = if size == 0.0 { 1e-6 * largest_gradient } else { 1e-4 * size };
        let difference = largest(actual.iter().zip(expected).map(|(a, e)| a - e));
        assert!(difference <= allowed, "{name} is off by {difference:e}, and {allowed:e} is allowed");
    }
}

/// Runs `work` in `room` bytes more than are allocated now. `None` if it runs out of memory.
fn within_room<R>(room: usize, device: &Device, work: impl FnOnce() -> Result<R>) -> Option<R> {
    // A budget counts in chunks, so a tensor fills the rest of the last one.
    let needed = device.memory_stats().allocated.0 + room;
    let budget = needed.next_multiple_of(if needed <= 64 * MIB { 2 * MIB } else { 32 * MIB });
    device.set_budget(Bytes(budget)).unwrap();
    let _ballast = Tensor::zeros([budget - needed], DType::U8, device);
    device.reset_peak();
    let result = work();
    assert!(device.memory_stats().peak_reserved.0 <= budget);
    device.clear_budget();
    match result {
        Err(Error::OutOfMemory(_)) => None,
        other => Some(other.unwrap()),
    }
}

fn saved_by_forward(model: &impl Model, batch: &Batch, device: &Device) -> usize {
    let before = device.memory_stats().allocated.0;
    let _loss = model.loss(batch).unwrap();
    device.memory_stats().allocated.0 - before
}

/// Takes the step in ever less room, until it no longer fits. The results are the same bit for bit on the CPU. A GPU's
/// libraries may add in any order.
pub fn assert_budgets_change_no_bit(fixture: &str, model: &impl Model, device: &Device) {
    // With a larger batch, the peak is activations, and not gradients or a card's workspaces.
    let mut batch = load(fixture, model, 8, device);
    if device.kind() != DeviceKind::Cpu {
        batch = load(fixture, model, 8 * (256 * MIB).div_ceil(saved_by_forward(model, &batch, device)), device);
    }
    let step = || Ok(Vec::from_iter(step(model, &batch)?.into_values().flatten()));
    device.sync().unwrap();
    let before = device.memory_stats().allocated.0;
    device.reset_peak();
    let expected = step().unwrap();
    let peak = device.memory_stats().peak_allocated.0 - before;
    assert!(expected.iter().all(|value| value.is_finite()));

    // Room is counted in what forward saves, since much of a card's peak is workspace.
    let saved = saved_by_forward(model, &batch, device);
    let mut evicting = 0;
    for room in (1..).map_while(|eighths| peak.checked_sub(eighths * saved / 8)) {
        let evicted = device.memory_stats().evicted.0;
        let Some(actual) = within_room(room, device, step) else { break };
        evicting += usize::from(device.memory_stats().evicted.0 > evicted);
        if device.kind() == DeviceKind::Cpu {
            assert!(actual.iter().map(|a| a.to_bits()).eq(expected.iter().map(|e| e.to_bits())), "in {room} bytes");
        } else {
            assert_values_close(&actual, &expected, tolerance(DType::F32));
        }
    }
    assert!(evicting >= 2, "only {evicting} budgets both fit and evicted");
}
