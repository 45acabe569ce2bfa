//! Attention as a cuDNN graph.
//!
//! The fused engines match on the graph's form, so the steps, their order and their dtypes are those to which NVIDIA's
//! cudnn-frontend 1.15 lowers `sdpa` and `sdpa_backward`. That includes steps that do nothing.

use cudarc::cudnn::sys::{
    cudnnDataType_t::{self, *},
    cudnnPointwiseMode_t::*,
    cudnnReduceTensorOp_t::*,
};
use ebbtide_device::{DType, Layout, kernels::HEADS_INSIDE};

use super::builder::{Binding, Builder, Node, Spec};
use crate::cudnn::CudnnResult;

/// Earlier engines want a finite value for a hidden score, and backward must hide the padding twice.
const FIRST_CUDNN_WITH_INFINITE_MASKS: usize = 91000;

/// Everything that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub backward: bool,
    pub dtype: DType,
    pub query_shape: [usize; 4],
    pub key_shape: [usize; 4],
    /// Of `q`, `k` and `v`.
    pub strides: [[usize; 4]; 3],
    pub gradient_strides: [[usize; 4]; 3],
    pub causal: bool,
    /// Whether the graph reads each sample's lengths.
    pub padded: bool,
    pub workspace_bytes: usize,
}

/// Where the graph's own tensors start in the workspace, and then the part that is left to the engine.
pub(super) struct Scratch {
    pub lengths: [usize; 2],
    deltas: usize,
    pub dq_sums: usize,
    pub engine: usize,
}

impl Problem {
    pub fn scratch(&self) -> Scratch {
        let [batch, heads, queries, size] = self.query_shape;
        let rows = if self.backward { batch * heads * queries } else { 0 };
        let room = |words: usize| (4 * words).next_multiple_of(256);
        let deltas = 2 * room(batch);
        let dq_sums = deltas + room(rows);
        Scratch { lengths: [0, room(batch)], deltas, dq_sums, engine: dq_sums + room(rows * size) }
    }

    pub fn graph(&self, version: usize) -> CudnnResult<Builder> {
        let mut builder = Builder::default();
        let mut lengths = [None; 2];
        for (node, offset) in lengths.iter_mut().zip(self.scratch().lengths).filter(|_| self.padded) {
            let spec = Spec::new([self.query_shape[0], 1, 1, 1]).of(CUDNN_DATA_INT32);
            *node = Some(builder.tensor(spec.at(Binding::Scratch(offset)))?);
        }
        let dtype = if self.dtype == DType::BF16 { CUDNN_DATA_BFLOAT16 } else { CUDNN_DATA_HALF };
        let [query_lengths, key_lengths] = lengths;
        let mut graph = Graph { problem: self, version, dtype, query_lengths, key_lengths, builder };
        if self.backward { graph.backward() } else { graph.forward() }?;
        Ok(graph.builder)
    }
}

struct Graph<'a> {
    problem: &'a Problem,
    version: usize,
    dtype: cudnnDataType_t,
    query_lengths: Option<Node>,
    key_lengths: Option<Node>,
    builder: Builder,
}

