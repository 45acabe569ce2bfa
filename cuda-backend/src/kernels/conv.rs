//! Our own 16-bit convolutions, for Hopper. cuDNN's products are faster, so these take only the calls where the
//! epilogue spares more than that, or which are so small that cuDNN costs the host more than the card.
//!
//! Each launcher gives `None`, and enqueues nothing, for a convolution that it leaves to cuDNN. Only shapes decide.

use bytemuck::{Pod, Zeroable};
use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{ConvDataGrad, ConvForward, ConvSettings},
};

use super::{check, divisor::divisor};
use crate::card::has_wgmma;

static SOURCE: CudaSource = source!("warpgroup.cuh", "conv.cu");

/// `ROWS`, `DEPTH` and `STAGES` of the kernel, and the size of its `Row`.
const ROWS: usize = 128;
const DEPTH: usize = 64;
const STAGES: usize = 3;
const ROW_BYTES: usize = 20;
/// The kernel counts pixels and weights in an `int`.
const MAX_COUNT: usize = 1 << 29;
/// Up to so many channels of the source, a product is so short that its epilogue sets the time.
const MAX_SHALLOW_CHANNELS: usize = 128;
/// A pointwise product of fewer operations takes about as long as a call of cuDNN takes the host.
const MAX_SMALL_OPERATIONS: usize = 6_000_000_000;
/// With fewer blocks than this, narrow tiles keep more of the card busy.
const MIN_WIDE_BLOCKS: usize = 132;

/// The kernel's `Geometry`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Geometry {
    grid: [[u64; 3]; 2],
    rows: u64,
    source: [i32; 2],
    source_step: [i32; 2],
    source_start: [i32; 2],
    target: [i32; 2],
    target_step: [i32; 2],
    target_start: [i32; 2],
    taps: [i32; 2],
    tap_step: [i32; 2],
    weight_start: i32,
    weight_tap_step: [i32; 2],
    filter_len: i32,
    source_channels: i32,
    target_channels: i32,
}

/// The kernel's `Epilogue`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Epilogue {
    bias: u64,
    residual: u64,
    gate: u64,
    relu: i32,
    residual_shift: i32,
}

/// How one launch walks the rows or the columns.
#[derive(Clone, Copy)]
struct Axis {
    /// The positions that it makes.
    count: usize,
    source_step: usize,
    source_start: isize,
    target_step: usize,
    target_start: usize,
    taps: usize,
    tap_step: isize,
    /// Which of the weight's taps it meets.
    first_weight: usize,
    weight_step: usize,
}

/// `source` is `x` for a convolution, and `dy` for its gradient.
#[derive(Clone, Copy)]
struct Product<'a> {
    source: &'a Array,
    weight: &'a Array,
    target: &'a Array,
    is_gradient: bool,
}

pub(crate) fn forward(kernel: &ConvForward, call: &CudaCall, arch: u32) -> Option<Result<()>> {
    let (x, w, y) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
    let product = Product { source: x, weight: w, target: y, is_gradient: false };
    let residual = kernel.residual.then(|| &call.inputs[2 + usize::from(kernel.bias)]);
    let is_halved = residual.is_some_and(|residual| residual.shape != y.shape);
    let spares = || product.is_pointwise() && (is_halved || kernel.residual && product.is_shallow());
    if !product.can_run(kernel.settings, call, arch) || !(spares() || product.is_small(y)) {
        return None;
    }
    let bias = kernel.bias.then(|| &call.inputs[2]);
    bias.inspect(|bias| check::row_major(bias, y.dtype, &y.shape[1..2]));
    if let Some(residual) = residual {
        let ([images, channels, height, width], scale) = (check::float_map(residual), 1 + usize::from(is_halved));
        let fits = residual.dtype == y.dtype && y.shape == [images, channels, scale * height, scale * width];
        assert!(fits, "{residual:?} is no residual of {y:?}");
    }
    let [bias, residual] = [bias, residual].map(|array| array.map_or(0, |array| array.address));
    let epilogue = Epilogue { bias, residual, gate: 0, relu: kernel.relu.into(), residual_shift: is_halved.into() };

    Some(product.launch(product.forward_axes(kernel.settings), epilogue, call))
}

