use serde::Serialize;

use crate::{
    Buffer, DType, Device, DeviceKind, Error, Kernel, Layout, Operand, Result,
    kernels::{Distribution, Map, MapOp, MatMul, Random},
};

const TRIES: usize = 6;

/// The most that a device was seen to do, to hold a [`Profile`](crate::Profile) against.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Ceilings {
    /// Read and written, in a large copy.
    pub bytes_per_second: f64,
    /// Multiplications and additions, in a large matrix product.
    pub operations_per_second: f64,
}

impl Device {
    /// Times a large copy and a large matrix product of random numbers. On a GPU it takes up to 800 MiB for a moment.
    pub fn measure_ceilings(&self, dtype: DType) -> Result<Ceilings> {
        if self.kind() == DeviceKind::Dry || !dtype.is_float() {
            return Err(Error::invalid("ceilings need a real device, and a float dtype"));
        }
        let side = if self.kind() == DeviceKind::Cpu { 2048 } else { 8192 };
        let layout = Layout::contiguous([1, side, side].into());
        let allocate = || self.allocate(side * side * dtype.size(), "measuring ceilings");
        let run = |kernel: &dyn Kernel, inputs: &[&Buffer], buffer: &mut Buffer| {
            let inputs: Vec<_> = inputs.iter().map(|&buffer| Operand { buffer, dtype, layout }).collect();
            self.launch(kernel, &inputs, &mut [Operand { buffer, dtype, layout }])
        };
        let (mut input, mut output) = (allocate()?, allocate()?);
        run(&Random { seed: 0, distribution: Distribution::Uniform { low: -1.0, high: 1.0 } }, &[], &mut input)?;

        let mut fastest = |kernel: &dyn Kernel, inputs: &[&Buffer]| {
            let ((), recording) = self.record(|| (0..TRIES).try_for_each(|_| run(kernel, inputs, &mut output)))?;
            let tries = recording.events.iter().filter(|event| event.op == kernel.name());
            let best = tries.min_by_key(|event| event.end - event.start).expect("it ran");
            Ok((best.work, (best.end - best.start).as_secs_f64()))
        };
        let (copy, copy_seconds) = fastest(&Map { op: MapOp::Copy, in_place: None }, &[&input])?;
        let product = MatMul::plain(self.tf32());
        let (product, product_seconds) = fastest(&product, &[&input, &input])?;
        Ok(Ceilings {
            bytes_per_second: copy.bytes as f64 / copy_seconds,
            operations_per_second: product.operations as f64 / product_seconds,
        })
    }
}
