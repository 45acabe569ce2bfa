//! Models that users write from the plain ops meet a budget as they stand, and at a bounded cost.

use ebbtide::{Phase, prelude::*};
use ebbtide_testing::dry_without_host;

const WIDTH: usize = 512;
const BATCH: usize = 256;

/// Runs a step within each share of its plain peak. None may replay more than twice the ops of its forward pass.
#[track_caller]
fn assert_meets(percents: impl IntoIterator<Item = usize>, device: &Device, loss: impl Fn() -> Tensor) {
    let step = || loss().backward().map(drop);
    device.set_fusion(false);
    let ((), op_by_op) = device.timeline(step).unwrap();
    let forward = op_by_op.points.iter().filter(|point| point.phase == Phase::Forward).count();
    device.set_fusion(true);
    device.empty_cache().unwrap();
    device.reset_peak();
    step().unwrap();
    let peak = device.memory_stats().peak_reserved.0;
    for percent in percents {
        device.set_budget(Bytes(peak * percent / 100)).unwrap();
        let ((), timeline) = device.timeline(step).unwrap_or_else(|error| panic!("within {percent}%: {error}"));
        let replays = timeline.points.iter().filter(|point| point.phase == Phase::Recompute).count();
        assert!((1..=2 * forward).contains(&replays), "{replays} replays of {forward} calls within {percent}%");
    }
}

/// Each gate is a part of a value four times its size, and each step needs two values of the step before.
fn lstm(steps: usize, device: &Device) -> impl Fn() -> Tensor {
    let init = &mut Init::new(device, 0);
    let [of_input, of_state] = [(); 2].map(|()| Linear::new(WIDTH, 4 * WIDTH, init));
    let words = Embedding::new(100, WIDTH, init);
    move || {
        let inputs = words.forward(Tensor::zeros([steps, BATCH], DType::I32, device), DType::BF16);
        let mut outputs = vec![Tensor::zeros([BATCH, WIDTH], DType::BF16, device)];
        let mut cell = outputs[0].clone();
        for step in 0..steps {
            let input = inputs.clone().narrow(0, step, 1).squeeze(0);
            let gates = of_input.forward(input) + of_state.forward(outputs[step].clone());
            let [admit, keep, new, show] = gates.chunk(1, 4).try_into().unwrap();
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh();
            outputs.push(show.sigmoid() * cell.clone().tanh());
        }
        drop(inputs);
        Tensor::stack(outputs, 0).mean_all()
    }
}

#[test]
fn a_recurrent_net_of_any_length() {
    for steps in [200, 600] {
        let device = dry_without_host();
        assert_meets([80, 70, 60, 50], &device, lstm(steps, &device));
    }
}

#[test]
fn a_recurrent_net_in_one_checkpoint() {
    let device = dry_without_host();
    let loss = lstm(200, &device);
    assert_meets([90, 80, 70], &device, || checkpoint(&loss));
}

#[test]
fn a_graph_net_that_sums_into_fresh_zeros() {
    let (device, nodes, edges) = (dry_without_host(), 50_000, 100_000);
    let init = &mut Init::new(&device, 0);
    let layers = [(); 24].map(|()| Linear::new(WIDTH, WIDTH, init));
    let (features, ends) = (init.normal([nodes, WIDTH], 1.0), Tensor::zeros([edges], DType::I32, &device));
    assert_meets([90, 70, 50], &device, || {
        let pass_messages = |x: Tensor, layer: &Linear| {
            let messages = layer.forward(x).index_select(0, ends.clone());
            let receivers = ends.clone().unsqueeze(1).broadcast_to([edges, WIDTH]);
            Tensor::zeros([nodes, WIDTH], DType::F32, &device).scatter_add(0, receivers, messages).relu()
        };
        layers.iter().fold(features.clone(), pass_messages).mean_all()
    });
}