/// The shared memory for the tiles that are in flight.
fn stage_bytes(columns: usize) -> usize {
    STAGES * (ROWS + columns) * DEPTH * 2
}

pub(crate) fn data_grad(kernel: &ConvDataGrad, call: &CudaCall, arch: u32) -> Option<Result<()>> {
    let (dy, w, dx) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
    let product = Product { source: dy, weight: w, target: dx, is_gradient: true };
    let [stride, padding, dilation] = kernel.settings.planar();
    let has_phases = (0..2).all(|axis| stride[axis] == 1 || (stride[axis] == 2 && dilation[axis] == 1));
    // With a stride, a pointwise gradient adds to a quarter of `dx`, and leaves the rest.
    let adds_cheaply = || kernel.accumulate && (product.is_shallow() || stride != [1; 2]);
    let spares = || match product.is_pointwise() {
        true => kernel.gated || adds_cheaply(),
        false => kernel.gated && product.is_shallow(),
    };
    if !has_phases || !product.can_run(kernel.settings, call, arch) || !(spares() || product.is_small(dy)) {
        return None;
    }
    let gate = kernel.gated.then(|| &call.inputs[2]);
    gate.inspect(|gate| check::laid_out_like(gate, dx.dtype, dx));
    let (residual, gate) = (if kernel.accumulate { dx.address } else { 0 }, gate.map_or(0, |gate| gate.address));
    let epilogue = Epilogue { residual, gate, ..Zeroable::zeroed() };

    // The positions that leave one remainder by the stride all meet the same taps, so each such phase is a launch.
    let phases = |axis: usize| {
        let (stride, padding) = (stride[axis], padding[axis]);
        (0..stride).map(move |phase| {
            let first_weight = (phase + padding) % stride;
            Axis {
                count: dx.shape[2 + axis].saturating_sub(phase).div_ceil(stride),
                source_step: 1,
                source_start: ((phase + padding) / stride) as isize,
                target_step: stride,
                target_start: phase,
                taps: w.shape[2 + axis].saturating_sub(first_weight).div_ceil(stride),
                tap_step: -(dilation[axis] as isize),
                first_weight,
                weight_step: stride,
            }
        })
    };
    let changes = |axes: &[Axis; 2]| axes.iter().all(|axis| axis.taps > 0) || kernel.gated || !kernel.accumulate;
    let launches = phases(0).flat_map(|rows| phases(1).map(move |columns| [rows, columns]));
    Some(launches.filter(changes).try_for_each(|axes| product.launch(axes, epilogue, call)))
}

