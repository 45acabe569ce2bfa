//! What is particular to the CPU kernels: the edges of tiles and tasks, strides, and repeatable bits.

mod conv;
mod map;
mod memory;
mod reduce;

use ebbtide_device::{Buffer, DType, Device, Element, Kernel, Layout, Operand, Shape, kernels::random_bits};

/// A buffer and a view of it.
struct Data {
    buffer: Buffer,
    dtype: DType,
    layout: Layout,
}

impl Data {
    fn new<T: Element>(device: &Device, values: &[T], layout: Layout) -> Self {
        let mut buffer = device.allocate(size_of_val(values), "a test").unwrap();
        buffer.write(bytemuck::cast_slice(values)).unwrap();
        Self { buffer, dtype: T::DTYPE, layout }
    }

    /// The whole buffer, gaps included.
    fn read<T: Element>(&self) -> Vec<T> {
        let mut values = vec![T::zeroed(); self.buffer.bytes() / size_of::<T>()];
        self.buffer.read(0, bytemuck::cast_slice_mut(&mut values)).unwrap();
        values
    }
}

fn launch<const N: usize>(device: &Device, kernel: impl Kernel, inputs: &[&Data], outputs: [&mut Data; N]) {
    let inputs: Vec<_> =
        inputs.iter().map(|x| Operand { buffer: &x.buffer, dtype: x.dtype, layout: x.layout }).collect();
    let mut outputs = outputs.map(|y| Operand { buffer: &mut y.buffer, dtype: y.dtype, layout: y.layout });
    device.launch(&kernel, &inputs, &mut outputs).unwrap();
}

fn row_major(shape: impl Into<Shape>) -> Layout {
    Layout::contiguous(shape.into())
}

/// Small whole numbers. Their sums and products are exact in any order, so results can be compared for equality.
fn whole_numbers(seed: u64, count: usize) -> Vec<f32> {
    (0..count).map(|index| (random_bits(seed, index as u64) % 9) as f32 - 4.0).collect()
}

#[track_caller]
fn assert_same<T: PartialEq + std::fmt::Debug>(got: &[T], expected: &[T], what: &str) {
    assert_eq!(got.len(), expected.len(), "{what}");
    if let Some(index) = got.iter().zip(expected).position(|(got, expected)| got != expected) {
        panic!("{what}: element {index} is {:?}, not {:?}", got[index], expected[index]);
    }
}
