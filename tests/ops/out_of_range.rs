//! Integers that are out of range are errors, though a GPU finds them only after the op has returned.

use std::thread;

use ebbtide::{Error, Result, prelude::*, scope};
use ebbtide_testing::{Case, cases};

pub fn cases() -> Vec<Case> {
    cases![
        an_index_past_its_axis_names_the_op_the_line_and_the_value,
        one_bad_index_is_found_among_many_in_any_layout,
        only_the_ignored_label_may_be_no_class,
        ctc_names_a_bad_length_or_label,
        a_division_by_zero_is_an_error,
        bytes_do_not_wrap_around,
        an_error_is_told_once_and_stays_with_its_tensor,
        backward_and_step_refuse_and_the_loop_goes_on,
        an_error_follows_its_tensor_to_another_thread,
        more_checks_than_can_be_in_flight_all_count,
    ]
}

fn ints(values: &[i32], device: &Device) -> Tensor {
    Tensor::from_slice(values, [values.len()], device)
}

fn three(device: &Device) -> Tensor {
    Tensor::from_slice(&[1.0_f32, 2.0, 3.0], [3], device)
}

#[track_caller]
fn message<T>(result: Result<T>) -> String {
    match result {
        Err(Error::OutOfRange(message)) => message,
        Err(other) => panic!("another error: {other}"),
        Ok(_) => panic!("no error"),
    }
}

fn an_index_past_its_axis_names_the_op_the_line_and_the_value(device: &Device) {
    let table = Embedding::new(3, 2, &mut Init::new(device, 0));
    let (x, row, weight) = (|| three(device), || three(device).unsqueeze(0), || three(device).unsqueeze(1));
    type Op<'a> = &'a dyn Fn(Tensor) -> Tensor;
    let ops: [(&str, u32, Op); 8] = [
        ("gather", line!(), &|at| x().gather(0, at)),
        ("index_select", line!(), &|at| row().index_select(1, at)),
        ("select_rows", line!(), &|at| x().select_rows(at)),
        ("scatter_add", line!(), &|at| x().scatter_add(0, at, x().narrow(0, 0, 1))),
        ("Embedding", line!(), &|at| table.forward(at, DType::BF16)),
        ("cross_entropy", line!(), &|at| row().cross_entropy(at)),
        ("cross_entropy", line!(), &|at| row().cross_entropy_each(at)),
        ("linear_cross_entropy", line!(), &|at| row().narrow(1, 0, 1).linear_cross_entropy(weight(), at)),
    ];
    for (name, line, op) in ops {
        for sound in [0, 2, -1, i32::MIN] {
            assert!(op(ints(&[sound], device)).to_vec::<f32>().unwrap().iter().all(|value| value.is_finite()));
        }
        for past in [3, 1000, i32::MAX] {
            let said = message(scope("net", || op(ints(&[past], device))).to_vec::<f32>());
            let (start, end) =
                (format!("{name} at {}:{line} (net): ", file!()), format!(" {past} is past an axis of 3"));
            assert!(said.starts_with(&start) && said.ends_with(&end), "{said}");
            device.sync().unwrap();
        }
    }
    let empty = Tensor::zeros([0], DType::F32, device);
    assert!(message(empty.gather(0, ints(&[0], device)).to_vec::<f32>()).contains("0 is past an axis of 0"));
}

fn one_bad_index_is_found_among_many_in_any_layout(device: &Device) {
    let table = Tensor::ones([4, 300_000], DType::F32, device);
    let mut values = vec![3; 600_000];
    values[123_457] = 4;
    let indices = ints(&values, device);
    let gather = |indices: Tensor| table.clone().gather(0, indices).sum_all().item::<f32>();
    message(gather(indices.clone().reshape([2, 300_000])));
    message(gather(indices.clone().reshape([300_000, 2]).transpose(0, 1)));
    message(gather(indices.clone().reshape([600_000, 1]).broadcast_to([600_000, 2])));
    // What a view leaves out does not count.
    assert_eq!(gather(indices.step_by(0, 2).unsqueeze(0)).unwrap(), 300_000.0);
}

