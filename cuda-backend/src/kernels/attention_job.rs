//! The operands of attention, as cuDNN and our own kernels both take them.

use ebbtide_device::{
    Array, CudaCall, DType, Layout,
    kernels::{Attention, Extras, HEADS_INSIDE},
};

use super::check;

/// One pass of attention with its arrays, which have been checked against its sizes.
pub(crate) struct Job {
    pub sizes: Attention,
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub y: Array,
    pub lse: Array,
    pub extras: Extras<Array>,
    /// In backward.
    pub gradients: Option<Gradients>,
}

/// A sample's rows of `dq`, `dk` and `dv` lie evenly apart, and each row holds all its heads without gaps.
pub(crate) struct Gradients {
    pub dy: Array,
    pub dq: Array,
    pub dk: Array,
    pub dv: Array,
}

impl Job {
    pub fn forward(sizes: Attention, call: &CudaCall<'_>) -> Self {
        let (&[q, k, v, ref rest @ ..], &[y, lse]) = (call.inputs, call.outputs) else {
            panic!("attention got the wrong number of arrays")
        };
        Self { sizes, q, k, v, y, lse, extras: sizes.extras.of(rest).map(|extra| *extra), gradients: None }.checked()
    }

    pub fn backward(sizes: Attention, call: &CudaCall<'_>) -> Self {
        let [dq, dk, dv] = if let &[joined] = call.outputs {
            expect_heads_inside(&joined, sizes.dtype, sizes.joined_shape());
            assert!(sizes.can_join(), "the gradients of {sizes:?} cannot be joined");
            sizes.parts_of(joined.layout()).map(|layout| {
                let mut part = joined;
                (part.address, part.shape) =
                    (joined.address + (layout.offset * joined.dtype.size()) as u64, layout.shape);
                part
            })
        } else {
            let shapes = [sizes.query_shape(), sizes.key_shape(), sizes.value_shape()];
            call.outputs.iter().zip(shapes).for_each(|(output, shape)| expect_heads_inside(output, sizes.dtype, shape));
            *check::exactly(call.outputs)
        };
        Self { gradients: Some(Gradients { dy: call.inputs[5], dq, dk, dv }), ..Self::saved(sizes, call) }
    }

    /// From the inputs of a kernel of backward, among which `dy` is the sixth.
    pub fn saved(sizes: Attention, call: &CudaCall<'_>) -> Self {
        let &[q, k, v, y, lse, dy, ref rest @ ..] = call.inputs else {
            panic!("attention's gradient got the wrong number of arrays")
        };
        expect_heads_inside(&dy, sizes.dtype, sizes.output_shape());
        Self { sizes, q, k, v, y, lse, extras: sizes.extras.of(rest).map(|extra| *extra), gradients: None }.checked()
    }

