use std::sync::{Arc, Mutex};

use ebbtide::{Error, nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_values_close, cases, tolerance};

use crate::support::{assert_fails, assert_panics, crowd, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        a_rule_for_adamw_takes_its_steps,
        a_step_is_one_kernel_a_weight_and_takes_no_memory,
        any_op_gives_what_it_gives_outside_a_rule,
        a_gradient_that_is_not_finite_changes_nothing,
        a_step_without_room_changes_nothing,
        tensors_that_are_kept_keep_their_values,
        a_saved_run_resumes,
        a_step_goes_through_the_host,
        mistakes_name_their_cause,
    ]
}

fn adamw() -> CustomOptimizer<2> {
    CustomOptimizer::new("my AdamW", 0.1, ["m", "v"], |step, weight, gradient, [m, v]| {
        let [c1, c2] = [0.9_f64, 0.999].map(|beta| (1.0 - beta.powf(step.number as f64)) as f32);
        let (m, v) = (&m + (&gradient - &m) * 0.1, &v + (&gradient * &gradient - &v) * 0.001);
        let change = &m / c1 * step.lr / ((&v / c2).sqrt() + 1e-8);
        (weight * (1.0 - step.lr * step.weight_decay) - change, [m, v])
    })
    .weight_decay(0.01)
}

/// A tied weight that lies channels-last, a vector, a scalar and an empty one.
fn model(seed: u64, device: &Device) -> Vec<Param> {
    let tied = Param::new(random([3, 5, 3, 3], seed, device).channels_last());
    let others = [&[37][..], &[], &[0, 2]].map(|shape| Param::new(random(shape, seed + 1, device)));
    [tied.clone(), tied].into_iter().chain(others).collect()
}

fn loss(model: &[Param]) -> Tensor {
    model.iter().map(|param| (param.tensor() * 3.0).sin().sum_all()).reduce(|a, b| a + b).unwrap()
}

#[expect(clippy::ptr_arg, reason = "a slice cannot become a `dyn Module`")]
fn train(optimizer: &mut dyn Optimizer, model: &mut Vec<Param>, steps: usize) {
    for _ in 0..steps {
        let gradients = loss(model).backward().unwrap();
        optimizer.step(model, gradients).unwrap();
    }
}

fn a_rule_for_adamw_takes_its_steps(device: &Device) {
    let group = || ParamGroup::new(|name| name == "2").lr_factor(0.5).weight_decay(0.3);
    let [mut expected, mut stepped, mut during] = [(); 3].map(|()| model(0, device));
    train(&mut AdamW::new(0.1).group(group()), &mut expected, 4);
    train(&mut adamw().group(group()), &mut stepped, 4);
    assert_values_close(&snapshot(&stepped).concat(), &snapshot(&expected).concat(), tolerance(DType::F32));
    let mut optimizer = adamw().group(group());
    for _ in 0..4 {
        let loss = loss(&during);
        optimizer.step_during_backward(&mut during, loss).unwrap();
    }
    assert_eq!(snapshot(&during), snapshot(&stepped));
}

fn a_step_is_one_kernel_a_weight_and_takes_no_memory(device: &Device) {
    for device in [device, &Device::dry()] {
        let (mut model, mut optimizer) = (model(0, device)[..3].to_vec(), adamw());
        train(&mut optimizer, &mut model, 1);
        let gradients = loss(&model).backward().unwrap();
        device.sync().unwrap();
        device.reset_peak();
        let before = device.memory_stats().allocated;
        let ((), timeline) = device.timeline(|| optimizer.step(&mut model, gradients)).unwrap();
        let ops = Vec::from_iter(timeline.points.iter().map(|point| point.op));
        assert_eq!(ops, ["a check of the gradients", "a custom optimiser's step", "a custom optimiser's step"]);
        assert_eq!(device.memory_stats().peak_allocated, before);
    }
}

fn any_op_gives_what_it_gives_outside_a_rule(device: &Device) {
    type Rule = fn(Tensor, Tensor, Tensor) -> (Tensor, Tensor);
    let rules: [Rule; 8] = [
        // A trust ratio, as in LAMB.
        |w, g, m| {
            let (m, norm) = (m * 0.9 + g, |x: &Tensor| (x * x).sum_all().sqrt());
            (&w - &m * (norm(&w) / norm(&m)) * 0.1, m)
        },
        |w, g, m| (w - g.clone().matmul(m.clone().transpose(0, 1)).tanh(), m + g),
        // These read elements that another thread overwrites.
        |w, g, m| (w.transpose(0, 1) - &g, m.roll(1, 3) + g),
        |w, g, m| (&w - w.clone().narrow(0, 0, 1) * g, m),
        |w, g, m| (m + g, w),
        |w, g, _| (w - g.clone().dropout(0.5, &mut Generator::new(1)), g),
        // More ops, and more inputs, than one kernel holds.
        |w, g, m| ((0..300).fold(w, |w, _| w - &g * 0.001), m),
        |w, g, m| (g.chunk(0, 24).into_iter().fold(w, |w, row| w - row * 0.01), m),
    ];
    for (index, rule) in rules.into_iter().enumerate() {
        let mut optimizer = CustomOptimizer::new("test", 0.0, ["m"], move |_, w, g, [m]| {
            let (w, m) = rule(w, g, m);
            (w, [m])
        });
        let mut param = Param::new(random([24, 24], 1, device));
        let (mut w, mut m) = (random([24, 24], 1, device), Tensor::zeros([24, 24], DType::F32, device));
        for seed in 2..5 {
            let mut gradients = Gradients::default();
            gradients.insert(&param, random([24, 24], seed, device));
            optimizer.step(&mut param, gradients).unwrap();
            (w, m) = rule(w, random([24, 24], seed, device), m);
            assert!(read(&param.tensor()) == read(&w), "rule {index}");
        }
    }
}

