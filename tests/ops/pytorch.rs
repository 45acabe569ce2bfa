//! Ops against the values and gradients that `scripts/op_fixtures.py` recorded from PyTorch.

use ebbtide::{nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_close, assert_values_close, cases, tolerance};

use crate::{
    check::{only, split},
    failure::named,
    input::{FLOATS, Lie},
};

pub fn cases() -> Vec<Case> {
    cases![activations, powers, floor_division, deviations, rolls, selections, scans, einsums, grid_samples]
}

struct Recorded<'a> {
    file: Weights,
    device: &'a Device,
}

impl<'a> Recorded<'a> {
    fn open(device: &'a Device) -> Self {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ops/pytorch.safetensors");
        Self { file: Weights::open(path).unwrap(), device }
    }

    /// What follows `prefix` in the names of the cases that have it.
    fn variants(&self, prefix: &str) -> Vec<&str> {
        self.file.names().filter_map(|name| name.strip_prefix(prefix)?.strip_suffix("/y")).collect()
    }

    fn unary(&self, case: &str, op: impl Fn(Tensor) -> Tensor) {
        self.check(case, |inputs| op(only(inputs)));
    }

    fn binary(&self, case: &str, op: impl Fn(Tensor, Tensor) -> Tensor) {
        self.check(case, |inputs| {
            let [a, b] = split(inputs);
            op(a, b)
        });
    }

    /// In each dtype and layout, then within a checkpoint, and on a dry device.
    fn check(&self, case: &str, op: impl Fn(Vec<Tensor>) -> Tensor) {
        let key = |part: &str| format!("{case}/{part}");
        let upload = |part: &str, lie: Lie, dtype, device| {
            Some(lie.floats(&self.file.floats(&key(part)).ok()?, self.file.shape(&key(part))?, dtype, device))
        };
        let inputs =
            |lie, dtype, device| Vec::from_iter((0..).map_while(|at| upload(&format!("x{at}"), lie, dtype, device)));
        let compare = |part: &str, actual: &Tensor, dtype| {
            named(part, || {
                assert_eq!((Some(&actual.shape()[..]), actual.dtype()), (self.file.shape(&key(part)), dtype));
                assert_close(actual, &self.file.floats(&key(part)).unwrap(), tolerance(dtype));
            });
        };
        let gradients = |lie, dtype, is_checkpointed| {
            let inputs = Vec::from_iter(inputs(lie, dtype, self.device).into_iter().map(Tensor::tracked));
            // Only what is made within a checkpoint is made again, and a product with 1 changes no bit.
            let within = || op(inputs.iter().map(|x| x * 1.0).collect()) * 1.0;
            let y = if is_checkpointed { checkpoint(within) } else { op(inputs.clone()) };
            compare("y", &y, dtype);
            let dy = upload("dy", lie, dtype, self.device).unwrap();
            let gradients = if y.is_tracked() { y.backward_from(dy).unwrap() } else { Gradients::default() };
            let mut values = Vec::new();
            for (index, x) in inputs.iter().enumerate() {
                let (part, gradient) = (format!("dx{index}"), gradients.of(x));
                assert_eq!(gradient.is_some(), self.file.shape(&key(&part)).is_some(), "whether there is a {part}");
                gradient.inspect(|gradient| compare(&part, gradient, dtype));
                values.extend(gradient.iter().flat_map(|gradient| gradient.to_vec::<f32>().unwrap()));
            }
            values
        };
        for (dtype, lie) in FLOATS.into_iter().flat_map(|dtype| Lie::ALL.map(|lie| (dtype, lie))) {
            named(format!("{case} in {dtype}, {lie:?}"), || {
                compare("y", &op(inputs(lie, dtype, self.device)), dtype);
                let plain = gradients(lie, dtype, false);
                if lie == Lie::RowMajor {
                    let replayed = gradients(lie, dtype, true);
                    if self.device.kind() == DeviceKind::Cpu {
                        assert_values_close(&replayed, &plain, 0.0);
                    }
                }
            });
        }
        let dry = Device::dry();
        let x = (0..).map_while(|at| self.file.shape(&key(&format!("x{at}"))));
        let y = op(x.map(|shape| Tensor::zeros(shape, DType::BF16, &dry).tracked()).collect());
        y.check().unwrap();
        if y.is_tracked() {
            y.sum_all().backward().unwrap();
        }
    }
}

