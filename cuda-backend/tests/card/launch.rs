use ebbtide_device::{CudaCall, CudaGrid, CudaSource, DType, Device, Kernel, Layout, Operand, Result, bf16, f16};

use crate::card;

static SOURCE: CudaSource = CudaSource::new("reverse.cu", include_str!("reverse.cu"));
static COUNT: CudaSource = CudaSource::new("count.cu", include_str!("count.cu"));

struct ReverseAndDouble;

impl Kernel for ReverseAndDouble {
    fn name(&self) -> &'static str {
        "a reversal"
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let values = &call.outputs[0];
        let grid = CudaGrid::new([1; 3], 256).shared_bytes(4 * values.count());
        // SAFETY: the arguments match, and shared memory has room for every element.
        unsafe { call.launch(&SOURCE, "reverse", grid, &[values.into(), (values.count() as i32).into(), 2_f32.into()]) }
    }
}

fn reverse_counting(device: &Device, count: usize) -> Result<Vec<i32>> {
    let mut values: Vec<_> = (0..count as i32).collect();
    let mut buffer = device.allocate(4 * count, "a test")?;
    buffer.write(bytemuck::cast_slice(&values))?;
    let output = Operand { buffer: &mut buffer, dtype: DType::I32, layout: Layout::contiguous([count].into()) };
    device.launch(&ReverseAndDouble, &[], &mut [output])?;
    buffer.read(0, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

pub fn a_kernel_gets_the_shared_memory_that_the_card_has() {
    let device = card();
    let error = reverse_counting(&device, 1 << 20).unwrap_err().to_string();
    assert!(error.contains("a reversal") && error.contains("shared memory"), "{error}");
    for count in [10, 15_000] {
        let expected: Vec<_> = (0..count as i32).rev().map(|value| 2 * value).collect();
        assert_eq!(reverse_counting(&device, count).unwrap(), expected);
    }
}

struct CountTo100;

impl Kernel for CountTo100 {
    fn name(&self) -> &'static str {
        "a count"
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let sums = &call.outputs[0];
        // SAFETY: the argument matches, and a block has a thread for each element.
        unsafe { call.launch(&COUNT, "count", CudaGrid::new([100, 1, 1], sums.count()), &[sums.into()]) }
    }
}

pub fn sums_by_swapping_words_lose_no_term() {
    let device = card();
    let in_bf16 = [100.0, 200.0].map(|sum| bf16::from_f32(sum).to_bits());
    for (dtype, pair) in [(DType::BF16, in_bf16), (DType::F16, [100.0, 200.0].map(|sum| f16::from_f32(sum).to_bits()))]
    {
        let (mut buffer, mut sums) = (device.allocate(128, "a test").unwrap(), [0_u16; 64]);
        buffer.write(&[0; 128]).unwrap();
        let output = Operand { buffer: &mut buffer, dtype, layout: Layout::contiguous([64].into()) };
        device.launch(&CountTo100, &[], &mut [output]).unwrap();
        buffer.read(0, bytemuck::cast_slice_mut(&mut sums)).unwrap();
        assert_eq!(sums[..], pair.repeat(32), "{dtype}");
    }
}