fn a_gradient_that_is_not_finite_changes_nothing(device: &Device) {
    let [mut expected, mut actual] = [(); 2].map(|()| model(0, device));
    let mut optimizer = adamw();
    train(&mut adamw(), &mut expected, 2);
    train(&mut optimizer, &mut actual, 1);
    let mut gradients = loss(&actual).backward().unwrap();
    gradients.insert(&actual[2], Tensor::full([37], f64::NAN, DType::F32, device));
    let outcome = optimizer.step(&mut actual, gradients).and_then(|()| device.sync());
    assert!(matches!(outcome, Err(Error::NotFinite(_))), "{outcome:?}");
    train(&mut optimizer, &mut actual, 1);
    assert_eq!(snapshot(&actual), snapshot(&expected));
}

fn a_step_without_room_changes_nothing(device: &Device) {
    // Each product is kept until the step ends, and only the first fits.
    let mut optimizer = CustomOptimizer::new("test", 0.0, [], |_, w, g, []| (w - g.cumsum(0), []));
    let mut model = [[4, 4], [1024, 1024]].map(|shape| Param::new(random(shape, 1, device))).to_vec();
    train(&mut optimizer, &mut model, 1);
    let (before, gradients) = (snapshot(&model), loss(&model).backward().unwrap());
    let ballast = crowd(device, 1 << 20);
    let outcome = optimizer.step(&mut model, gradients);
    drop(ballast);
    device.clear_budget();
    assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{outcome:?}");
    assert!(snapshot(&model) == before);
}

fn tensors_that_are_kept_keep_their_values(device: &Device) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let mut optimizer = CustomOptimizer::new("test", 0.0, ["count"], move |_, w, _, [count]| {
        log.lock().unwrap().extend([count.clone(), &w * 2.0]);
        (w + 1.0, [count + 1.0])
    });
    let mut model = vec![Param::new(Tensor::ones([2], DType::F32, device))];
    let old = model[0].tensor();
    train(&mut optimizer, &mut model, 3);
    let seen = Vec::from_iter(seen.lock().unwrap().iter().map(|tensor| read(tensor)[0]));
    assert_eq!((seen, read(&old)), (vec![0.0, 2.0, 1.0, 4.0, 2.0, 6.0], vec![1.0; 2]));
}

fn a_saved_run_resumes(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let (mut first, mut straight, mut second, mut resumed) = (adamw(), model(0, device), adamw(), model(5, device));
    train(&mut first, &mut straight, 2);
    first.save(&straight, &path, &[]).unwrap();
    let file = Weights::open(&path).unwrap();
    second.load(&resumed, &file).unwrap();
    train(&mut first, &mut straight, 2);
    train(&mut second, &mut resumed, 2);
    assert_eq!(snapshot(&resumed), snapshot(&straight));
    assert_fails(AdamW::new(0.1).load(&resumed, &file), &["my AdamW"]);
}

fn a_step_goes_through_the_host(device: &Device) {
    let build = |device| Vec::from_iter((0..8).map(|seed| Param::new(random([1 << 18], seed, device))));
    let dry = Device::dry();
    let mut expected = build(device);
    train(&mut adamw(), &mut expected, 3);
    let expected = snapshot(&expected);
    // The CPU has no host beside it.
    for device in [device, &dry].into_iter().filter(|device| device.kind() != DeviceKind::Cpu) {
        device.set_host_limit(Bytes(1 << 30)).and_then(|()| device.set_budget(Bytes(12 << 20))).unwrap();
        let mut model = build(device);
        train(&mut adamw(), &mut model, 3);
        assert!(device.memory_stats().updated_on_host > Bytes(0));
        assert!(device.kind() == DeviceKind::Dry || snapshot(&model) == expected);
    }
}

fn mistakes_name_their_cause(device: &Device) {
    assert_panics("distinct names", || CustomOptimizer::new("test", 0.1, ["m", "m"], |_, w, _, state| (w, state)));
    let names = ["a", "b", "c", "d", "e", "f"];
    assert_panics("the most is 5", || CustomOptimizer::new("test", 0.1, names, |_, w, _, state| (w, state)));
    let mut optimizer = CustomOptimizer::new("test", 0.1, [], |step, w, g, []| match step.name {
        "2" => (w.sum_all(), []),
        _ => (w - g, []),
    });
    let mut model = model(0, device);
    let before = snapshot(&model);
    assert_panics("the rule of test must give tensors like `2`", || train(&mut optimizer, &mut model, 1));
    assert_eq!(snapshot(&model), before);
}
