//! Runs one kernel on the card and on the CPU, from the same random arrays.

use std::fmt::Debug;

use ebbtide_device::{Buffer, DType, Device, Kernel, Layout, Operand, Result, bf16, f16};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A dtype, whether TF32 is allowed, and the error to accept as a share of the largest result.
pub const PRECISIONS: [(DType, bool, f32); 3] =
    [(DType::F32, false, 1e-4), (DType::F32, true, 3e-3), (DType::BF16, true, 1.2e-2)];

/// Gathers the failures of many cases, and panics with all of them at the end.
pub struct Comparison {
    card: Device,
    cpu: Device,
    failures: Vec<String>,
}

impl Comparison {
    pub fn new() -> Self {
        Self { card: crate::card(), cpu: ebbtide_cpu::device().unwrap(), failures: Vec::new() }
    }

    /// The last array is the output. Unless the kernel adds to it, it starts as NaN.
    pub fn check(&mut self, kernel: impl Kernel + Debug, arrays: &[(DType, Layout)], adds: bool, tolerance: f32) {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let contents = arrays.iter().enumerate().map(|(index, &(dtype, layout))| {
            let unset = index + 1 == arrays.len() && !adds;
            let values = (0..layout.span()).map(|_| if unset { f32::NAN } else { rng.random_range(-1.0..1.0) });
            match dtype {
                DType::BF16 => values.flat_map(|value| bf16::from_f32(value).to_ne_bytes()).collect(),
                DType::F16 => values.flat_map(|value| f16::from_f32(value).to_ne_bytes()).collect(),
                _ => values.flat_map(f32::to_ne_bytes).collect(),
            }
        });
        let contents: Vec<Vec<u8>> = contents.collect();
        let expected = run(&self.cpu, &kernel, arrays, &contents).unwrap();
        let allowed = tolerance * expected.iter().fold(0.0, |most, value| value.abs().max(most));
        // The first run makes the plan, and the second finds it.
        let failure = (0..2).find_map(|round| match run(&self.card, &kernel, arrays, &contents) {
            Err(error) => Some(format!("run {round}: {error}")),
            Ok(got) => (0..got.len())
                .find(|&at| got[at].is_nan() || (got[at] - expected[at]).abs() > allowed)
                .map(|at| format!("run {round}: element {at} is {}, not {} ± {allowed}", got[at], expected[at])),
        });
        let shapes: Vec<_> = arrays.iter().map(|(dtype, layout)| (dtype, layout.shape, layout.strides)).collect();
        self.failures.extend(failure.map(|failure| format!("{kernel:?} on {shapes:?}, {failure}")));
    }

    pub fn finish(self) {
        assert!(self.failures.is_empty(), "{} cases failed:\n{}", self.failures.len(), self.failures.join("\n"));
    }
}

fn run(device: &Device, kernel: &dyn Kernel, arrays: &[(DType, Layout)], contents: &[Vec<u8>]) -> Result<Vec<f32>> {
    let upload = |bytes: &Vec<u8>| -> Result<Buffer> {
        let mut buffer = device.allocate(bytes.len(), "a test")?;
        buffer.write(bytes).map(|()| buffer)
    };
    let mut buffers = contents.iter().map(upload).collect::<Result<Vec<_>>>()?;
    let (mut output, (dtype, layout)) = (buffers.pop().unwrap(), arrays[arrays.len() - 1]);
    let inputs = buffers.iter().zip(arrays).map(|(buffer, &(dtype, layout))| Operand { buffer, dtype, layout });
    device.launch(kernel, &inputs.collect::<Vec<_>>(), &mut [Operand { buffer: &mut output, dtype, layout }])?;
    let mut bytes = vec![0; output.bytes()];
    output.read(0, &mut bytes)?;
    Ok(match dtype {
        DType::BF16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_ne_bytes(value).into()).collect(),
        DType::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_ne_bytes(value).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value)).collect(),
    })
}