fn only_the_ignored_label_may_be_no_class(device: &Device) {
    let options = || CrossEntropyOptions::new().ignore_index(255);
    for (classes, dtype) in [(3, DType::U8), (3, DType::I32), (100, DType::U8)] {
        let (x, labels) = (Tensor::zeros([2, classes], DType::F32, device), ints(&[255, 254], device).cast(dtype));
        let weighted = options().weight(Tensor::ones([classes], DType::F32, device));
        let expect = |loss: Tensor| {
            let message = message(loss.item::<f32>());
            let fault = format!("the label 254 is past an axis of {classes}");
            assert!(
                message.contains("cross_entropy at tests/ops/out_of_range.rs") && message.contains(&fault),
                "{message}"
            );
        };
        expect(x.clone().cross_entropy_with(1, labels.clone(), options()));
        expect(x.clone().cross_entropy_with(1, labels.clone(), weighted));
        expect(x.linear_cross_entropy_with(Tensor::zeros([classes, classes], DType::F32, device), labels, options()));
    }
}

fn ctc_names_a_bad_length_or_label(device: &Device) {
    let mistakes = [
        ([1, 2], 5, 2, "the input length 5 is not from 0 to 4"),
        ([1, 2], -1, 2, "the input length -1 is not from 0 to 4"),
        ([1, 2], 4, 3, "the target length 3 is not from 0 to 2"),
        ([1, 3], 4, 2, "the label 3 is not from 0 to 2"),
        ([1, -100], 4, 2, "the label -100 is not from 0 to 2"),
        ([1, 0], 4, 2, "has the blank, 0, among its labels"),
    ];
    for (labels, frames, count, fault) in mistakes {
        let (x, labels) = (Tensor::zeros([4, 1, 3], DType::F32, device).tracked(), ints(&labels, device).unsqueeze(0));
        let loss = x.ctc_loss(labels, ints(&[frames], device), ints(&[count], device), CtcOptions::new());
        let message = message(loss.backward());
        assert!(message.starts_with("ctc_loss at tests/ops/out_of_range.rs") && message.contains(fault), "{message}");
    }
}

fn a_division_by_zero_is_an_error(device: &Device) {
    let (x, zero) = (|| ints(&[7, -7], device), || ints(&[2, 0], device));
    let bytes = |x: Tensor| x.abs().cast(DType::U8);
    for quotient in [x() / zero(), x() / 0, 7 / zero(), bytes(x()) / bytes(zero())] {
        let said = message(quotient.to_vec::<i32>());
        assert!(said.starts_with(&format!("/ at {}:", file!())) && said.ends_with("divided by 0"), "{said}");
    }
    assert_eq!((x() / ints(&[2, -2], device)).to_vec::<i32>().unwrap(), [3, 3]);
    assert_eq!((x().cast(DType::F32) / 0).to_vec::<f32>().unwrap(), [f32::INFINITY, f32::NEG_INFINITY]);
}

fn bytes_do_not_wrap_around(device: &Device) {
    let mask = || ints(&[0, 1], device).gt(0);
    let wrapping: [(&dyn Fn() -> Tensor, i32); 4] =
        [(&|| mask() * 2 - 1, -1), (&|| -mask(), -1), (&|| mask() + 255, 256), (&|| mask() * 200 * 2, 400)];
    for (op, value) in wrapping {
        assert!(message(op().to_vec::<i32>()).contains(&format!("the result {value} does not fit in u8")));
    }
    assert_eq!((mask().cast(DType::I32) * 2 - 1).to_vec::<i32>().unwrap(), [-1, 1]);
    assert_eq!((1 - mask() * mask()).if_else(5, 6).to_vec::<i32>().unwrap(), [5, 6]);
}

