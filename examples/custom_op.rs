//! Adds an op from outside the crate: softplus, `ln(1 + eˣ)`. Checkpoints and budgets need nothing more from it.

use ebbtide::op::{Call, CudaCall, CudaGrid, CudaSource, HostInput, HostOutput, Kernel, TapeEntry, grad_check};
use ebbtide::{Result, prelude::*};

static SOURCE: CudaSource = CudaSource::new(
    "softplus.cu",
    r#"extern "C" __global__ void softplus(Array x, Array y, long long count) {
        long long i = thread_index();
        if (i >= count) return;
        float value = load(x, i);
        store(y, i, fmaxf(value, 0.0f) + log1pf(expf(-fabsf(value))));
    }"#,
);

struct Softplus;

impl Kernel for Softplus {
    fn name(&self) -> &'static str {
        "softplus"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (x, formula) = (inputs[0].to_f32(), |x: f32| x.max(0.0) + (-x.abs()).exp().ln_1p());
        outputs[0].with_f32(|y| y.iter_mut().zip(x.iter()).for_each(|(y, &x)| *y = formula(x)));
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let (x, y) = (&call.inputs[0], &call.outputs[0]);
        let arguments = [x.into(), y.into(), x.count().into()];
        // SAFETY: the arguments match the source, and `softplus` makes both arrays row-major and of one shape.
        unsafe { call.launch(&SOURCE, "softplus", CudaGrid::covering(x.count()), &arguments) }
    }
}

/// Its derivative is `sigmoid(x)`. Saves `x`.
fn softplus(x: Tensor) -> Tensor {
    let entry = TapeEntry::new([&x]);
    let x = x.detach().contiguous();
    let y = Call::new(x.device(), Softplus).input(&x).output(x.shape(), x.dtype()).run();
    let Some(x) = entry.save_for(0, &x) else { return y };
    entry.record(y, move |dy, slots| slots.add(0, dy * x.take().sigmoid()))
}

fn main() -> Result<()> {
    let (device, mut generator) = (Device::best()?, Generator::new(0));
    grad_check(&[Tensor::normal([4, 8], 0.0, 1.0, &mut generator, &device)], |x| softplus(x[0].clone()))?;
    println!("the gradient agrees with finite differences on {}", device.name());

    let x = Tensor::normal([1024, 1024], 0.0, 1.0, &mut generator, &device).tracked();
    let block = |x| (0..6).fold(x, |x, _| softplus(x));
    let step = |label: &str, block: &dyn Fn(Tensor) -> Tensor| -> Result<Vec<f32>> {
        device.reset_peak();
        let gradients = (0..6).fold(x.clone(), |x, _| block(x)).sum_all().backward()?;
        println!("36 layers, {label}: a peak of {}", device.memory_stats().peak_allocated);
        gradients.of(&x).expect("x is tracked").to_vec()
    };
    let plain = step("plain", &block)?;
    assert!(step("in 6 checkpoints", &|x| checkpoint(|| block(x)))? == plain);
    device.set_budget(Bytes(48 << 20))?;
    assert!(step("within a budget of 48 MiB", &block)? == plain);
    println!("all three give the same gradient, bit for bit");
    Ok(())
}
