//! The operands of attention, as cuDNN and our own kernels both take them.

use ebbtide_device::{
    Array, CudaCall, DType, Layout,
    kernels::{Attention, HEADS_INSIDE},
};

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
        let (&[q, k, v, y, lse, dy, ref rest @ ..], &[dq, dk, dv]) = (call.inputs, call.outputs) else {
            panic!("attention's gradient got the wrong number of arrays")
        };
        let gradients = Some(Gradients { dy, dq, dk, dv });
        Self { sizes, q, k, v, y, lse, key_lengths: rest.first().copied(), gradients }.checked()
    }

    /// Null if there are none.
    pub fn key_lengths_address(&self) -> u64 {
        self.key_lengths.map_or(0, |lengths| lengths.address)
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
        let expect = |array: &Array, dtype: DType, layout: Layout| {
            let fits = array.dtype == dtype && array.layout().matches(&layout);
            assert!(fits, "attention expected {dtype} {layout:?}, got {array:?}");
        };
        let gradients =
            self.gradients.iter().flat_map(|g| [(g.dy, queries), (g.dq, queries), (g.dk, keys), (g.dv, keys)]);
        for (array, shape) in gradients.chain([(self.y, queries)]) {
            expect(&array, sizes.dtype, Layout::in_order(shape.into(), &HEADS_INSIDE));
        }
        expect(&self.lse, DType::F32, Layout::contiguous(sizes.lse_shape().into()));
        if let Some(lengths) = &self.key_lengths {
            expect(lengths, DType::I32, Layout::contiguous([sizes.batch].into()));
        }
        self
    }
}
