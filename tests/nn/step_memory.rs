use std::sync::{Arc, Mutex};

use ebbtide::{Category, Error, MemoryReport, Result, nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_close, cases};

use crate::support::{crowd, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        a_steady_step_allocates_nothing,
        a_held_weight_keeps_its_values,
        a_step_without_room_changes_nothing,
        a_second_graph_cannot_cost_a_weight,
        a_reader_cannot_cost_a_weight,
        the_state_of_a_weight_that_is_gone_is_freed,
        a_failed_gradient_changes_nothing,
        a_loop_survives_running_out_of_memory,
        state_is_reported_as_state
    ]
}

#[derive(Module)]
struct Net {
    conv: Conv2d,
    norm: BatchNorm2d,
    up: ConvTranspose2d,
    head: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        let init = &mut Init::new(device, 0);
        Self {
            conv: Conv2d::new(8, 8, 3, init),
            norm: BatchNorm2d::new(8, init),
            up: ConvTranspose2d::new(8, 8, 2, init).stride(2),
            head: Linear::new(8, 2, init),
        }
    }

    fn loss(&self, x: Tensor) -> Tensor {
        let x = checkpoint(|| self.up.forward(self.conv.forward_with(x, Epilogue::new().norm(&self.norm).relu())));
        self.head.forward(x.mean([2, 3])).tanh().mean_all()
    }
}

fn optimizers() -> [Box<dyn Optimizer>; 3] {
    [Box::new(Sgd::new(0.1)), Box::new(Sgd::new(0.1).momentum(0.9)), Box::new(AdamW::new(0.1))]
}

fn a_steady_step_allocates_nothing(device: &Device) {
    for (mut optimizer, states) in optimizers().into_iter().zip(0..) {
        let (mut net, mut kept_losses) = (Net::new(device), Vec::new());
        for step in 0..3 {
            let loss = net.loss(random([2, 8, 5, 5], step, device));
            kept_losses.push(loss.clone());
            let gradients = loss.backward().unwrap();
            let (before, weights) = (device.memory_stats().allocations, gradients.len() as u64);
            optimizer.step(&mut net, gradients).unwrap();
            assert_eq!(device.memory_stats().allocations - before, if step == 0 { states * weights + 1 } else { 0 });
        }
    }
}

fn a_held_weight_keeps_its_values(device: &Device) {
    let held = Tensor::from_slice(&[1f32, 2.], [2], device);
    let mut model = [Param::new(held.clone()), Param::new(held.clone())];
    let gradients = (model[0].tensor() - model[1].tensor()).sum_all().backward().unwrap();
    Sgd::new(1.0).step(&mut model, gradients).unwrap();
    assert_eq!(snapshot(&model), [[0., 1.], [2., 3.]]);
    assert_eq!(read(&held), [1., 2.]);
}

/// Each allocation of a step fails in turn: the copy of a held weight, a gradient's new layout, and new state.
fn a_step_without_room_changes_nothing(device: &Device) {
    const SHAPE: [usize; 4] = [4, 4, 4, 4];
    const WEIGHT_BYTES: usize = 1024;
    let new_model = || [0, 1, 2].map(|seed| Param::new(random(SHAPE, seed, device).channels_last()));
    let gradients = |weights: &[Param], seed| {
        let mut all = Gradients::default();
        for weight in weights {
            all.accumulate(weight.tensor().backward_from(random(SHAPE, seed, device)).unwrap());
        }
        all
    };
    let train = |room: Option<usize>| {
        let (mut model, mut adamw) = (new_model(), AdamW::new(0.1));
        // The first weight has state and a step count to lose, and the others need theirs made.
        let first = gradients(&model[..1], 5);
        adamw.step(&mut model, first).unwrap();
        let (start, _held) = (snapshot(&model), model[1].tensor());
        let (attempt, retry) = (gradients(&model, 6), gradients(&model, 6));
        let ballast = room.map(|room| crowd(device, room));
        let outcome = adamw.step(&mut model, attempt);
        drop(ballast);
        device.clear_budget();
        if let Err(error) = &outcome {
            assert!(matches!(error, Error::OutOfMemory(_)), "{error}");
            assert_eq!(snapshot(&model), start);
            adamw.step(&mut model, retry).unwrap();
        }
        (outcome.is_ok(), snapshot(&model))
    };
    let (_, expected) = train(None);
    let fitted = (0..=8).map(|weights| {
        let (fitted, result) = train(Some(weights * WEIGHT_BYTES));
        assert_eq!(result, expected);
        fitted
    });
    let fitted: Vec<_> = fitted.collect();
    assert!(fitted[..5] == [false; 5] && fitted[8], "{fitted:?}");
}

/// Making the state evicts values of the other graph, which then holds on to the weight that they were made with.
fn a_second_graph_cannot_cost_a_weight(device: &Device) {
    const WEIGHT_BYTES: usize = 1024;
    let mut outcomes = Vec::new();
    for (which, weights) in [0, 1].into_iter().flat_map(|which| (0..7).map(move |weights| (which, weights))) {
        let (mut model, x) = ([0, 1].map(|seed| Param::new(random([256], seed, device))), random([256], 2, device));
        let gradients = (model[0].tensor() * model[1].tensor()).sum_all().backward().unwrap();
        let (start, other) = (snapshot(&model), (x.clone() + model[which].tensor()).tanh().sum_all());
        let ballast = crowd(device, weights * WEIGHT_BYTES + 256);
        let outcome = AdamW::new(0.1).step(&mut model, gradients);
        drop(ballast);
        device.clear_budget();
        assert_eq!(snapshot(&model) == start, outcome.is_err(), "room for {weights} weights: {outcome:?}");
        let expected = (x + Tensor::from_slice(&start[which], [256], device)).tanh().powf(2.0);
        assert_close(other.backward().unwrap().get(&model[which]).unwrap(), &read(&(1.0 - expected)), 1e-5);
        outcomes.push(outcome.is_ok());
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false) && device.memory_stats().evicted.0 > 0);
}

