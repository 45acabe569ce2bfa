use ebbtide_device::{CudaCall, CudaGrid, CudaSource, DType, Device, Kernel, Layout, Operand, Result};

use crate::card;

static SOURCE: CudaSource = CudaSource::new("reverse.cu", include_str!("reverse.cu"));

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

#[test]
fn a_kernel_gets_the_shared_memory_that_the_card_has() {
    let Some(device) = card() else { return };
    let error = reverse_counting(&device, 1 << 20).unwrap_err().to_string();
    assert!(error.contains("a reversal") && error.contains("shared memory"), "{error}");
    for count in [10, 15_000] {
        let expected: Vec<_> = (0..count as i32).rev().map(|value| 2 * value).collect();
        assert_eq!(reverse_counting(&device, count).unwrap(), expected);
    }
}
