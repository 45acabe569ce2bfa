//! How LSTMs and GRUs start, what they keep, and what they refuse.

use ebbtide::{Error, prelude::*};
use ebbtide_testing::{Case, assert_close, assert_values_close, cases, dry_without_host, new_device_like, tolerance};

use crate::{
    recurrent_net::{FLOATS, KINDS, Kind, Net, lengths, loss_of},
    support::{assert_panics, names, random, read, snapshot},
};

pub fn cases() -> Vec<Case> {
    cases![
        parameters_are_named_and_drawn_as_in_pytorch,
        spans_that_pass_the_state_on_give_the_whole,
        no_grad_and_frozen_weights_change_no_bit,
        dropout_lies_between_layers,
        no_steps_hand_the_state_and_its_gradient_on,
        an_empty_batch_gives_gradients_of_zero,
        checkpoints_and_budgets_give_the_same_bits,
        it_saves_what_its_docs_say,
        bad_input_is_named,
    ]
}

fn deep() -> RecurrentOptions {
    RecurrentOptions::new().layers(2).bidirectional()
}

fn read_all(tensors: &[Tensor]) -> Vec<Vec<f32>> {
    tensors.iter().map(read).collect()
}

fn weight_gradients(net: &Net, loss: Tensor) -> Vec<Vec<f32>> {
    let gradients = loss.backward().unwrap();
    net.parameters().iter().map(|(_, param)| read(gradients.get(param).unwrap())).collect()
}

fn parameters_are_named_and_drawn_as_in_pytorch(device: &Device) {
    for kind in KINDS {
        let net = kind.build([4, 64], deep(), device);
        let parts = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];
        let expected = ["l0", "l0_reverse", "l1", "l1_reverse"].map(|end| parts.map(|part| format!("{part}_{end}")));
        assert_eq!(names(&net), expected.concat());
        let values = snapshot(&net);
        for values in &values {
            let (low, high) = values.iter().fold((0.0, 0.0), |(low, high), x| (x.min(low), x.max(high)));
            assert!((-0.125..-0.11).contains(&low) && (0.11..=0.125).contains(&high), "from {low} to {high}");
        }
        assert!(values[2] != values[3] && values[0] != values[4]);
    }
}

fn spans_that_pass_the_state_on_give_the_whole(device: &Device) {
    for kind in KINDS {
        let (net, x) = (kind.build([3, 5], RecurrentOptions::new().layers(2), device), random([7, 2, 3], 1, device));
        let (mut state, mut outputs) = (Vec::new(), Vec::new());
        for span in x.clone().split(0, [3, 1, 3]) {
            state = checkpoint(|| net.run(span, &state, None));
            outputs.push(state.remove(0));
        }
        state.insert(0, Tensor::cat(outputs, 0));
        let all = |results: Vec<Tensor>| [read_all(&results), weight_gradients(&net, loss_of(&results))].concat();
        for (actual, expected) in all(state).iter().zip(all(net.run(x, &[], None))) {
            assert_values_close(actual, &expected, tolerance(DType::F32));
        }
    }
}

fn no_grad_and_frozen_weights_change_no_bit(device: &Device) {
    for (kind, dtype) in KINDS.into_iter().flat_map(|kind| FLOATS.map(|dtype| (kind, dtype))) {
        let (net, x) = (kind.build([3, 5], deep(), device), random([4, 2, 3], 1, device).cast(dtype).tracked());
        let run = || net.run(x.clone(), &[], lengths(&[2, 4], device));
        assert_eq!(read_all(&no_grad(run)), read_all(&run()));
        let input_gradient = || read(loss_of(&run()).backward().unwrap().of(&x).unwrap());
        let expected = input_gradient();
        net.freeze();
        assert_eq!(input_gradient(), expected);
    }
}

fn dropout_lies_between_layers(device: &Device) {
    for kind in KINDS {
        let [x, other] = [1, 2].map(|seed| random([4, 2, 3], seed, device));
        let build =
            |layers, dropout| kind.build([3, 5], RecurrentOptions::new().layers(layers).dropout(dropout), device);
        let run = |net: &Net, x: &Tensor| read_all(&net.run(x.clone(), &[], None));
        assert_eq!(run(&build(1, 0.5), &x), run(&build(1, 0.0), &x));

        let (mut net, plain) = (build(2, 0.5), run(&build(2, 0.0), &x));
        let (first, second) = (run(&net, &x), run(&net, &x));
        assert!(first[0] != plain[0] && first[0] != second[0] && !first[0].contains(&0.0));
        assert_eq!(first[1][..10], plain[1][..10], "the first layer's state is taken before the dropout");
        assert_eq!(run(&build(2, 0.5), &x), first);
        net.set_training(false);
        assert_eq!(run(&net, &x), plain);
        assert_eq!(run(&build(2, 1.0), &x)[0], run(&build(2, 1.0), &other)[0]);
    }
}

