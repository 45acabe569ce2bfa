//! Updating each weight within backward, against backward and then a step.

use std::{fs, thread};

use ebbtide::{Error, Result, op::TapeEntry, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    random_program::RandomGraph,
    support::{MAP, UNIT, allocated, assert_same, checkpoint_if, evicted, input, peak_of, random, read, within_room},
};

pub fn cases() -> Vec<Case> {
    cases![
        random_graphs_reach_the_same_weights,
        the_gradients_never_all_exist,
        a_weight_that_is_still_needed_waits_and_is_not_copied,
        a_held_weight_keeps_its_values,
        a_tied_weight_takes_one_step_under_its_first_name,
        a_bad_gradient_stops_the_updates_there,
        a_bad_index_changes_nothing,
        running_out_of_memory_leaves_each_weight_whole,
        the_other_gradients_come_back,
    ]
}

fn step(optimizer: &mut dyn Optimizer, model: &mut dyn Module, loss: Tensor, is_during: bool) -> Result<()> {
    if is_during {
        optimizer.step_during_backward(model, loss).map(drop)
    } else {
        optimizer.step(model, loss.backward()?)
    }
}

fn values(model: &[Param]) -> Vec<Vec<f32>> {
    model.iter().map(|weight| read(&weight.tensor())).collect()
}

/// Weights of one `UNIT` each.
fn weights(count: u64, device: &Device) -> Vec<Param> {
    (0..count).map(|seed| Param::new(random([UNIT / 4], 10 + seed, device))).collect()
}

/// Passes one element on, since a sum would take a workspace on a GPU.
fn first_of(y: Tensor) -> Tensor {
    y.slice(0, ..1)
}

fn chain(model: &[Param], x: Tensor) -> Tensor {
    first_of(model.iter().fold(x, |x, weight| (x + weight.tensor()).tanh()))
}

/// The weights, the moments and the counts of steps.
fn saved(optimizer: &AdamW, model: &dyn Module) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    optimizer.save(model, &path, &[]).unwrap();
    fs::read(path).unwrap()
}

fn random_graphs_reach_the_same_weights(device: &Device) {
    const SEEDS: u64 = 40;
    let mut passed_by_evicting = 0;
    for seed in 0..SEEDS {
        let dtype = [DType::F32, DType::BF16][usize::from(seed % 4 > 1)];
        let train = |with_checkpoints, is_during| {
            let mut graph = RandomGraph::new(seed, 3 + seed as usize % 4, MAP[0], dtype, device);
            let mut optimizer = Sgd::new(0.01).momentum(0.9).weight_decay(0.1);
            for _ in 0..2 {
                let (loss, _kept) = graph.forward(with_checkpoints);
                // A step must reach some weight.
                let loss = loss + first_of(graph.params[3].tensor());
                step(&mut optimizer, &mut graph.params, loss, is_during)?;
            }
            Ok(graph.params.iter().map(|weight| weight.tensor().to_vec()).collect::<Result<Vec<_>>>()?.concat())
        };
        let expected = train(false, false).unwrap();
        for with_checkpoints in [false, true] {
            let peak =
                peak_of(device, || assert_same(&train(with_checkpoints, true).unwrap(), &expected, dtype, device));
            for room in (1..5).filter_map(|maps| peak.checked_sub(maps * 1024)) {
                let before = evicted(device);
                if let Some(actual) = within_room(room, device, || train(with_checkpoints, true)) {
                    assert_same(&actual, &expected, dtype, device);
                    passed_by_evicting += u64::from(evicted(device) > before);
                }
                // An abandoned branch may have failed by itself.
                assert!(matches!(device.sync(), Ok(()) | Err(Error::OutOfMemory(_))));
            }
        }
    }
    assert!(passed_by_evicting > SEEDS, "{passed_by_evicting}");
}