/// A group's predicate takes the first weight in the middle of the step, as another thread could.
fn a_reader_cannot_cost_a_weight(device: &Device) {
    let (mut model, held) = ([0, 1].map(|seed| Param::new(random([256], seed, device))), Arc::new(Mutex::new(None)));
    let (first, reader) = (model[0].clone(), held.clone());
    let mut optimizer = Sgd::new(0.5).group(ParamGroup::new(move |name| {
        *reader.lock().unwrap() = (name == "1").then(|| first.tensor());
        false
    }));
    let (start, view) = (snapshot(&model), model[1].tensor().cast(DType::BF16));
    let gradients = (model[0].tensor() * model[1].tensor()).sum_all().backward().unwrap();
    let ballast = crowd(device, 256);
    assert!(matches!(optimizer.step(&mut model, gradients), Err(Error::OutOfMemory(_))));
    drop(ballast);
    device.clear_budget();
    assert_eq!(snapshot(&model), start);
    // Nothing has changed, so what was taken before is not outdated.
    view.reshape([16, 16]).sum_all().backward().unwrap();
}

fn the_state_of_a_weight_that_is_gone_is_freed(device: &Device) {
    let mut optimizer = AdamW::new(0.1);
    let held = [0, 1, 2].map(|seed| {
        let mut head = Param::new(random([256], seed, device));
        let gradients = head.tensor().exp().sum_all().backward().unwrap();
        optimizer.step(&mut head, gradients).unwrap();
        device.memory_stats().allocated
    });
    assert_eq!(held, [held[0]; 3]);
}

fn a_failed_gradient_changes_nothing(device: &Device) {
    let mut net = Net::new(device);
    let mut gradients = net.loss(random([2, 8, 5, 5], 0, device)).backward().unwrap();
    let (start, _held) = (snapshot(&net), gradients.get(&net.head.weight).cloned());
    let ballast = crowd(device, 0);
    // Only the held gradient cannot be scaled in place.
    gradients.scale(0.5);
    assert!(gradients.check().is_err());
    drop(ballast);
    device.clear_budget();
    assert!(matches!(Sgd::new(0.1).step(&mut net, gradients), Err(Error::OutOfMemory(_))));
    assert_eq!(snapshot(&net), start);
}

fn a_loop_survives_running_out_of_memory(device: &Device) {
    const TOO_MANY: usize = 1 << 20;
    device.set_budget(Bytes(512 << 20)).unwrap();
    let (mut net, mut adamw, mut losses) = (Net::new(device), AdamW::new(0.01), Vec::new());
    for batch in [TOO_MANY, 2, TOO_MANY, 2, 2] {
        let (start, allocated) = (snapshot(&net), device.memory_stats().allocated);
        let mut step = || -> Result<f32> {
            let x = random([2, 8, 5, 5], 0, device).broadcast_to([batch / 2, 2, 8, 5, 5]);
            let loss = net.loss(x.reshape([batch, 8, 5, 5]));
            adamw.step(&mut net, loss.clone().backward()?)?;
            loss.item()
        };
        match step() {
            Ok(loss) => losses.push(loss),
            Err(error) => {
                assert!(batch == TOO_MANY && matches!(error, Error::OutOfMemory(_)), "{error}");
                assert_eq!((snapshot(&net), device.memory_stats().allocated), (start, allocated));
            }
        }
    }
    assert!(losses.len() == 3 && losses.is_sorted_by(|earlier, later| earlier > later), "{losses:?}");
}

fn state_is_reported_as_state(device: &Device) {
    const WEIGHT_BYTES: usize = 1024;
    let counted = |report: &MemoryReport| {
        [Category::Weights, Category::OptimizerState].map(|category| report.categories[&category].0 / WEIGHT_BYTES)
    };
    let (mut model, mut adamw) = ([0, 1].map(|seed| Param::new(random([256], seed, device))), AdamW::new(0.1));
    let gradients = |[a, b]: &[Param; 2]| (a.tensor() * b.tensor()).sum_all().backward().unwrap();
    let (attempt, retry) = (gradients(&model), gradients(&model));
    let ballast = crowd(device, 3 * WEIGHT_BYTES);
    let Err(Error::OutOfMemory(failure)) = adamw.step(&mut model, attempt) else { panic!("four buffers fit") };
    assert_eq!(counted(&failure.report), [2, 3]);
    drop(ballast);
    device.clear_budget();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    adamw.step(&mut model, retry).unwrap();
    adamw.save(&model, &path, &[]).unwrap();
    assert_eq!(counted(&device.memory_report()), [2, 4]);
    adamw.load(&model, &Weights::open(&path).unwrap()).unwrap();
    assert_eq!(counted(&device.memory_report()), [2, 4]);
}