    /// The output of the bias's gradient, and the input that [`saved`](Self::saved) leaves out.
    pub fn bias_gradient_and_dy<'a>(&self, call: &CudaCall<'a>) -> (&'a Array, &'a Array) {
        let [dbias] = check::exactly(call.outputs);
        expect_broadcast(&check::floats::<4>(dbias)[1..], &self.sizes);
        (dbias, &call.inputs[5])
    }

    /// The kernels' `Saved`.
    pub fn saved_words(&self, dy: &Array, call: &CudaCall<'_>) -> Vec<u64> {
        [[&self.q, &self.k, &self.v, dy].map(view).as_flattened(), &[self.lse.address, call.workspace]].concat()
    }

    /// Null if there are none.
    pub fn key_lengths_address(&self) -> u64 {
        self.extras.key_lengths.map_or(0, |lengths| lengths.address)
    }

    /// The kernels' `Sizes`.
    pub fn size_words(&self) -> Vec<u64> {
        let sizes @ Attention { batch, heads, key_heads, queries, keys, head_size, value_size, band, .. } = self.sizes;
        let counts = [batch, heads, key_heads, queries, keys, head_size, value_size, sizes.is_causal().into()];
        let segments = self.extras.segments.map_or(0, |segments| segments.address);
        let [mask, bias] = [self.extras.mask, self.extras.bias].map(|extra| {
            extra.map_or([0; 6], |array| {
                let stride = |axis: usize| if array.shape[axis] == 1 { 0 } else { array.strides[axis] as u64 };
                [array.address, array.dtype.code(), stride(0), stride(1), stride(2), stride(3)]
            })
        });
        let dropout = sizes.dropout.map_or([0; 3], |dropout| {
            [1, dropout.seed, u64::from(dropout.gain().to_bits()) << 32 | u64::from(dropout.threshold())]
        });
        let rest = [band.first as u64, band.last as u64, self.key_lengths_address(), segments];
        [&counts.map(|count| count as u64)[..], &rest, &mask, &bias, &dropout].concat()
    }

    /// Whether all rows of 16-bit elements start at multiples of 16 bytes, and an `i32` counts the elements of any array.
    pub fn has_plain_rows(&self) -> bool {
        let is_plain = |view: &Array| {
            let strides_align = strides(view)[..3].iter().all(|&stride| stride > 0 && stride.is_multiple_of(8));
            strides_align && view.address.is_multiple_of(16) && view.layout().span() <= i32::MAX as usize
        };
        let gradients = self.gradients.iter().flat_map(|gradients| [&gradients.dq, &gradients.dk, &gradients.dv]);
        [&self.q, &self.k, &self.v, &self.y].into_iter().chain(gradients).all(is_plain)
    }

    /// A failure is a bug in the op, which would otherwise corrupt memory.
    fn checked(self) -> Self {
        let sizes = &self.sizes;
        assert!(sizes.dtype.is_float() && sizes.heads.is_multiple_of(sizes.key_heads), "attention cannot be {sizes:?}");
        for (view, shape) in
            [(&self.q, sizes.query_shape()), (&self.k, sizes.key_shape()), (&self.v, sizes.value_shape())]
        {
            let has_rows = view.shape == shape && (view.strides[3] == 1 || shape[3] == 1 || view.count() == 0);
            assert!(has_rows && view.dtype == sizes.dtype, "attention expected rows of {shape:?}, got {view:?}");
        }
        expect_heads_inside(&self.y, sizes.dtype, sizes.output_shape());
        expect(&self.lse, DType::F32, Layout::contiguous(sizes.lse_shape().into()));
        let Extras { key_lengths, segments, mask, bias } = &self.extras;
        key_lengths.inspect(|lengths| expect(lengths, DType::I32, Layout::contiguous([sizes.batch].into())));
        for length in [sizes.queries, sizes.keys] {
            segments.inspect(|numbers| expect(numbers, DType::I32, Layout::contiguous([sizes.batch, length].into())));
        }
        mask.iter().chain(bias).for_each(|extra| expect_broadcast(&extra.dims::<4>(), sizes));
        self
    }
}

fn expect(array: &Array, dtype: DType, layout: Layout) {
    let fits = array.dtype == dtype && array.layout().matches(&layout);
    assert!(fits, "attention expected {dtype} {layout:?}, got {array:?}");
}

fn expect_broadcast(shape: &[usize], sizes: &Attention) {
    let fits = shape.iter().rev().zip(sizes.score_shape().into_iter().rev()).all(|(&own, all)| own == 1 || own == all);
    assert!(fits, "{shape:?} does not broadcast to the scores of {sizes:?}");
}

fn expect_heads_inside(array: &Array, dtype: DType, shape: [usize; 4]) {
    expect(array, dtype, Layout::in_order(shape.into(), &HEADS_INSIDE));
}

/// The stride of an axis of size 1 may be anything here, and cuDNN checks it all the same.
pub(crate) fn strides(view: &Array) -> [usize; 4] {
    let (mut strides, mut reach) = ([1; 4], view.shape[3]);
    for axis in [1, 2, 0] {
        strides[axis] = if view.shape[axis] == 1 { reach } else { view.strides[axis] };
        reach = reach.max(strides[axis] * view.shape[axis]);
    }
    strides
}

/// The kernels' `View`.
pub(super) fn view(array: &Array) -> [u64; 4] {
    [array.address, array.strides[0] as u64, array.strides[1] as u64, array.strides[2] as u64]
}
