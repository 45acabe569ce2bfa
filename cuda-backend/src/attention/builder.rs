//! Builds a cuDNN graph of products, reductions and pointwise steps on tensors of four axes.

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::{self, *},
    cudnnBackendDescriptorType_t::{self, *},
    cudnnDataType_t::{self, *},
    cudnnPointwiseMode_t::{self, *},
    cudnnReduceTensorOp_t,
};

use crate::cudnn::{CudnnResult, Descriptor};

const ALIGNMENT: usize = 16;

/// What a tensor that exists in memory stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Binding {
    Q,
    K,
    V,
    Y,
    Lse,
    Dy,
    Dq,
    Dk,
    Dv,
    /// So many bytes into the workspace.
    Scratch(usize),
    /// This and constants lie on the host.
    Scale,
    Constant(f32),
}

#[derive(Clone, Copy)]
pub(super) struct Spec {
    pub dtype: cudnnDataType_t,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    /// `None` for a virtual tensor, which only links two steps.
    pub binding: Option<Binding>,
}

impl Spec {
    /// Virtual, row-major and `f32`.
    pub fn new(shape @ [_, heads, rows, columns]: [usize; 4]) -> Self {
        let strides = [heads * rows * columns, rows * columns, columns, 1];
        Self { dtype: CUDNN_DATA_FLOAT, shape, strides, binding: None }
    }

    pub fn of(self, dtype: cudnnDataType_t) -> Self {
        Self { dtype, ..self }
    }

