//! Kernels of a user's own.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use ebbtide::{
    Device, Result, Tensor,
    op::{Call, CudaCall, CudaGrid, CudaSource, HostInput, HostOutput, Kernel, TapeEntry},
};

use crate::support::{backward_from_ones, input};

static SOURCE: CudaSource = CudaSource::new(
    "tape_tests.cu",
    r#"extern "C" __global__ void halve(Array x, Array y, long long count) {
        long long i = thread_index();
        if (i < count) store(y, i, 0.5f * load(x, i));
    }
    extern "C" __global__ void square_and_cube(Array x, Array square, Array cube, long long count) {
        long long i = thread_index();
        if (i >= count) return;
        float value = load(x, i);
        store(square, i, value * value);
        store(cube, i, value * value * value);
    }"#,
);

#[derive(Clone, Default)]
pub struct Halve {
    launches: Arc<AtomicUsize>,
}

impl Kernel for Halve {
    fn name(&self) -> &'static str {
        "halve"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        self.launches.fetch_add(1, Ordering::Relaxed);
        outputs[0].with_f32(|y| y.iter_mut().zip(inputs[0].to_f32().iter()).for_each(|(y, x)| *y = 0.5 * x));
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        self.launches.fetch_add(1, Ordering::Relaxed);
        let (x, y) = (&call.inputs[0], &call.outputs[0]);
        // SAFETY: `apply` makes both arrays dense and of one shape.
        unsafe { call.launch(&SOURCE, "halve", CudaGrid::covering(x.count()), &[x.into(), y.into(), x.count().into()]) }
    }
}

impl Halve {
    /// How many of its calls the tape remembers, since each holds a copy of the kernel.
    pub fn recipes(&self) -> usize {
        Arc::strong_count(&self.launches) - 1
    }

    /// Saves nothing.
    pub fn apply(&self, x: Tensor) -> Tensor {
        let (entry, x) = (TapeEntry::new([&x]), x.contiguous());
        let y = Call::new(x.device(), self.clone()).input(&x).output(x.shape(), x.dtype()).run();
        entry.record(y, |dy, slots| slots.add(0, dy * 0.5))
    }
}

/// The launches of the forward pass, and those of backward.
pub fn launches(device: &Device, model: impl Fn(Tensor, &Halve) -> Tensor) -> [usize; 2] {
    let halve = Halve::default();
    let y = model(input(device).tracked(), &halve);
    let forward = halve.launches.swap(0, Ordering::Relaxed);
    backward_from_ones(y).unwrap();
    [forward, halve.launches.load(Ordering::Relaxed)]
}

struct SquareAndCube;

impl Kernel for SquareAndCube {
    fn name(&self) -> &'static str {
        "square and cube"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        for (output, power) in outputs.iter_mut().zip([2, 3]) {
            output.with_f32(|y| y.iter_mut().zip(inputs[0].to_f32().iter()).for_each(|(y, x)| *y = x.powi(power)));
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let x = &call.inputs[0];
        let arguments = [x.into(), (&call.outputs[0]).into(), (&call.outputs[1]).into(), x.count().into()];
        // SAFETY: `square_and_cube` makes all three arrays dense and of one shape.
        unsafe { call.launch(&SOURCE, "square_and_cube", CudaGrid::covering(x.count()), &arguments) }
    }
}

/// `x²` and `x³` from one call. Saves `x`, and its own first output.
pub fn square_and_cube(x: Tensor) -> Vec<Tensor> {
    let (entry, x) = (TapeEntry::new([&x]), x.detach().contiguous());
    let call = Call::new(x.device(), SquareAndCube).input(&x);
    let outputs = call.output(x.shape(), x.dtype()).output(x.shape(), x.dtype()).run_vec();
    let saved = [&x, &outputs[0]].map(|tensor| entry.save_for(0, tensor));
    entry.record_many(outputs, move |gradients, slots| {
        for ((gradient, saved), power) in gradients.into_iter().zip(saved).zip([2.0, 3.0]) {
            if let Some(gradient) = gradient {
                slots.add(0, gradient * saved.unwrap().take() * power);
            }
        }
    })
}
