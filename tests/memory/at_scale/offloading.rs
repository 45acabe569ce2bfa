//! Models whose state is several times the budget.

use ebbtide::{Error, Result, Timeline, plan, prelude::*};

use crate::standard_step::{GIB, MIB};

const WIDTH: usize = 4096;
/// Of 64 MiB each in `f32`.
const LAYERS: usize = 32;

fn layers(device: &Device) -> Vec<Linear> {
    let init = &mut Init::new(device, 0);
    (0..LAYERS).map(|_| Linear::new(WIDTH, WIDTH, init).without_bias()).collect()
}

fn loss(layers: &[Linear], rows: usize, device: &Device) -> Tensor {
    let x = Tensor::zeros([rows, WIDTH], DType::BF16, device);
    layers.iter().fold(x, |x, layer| layer.forward(x).tanh()).mean_all()
}

fn training(rows: usize, device: &Device) -> impl FnMut() -> Result<()> + use<> {
    let (mut model, mut optimizer, device) = (layers(device), AdamW::new(1e-3), device.clone());
    move || {
        let gradients = loss(&model, rows, &device).backward()?;
        optimizer.step(&mut model, gradients)
    }
}

/// A steady step, and the milliseconds that its copies to the card take by themselves.
fn steady(device: &Device, mut step: impl FnMut() -> Result<()>) -> (Timeline, f64) {
    (0..4).for_each(|_| step().and(device.sync()).unwrap());
    let before = device.memory_stats().fetched_from_host.0;
    let ((), timeline) = device.timeline(step).unwrap();
    (timeline, (device.memory_stats().fetched_from_host.0 - before) as f64 / 50e6)
}

#[test]
fn frozen_weights_arrive_while_the_kernels_run_and_leave_for_free() {
    let device = Device::dry();
    device.set_budget(Bytes(GIB)).unwrap();
    let model = layers(&device);
    let (timeline, copying_ms) = steady(&device, || no_grad(|| loss(&model, 24 << 10, &device)).check());
    assert!(copying_ms > 20.0 && timeline.copy_wait_ms < 0.2 * copying_ms, "{} of {copying_ms}", timeline.copy_wait_ms);
    assert!(timeline.points.iter().all(|point| point.on_host.0 >= GIB));
    assert!(device.memory_stats().sent_to_host.0 <= LAYERS * 64 * MIB + GIB);
}

#[test]
fn the_link_and_the_hosts_cores_share_the_updates() {
    let device = Device::dry();
    device.set_budget(Bytes(3 * GIB)).unwrap();
    let (timeline, _) = steady(&device, training(4096, &device));
    let on_card = timeline.points.iter().filter(|point| point.op == "an AdamW step").count();
    assert!((LAYERS / 8..LAYERS * 7 / 8).contains(&on_card), "{on_card} of {LAYERS} updates on the card");
    // Streaming the moments in and out would take twice this.
    assert!(timeline.copy_wait_ms < 150.0, "{}", timeline.copy_wait_ms);
    assert!(timeline.to_json().contains("copy_wait_ms") && timeline.at_peak.to_string().contains("on the host"));
}

#[test]
fn a_step_that_fits_again_stops_copying() {
    let device = Device::dry();
    device.set_budget(Bytes(3 * GIB)).unwrap();
    let mut step = training(4096, &device);
    assert!(steady(&device, &mut step).1 > 0.0);
    device.set_budget(Bytes(10 * GIB)).unwrap();
    let (timeline, copying_ms) = steady(&device, step);
    assert_eq!((timeline.copy_wait_ms, copying_ms), (0.0, 0.0));
}

#[test]
fn a_plan_counts_on_the_host_only_if_asked() {
    let twice = |device: &Device| {
        let mut step = training(4096, device);
        step().and_then(|()| step())
    };
    assert!(plan::least_budget(twice).unwrap().0 >= 8 * GIB);
    let with_host =
        |limit| plan::fits(Bytes(GIB), plan::Recompute::AsNeeded, |it| it.set_host_limit(limit).and(twice(it)));
    assert_eq!([4, 12].map(|gib| with_host(Bytes(gib * GIB)).unwrap()), [false, true]);

    let offloading = |budget| plan::offloading(Bytes(budget), |device| Ok(training(4096, device)));
    let [tight, roomy] = [GIB, 16 * GIB].map(|budget| offloading(budget).unwrap());
    assert!((7 * GIB..10 * GIB).contains(&tight.host.0) && tight.copy_wait_ms > 0.0, "{tight:?}");
    assert_eq!((roomy.host, roomy.copy_wait_ms), (Bytes(0), 0.0));
    assert!(matches!(offloading(64 * MIB), Err(Error::OutOfMemory(_))));
}
