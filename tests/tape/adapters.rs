//! A layer and its low-rank adapter: what runs as one product, and that this changes no bits under any budget.

use ebbtide::{
    DType, Device, Param, Result, Tensor,
    nn::{Optimizer, Sgd},
    op::TapeEntry,
};
use ebbtide_testing::{Case, assert_values_close, cases, new_device_like, tolerance};

use crate::{
    fusion::{bits, launches, unfused},
    offloading::confine,
    support::{MIB, checkpoint_if, evicted, peak_of, random, read, within_room},
};

pub fn cases() -> Vec<Case> {
    cases![
        an_adapter_joins_its_layer_each_way_however_it_is_written,
        an_adapter_rounds_alike_wherever_a_checkpoint_ends,
        an_adapter_beside_a_relu_rounds_alike_in_a_checkpoint,
        a_scale_on_an_adapters_gradient_rounds_alike_whether_or_not_it_takes_a_pass,
        adapters_round_alike_within_any_budget,
        adapters_round_alike_whatever_is_done_with_the_gradients,
    ]
}

const WIDTH: usize = 64;
const RANK: usize = 8;
const PRODUCT: &str = "a matrix product";

struct Layer {
    base: Tensor,
    down: Param,
    up: Param,
}

impl Layer {
    fn new(seed: u64, dtype: DType, device: &Device) -> Self {
        let weight = |shape: [usize; 2], part| random(shape, 3 * seed + part, device) * 0.2;
        let [down, up] = [weight([RANK, WIDTH], 1), weight([WIDTH, RANK], 2)].map(Param::new);
        let layer = Self { base: weight([WIDTH, WIDTH], 0).cast(dtype), down, up };
        device.sync().unwrap();
        layer
    }

    fn base(&self, x: &Tensor) -> Tensor {
        x.clone().linear(self.base.clone(), None)
    }

    fn down(&self, x: &Tensor) -> Tensor {
        x.clone().linear(self.down.tensor(), None)
    }

    fn up(&self, low: Tensor) -> Tensor {
        low.linear(self.up.tensor(), None)
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        self.base(x) + self.up(self.down(x) * 2.0)
    }
}

fn input(rows: usize, dtype: DType, device: &Device) -> Tensor {
    let x = random([rows, WIDTH], 99, device).cast(dtype).tracked();
    device.sync().unwrap();
    x
}

/// The output, and the gradients of the input and the adapters.
fn results(y: Tensor, x: &Tensor, layers: &[Layer]) -> Result<Vec<Tensor>> {
    let ones = Tensor::ones(y.shape(), y.dtype(), y.device());
    let gradients = ones.check().and_then(|()| y.clone().backward_from(ones))?;
    let weights = layers.iter().flat_map(|layer| [&layer.down, &layer.up]).map(|weight| gradients.get(weight));
    Ok([Some(&y), gradients.of(x)].into_iter().chain(weights).map(|tensor| tensor.unwrap().clone().detach()).collect())
}

/// Each pair of layers shares an input, as attention's projections do.
fn blocks(x: &Tensor, layers: &[Layer]) -> Tensor {
    layers.as_chunks().0.iter().fold(x.clone(), |x, [gate, value]| gate.forward(&x).tanh() * value.forward(&x) + x)
}

fn an_adapter_joins_its_layer_each_way_however_it_is_written(device: &Device) {
    let ways: [fn(&Layer, &Tensor) -> Tensor; 4] = [
        Layer::forward,
        |layer, x| layer.base(x) + layer.up(layer.down(x)) * 2.0,
        |layer, x| layer.up(layer.down(x) * 2.0) + layer.base(x),
        |layer, x| x.clone() + layer.forward(x),
    ];
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let (layers, x) = ([Layer::new(0, dtype, device)], input(300, dtype, device));
        for (index, way) in ways.into_iter().enumerate() {
            let (y, kernels) = launches(device, || Ok(way(&layers[0], &x)));
            assert_eq!(kernels, [PRODUCT; 2], "way {index} in {dtype}");
            let (fused, kernels) = launches(device, || results(y, &x, &layers));
            // Two for the weights, one for the low rank, and one for the input if the layer's rule follows the adapter's.
            let products = kernels.iter().filter(|&&name| name == PRODUCT).count();
            assert_eq!(products, if index == 2 { 5 } else { 4 }, "way {index} in {dtype}: {kernels:?}");
            // One pass fills the output's gradient. `f16` takes another to scale it, and the residual sum one to add it.
            let passes = 1 + usize::from(index == 1 && dtype == DType::F16);
            assert!(
                kernels.len() - products <= passes + usize::from(index == 3),
                "way {index} in {dtype}: {kernels:?}"
            );
            let expected = unfused(device, || results(way(&layers[0], &x), &x, &layers)).unwrap();
            for (fused, expected) in fused.iter().zip(&expected) {
                assert_values_close(&read(fused), &read(expected), tolerance(dtype));
            }
        }
    }
}