fn no_steps_hand_the_state_and_its_gradient_on(device: &Device) {
    for (kind, dtype) in KINDS.into_iter().flat_map(|kind| FLOATS.map(|dtype| (kind, dtype))) {
        for (steps, lengths) in [(0, None), (3, lengths(&[0, 0], device))] {
            let (net, x) = (kind.build([3, 5], deep(), device), random([steps, 2, 3], 1, device).cast(dtype));
            let first = Vec::from_iter((0..kind.states()).map(|at| random([4, 2, 5], at as u64, device).tracked()));
            let results = net.run(x, &first, lengths);
            assert_eq!((results[0].dims(), read(&results[0])), ([steps, 2, 10], vec![0.0; steps * 20]));
            assert_eq!(read_all(&results[1..]), read_all(&first));
            let gradients = loss_of(&results).backward().unwrap();
            for state in &first {
                assert_close(gradients.of(state).unwrap(), &read(&(state + 0.5).cos()), tolerance(dtype));
            }
            for (_, param) in net.parameters() {
                assert!(read(gradients.get(&param).unwrap()).iter().all(|&value| value == 0.0));
            }
        }
    }
}

fn an_empty_batch_gives_gradients_of_zero(device: &Device) {
    for kind in KINDS {
        let net = kind.build([3, 5], deep(), device);
        let results = net.run(random([4, 0, 3], 1, device), &[], lengths(&[], device));
        assert_eq!([results[0].dims(), results[1].dims()], [[4, 0, 10], [4, 0, 5]]);
        let zeros = Vec::from_iter(net.weights().iter().map(|weight| vec![0.0; weight.count()]));
        assert_eq!(weight_gradients(&net, loss_of(&results)), zeros);
    }
}

fn checkpoints_and_budgets_give_the_same_bits(device: &Device) {
    for (kind, dtype) in [(Kind::Lstm, DType::BF16), (Kind::Gru, DType::F32)] {
        let step = |device: &Device, is_checkpointed: bool, budget: Option<Bytes>| {
            let device = &new_device_like(device);
            budget.inspect(|&budget| device.set_budget(budget).unwrap());
            let net = kind.build([8, 8], deep().layers(6).dropout(0.25), device);
            let x = random([16, 512, 8], 1, device).cast(dtype);
            let lengths = lengths(&Vec::from_iter((0..512).map(|sample| sample % 17)), device);
            let loss = || loss_of(&net.run(x.clone(), &[], lengths.clone()));
            let loss = if is_checkpointed { checkpoint(loss) } else { loss() };
            let gradients = loss.backward().unwrap();
            (
                Vec::from_iter(net.parameters().iter().map(|(_, p)| gradients.get(p).unwrap().clone())),
                device.memory_stats(),
            )
        };
        for device in [device, &dry_without_host()] {
            let (expected, plain) = step(device, false, None);
            let (checkpointed, _) = step(device, true, None);
            let (budgeted, stats) = step(device, false, Some(Bytes(plain.peak_reserved.0 - (6 << 20))));
            assert!(stats.evicted.0 > 0, "{stats:?}");
            if device.kind() != DeviceKind::Dry {
                assert!([checkpointed, budgeted].iter().all(|actual| read_all(actual) == read_all(&expected)));
            }
        }
    }
}

fn it_saves_what_its_docs_say(device: &Device) {
    for device in [device, &dry_without_host()] {
        for kind in KINDS {
            let net = kind.build([64, 64], RecurrentOptions::new(), device);
            let held = |steps: usize| {
                let x = Tensor::ones([steps, 4, 64], DType::BF16, device).contiguous().tracked();
                x.check().unwrap();
                let before = device.memory_stats().allocated;
                let y = net.run(x.clone(), &[], None).remove(0);
                let held = device.memory_stats().allocated.0 - before.0;
                y.sum_all().backward().unwrap();
                assert_eq!(device.memory_stats().allocated, before);
                held
            };
            // The output itself, five more of its dtype, and one `f32`.
            assert_eq!(held(16) - held(8), 8 * 4 * 64 * (2 + 5 * 2 + 4));
        }
    }
}

fn bad_input_is_named(device: &Device) {
    assert_panics("at least 1 layer", || RecurrentOptions::new().layers(0));
    assert_panics("a probability from 0 to 1, got 1.5", || RecurrentOptions::new().dropout(1.5));
    for kind in KINDS {
        let (net, x) = (kind.build([3, 5], deep(), device), random([4, 2, 3], 1, device));
        let needs = |what: &str| format!("{kind:?} needs {what}");
        assert_panics(&needs("at least 1 hidden feature"), || kind.build([3, 0], deep(), device));
        for bad in [x.clone().slice(2, 1..), x.clone().flatten(1), x.clone().cast(DType::I32)] {
            assert_panics(&needs("floats [T, B, 3]"), || net.run(bad, &[], None));
        }
        let state = vec![random([2, 2, 5], 1, device); 2];
        assert_panics(&needs("float states [4, 2, 5]"), || net.run(x.clone(), &state, None));
        for bad in [lengths(&[1, 2, 3], device), Some(random([2], 1, device))] {
            assert_panics(&needs("i32 lengths [2]"), || net.run(x.clone(), &[], bad));
        }
        for length in [5, -1] {
            let outcome = net.run(x.clone(), &[], lengths(&[2, length], device))[0].to_vec::<f32>();
            let Err(Error::OutOfRange(message)) = outcome else { panic!("{length} gave {outcome:?}") };
            assert!(message.contains(&format!("the length {length} is not from 0 to the 4 steps")), "{message}");
        }
    }
}
