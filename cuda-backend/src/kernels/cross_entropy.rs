use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, Result,
    kernels::{ClassTargets, WeightedCrossEntropy, WeightedCrossEntropyToGradient},
};

use super::{
    check,
    pack::{Pack, packed},
};

static SOURCE: CudaSource = source!("row_team.cuh", "cross_entropy.cu");

/// Four packs of eight, which a thread has in flight together.
const CLASSES_WORTH_A_THREAD: usize = 32;
const MIN_THREADS: usize = 256;
/// The kernel's launch bound.
const MAX_THREADS: usize = 1024;

pub(crate) fn losses(kernel: &WeightedCrossEntropy, call: &CudaCall) -> Result<()> {
    let [losses] = check::exactly(call.outputs);
    launch(kernel.0, &call.inputs[0], None, Some(losses), call)
}

pub(crate) fn to_gradient(kernel: &WeightedCrossEntropyToGradient, call: &CudaCall) -> Result<()> {
    launch(kernel.0, &call.outputs[0], Some(&call.inputs[0]), call.outputs.get(1), call)
}

/// It writes the logits only if there are `dlosses`.
fn launch(
    settings: ClassTargets,
    logits: &Array,
    dlosses: Option<&Array>,
    losses: Option<&Array>,
    call: &CudaCall,
) -> Result<()> {
    let (ClassTargets { classes, ignored, smoothing }, [outer, width, inner]) = (settings, check::floats(logits));
    let (targets, weights, positions) = (&call.inputs[1], call.inputs.get(2), outer * inner);
    assert!(classes <= width.min(i32::MAX as usize), "{settings:?} cannot take {logits:?}");
    match targets.dtype.is_float() {
        true => check::row_major(targets, targets.dtype, &logits.shape),
        false => check::row_major(targets, targets.dtype, &[positions]),
    }
    let pointer =
        |array: Option<&Array>, count| array.map_or(0_u64.into(), |array| check::f32_pointer(array, &[count]));
    let is_shared = dlosses.is_some_and(|dlosses| dlosses.count() == 1);
    let lanes =
        if inner == 1 { classes.div_ceil(CLASSES_WORTH_A_THREAD).next_power_of_two().min(MAX_THREADS) } else { 1 };
    let threads = lanes.max(MIN_THREADS);
    let grid = CudaGrid::new([positions.div_ceil(threads / lanes), 1, 1], threads);
    let arguments = [
        logits.into(),
        targets.into(),
        pointer(weights, classes),
        pointer(dlosses, if is_shared { 1 } else { positions }),
        pointer(losses, positions),
        usize::from(!is_shared).into(),
        ignored.into(),
        smoothing.into(),
        classes.into(),
        positions.into(),
        width.into(),
        inner.into(),
        lanes.ilog2().cast_signed().into(),
    ];
    // A sweep finds the aligned packs within each row, so any width will do.
    let pack = if lanes > 1 && !targets.dtype.is_float() { Pack::widest(8, &[logits]) } else { Pack::Single };
    // SAFETY: the shapes agree, the kernel tests each pointer that may be null, and a label is compared, never followed.
    unsafe { call.launch(&SOURCE, packed!("weighted_cross_entropy", pack), grid, &arguments) }
}
