use ebbtide_device::{Checks, DType, Device, Kernel, Layout, Place, Shape};

use crate::{
    Tensor,
    recompute::{self, Handle, KernelCall, Output, View},
    tape::is_reading_gradient,
};

/// One run of a kernel. Every op, built in or not, computes through this, so checkpoints can replay any of them.
///
/// Inputs reach the kernel as they lie, with their strides: call [`Tensor::contiguous`] or [`Tensor::channels_last`]
/// first for a known layout. Outputs come back in the order in which they were declared, and off the tape: see
/// [`TapeEntry`](crate::TapeEntry).
///
/// ```
/// # use ebbtide_autograd::*;
/// # use ebbtide_device::{DType, Device};
/// # struct Softplus;
/// # impl ebbtide_device::Kernel for Softplus { fn name(&self) -> &'static str { "softplus" } }
/// /// Its derivative is `sigmoid(x)`. Saves `x`.
/// fn softplus(x: Tensor) -> Tensor {
///     let entry = TapeEntry::new([&x]);
///     let x = x.detach().contiguous();
///     let y = Call::new(x.device(), Softplus).input(&x).output(x.shape(), x.dtype()).run();
///     let Some(x) = entry.save_for(0, &x) else { return y };
///     entry.record(y, move |dy, slots| slots.add(0, dy * x.take().sigmoid()))
/// }
/// # softplus(Tensor::ones([4], DType::F32, &Device::dry()).tracked()).sum_all().backward()?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[must_use]
pub struct Call {
    device: Device,
    call: KernelCall,
    inputs: Vec<Handle>,
    updated: Vec<Handle>,
    /// Each output as its tensor will see it. The kernel may see a part only.
    results: Vec<View>,
    /// Those of all the operands.
    checks: Checks,
}

impl Call {
    /// A call without operands so far.
    #[track_caller]
    pub fn new(device: &Device, kernel: impl Kernel) -> Self {
        let call =
            KernelCall { kernel: Box::new(kernel), place: Place::here(), inputs: Vec::new(), outputs: Vec::new() };
        let (inputs, updated, results, checks) = Default::default();
        Self { device: device.clone(), call, inputs, updated, results, checks }
    }

    /// Adds an input.
    #[track_caller]
    pub fn input(self, tensor: &Tensor) -> Self {
        self.take_input(tensor.clone())
    }

    #[track_caller]
    pub(crate) fn take_input(mut self, tensor: Tensor) -> Self {
        self.expect_device(&tensor);
        let tensor = tensor.rounded();
        self.checks = self.checks.join(&tensor.checks);
        self.call.inputs.push(tensor.view);
        self.inputs.push(tensor.value);
        self
    }

    /// Adds each of several inputs, or one that is optional.
    #[track_caller]
    pub fn inputs<'a>(mut self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        for tensor in tensors {
            self = self.input(tensor);
        }
        self
    }

    /// Adds a new row-major output.
    #[track_caller]
    pub fn output(self, shape: impl Into<Shape>, dtype: DType) -> Self {
        self.output_with_layout(Layout::contiguous(shape.into()), dtype)
    }

    /// Adds a new output whose shape reads `[N, C, …]` and which lies channels-last.
    #[track_caller]
    pub fn output_channels_last(self, shape: impl Into<Shape>, dtype: DType) -> Self {
        self.output_with_layout(Layout::channels_last(shape.into()), dtype)
    }

    /// Adds an output that starts with this tensor's values. It reuses the buffer if nobody else holds it, and keeps
    /// the order of the axes in memory.
    #[track_caller]
    pub fn update(self, tensor: Tensor) -> Self {
        self.update_part(tensor, |whole| whole)
    }

    /// Like `update`, with the kernel seeing only a part.
    #[doc(hidden)]
    #[track_caller]
    pub fn update_part(mut self, mut tensor: Tensor, part: impl FnOnce(Layout) -> Layout) -> Self {
        self.expect_device(&tensor);
        if !tensor.fills_buffer() || tensor.has_excess_precision() {
            let (dtype, layout) = (tensor.dtype(), tensor.layout().packed());
            tensor = tensor.copy_as(dtype, layout);
        }
        let view = tensor.view;
        self.checks = self.checks.join(&tensor.checks);
        let seen = View { layout: part(view.layout), ..view };
        self.call.outputs.push(Output { view: seen, bytes: view.bytes(), is_update: true });
        self.updated.push(tensor.value);
        self.results.push(view);
        self
    }

    /// The operands and the output of a kernel that overwrites the operand `in_place`, if any.
    #[track_caller]
    pub(crate) fn operands_and_output(
        mut self,
        operands: impl IntoIterator<Item = Tensor>,
        in_place: Option<usize>,
        layout: Layout,
        dtype: DType,
    ) -> Self {
        for (index, operand) in operands.into_iter().enumerate() {
            self =
                if in_place == Some(index) { self.update(operand.with_layout(layout)) } else { self.input(&operand) };
        }
        if in_place.is_none() { self.output_with_layout(layout, dtype) } else { self }
    }

    /// The output of a kernel that adds into a partial gradient, if there is one.
    pub(crate) fn update_or_output(self, partial: Option<Tensor>, layout: Layout, dtype: DType) -> Self {
        match partial {
            Some(partial) => self.update(partial.cast(dtype).to_layout(layout)),
            None => self.output_with_layout(layout, dtype),
        }
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn output_with_layout(self, layout: Layout, dtype: DType) -> Self {
        self.output_part(layout, layout, dtype)
    }

    /// A new output of which the kernel sees only a part. Later calls must write the rest.
    #[track_caller]
    pub(crate) fn output_part(mut self, whole: Layout, part: Layout, dtype: DType) -> Self {
        let view = View { dtype, layout: whole };
        self.call.outputs.push(Output { view: View { dtype, layout: part }, bytes: view.bytes(), is_update: false });
        self.results.push(view);
        self
    }

    /// Runs a call with one output.
    #[track_caller]
    pub fn run(self) -> Tensor {
        let [output] = self.run_array();
        output
    }

    /// Runs a call with `N` outputs.
    #[track_caller]
    pub fn run_array<const N: usize>(self) -> [Tensor; N] {
        assert_eq!(self.results.len(), N, "the number of outputs of {}", self.call.kernel.name());
        self.run_vec().try_into().expect("one tensor for each output")
    }

    /// Runs a call with any number of outputs.
    pub fn run_vec(self) -> Vec<Tensor> {
        let Self { device, call, inputs: mut operands, updated, results, checks } = self;
        operands.extend(updated);
        let values = recompute::run(&device, call, operands);
        let tensor = |(value, view): (Handle, View)| Self::result(value.publish(), view, checks.clone());
        values.into_iter().zip(results).map(tensor).collect()
    }

    /// Like `run`, for an elementwise op or a matrix product with one new output. It runs once its result is needed.
    pub(crate) fn defer(self) -> Tensor {
        Self::result(recompute::defer(&self.device, self.call, self.inputs), self.results[0], self.checks)
    }

    pub(crate) fn result(value: Handle, view: View, checks: Checks) -> Tensor {
        Tensor { checks, is_from_gradient: view.dtype.is_float() && is_reading_gradient(), ..Tensor::new(value, view) }
    }

    #[track_caller]
    fn expect_device(&self, tensor: &Tensor) {
        let name = self.call.kernel.name();
        assert!(*tensor.device() == self.device, "{name} on {:?} got {tensor:?}, from another device", self.device);
    }
}
