//! Batched matrix products.

use std::borrow::Cow;

use ebbtide_device::{DType, HostInput, HostOutput, Layout, kernels::MatMul};

use crate::{
    check::{exactly_mut, row_major},
    matrix::{Matrix, multiply_scaled, product_work},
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
    /// Its values are rounded to `dtype`.
    fn new(input: &HostInput<'a>, dtype: DType) -> Self {
        let [_, rows, columns] = input.dims();
        let transposed = !input.is_contiguous();
        let is_dense = !transposed || input.layout().matches(&Layout::in_order(input.shape, &[0, 2, 1]));
        assert!(is_dense, "a matrix product needs dense matrices, and got {:?}", **input);
        let mut values = with_float!(input.dtype, T => T::wide(input.slice()));
        if input.dtype != dtype {
            with_float!(dtype, T => values.to_mut().iter_mut().for_each(|value| *value = T::narrow(*value).widen()));
        }
        Self { values, shape: [rows, columns], transposed }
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

pub fn matmul<'a>(kernel: &MatMul, inputs: &[HostInput<'a>], outputs: &mut [HostOutput]) {
    let (inputs, [y]) = (kernel.name_inputs(inputs), exactly_mut(outputs));
    let [batches, rows, columns] = row_major(y);
    let bias = inputs.bias.map(|bias| {
        assert_eq!(row_major(bias), [columns]);
        bias.to_f32()
    });
    let read = |(scale, [a, b]): (f32, &[HostInput<'a>; 2])| {
        let [_, _, depth] = a.dims();
        assert_eq!((a.dims(), b.dims()), ([batches, rows, depth], [batches, depth, columns]));
        (scale, Batch::new(a, a.dtype), Batch::new(b, a.dtype))
    };
    let products = Vec::from_iter(inputs.adapter.into_iter().chain([(kernel.scale, inputs.factors)]).map(read));

    let work = rows * columns + product_work((rows * columns).saturating_mul(inputs.factors[0].shape[2]));
    if let Some(addend) = inputs.addend {
        assert_eq!(row_major(addend), [batches, rows, columns]);
        with_float!(y.dtype, T => y.slice::<T>().copy_from_slice(addend.slice()));
    }
    with_float!(y.dtype, T => edit_rows(y.slice::<T>(), rows * columns, work, |index, y| {
        for (earlier, (scale, a, b)) in products.iter().enumerate() {
            let adds = kernel.accumulate || kernel.addend || earlier > 0;
            multiply_scaled(y, *scale, a.matrix(index), b.matrix(index), adds);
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
