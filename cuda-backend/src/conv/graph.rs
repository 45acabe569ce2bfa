//! A convolution as a cuDNN graph.

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendDescriptorType_t::*, cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
    cudnnDataType_t::*, cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN, cudnnPointwiseMode_t::*,
};
use ebbtide_device::{DType, Layout, Shape, kernels::ConvSettings};

use crate::cudnn::{CudnnResult, Descriptor};

/// The tensors' names within a graph. A gradient goes by the name of its tensor.
pub(super) const X: i64 = 1;
pub(super) const W: i64 = 2;
pub(super) const Y: i64 = 3;
pub(super) const BIAS: i64 = 4;
pub(super) const RESIDUAL: i64 = 5;
const FIRST_INTERMEDIATE: i64 = 6;

/// What a graph computes: cuDNN's forward, backward data or backward filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    Forward,
    /// Convolution → add residual → add bias → ReLU. The precompiled engines want this order, and always the bias.
    Fused {
        residual: bool,
        relu: bool,
    },
    DataGrad {
        accumulate: bool,
    },
    WeightGrad {
        accumulate: bool,
    },
}

/// Everything that a plan depends on. Shapes read NCDHW and lie NDHWC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub direction: Direction,
    pub settings: ConvSettings,
    /// Before and after along each side, in place of the settings' own: a band's differ.
    pub padding: [[usize; 2]; 3],
    pub dtype: DType,
    pub x: [usize; 5],
    pub w: [usize; 5],
    pub y: [usize; 5],
    /// Of the least aligned tensor.
    pub alignment: usize,
    pub workspace_bytes: usize,
}

/// The operations of a graph, and the descriptors that they refer to.
pub(super) struct Operations {
    pub list: Vec<Descriptor>,
    parts: Vec<Descriptor>,
}

fn signed(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

impl Problem {
    pub fn operations(&self) -> CudnnResult<Operations> {
        let (x, w) = (self.tensor(X, self.x)?, self.tensor(W, self.w)?);
        let (mut y, convolution) = (self.step_output(0)?, self.convolution()?);
        let (kind, [alpha, beta, settings, x_name, w_name, y_name], accumulate) = match self.direction {
            Direction::Forward | Direction::Fused { .. } => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                ],
                false,
            ),
            Direction::DataGrad { accumulate } => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                ],
                accumulate,
            ),
            Direction::WeightGrad { accumulate } => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                ],
                accumulate,
            ),
        };
        let first = Descriptor::new(kind)?
            .with(x_name, &x)?
            .with(w_name, &w)?
            .with(y_name, &y)?
            .with(settings, &convolution)?
            .with(alpha, &1_f32)?
            .with(beta, &f32::from(accumulate))?
            .finalize("the convolution")?;

        let mut operations = Operations { list: vec![first], parts: vec![x, w, convolution] };
        for term in self.epilogue() {
            let output = self.step_output(operations.list.len())?;
            let term = term.map(|(name, shape)| self.tensor(name, shape)).transpose()?;
            operations.push_pointwise(std::mem::replace(&mut y, output), term, &y)?;
        }
        operations.parts.push(y);
        Ok(operations)
    }

    /// The steps after the convolution: the name and shape of a tensor to add, or `None` for the ReLU.
    fn epilogue(&self) -> Vec<Option<(i64, [usize; 5])>> {
        let Direction::Fused { residual, relu } = self.direction else { return Vec::new() };
        let steps = [(residual, Some((RESIDUAL, self.y))), (true, Some((BIAS, [1, self.y[1], 1, 1, 1]))), (relu, None)];
        steps.into_iter().filter_map(|(present, step)| present.then_some(step)).collect()
    }

    /// `y` for the last step. Earlier results stay in registers, in `f32`.
    fn step_output(&self, step: usize) -> CudnnResult<Descriptor> {
        self.tensor(if step == self.epilogue().len() { Y } else { FIRST_INTERMEDIATE + step as i64 }, self.y)
    }

    /// The first side that cuDNN is told of. It has more engines for images, so a depth of 1 is left out.
    fn first_side(&self) -> usize {
        usize::from([self.x[2], self.w[2], self.y[2]] == [1; 3] && self.padding[0] == [0; 2])
    }

    fn tensor(&self, name: i64, shape: [usize; 5]) -> CudnnResult<Descriptor> {
        let shape = Shape::from_iter(shape[..2].iter().chain(&shape[2 + self.first_side()..]).copied());
        let intermediate = name >= FIRST_INTERMEDIATE;
        let dtype = match self.dtype {
            DType::BF16 if !intermediate => CUDNN_DATA_BFLOAT16,
            DType::F16 if !intermediate => CUDNN_DATA_HALF,
            _ => CUDNN_DATA_FLOAT,
        };
        // An intermediate has no address, but cuDNN still wants an alignment that suits `f32`.
        let alignment = if intermediate { super::ALIGNMENT } else { self.alignment };
        Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, &name)?
            .with(CUDNN_ATTR_TENSOR_DATA_TYPE, &dtype)?
            .with_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &signed(&shape))?
            .with_all(CUDNN_ATTR_TENSOR_STRIDES, &signed(&Layout::channels_last(shape).strides))?
            .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &(alignment as i64))?
            .with(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &intermediate)?
            .finalize("a tensor")
    }

    /// It has no attribute for groups: cuDNN divides the channels of `x` by those of `w`.
    fn convolution(&self) -> CudnnResult<Descriptor> {
        let (first, [before, after]) = (self.first_side(), [0, 1].map(|end| self.padding.map(|ends| ends[end])));
        Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
            .with(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &CUDNN_DATA_FLOAT)?
            .with(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &CUDNN_CROSS_CORRELATION)?
            .with(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &(3 - first as i64))?
            .with_all(CUDNN_ATTR_CONVOLUTION_DILATIONS, &signed(&self.settings.dilation[first..]))?
            .with_all(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &signed(&self.settings.stride[first..]))?
            .with_all(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &signed(&before[first..]))?
            .with_all(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &signed(&after[first..]))?
            .finalize("the convolution's settings")
    }
}

impl Operations {
    /// `output = input + term`, or the ReLU of `input` if there is no term.
    fn push_pointwise(&mut self, input: Descriptor, term: Option<Descriptor>, output: &Descriptor) -> CudnnResult<()> {
        let function = Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?;
        let function = match term {
            Some(_) => function.with(CUDNN_ATTR_POINTWISE_MODE, &CUDNN_POINTWISE_ADD)?,
            None => function
                .with(CUDNN_ATTR_POINTWISE_MODE, &CUDNN_POINTWISE_RELU_FWD)?
                .with(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, &CUDNN_PROPAGATE_NAN)?,
        };
        let function = function.with(CUDNN_ATTR_POINTWISE_MATH_PREC, &CUDNN_DATA_FLOAT)?.finalize("a function")?;
        let mut operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &function)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &input)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, output)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, &1_f32)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, &1_f32)?;
        if let Some(term) = &term {
            operation = operation.with(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, term)?;
        }
        self.list.push(operation.finalize("a step after the convolution")?);
        self.parts.extend([function, input].into_iter().chain(term));
        Ok(())
    }
}
