use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{
        ChannelMoments, FoldNorm, NormInputGrad, NormParamGrads, Normalize, REDUCTION_WORKSPACE, ReluAndNormParamGrads,
        RunningMoments,
    },
};

use super::{
    check,
    pack::{Pack, packed},
    tiling::Tiling,
    words,
};

static SOURCE: CudaSource = source!("norm.cu");

/// Maps of one shape and dtype, read as `[pixels, channels]`.
struct Columns {
    channels: usize,
    pack: Pack,
    tiling: Tiling,
}

impl Columns {
    /// Each split may leave `partial_floats` for each channel in the workspace.
    #[track_caller]
    fn new(maps: &[&Array], partial_floats: usize) -> Self {
        let [images, channels, height, width] = check::float_map(maps[0]);
        for map in &maps[1..] {
            check::laid_out_like(map, maps[0].dtype, maps[0]);
        }
        let pack = Pack::widest(channels, maps);
        let room = REDUCTION_WORKSPACE.checked_div(channels * partial_floats * size_of::<f32>()).unwrap_or(usize::MAX);
        Self { channels, pack, tiling: Tiling::wave([1, images * height * width, channels / pack.width()], 32, room) }
    }

    fn warp_for_each_channel(&self) -> CudaGrid {
        CudaGrid::covering(self.channels * 32)
    }
}

/// `float*` arguments, to one value for each channel.
fn per_channel<const N: usize>(channels: usize, arrays: [&Array; N]) -> [CudaArg<'static>; N] {
    arrays.map(|array| check::f32_pointer(array, &[channels]))
}