fn the_gradients_never_all_exist(device: &Device) {
    for with_checkpoints in [false, true] {
        let peaks = [false, true].map(|is_during| {
            let mut model = Vec::from_iter((0..16).map(|seed| Param::new(random([256, 256], seed, device) * 0.1)));
            let mut optimizer = AdamW::new(0.01);
            let mut train = || {
                let layer = |x: Tensor, weight: &Param| x.linear(weight.tensor(), None).tanh();
                let pair = |x, pair: &[Param]| checkpoint_if(with_checkpoints, || pair.iter().fold(x, layer));
                let y = model.chunks(2).fold(random([1, 256], 20, device), pair);
                step(&mut optimizer, &mut model, first_of(y.reshape([256])), is_during).unwrap();
            };
            train();
            peak_of(device, train) / (256 * 256 * 4)
        });
        // On a GPU, both hold a workspace too.
        assert_eq!(peaks[0] - peaks[1], 15, "{peaks:?}");
    }
}

/// The second weight's gradient is final while the first one's rule has yet to read it, or to replay from it.
fn a_weight_that_is_still_needed_waits_and_is_not_copied(device: &Device) {
    for is_replayed in [false, true] {
        let train = |is_during| {
            let (mut model, mut optimizer) = (weights(2, device), AdamW::new(0.5));
            let mut allocations = 0;
            for _ in 0..2 {
                let before = device.memory_stats().allocations;
                let early = match is_replayed {
                    true => checkpoint(|| model[1].tensor().detach().exp() * model[0].tensor()),
                    false => model[1].tensor().detach() * model[0].tensor(),
                };
                let loss = first_of(early * model[1].tensor());
                step(&mut optimizer, &mut model, loss, is_during).unwrap();
                allocations = device.memory_stats().allocations - before;
            }
            (saved(&optimizer, &model), allocations)
        };
        assert!(train(true) == train(false));
    }
}

fn a_held_weight_keeps_its_values(device: &Device) {
    let train = |is_during| {
        let (mut model, mut optimizer) = (weights(3, device), AdamW::new(0.5));
        let (start, held, loss) = (values(&model), model[1].tensor(), chain(&model, input(device)));
        step(&mut optimizer, &mut model, loss, is_during).unwrap();
        assert!(read(&held) == start[1] && values(&model)[1] != start[1]);
        saved(&optimizer, &model)
    };
    assert!(train(true) == train(false));
}

fn a_tied_weight_takes_one_step_under_its_first_name(device: &Device) {
    let train = |is_during| {
        let mut model = weights(2, device);
        model.push(model[0].clone());
        let mut optimizer = AdamW::new(0.1).group(ParamGroup::new(|name| name == "0").lr_factor(0.5));
        // The two kinds of step share their state.
        for is_during in [is_during, false, is_during] {
            let loss = chain(&model, input(device));
            step(&mut optimizer, &mut model, loss, is_during).unwrap();
        }
        saved(&optimizer, &model)
    };
    assert!(train(true) == train(false));
}

/// The identity, with a gradient that is not finite.
fn spoiled(x: Tensor) -> Tensor {
    TapeEntry::new([&x]).record(x.detach(), |dy, slots| slots.add(0, dy + f32::INFINITY))
}

fn a_bad_gradient_stops_the_updates_there(device: &Device) {
    // There are more weights than checks in flight, and than arrays in a launch.
    const COUNT: usize = 100;
    let loss_of = |model: &[Param], bad: Option<usize>| {
        let term = |(index, weight): (usize, &Param)| {
            if Some(index) == bad { spoiled(weight.tensor()) } else { weight.tensor() }.sin()
        };
        first_of(model.iter().enumerate().map(term).reduce(|a, b| a + b).unwrap())
    };
    for (bad, then_during) in [(0, true), (50, false), (COUNT - 1, true)] {
        let train = |is_during: bool| {
            let (mut model, mut optimizer) = (weights(COUNT as u64, device), AdamW::new(0.1));
            let loss = loss_of(&model, None);
            step(&mut optimizer, &mut model, loss, is_during).unwrap();
            if is_during {
                // On another thread, so that only the optimiser can tell of it.
                let loss = loss_of(&model, Some(bad));
                let stepped =
                    thread::scope(|scope| scope.spawn(|| step(&mut optimizer, &mut model, loss, true)).join());
                let next = |()| {
                    let loss = loss_of(&model, None);
                    step(&mut optimizer, &mut model, loss, then_during)
                };
                let Err(Error::NotFinite(said)) = stepped.unwrap().and_then(next) else { panic!("it went unnoticed") };
                let counts = format!("after {} of its {COUNT} weights", COUNT - 1 - bad);
                assert!([&counts, &format!("`{bad}`"), file!()].iter().all(|part| said.contains(part)), "{said}");
            } else if bad + 1 < COUNT {
                let loss = loss_of(&model[bad + 1..], None);
                step(&mut optimizer, &mut model, loss, false).unwrap();
            }
            let (stopped, loss) = (saved(&optimizer, &model), loss_of(&model, None));
            step(&mut optimizer, &mut model, loss, is_during).unwrap();
            [stopped, saved(&optimizer, &model)]
        };
        assert!(train(true) == train(false), "{bad}");
    }
}