    pub fn at(self, binding: Binding) -> Self {
        Self { binding: Some(binding), ..self }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

/// A tensor of a graph.
#[derive(Clone, Copy)]
pub(super) struct Node {
    index: usize,
    pub spec: Spec,
}

#[derive(Default)]
pub(super) struct Builder {
    pub operations: Vec<Descriptor>,
    /// Each tensor's name in the graph, unless it is virtual.
    pub bindings: Vec<(i64, Binding)>,
    tensors: Vec<Descriptor>,
    functions: Vec<Descriptor>,
}

impl Builder {
    pub fn tensor(&mut self, spec: Spec) -> CudnnResult<Node> {
        let (index, name) = (self.tensors.len(), self.tensors.len() as i64 + 1);
        let is_on_host = matches!(spec.binding, Some(Binding::Scale | Binding::Constant(_)));
        let tensor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, &name)?
            .with(CUDNN_ATTR_TENSOR_DATA_TYPE, &spec.dtype)?
            .with_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &spec.shape.map(|size| size as i64))?
            .with_all(CUDNN_ATTR_TENSOR_STRIDES, &spec.strides.map(|stride| stride as i64))?
            .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &(ALIGNMENT as i64))?
            .with(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &spec.binding.is_none())?
            .with(CUDNN_ATTR_TENSOR_IS_BY_VALUE, &is_on_host)?;
        self.tensors.push(tensor.finalize("a tensor")?);
        self.bindings.extend(spec.binding.map(|binding| (name, binding)));
        Ok(Node { index, spec })
    }

    pub fn scalar(&mut self, binding: Binding) -> CudnnResult<Node> {
        self.tensor(Spec::new([1; 4]).at(binding))
    }

    /// A pointwise step in `f32`, whose virtual result has the shape of its first input.
    pub fn map(&mut self, mode: cudnnPointwiseMode_t, inputs: &[Node]) -> CudnnResult<Node> {
        self.map_to(mode, inputs, Spec::new(inputs[0].spec.shape))
    }

    pub fn map_to(&mut self, mode: cudnnPointwiseMode_t, inputs: &[Node], output: Spec) -> CudnnResult<Node> {
        self.pointwise(function(mode, CUDNN_DATA_FLOAT)?, inputs, output)
    }

    /// A comparison or a logical step.
    pub fn test(&mut self, mode: cudnnPointwiseMode_t, inputs: [Node; 2]) -> CudnnResult<Node> {
        let output = Spec::new(inputs[0].spec.shape).of(CUDNN_DATA_BOOLEAN);
        self.pointwise(function(mode, CUDNN_DATA_BOOLEAN)?, &inputs, output)
    }

    /// The row and the column of each element.
    pub fn positions(&mut self, input: Node, arithmetic: cudnnDataType_t) -> CudnnResult<[Node; 2]> {
        let mut along = |axis: i64| {
            let function = function(CUDNN_POINTWISE_GEN_INDEX, arithmetic)?.with(CUDNN_ATTR_POINTWISE_AXIS, &axis)?;
            self.pointwise(function, &[input], Spec::new(input.spec.shape).of(CUDNN_DATA_INT32))
        };
        Ok([along(2)?, along(3)?])
    }

    fn pointwise(&mut self, function: Descriptor, inputs: &[Node], output: Spec) -> CudnnResult<Node> {
        let function = function.finalize("a pointwise function")?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &function)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, &1_f32)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, &1_f32)?;
        self.functions.push(function);
        let ports = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        self.connect(
            operation,
            ports.into_iter().zip(inputs.iter().copied()),
            CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
            output,
        )
    }

    /// `limits` are each sample's own rows, columns and depth, where it has fewer than the shapes say.
    pub fn matmul(&mut self, [a, b]: [Node; 2], limits: [Option<Node>; 3], output: Spec) -> CudnnResult<Node> {
        let settings = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
            .with(CUDNN_ATTR_MATMUL_COMP_TYPE, &CUDNN_DATA_FLOAT)?
            .with(CUDNN_ATTR_MATMUL_PADDING_VALUE, &0_f64)?;
        let operation =
            self.start(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, CUDNN_ATTR_OPERATION_MATMUL_DESC, settings)?;
        let ports = [
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC,
        ];
        let limits = ports.into_iter().zip(limits).filter_map(|(port, limit)| Some((port, limit?)));
        let factors = [(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a), (CUDNN_ATTR_OPERATION_MATMUL_BDESC, b)];
        self.connect(operation, factors.into_iter().chain(limits), CUDNN_ATTR_OPERATION_MATMUL_CDESC, output)
    }

    /// Over the axes on which the output is smaller.
    pub fn reduce(&mut self, operator: cudnnReduceTensorOp_t, input: Node, output: Spec) -> CudnnResult<Node> {
        let settings = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
            .with(CUDNN_ATTR_REDUCTION_COMP_TYPE, &CUDNN_DATA_FLOAT)?
            .with(CUDNN_ATTR_REDUCTION_OPERATOR, &operator)?;
        let operation =
            self.start(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings)?;
        let inputs = [(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, input)];
        self.connect(operation, inputs, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, output)
    }

    /// A virtual view with the last two axes swapped.
    pub fn transpose(&mut self, input: Node, dtype: cudnnDataType_t) -> CudnnResult<Node> {
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)?;
        let output = Spec { dtype, binding: None, ..input.spec.transposed() };
        self.connect(
            operation,
            [(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, input)],
            CUDNN_ATTR_OPERATION_RESHAPE_YDESC,
            output,
        )
    }

    fn start(
        &mut self,
        kind: cudnnBackendDescriptorType_t,
        port: Port,
        settings: Descriptor,
    ) -> CudnnResult<Descriptor> {
        let settings = settings.finalize("a step's settings")?;
        let operation = Descriptor::new(kind)?.with(port, &settings)?;
        self.functions.push(settings);
        Ok(operation)
    }

    fn connect(
        &mut self,
        mut operation: Descriptor,
        inputs: impl IntoIterator<Item = (Port, Node)>,
        output_port: Port,
        output: Spec,
    ) -> CudnnResult<Node> {
        let output = self.tensor(output)?;
        for (port, node) in inputs.into_iter().chain([(output_port, output)]) {
            operation = operation.with(port, &self.tensors[node.index])?;
        }
        self.operations.push(operation.finalize(&format!("step {} ({output_port:?})", self.operations.len()))?);
        Ok(output)
    }
}

type Port = cudnnBackendAttributeName_t;

fn function(mode: cudnnPointwiseMode_t, arithmetic: cudnnDataType_t) -> CudnnResult<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
        .with(CUDNN_ATTR_POINTWISE_MODE, &mode)?
        .with(CUDNN_ATTR_POINTWISE_MATH_PREC, &arithmetic)
}