impl Product<'_> {
    fn can_run(&self, settings: ConvSettings, call: &CudaCall, arch: u32) -> bool {
        let [stride, padding, dilation] = settings.planar();
        let has_tiles = |map: &Array| {
            map.count() > 0 && map.shape[1].is_multiple_of(DEPTH) && map.count() / map.shape[1] <= MAX_COUNT
        };
        let is_short = |axis: usize| {
            let reach = self.weight.shape[2 + axis].saturating_mul(dilation[axis]);
            reach.max(stride[axis]).max(padding[axis]).saturating_mul(self.source.shape[3] + 1) <= MAX_COUNT / 4
        };
        has_wgmma(arch)
            && settings.groups == 1
            && self.source.shape.len() == 4
            && self.source.dtype.size() == 2
            && [self.source, self.target].into_iter().all(has_tiles)
            && (1..=MAX_COUNT).contains(&self.weight.count())
            && (0..2).all(is_short)
            && call.inputs.iter().chain(call.outputs).all(|array| array.address.is_multiple_of(16))
    }

    fn is_pointwise(&self) -> bool {
        self.weight.shape[2..] == [1, 1]
    }

    fn is_shallow(&self) -> bool {
        self.source.shape[1] <= MAX_SHALLOW_CHANNELS
    }

    fn is_small(&self, y: &Array) -> bool {
        self.is_pointwise() && 2 * y.count() / y.shape[1] * self.weight.count() < MAX_SMALL_OPERATIONS
    }

    fn forward_axes(&self, settings: ConvSettings) -> [Axis; 2] {
        let [stride, padding, dilation] = settings.planar();
        [0, 1].map(|axis| Axis {
            count: self.target.shape[2 + axis],
            source_step: stride[axis],
            source_start: -(padding[axis] as isize),
            target_step: 1,
            target_start: 0,
            taps: self.weight.shape[2 + axis],
            tap_step: dilation[axis] as isize,
            first_weight: 0,
            weight_step: 1,
        })
    }

    fn geometry(&self, axes: [Axis; 2]) -> Geometry {
        let Self { source, weight, target, is_gradient } = *self;
        let ([images, depth, ..], [_, channels, ..]) = (check::float_map(source), check::float_map(target));
        let [filters, inputs, _, window_width] = check::float_map(weight);
        let fits = [filters, inputs] == if is_gradient { [depth, channels] } else { [channels, depth] };
        let is_alike = target.shape[0] == images && [weight.dtype, target.dtype] == [source.dtype; 2];
        assert!(fits && is_alike, "{weight:?} cannot take {source:?} to {target:?}");

        let (rows, has_taps) = (images * axes[0].count * axes[1].count, axes.iter().all(|axis| axis.taps > 0));
        let [row_len, tap_len] = [window_width * inputs, inputs];
        Geometry {
            grid: axes.map(|axis| divisor(axis.count)),
            rows: rows as u64,
            source: [2, 3].map(|axis| source.shape[axis] as i32),
            source_step: axes.map(|axis| axis.source_step as i32),
            source_start: axes.map(|axis| axis.source_start as i32),
            target: [2, 3].map(|axis| target.shape[axis] as i32),
            target_step: axes.map(|axis| axis.target_step as i32),
            target_start: axes.map(|axis| axis.target_start as i32),
            taps: axes.map(|axis| if has_taps { axis.taps as i32 } else { 0 }),
            tap_step: axes.map(|axis| axis.tap_step as i32),
            weight_start: (axes[0].first_weight * row_len + axes[1].first_weight * tap_len) as i32,
            weight_tap_step: [axes[0].weight_step * row_len, axes[1].weight_step * tap_len].map(|step| step as i32),
            filter_len: (weight.count() / filters) as i32,
            source_channels: depth as i32,
            target_channels: channels as i32,
        }
    }

    fn launch(&self, axes: [Axis; 2], epilogue: Epilogue, call: &CudaCall) -> Result<()> {
        let (Self { source, weight, target, is_gradient }, geometry) = (*self, self.geometry(axes));
        let (rows, channels) = (geometry.rows as usize, target.shape[1]);
        let is_wide = channels.is_multiple_of(128) && rows.div_ceil(ROWS) * (channels / 128) >= MIN_WIDE_BLOCKS;
        let (columns, [bf16, f16]) = match (is_gradient, is_wide) {
            (false, false) => (64, ["forward_64_bf16", "forward_64_f16"]),
            (false, true) => (128, ["forward_128_bf16", "forward_128_f16"]),
            (true, false) => (64, ["data_grad_64_bf16", "data_grad_64_f16"]),
            (true, true) => (128, ["data_grad_128_bf16", "data_grad_128_f16"]),
        };
        let grid = CudaGrid::new([rows.div_ceil(ROWS) * (channels / columns), 1, 1], 256)
            .shared_bytes(stage_bytes(columns) + ROWS * ROW_BYTES);
        let [from, by, to] = [source, weight, target].map(|array| array.address.into());
        let structs = [bytemuck::bytes_of(&geometry), bytemuck::bytes_of(&epilogue)].map(CudaArg::Struct);
        let name = if source.dtype == DType::BF16 { bf16 } else { f16 };
        // SAFETY: the arrays were checked, and are whole tiles of channels. The kernel skips the taps outside the source
        // and the rows past the last, and the axes name only pixels of the target and taps of the weight.
        unsafe { call.launch(&SOURCE, name, grid, &[from, by, to, structs[0], structs[1]]) }
    }
}