fn activations(device: &Device) {
    let recorded = Recorded::open(device);
    recorded.unary("rsqrt", Tensor::rsqrt);
    recorded.unary("leaky_relu", |x| x.leaky_relu(0.2));
    recorded.unary("elu", |x| x.elu(1.5));
    recorded.unary("elu near 0", |x| x.elu(1.0));
    recorded.unary("softplus", Tensor::softplus);
    recorded.unary("softplus far out", Tensor::softplus);
    recorded.unary("sign", Tensor::sign);
    recorded.unary("floor", Tensor::floor);
    recorded.unary("round", Tensor::round);
}

fn powers(device: &Device) {
    let recorded = Recorded::open(device);
    recorded.binary("pow", Tensor::pow);
    recorded.binary("pow at 0", Tensor::pow);
    recorded.unary("pow tied", |x| x.clone().pow(&x));
    recorded.unary("rsqrt", |x| x.pow(-0.5));
}

fn floor_division(device: &Device) {
    let recorded = Recorded::open(device);
    recorded.binary("floor_divide", Tensor::floor_divide);
    recorded.binary("remainder", Tensor::remainder);
    recorded.unary("remainder of a number", |x| x.remainder(-0.75));
    recorded.unary("remainder tied", |x| x.clone().remainder(x));
}

fn deviations(device: &Device) {
    let recorded = Recorded::open(device);
    recorded.unary("std", |x| x.std([0, -1], 1));
    recorded.unary("std kept", |x| x.std_keep_axes([1], 0));
    recorded.unary("std of equal values", |x| x.std([-1], 1));
    recorded.unary("std past f16's squares", |x| x.std([0], 1));
}

fn rolls(device: &Device) {
    let recorded = Recorded::open(device);
    recorded.unary("roll", |x| x.roll(1, -1).roll(-1, 7));
    recorded.unary("roll by half", |x| x.roll(2, 2).roll(1, 3));
}

fn selections(device: &Device) {
    let recorded = Recorded::open(device);
    recorded.binary("masked_select", |x, y| x.masked_select(y.gt(0)).unwrap());
    recorded.unary("masked_select tied", |x| x.clone().masked_select(x.gt(0)).unwrap());
    recorded.unary("masked_select of none", |x| x.clone().masked_select(x.gt(9)).unwrap());
}

fn scans(device: &Device) {
    let recorded = Recorded::open(device);
    for axis in [0, 1, -1] {
        recorded.unary(&format!("cumsum {axis}"), |x| x.cumsum(axis));
    }
    recorded.binary("linear_scan", |x, decay| x.linear_scan(1, decay));
    recorded.binary("linear_scan broadcast", |x, decay| x.linear_scan(-1, decay));
    recorded.binary("linear_scan of one step", |x, decay| x.linear_scan(0, decay));
    recorded.unary("linear_scan tied", |x| x.clone().linear_scan(0, x));
    recorded.check("selective scan", |inputs| {
        let [x, delta, a, b, c] = split(inputs);
        let decay = (delta.clone().unsqueeze(-1) * a).exp();
        let states = ((delta * x).unsqueeze(-1) * b.unsqueeze(2)).linear_scan(1, decay);
        (states * c.unsqueeze(2)).sum([-1])
    });
}

fn einsums(device: &Device) {
    let recorded = Recorded::open(device);
    let equations = recorded.variants("einsum ");
    assert_eq!(equations.len(), 19);
    for equation in equations.into_iter().filter(|&equation| equation != "tied") {
        recorded.check(&format!("einsum {equation}"), |inputs| Tensor::einsum(equation, inputs));
    }
    recorded.unary("einsum tied", |x| Tensor::einsum("ij,kj->ik", [x.clone(), x]));
}

fn grid_samples(device: &Device) {
    let recorded = Recorded::open(device);
    let variants = recorded.variants("grid_sample ");
    assert_eq!(variants.len(), 25);
    for variant in variants.into_iter().filter(|&variant| variant != "tied") {
        let options = GridSampleOptions::new().align_corners(variant.ends_with("True"));
        let options = if variant.contains("nearest") { options.nearest() } else { options };
        let options = match variant.split(' ').nth(2) {
            Some("border") => options.padding(GridPadding::Border),
            Some("reflection") => options.padding(GridPadding::Reflection),
            _ => options,
        };
        recorded.binary(&format!("grid_sample {variant}"), |x, grid| x.grid_sample(grid, options));
    }
    recorded.unary("grid_sample tied", |x| x.clone().grid_sample(x, GridSampleOptions::new()));
}