fn an_adapter_rounds_alike_wherever_a_checkpoint_ends(device: &Device) {
    let (layers, x) = ([Layer::new(0, DType::BF16, device)], input(40, DType::BF16, device));
    let run = |choice: usize, scale: f32| {
        let (layer, has) = (&layers[0], |region: usize| choice >> region & 1 == 1);
        let y = checkpoint_if(has(0), || {
            let hidden = x.clone().tanh();
            let base = checkpoint_if(has(1), || layer.base(&hidden));
            let low = checkpoint_if(has(2), || layer.down(&hidden));
            let change = checkpoint_if(has(3), || layer.up(low));
            checkpoint_if(has(4), || (base + change * scale + hidden).gelu()).gelu()
        });
        Vec::from_iter(results(y, &x, &layers).unwrap().iter().map(bits))
    };
    for scale in [0.3, 4.0] {
        let plain = run(0, scale);
        (1..32).for_each(|choice| assert!(run(choice, scale) == plain, "regions {choice:05b}, scale {scale}"));
    }
}

/// Outside a checkpoint the ReLU keeps one bit an element, and so its rule launches a kernel.
fn an_adapter_beside_a_relu_rounds_alike_in_a_checkpoint(device: &Device) {
    let (layers, x) = ([Layer::new(0, DType::BF16, device)], input(MIB / WIDTH, DType::BF16, device));
    let run = |is_checkpointed| {
        let layer = &layers[0];
        let y = checkpoint_if(is_checkpointed, || {
            let sum = x.clone().linear_relu(layer.base.clone(), None) + layer.up(layer.down(&x));
            sum.softmax(1).tanh()
        });
        Vec::from_iter(results(y, &x, &layers).unwrap().iter().map(bits))
    };
    assert!(run(true) == run(false));
}

fn a_scale_on_an_adapters_gradient_rounds_alike_whether_or_not_it_takes_a_pass(device: &Device) {
    let (layers, x) = ([Layer::new(0, DType::BF16, device)], input(3000, DType::BF16, device));
    let run = |takes_a_pass: bool, scale: f32| {
        let make_gradient = |y: Tensor| {
            let entry = TapeEntry::new([&y]);
            entry.record(y.detach(), move |dy, slots| {
                takes_a_pass.then(|| dy.check().unwrap());
                slots.add(0, dy);
            })
        };
        // The second use adds into the weights' gradients.
        let layer = &layers[0];
        let adapted = |x: &Tensor| layer.base(x) + make_gradient(layer.up(layer.down(x) * 0.3)) * scale;
        Vec::from_iter(results(adapted(&adapted(&x)), &x, &layers).unwrap().iter().map(bits))
    };
    for scale in [2.0, 1.0 / 4096.0, 0.3] {
        assert!(run(true, scale) == run(false, scale), "{scale}");
    }
}

fn adapters_round_alike_within_any_budget(device: &Device) {
    let layers = Vec::from_iter((0..16).map(|seed| Layer::new(seed, DType::BF16, device)));
    let x = input(4096, DType::BF16, device);
    let step = || Ok(Vec::from_iter(results(blocks(&x, &layers), &x, &layers)?.iter().map(bits)));
    let (plain, peak) = (step().unwrap(), peak_of(device, step));
    for spared in [2 * MIB, 5 * MIB, 8 * MIB] {
        let before = evicted(device);
        assert!(within_room(peak - spared, device, step).unwrap() == plain, "with {spared} bytes less");
        assert!(evicted(device) > before);
    }
}

fn adapters_round_alike_whatever_is_done_with_the_gradients(device: &Device) {
    let trained = |is_offloaded: bool, is_during_backward: bool| {
        let device = &new_device_like(device);
        if is_offloaded {
            confine(2 * MIB, device).unwrap();
        }
        let layers = Vec::from_iter((0..8).map(|seed| Layer::new(seed, DType::BF16, device)));
        let uploads = Vec::from_iter((0..16).map(|seed| Tensor::from_slice(&[seed; MIB / 16], [MIB / 16], device)));
        let mut weights = Vec::from_iter(layers.iter().flat_map(|layer| [layer.down.clone(), layer.up.clone()]));
        let loss = blocks(&input(1024, DType::BF16, device), &layers).mean_all();
        match is_during_backward {
            true => drop(Sgd::new(0.1).step_during_backward(&mut weights, loss).unwrap()),
            false => Sgd::new(0.1).step(&mut weights, loss.backward().unwrap()).unwrap(),
        }
        drop(uploads);
        assert_eq!(device.memory_stats().peak_on_host.0 > 0, is_offloaded);
        Vec::from_iter(weights.iter().flat_map(|weight| bits(&weight.tensor())))
    };
    let plain = trained(false, false);
    assert!(trained(true, false) == plain && trained(false, true) == plain && trained(true, true) == plain);
}
