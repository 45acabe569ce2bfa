//! The operands of attention, as cuDNN and our own kernels both take them.

use ebbtide_device::{
    Array, CudaCall, DType, Layout,
    kernels::{Attention, HEADS_INSIDE},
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
    pub key_lengths: Option<Array>,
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
        Self { sizes, q, k, v, y, lse, key_lengths: rest.first().copied(), gradients: None }.checked()
    }

    pub fn backward(sizes: Attention, call: &CudaCall<'_>) -> Self {
        let &[q, k, v, y, lse, dy, ref rest @ ..] = call.inputs else {
            panic!("attention's gradient got the wrong number of arrays")
        };
        let [dq, dk, dv] = if let &[joined] = call.outputs {
            expect_heads_inside(&joined, sizes.dtype, sizes.joined_shape());
            assert!(sizes.keys == sizes.queries, "the gradients of {sizes:?} cannot be joined");
            sizes.parts_of(joined.layout()).map(|layout| {
                let mut part = joined;
                (part.address, part.shape) =
                    (joined.address + (layout.offset * joined.dtype.size()) as u64, layout.shape);
                part
            })
        } else {
            let shapes = [sizes.query_shape(), sizes.key_shape(), sizes.key_shape()];
            call.outputs.iter().zip(shapes).for_each(|(output, shape)| expect_heads_inside(output, sizes.dtype, shape));
            *check::exactly(call.outputs)
        };
        let gradients = Some(Gradients { dy, dq, dk, dv });
        Self { sizes, q, k, v, y, lse, key_lengths: rest.first().copied(), gradients }.checked()
    }

    /// Null if there are none.
    pub fn key_lengths_address(&self) -> u64 {
        self.key_lengths.map_or(0, |lengths| lengths.address)
    }

    /// The kernels' `Sizes`.
    pub fn size_words(&self) -> [u64; 8] {
        let Attention { batch, heads, key_heads, queries, keys, head_size, causal, .. } = self.sizes;
        let mut words = [batch, heads, key_heads, queries, keys, head_size, causal.into(), 0].map(|size| size as u64);
        words[7] = self.key_lengths_address();
        words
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
        let (queries, keys) = (sizes.query_shape(), sizes.key_shape());
        for (view, shape) in [(&self.q, queries), (&self.k, keys), (&self.v, keys)] {
            let has_rows = view.shape == shape && (view.strides[3] == 1 || shape[3] == 1 || view.count() == 0);
            assert!(has_rows && view.dtype == sizes.dtype, "attention expected rows of {shape:?}, got {view:?}");
        }
        for array in self.gradients.iter().map(|gradients| &gradients.dy).chain([&self.y]) {
            expect_heads_inside(array, sizes.dtype, queries);
        }
        expect(&self.lse, DType::F32, Layout::contiguous(sizes.lse_shape().into()));
        if let Some(lengths) = &self.key_lengths {
            expect(lengths, DType::I32, Layout::contiguous([sizes.batch].into()));
        }
        self
    }
}

fn expect(array: &Array, dtype: DType, layout: Layout) {
    let fits = array.dtype == dtype && array.layout().matches(&layout);
    assert!(fits, "attention expected {dtype} {layout:?}, got {array:?}");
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
