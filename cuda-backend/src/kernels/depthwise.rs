//! Depthwise convolutions. They are our own so that the epilogue is always fused and no size needs a plan.
//!
//! Each launcher gives `None`, and enqueues nothing, for a convolution that these kernels cannot run.

use ebbtide_device::{
    Array, CudaCall, CudaGrid, Result,
    kernels::{CONV_WORKSPACE, ConvDataGrad, ConvForward, ConvSettings, ConvWeightGrad},
};

use super::{
    check,
    divisor::divisor,
    epilogue,
    maps::{MAX_SIDE, Maps, Sources, sources},
    pack::{Pack, packed},
    tiling::Tiling,
    words,
};

static SOURCES: Sources = sources!("depthwise.cu");

pub(crate) fn forward(kernel: &ConvForward, call: &CudaCall) -> Option<Result<()>> {
    let (x, w, y) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
    Some(Depthwise::new(kernel.settings, x, w, y)?.forward(kernel, call))
}

pub(crate) fn data_grad(kernel: &ConvDataGrad, call: &CudaCall) -> Option<Result<()>> {
    let (dx, w, dy) = (&call.outputs[0], &call.inputs[1], &call.inputs[0]);
    Some(Depthwise::new(kernel.settings, dx, w, dy)?.data_grad(kernel.accumulate, call))
}

pub(crate) fn weight_grad(kernel: &ConvWeightGrad, call: &CudaCall) -> Option<Result<()>> {
    let (x, dw, dy) = (&call.inputs[1], &call.outputs[0], &call.inputs[0]);
    Some(Depthwise::new(kernel.settings, x, dw, dy)?.weight_grad(call))
}

/// A gradient goes by the name of its tensor.
struct Depthwise<'a> {
    x: &'a Array,
    w: &'a Array,
    y: &'a Array,
    /// The kernels' `Filters`.
    filters: Vec<u64>,
}

impl<'a> Depthwise<'a> {
    /// `None` unless each channel has one filter, the workspace holds them in `f32`, and an `int` any padded position.
    fn new(settings: ConvSettings, x: &'a Array, w: &'a Array, y: &'a Array) -> Option<Self> {
        let ConvSettings { stride, padding, dilation, groups, .. } = settings;
        if groups == 1 || [x.shape[1], y.shape[1]] != [groups; 2] {
            return None;
        }
        let [filters, inputs, window @ ..] = check::float_volume(w);
        assert!([filters, inputs] == [groups, 1] && w.dtype == x.dtype, "{w:?} is no depthwise weight for {x:?}");
        let is_short = |axis: usize| (x.shape.as_volume()[2 + axis] + 2 * padding[axis]).max(stride[axis]) <= MAX_SIDE;
        let suits = (0..3).all(is_short) && x.count() > 0 && w.count() * size_of::<f32>() <= CONV_WORKSPACE;
        let plain = [window, padding, dilation].map(|sides| sides.map(|value| value as u64));
        suits.then(|| Self { x, w, y, filters: [plain.as_flattened(), stride.map(divisor).as_flattened()].concat() })
    }

    /// Copies the weight to the workspace, with the channels innermost.
    fn by_tap(&self, call: &CudaCall) -> Result<Array> {
        let (channels, mut from) = (self.w.shape[0], *self.w);
        let taps = from.count() / channels;
        (from.shape, from.strides) = ([taps, channels].into(), [1, taps].into());
        let mut to = from;
        (to.address, to.strides) = (call.workspace, [channels, 1].into());
        epilogue::copy(from, &to, call).map(|()| to)
    }

    fn forward(&self, kernel: &ConvForward, call: &CudaCall) -> Result<()> {
        let Self { x, y, .. } = *self;
        let bias = kernel.bias.then(|| &call.inputs[2]);
        let residual = kernel.residual.then(|| &call.inputs[2 + usize::from(kernel.bias)]);
        bias.inspect(|bias| check::row_major(bias, y.dtype, &y.shape[1..2]));
        residual.inspect(|residual| check::laid_out_like(residual, y.dtype, y));
        let aligned = bias.iter().chain(&residual).all(|array| array.address.is_multiple_of(16));
        assert!(aligned || !y.shape[1].is_multiple_of(8), "{bias:?} or {residual:?} is not aligned");
        let mut absent = *y;
        absent.address = 0;

        let (maps, taps) = (Maps::new(x, y), self.by_tap(call)?);
        let [x, taps, bias, residual, y] =
            [x, &taps, bias.unwrap_or(&absent), residual.unwrap_or(&absent), y].map(Into::into);
        let arguments = [x, taps, bias, residual, y, words(&maps.fields), words(&self.filters), kernel.relu.into()];
        // SAFETY: each thread writes its own pack, reads the same of the residual, and skips the taps outside `x`.
        unsafe { call.launch(SOURCES.get(maps.are_volumes), packed!("depthwise", maps.pack), maps.grid, &arguments) }
    }

    fn data_grad(&self, accumulate: bool, call: &CudaCall) -> Result<()> {
        let (maps, taps) = (Maps::new(self.y, self.x), self.by_tap(call)?);
        let [dy, taps, dx] = [self.y, &taps, self.x].map(Into::into);
        let arguments = [dy, taps, dx, words(&maps.fields), words(&self.filters), accumulate.into()];
        // SAFETY: each thread writes its own pack, and skips the taps outside `dy`.
        unsafe {
            call.launch(SOURCES.get(maps.are_volumes), packed!("depthwise_data_grad", maps.pack), maps.grid, &arguments)
        }
    }

    fn weight_grad(&self, call: &CudaCall) -> Result<()> {
        let (maps, channels, count) = (Maps::new(self.x, self.y), self.w.shape[0], self.w.count());
        let shape @ [taps, ..] = [count / channels, self.y.count() / channels, channels / maps.pack.width()];
        let tiling = Tiling::split(shape, CONV_WORKSPACE / (count * size_of::<f32>()));
        let (tiles, partials) = (tiling.words(), call.workspace.into());
        let first = [self.y.into(), self.x.into(), partials, words(&tiles), words(&maps.fields), words(&self.filters)];
        let second = [partials, self.w.into(), tiling.splits.into(), taps.into(), channels.into()];
        // SAFETY: the tiling has the pixels of `dy`, taps outside `x` are skipped, and the workspace has room for a
        // gradient from each split. The second kernel reads those, and writes each element of the weight's once.
        unsafe {
            call.launch(
                SOURCES.get(maps.are_volumes),
                packed!("depthwise_partials", maps.pack),
                tiling.grid(),
                &first,
            )?;
            call.launch(SOURCES.get(maps.are_volumes), "depthwise_weight_grad", CudaGrid::covering(count), &second)
        }
    }
}
