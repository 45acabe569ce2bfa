//! Batched matrix products.

use std::borrow::Cow;

use ebbtide_device::{HostInput, HostOutput, Layout, kernels::MatMul};

use crate::{
    check::{exactly, exactly_mut, row_major},
    matrix::{Matrix, multiply, product_work},
    number::{Number, add_to, relu, with_float},
    parallel::edit_rows,
};

/// An operand as `f32`.
struct Batch<'a> {
    values: Cow<'a, [f32]>,
    shape: [usize; 2],
    transposed: bool,
}

impl<'a> Batch<'a> {
    fn new(input: &HostInput<'a>) -> Self {
        let [_, rows, columns] = input.dims();
        let transposed = !input.is_contiguous();
        let is_dense = !transposed || input.layout().matches(&Layout::in_order(input.shape, &[0, 2, 1]));
        assert!(is_dense, "a matrix product needs dense matrices, and got {:?}", **input);
        Self { values: with_float!(input.dtype, T => T::wide(input.slice())), shape: [rows, columns], transposed }
    }

    fn matrix(&self, index: usize) -> Matrix<'_> {
        let [rows, columns] = self.shape;
        let values = &self.values[index * rows * columns..][..rows * columns];
        if self.transposed {
            Matrix::row_major(values, columns, rows).transposed()
        } else {
            Matrix::row_major(values, rows, columns)
        }
    }
}

pub fn matmul(kernel: &MatMul, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (inputs, addend) = inputs.split_at(inputs.len() - usize::from(kernel.addend));
    let (factors, bias) = inputs.split_at(inputs.len() - usize::from(kernel.bias));
    let ([a, b], [y]) = (exactly(factors), exactly_mut(outputs));
    let ([batches, rows, columns], [_, _, depth]) = (row_major(y), a.dims());
    assert_eq!((a.dims(), b.dims()), ([batches, rows, depth], [batches, depth, columns]));
    let bias = bias.first().map(|bias| {
        assert_eq!(row_major(bias), [columns]);
        bias.to_f32()
    });

    let (a, b) = (Batch::new(a), Batch::new(b));
    let work = rows * columns + product_work((rows * columns).saturating_mul(depth));
    if let [addend] = addend {
        assert_eq!(row_major(addend), [batches, rows, columns]);
        with_float!(y.dtype, T => y.slice::<T>().copy_from_slice(addend.slice()));
    }
    let adds = kernel.accumulate || kernel.addend;
    with_float!(y.dtype, T => edit_rows(y.slice::<T>(), rows * columns, work, |index, y| {
        if kernel.scale == 1.0 {
            multiply(y, a.matrix(index), b.matrix(index), adds);
        } else {
            let mut product = vec![0.0; y.len()];
            multiply(&mut product, a.matrix(index), b.matrix(index), false);
            y.iter_mut().zip(product).for_each(|(y, product)| *y = kernel.scale * product + if adds { *y } else { 0.0 });
        }
        finish(y, bias.as_deref(), kernel.relu);
    }));
}

/// Adds a bias to each row of a product, and then applies a ReLU.
pub fn finish(y: &mut [f32], bias: Option<&[f32]>, with_relu: bool) {
    if let Some(bias) = bias {
        y.chunks_exact_mut(bias.len()).for_each(|row| add_to(row, bias));
    }
    if with_relu {
        y.iter_mut().for_each(|value| *value = relu(*value));
    }
}