impl Graph<'_> {
    fn forward(&mut self) -> CudnnResult<()> {
        let ([q, k, v], per_row) = (self.inputs(), self.per_row());
        let y = self.dense(self.problem.query_shape, Binding::Y);
        let (q, k, v) = (self.builder.tensor(q)?, self.builder.tensor(k.transposed())?, self.builder.tensor(v)?);
        let scale = self.builder.scalar(Binding::Scale)?;
        let scores = self.scores(q, k, scale)?;
        let scores = self.hide_the_future(scores)?;

        let builder = &mut self.builder;
        let row_max = builder.reduce(CUDNN_REDUCE_TENSOR_MAX, scores, per_row)?;
        let lowered = builder.map(CUDNN_POINTWISE_SUB, &[scores, row_max])?;
        let powers = builder.map(CUDNN_POINTWISE_EXP, &[lowered])?;
        let total = builder.reduce(CUDNN_REDUCE_TENSOR_ADD, powers, per_row)?;
        let log = builder.map(CUDNN_POINTWISE_LOG, &[total])?;
        builder.map_to(CUDNN_POINTWISE_ADD, &[row_max, log], per_row.at(Binding::Lse))?;
        let weights = builder.map_to(CUDNN_POINTWISE_DIV, &[powers, total], powers.spec.of(self.dtype))?;
        builder.matmul([weights, v], [self.query_lengths, None, self.key_lengths], y).map(drop)
    }

    fn backward(&mut self) -> CudnnResult<()> {
        let (query_shape, scratch) = (self.problem.query_shape, self.problem.scratch());
        let ([q, k, v], per_row) = (self.inputs(), self.per_row());
        let [y, dy] = [Binding::Y, Binding::Dy].map(|binding| self.dense(query_shape, binding));
        let [dq, dk, dv] = self.like_inputs(self.problem.gradient_strides, [Binding::Dq, Binding::Dk, Binding::Dv]);
        let builder = &mut self.builder;
        let (q, k, v) = (builder.tensor(q)?, builder.tensor(k.transposed())?, builder.tensor(v.transposed())?);
        let (y, dy, lse) = (builder.tensor(y)?, builder.tensor(dy)?, builder.tensor(per_row.at(Binding::Lse))?);
        let (scale, one) = (builder.scalar(Binding::Scale)?, builder.scalar(Binding::Constant(1.0))?);

        let mut terms = Spec::new(query_shape);
        terms.strides[2] *= query_shape[1];
        let terms = builder.map_to(CUDNN_POINTWISE_MUL, &[dy, y], terms)?;
        let means = builder.reduce(CUDNN_REDUCE_TENSOR_ADD, terms, per_row)?;
        let means = builder.map_to(CUDNN_POINTWISE_MUL, &[means, one], per_row.at(Binding::Scratch(scratch.deltas)))?;

        let scores = self.scores(q, k, scale)?;
        let mut lowered = self.builder.map(CUDNN_POINTWISE_SUB, &[scores, lse])?;
        if self.version < FIRST_CUDNN_WITH_INFINITE_MASKS {
            lowered = self.hide_the_padding(lowered)?;
        }
        let lowered = self.hide_the_future(lowered)?;
        let weights = self.builder.map(CUDNN_POINTWISE_EXP, &[lowered])?;
        self.sum_over_queries(weights, dy, dv)?;

        let builder = &mut self.builder;
        let dscores = builder.matmul([dy, v], [self.query_lengths, self.key_lengths, None], weights.spec)?;
        let dscores = builder.map(CUDNN_POINTWISE_SUB, &[dscores, means])?;
        let dscores = builder.map(CUDNN_POINTWISE_MUL, &[dscores, weights])?;
        let dscores = builder.map(CUDNN_POINTWISE_MUL, &[dscores, scale])?;
        self.sum_over_queries(dscores, q, dk)?;

        let builder = &mut self.builder;
        let k = builder.transpose(k, CUDNN_DATA_FLOAT)?;
        let sums = Spec::new(query_shape).at(Binding::Scratch(scratch.dq_sums));
        let sums = builder.matmul([dscores, k], [self.query_lengths, None, self.key_lengths], sums)?;
        builder.map_to(CUDNN_POINTWISE_IDENTITY, &[sums], dq).map(drop)
    }

    fn inputs(&self) -> [Spec; 3] {
        self.like_inputs(self.problem.strides, [Binding::Q, Binding::K, Binding::V])
    }

    fn like_inputs(&self, strides: [[usize; 4]; 3], bindings: [Binding; 3]) -> [Spec; 3] {
        let shapes = [self.problem.query_shape, self.problem.key_shape, self.problem.key_shape];
        [0, 1, 2].map(|i| Spec { dtype: self.dtype, shape: shapes[i], strides: strides[i], binding: Some(bindings[i]) })
    }

    fn dense(&self, shape: [usize; 4], binding: Binding) -> Spec {
        let strides = Layout::in_order(shape.into(), &HEADS_INSIDE).strides;
        Spec { dtype: self.dtype, shape, strides: std::array::from_fn(|axis| strides[axis]), binding: Some(binding) }
    }

    fn per_row(&self) -> Spec {
        let [batch, heads, queries, _] = self.problem.query_shape;
        Spec::new([batch, heads, queries, 1])
    }

    /// Scaled, and with the padding hidden.
    fn scores(&mut self, q: Node, k: Node, scale: Node) -> CudnnResult<Node> {
        let [batch, heads, queries, _] = self.problem.query_shape;
        let spec = Spec::new([batch, heads, queries, self.problem.key_shape[2]]);
        let dots = self.builder.matmul([q, k], [self.query_lengths, self.key_lengths, None], spec)?;
        let scores = self.builder.map(CUDNN_POINTWISE_MUL, &[dots, scale])?;
        self.hide_the_padding(scores)
    }

    fn hide_the_padding(&mut self, scores: Node) -> CudnnResult<Node> {
        let Some((queries, keys)) = self.query_lengths.zip(self.key_lengths) else { return Ok(scores) };
        let [row, column] = self.builder.positions(scores, CUDNN_DATA_INT32)?;
        let is_query = self.builder.test(CUDNN_POINTWISE_CMP_LT, [row, queries])?;
        let is_key = self.builder.test(CUDNN_POINTWISE_CMP_LT, [column, keys])?;
        let is_seen = self.builder.test(CUDNN_POINTWISE_LOGICAL_AND, [is_query, is_key])?;
        self.keep(scores, is_seen)
    }

    fn hide_the_future(&mut self, scores: Node) -> CudnnResult<Node> {
        if !self.problem.causal {
            return Ok(scores);
        }
        let positions = self.builder.positions(scores, CUDNN_DATA_FLOAT)?;
        let is_seen = self.builder.test(CUDNN_POINTWISE_CMP_GE, positions)?;
        self.keep(scores, is_seen)
    }

    fn keep(&mut self, scores: Node, is_seen: Node) -> CudnnResult<Node> {
        let hidden = if self.version < FIRST_CUDNN_WITH_INFINITE_MASKS { f32::MIN } else { f32::NEG_INFINITY };
        let hidden = self.builder.scalar(Binding::Constant(hidden))?;
        self.builder.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, is_seen])
    }

    /// `output = weightsᵀ · rows`, added up over the heads that share one head of the output.
    fn sum_over_queries(&mut self, weights: Node, rows: Node, output: Spec) -> CudnnResult<()> {
        let factors = [self.builder.transpose(weights, self.dtype)?, rows];
        let limits = [self.key_lengths, None, self.query_lengths];
        let ([batch, key_heads, keys, size], heads) = (output.shape, rows.spec.shape[1]);
        if key_heads == heads {
            return self.builder.matmul(factors, limits, output).map(drop);
        }
        let each = self.builder.matmul(factors, limits, Spec::new([batch, heads, keys, size]).of(self.dtype))?;
        self.builder.reduce(CUDNN_REDUCE_TENSOR_ADD, each, output).map(drop)
    }
}
