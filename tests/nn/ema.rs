use ebbtide::{nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_values_close, cases, tolerance};

use crate::support::{assert_fails, assert_panics, names, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        weights_are_averaged_and_state_is_copied,
        narrow_and_tied_weights_move_once_in_f32,
        a_run_resumes_with_its_average,
        an_average_is_among_what_training_changes,
        an_update_goes_through_the_host,
        another_model_is_refused,
    ]
}

type Net = (Conv2d, BatchNorm2d);

fn net(seed: u64, device: &Device) -> Net {
    let init = &mut Init::new(device, seed);
    (Conv2d::new(2, 3, 2, init).without_bias(), BatchNorm2d::new(3, init))
}

fn step(net: &mut Net, optimizer: &mut Sgd) {
    let x = random([4, 2, 3, 3], 7, net.0.weight.tensor().device());
    let gradients = net.1.forward(net.0.forward(x)).exp().mean_all().backward().unwrap();
    optimizer.step(net, gradients).unwrap();
}

fn weights_are_averaged_and_state_is_copied(device: &Device) {
    let (mut model, mut optimizer) = (net(0, device), Sgd::new(0.5));
    let mut ema = Ema::new(net(1, device), &model, 0.9).unwrap();
    let mut expected = snapshot(&model);
    assert_eq!((snapshot(&ema), names(&ema)), (expected.clone(), names(&model)));
    for decay in [0.9, 0.9, 0.0, 0.5, 1.0] {
        step(&mut model, &mut optimizer);
        ema.set_decay(decay);
        device.reset_peak();
        let before = device.memory_stats().allocated;
        ema.update(&model).unwrap();
        assert_eq!(device.memory_stats().peak_allocated, before, "an update is in place");
        for (averages, (_, param)) in expected.iter_mut().zip(model.parameters()) {
            let kept = if param.is_state() { 0.0 } else { decay as f32 };
            averages
                .iter_mut()
                .zip(read(&param.tensor()))
                .for_each(|(old, new)| *old = kept * *old + (1.0 - kept) * new);
        }
        assert_values_close(&snapshot(&ema).concat(), &expected.concat(), tolerance(DType::F32));
    }
    ema.set_training(true);
    let before = snapshot(&ema);
    assert!(!ema.module.1.forward(random([2, 3, 2, 2], 1, device)).is_tracked());
    assert_eq!(snapshot(&ema), before, "it stays in evaluation");
}

fn narrow_and_tied_weights_move_once_in_f32(device: &Device) {
    let ones = |value| Tensor::full([2, 2], value, DType::BF16, device);
    let [model, copy] = [1.0, 5.0].map(|value| vec![Param::new(ones(value)); 2]);
    let mut ema = Ema::new(copy, &model, 1.0 - 1.0 / 1024.0).unwrap();
    model[0].set(ones(2.0)).unwrap();
    model.freeze();
    ema.update(&model).unwrap();
    assert_eq!(snapshot(&ema), [[1.0 + 1.0 / 1024.0; 4]; 2]);
}

fn a_run_resumes_with_its_average(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let start = |seed| {
        let model = net(seed, device);
        let ema = Ema::new(net(9, device), &model, 0.75).unwrap();
        ((model, ema), Sgd::new(0.5).momentum(0.9))
    };
    let train = |((model, ema), optimizer): &mut ((Net, Ema<Net>), Sgd)| {
        for _ in 0..2 {
            step(model, optimizer);
            ema.update(model).unwrap();
        }
    };
    let (mut straight, mut resumed) = (start(0), start(1));
    train(&mut straight);
    straight.1.save(&straight.0, &path, &[]).unwrap();
    resumed.1.load(&resumed.0, &Weights::open(&path).unwrap()).unwrap();
    train(&mut straight);
    train(&mut resumed);
    assert_values_close(&snapshot(&resumed.0).concat(), &snapshot(&straight.0).concat(), tolerance(DType::F32));

    let (plain, (_, ema)) = (net(2, device), &straight.0);
    ema.save(&path).and_then(|()| plain.load(&path)).unwrap();
    assert_eq!(snapshot(&plain), snapshot(ema));
}

fn an_average_is_among_what_training_changes(device: &Device) {
    let both = (net(0, device), Ema::new(net(1, device), &net(0, device), 0.9).unwrap());
    assert_eq!(names(&both.without_frozen().without_frozen()), names(&both));
}

fn an_update_goes_through_the_host(device: &Device) {
    // The CPU has no host beside it.
    for device in [device, &Device::dry()].into_iter().filter(|device| device.kind() != DeviceKind::Cpu) {
        device.set_host_limit(Bytes(1 << 30)).and_then(|()| device.set_budget(Bytes(8 << 20))).unwrap();
        let full = |value| Tensor::full([1 << 18], value, DType::F32, device);
        let [model, copy] = [1.0, 0.0].map(|value| [(); 8].map(|()| Param::new(full(value))));
        let mut ema = Ema::new(copy, &model, 0.75).unwrap();
        model.iter().for_each(|param| param.set(full(5.0)).unwrap());
        ema.update(&model).unwrap();
        assert!(device.memory_stats().updated_on_host > Bytes(0));
        assert!(device.kind() == DeviceKind::Dry || snapshot(&ema).concat().iter().all(|&value| value == 2.0));
    }
}

fn another_model_is_refused(device: &Device) {
    let layer = |inputs| Linear::new(inputs, 2, &mut Init::new(device, 0));
    assert_fails(Ema::new(layer(3), &layer(4), 0.9), &["`weight`", "[2, 3]", "[2, 4]"]);
    assert_fails(Ema::new(layer(3), &layer(3).without_bias(), 0.9), &["the model has no `bias`"]);
    assert_fails(Ema::new(layer(3).without_bias(), &layer(3), 0.9), &["it has no `bias`"]);
    let weight = layer(3).weight;
    assert_fails(Ema::new(weight.clone(), &weight, 0.9), &["second model"]);
    assert!(weight.is_trainable());
    assert_panics("from 0 to 1", || Ema::new(layer(3), &layer(3), 1.5));
}