pub(crate) fn moments(_: &ChannelMoments, call: &CudaCall) -> Result<()> {
    let ([x], [mean, variance]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let columns @ Columns { channels, pack, tiling } = Columns::new(&[x], 3);
    let [mean, variance] = per_channel(channels, [mean, variance]);
    let (partials, fields) = (call.workspace.into(), tiling.words());
    let arguments = [x.into(), mean, variance, partials, words(&fields)];
    // SAFETY: the tiling has the shape of `x`, and no more splits than the workspace has room for.
    unsafe { call.launch(&SOURCE, packed!("moments", pack), tiling.grid(), &arguments) }?;
    if tiling.splits == 1 {
        return Ok(());
    }
    let arguments = [x.into(), mean, variance, partials, channels.into(), tiling.splits.into()];
    // SAFETY: it reads what the first kernel wrote, and the first pixel of `x`, which has many.
    unsafe { call.launch(&SOURCE, "finish_moments_any", columns.warp_for_each_channel(), &arguments) }
}

pub(crate) fn running_moments(kernel: &RunningMoments, call: &CudaCall) -> Result<()> {
    let [channels] = call.outputs[0].dims();
    let inputs: [_; 4] = per_channel(channels, check::exactly(call.inputs).each_ref());
    let outputs: [_; 2] = per_channel(channels, check::exactly(call.outputs).each_ref());
    let arguments = [&inputs[..], &outputs, &[channels.into(), kernel.momentum.into(), kernel.correction.into()]];
    // SAFETY: each array holds `channels` floats.
    unsafe { call.launch(&SOURCE, "running_moments_any", CudaGrid::new([1; 3], 1024), &arguments.concat()) }
}

pub(crate) fn fold(kernel: &FoldNorm, call: &CudaCall) -> Result<()> {
    let [channels] = call.outputs[0].dims();
    let [weight, bias, mean, variance] = per_channel(channels, check::exactly(call.inputs).each_ref());
    let [scale, shift] = per_channel(channels, check::exactly(call.outputs).each_ref());
    let arguments = [weight, bias, mean, variance, scale, shift, channels.into(), kernel.eps.into()];
    // SAFETY: each array holds `channels` floats.
    unsafe { call.launch(&SOURCE, "fold_norm_any", CudaGrid::covering(channels), &arguments) }
}

/// The kernels' `Vectors`.
fn vector_addresses(channels: usize, arrays: &[Array]) -> [u64; 4] {
    arrays.iter().for_each(|array| check::row_major(array, DType::F32, &[channels]));
    check::exactly(arrays).map(|array| array.address)
}

pub(crate) fn normalize(kernel: &Normalize, call: &CudaCall) -> Result<()> {
    let (x, [y]) = (&call.inputs[0], check::exactly(call.outputs));
    let mut residual = *call.inputs.get(5).unwrap_or(x);
    let Columns { channels, pack, tiling } = Columns::new(&[x, &residual, y], 0);
    if call.inputs.len() == 5 {
        residual.address = 0;
    }
    let (vectors, fields) = (vector_addresses(channels, &call.inputs[1..5]), tiling.words());
    let (eps, relu) = (kernel.eps.into(), kernel.relu.into());
    let arguments = [x.into(), words(&vectors), (&residual).into(), y.into(), words(&fields), eps, relu];
    // SAFETY: the tiling has the shape of all the maps, and gives each pack to one thread.
    unsafe { call.launch(&SOURCE, packed!("normalize", pack), tiling.grid(), &arguments) }
}

pub(crate) fn param_grads(kernel: &NormParamGrads, call: &CudaCall) -> Result<()> {
    let [dy, x] = check::exactly(&call.inputs[..2]);
    let (columns, own) = (Columns::new(&[dy, x], 2), [dy.into(), x.into(), kernel.relu.into()]);
    // SAFETY: the columns are those of both maps.
    unsafe { sum_gradients(packed!("param_grads", columns.pack), &own, &columns, kernel.eps, call) }
}

pub(crate) fn relu_and_param_grads(kernel: &ReluAndNormParamGrads, call: &CudaCall) -> Result<()> {
    let ((maps, rest), passed) = (call.inputs.split_at(call.inputs.len() - 5), &call.outputs[0]);
    let ([dy, y], x) = (with_in_place(maps, kernel.in_place, passed), &rest[0]);
    let (columns, own) = (Columns::new(&[dy, y, x, passed], 2), [dy, y, x, passed].map(Into::into));
    // SAFETY: the columns are those of all the maps, and each pack is one thread's.
    unsafe { sum_gradients(packed!("relu_and_param_grads", columns.pack), &own, &columns, kernel.eps, call) }
}

/// Launches a kernel that ends in `leave_sums`, and adds up its splits. The call's last operands are the four vectors,
/// and the two gradients.
///
/// # Safety
/// `own` are the function's first arguments, whose maps have these columns.
unsafe fn sum_gradients(
    function: &'static str,
    own: &[CudaArg],
    columns: &Columns,
    eps: f32,
    call: &CudaCall,
) -> Result<()> {
    let Columns { channels, tiling, .. } = *columns;
    let vectors = &call.inputs[call.inputs.len() - 4..];
    let [dweight, dbias] = check::exactly(&call.outputs[call.outputs.len() - 2..]);
    let [variance, dweight, dbias] = per_channel(channels, [&vectors[3], dweight, dbias]);
    let (vectors, fields, partials) = (vector_addresses(channels, vectors), tiling.words(), call.workspace.into());
    let arguments = [own, &[words(&vectors), dweight, dbias, partials, words(&fields), eps.into()]].concat();
    // SAFETY: the caller vouches for the maps, and the tiling has no more splits than the workspace has room for.
    unsafe { call.launch(&SOURCE, function, tiling.grid(), &arguments) }?;
    if tiling.splits == 1 {
        return Ok(());
    }
    let arguments = [variance, dweight, dbias, partials, channels.into(), tiling.splits.into(), eps.into()];
    // SAFETY: it reads what the first kernel wrote, and one value for each channel.
    unsafe { call.launch(&SOURCE, "finish_param_grads_any", columns.warp_for_each_channel(), &arguments) }
}

/// Two maps, of which the one that `output` holds is not among `maps`.
fn with_in_place<'a>(maps: &'a [Array], in_place: Option<usize>, output: &'a Array) -> [&'a Array; 2] {
    let mut maps = maps.iter();
    [0, 1].map(|at| if in_place == Some(at) { output } else { maps.next().expect("a map is missing") })
}

pub(crate) fn input_grad(kernel: &NormInputGrad, call: &CudaCall) -> Result<()> {
    let ((maps, vectors), [dx]) = (call.inputs.split_at(call.inputs.len() - 6), check::exactly(call.outputs));
    let [dy, x] = with_in_place(maps, kernel.in_place, dx);
    let Columns { channels, pack, tiling } = Columns::new(&[dy, x, dx], 0);
    let [dweight, dbias] = per_channel(channels, [&vectors[4], &vectors[5]]);
    let (vectors, fields) = (vector_addresses(channels, &vectors[..4]), tiling.words());
    let (eps, relu) = (kernel.eps.into(), kernel.relu.into());
    let arguments = [dy.into(), x.into(), words(&vectors), dweight, dbias, dx.into(), words(&fields), eps, relu];
    // SAFETY: the tiling has the shape of all the maps, and gives each pack to one thread.
    unsafe { call.launch(&SOURCE, packed!("input_grad", pack), tiling.grid(), &arguments) }
}