fn an_error_is_told_once_and_stays_with_its_tensor(device: &Device) {
    let bad = || three(device).gather(0, ints(&[5], device));
    drop(bad());
    message(device.sync());
    device.sync().unwrap();

    let [first, _second] = [bad(), bad()];
    message(first.item::<f32>());
    message(device.sync());

    let derived = (bad() * 2.0).exp().reshape([1, 1]);
    message(three(device).to_vec::<f32>());
    three(device).to_vec::<f32>().unwrap();
    message(derived.item::<f32>());
    message(derived.clone().to_device(&ebbtide_testing::new_device_like(device)).item::<f32>());
    assert!(derived.to_string().contains("<failed: gather at"));

    let kept = Param::new(Tensor::ones([1, 1], DType::F32, device));
    message(kept.set(derived));
    assert_eq!(kept.tensor().item::<f32>().unwrap(), 1.0);
}

fn backward_and_step_refuse_and_the_loop_goes_on(device: &Device) {
    let train = |batches: &[([i32; 2], [i32; 2])]| {
        let init = &mut Init::new(device, 0);
        let (mut net, mut optimizer) = ((Embedding::new(5, 4, init), Linear::new(4, 3, init)), AdamW::new(0.1));
        let mut step = |(ids, labels): &([i32; 2], [i32; 2])| {
            let logits = checkpoint(|| net.1.forward(net.0.forward(ints(ids, device), DType::F32)));
            let loss = logits.cross_entropy(ints(labels, device));
            // An error that the program has read and passed over must still stop the step.
            drop(loss.item::<f32>());
            optimizer.step(&mut net, loss.backward()?)
        };
        let applied = Vec::from_iter(batches.iter().map(|batch| step(batch).is_ok()));
        (applied, Vec::from_iter(net.parameters().iter().map(|(_, param)| param.tensor().to_vec::<f32>().unwrap())))
    };
    let sound = ([1, 4], [0, 2]);
    // The bad id is on a row whose label says to leave it out, so the loss looks sound.
    let (applied, weights) = train(&[sound, ([1, 5], [0, -1]), ([1, 4], [0, 3]), ([9, 9], [9, 9]), sound]);
    assert_eq!((applied, weights), (vec![true, false, false, false, true], train(&[sound; 2]).1));

    let mut weight = Param::new(three(device));
    let step = |gradient: Tensor, weight: &mut Param| {
        let mut gradients = Gradients::default();
        gradients.insert(weight, gradient);
        Sgd::new(1.0).step(weight, gradients)
    };
    let bad = || three(device).gather(0, ints(&[0, 1, 3], device));
    message(step(bad(), &mut weight));
    drop(bad());
    message(step(three(device), &mut weight));
    assert_eq!(weight.tensor().to_vec::<f32>().unwrap(), [1.0, 2.0, 3.0]);
}

fn an_error_follows_its_tensor_to_another_thread(device: &Device) {
    let elsewhere = |work: &(dyn Fn() -> Result<()> + Sync)| thread::scope(|scope| scope.spawn(work).join().unwrap());
    let bad = three(device).gather(0, ints(&[3], device));
    elsewhere(&|| three(device).to_vec::<f32>().and_then(|_| device.sync())).unwrap();
    message(elsewhere(&|| (bad.clone() * Param::new(three(device)).tensor()).sum_all().backward().map(drop)));
}

fn more_checks_than_can_be_in_flight_all_count(device: &Device) {
    for bad in [0, 63, 64, 199] {
        let pick = |at: i32| three(device).gather(0, ints(&[if at == bad { 3 + at } else { at % 3 }], device));
        let picks = Vec::from_iter((0..200).map(pick));
        let said = message(picks.iter().cloned().reduce(|a, b| a + b).unwrap().item::<f32>());
        assert!(said.contains(&format!("index {} is", 3 + bad)), "{said}");
        assert_eq!(picks.iter().filter(|pick| pick.item::<f32>().is_err()).count(), 1);
    }
}