fn a_bad_index_changes_nothing(device: &Device) {
    let mut model = weights(3, device);
    let (start, before) = (values(&model), allocated(device));
    let picked = model[0].tensor().select_rows(Tensor::from_slice(&[1 << 20], [1], device));
    let loss = chain(&model[1..], picked);
    assert!(matches!(Sgd::new(0.1).step_during_backward(&mut model, loss), Err(Error::OutOfRange(_))));
    assert_eq!((values(&model), allocated(device)), (start, before));
}

/// The first step makes each weight's state as it gets there.
fn running_out_of_memory_leaves_each_weight_whole(device: &Device) {
    const COUNT: usize = 6;
    let (mut updated_before_failing, start) = (Vec::new(), values(&weights(COUNT as u64, device)));
    for units in 2..24 {
        let (mut model, mut updated) = (weights(COUNT as u64, device), 0);
        let mut state = Vec::new();
        let fitted = within_room(units * UNIT, device, || {
            let (mut optimizer, loss) = (AdamW::new(0.1), chain(&model, input(device)));
            let outcome = step(&mut optimizer, &mut model, loss, true);
            updated = values(&model).iter().zip(&start).filter(|(now, then)| now != then).count();
            state = saved(&optimizer, &model);
            outcome
        });
        let (mut model, mut optimizer) = (weights(COUNT as u64, device), AdamW::new(0.1));
        let mut gradients = chain(&model, input(device)).backward().unwrap();
        model[..COUNT - updated].iter().for_each(|weight| drop(gradients.remove(weight)));
        assert_eq!(optimizer.step(&mut model, gradients).is_ok(), updated > 0);
        assert!(state == saved(&optimizer, &model) && fitted.is_some() == (updated == COUNT), "{units} units");
        updated_before_failing.push(updated);
    }
    assert!([0, COUNT / 2, COUNT].iter().all(|it| updated_before_failing.contains(it)), "{updated_before_failing:?}");
}

fn the_other_gradients_come_back(device: &Device) {
    struct Own(Sgd);
    impl Optimizer for Own {
        fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()> {
            self.0.step(model, gradients)
        }
        fn lr(&self) -> f32 {
            self.0.lr()
        }
        fn set_lr(&mut self, lr: f32) {
            self.0.set_lr(lr);
        }
    }
    let optimizers: [Box<dyn Optimizer>; 2] = [Box::new(Sgd::new(1.0)), Box::new(Own(Sgd::new(1.0)))];
    for mut optimizer in optimizers {
        let [mut own, other, mut unused] =
            [2.0, 3.0, 4.0].map(|it| Param::new(Tensor::full([], it, DType::F32, device)));
        let x = Tensor::full([], 5.0, DType::F32, device).tracked();
        let loss = own.tensor() * other.tensor() * x.clone();
        let rest = optimizer.step_during_backward(&mut own, loss).unwrap();
        let results = [&own.tensor(), rest.get(&other).unwrap(), rest.of(&x).unwrap()].map(|it| read(it)[0]);
        assert_eq!((results, rest.len()), ([-13.0, 10.0, 6.0], 2));

        let refused = optimizer.step_during_backward(&mut unused, own.tensor().exp()).unwrap_err();
        assert!(refused.to_string().contains("would train nothing"), "{refused}");
    }
}
