use ebbtide_device::{
    CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{CtcGradient, CtcPaths},
};

use super::check;

static SOURCE: CudaSource = source!("ctc.cu");

const WARP: usize = 32;
/// A block of this many threads can launch whatever registers they use.
const MAX_THREADS: usize = 256;

/// The arguments that both kernels start with, and the shape of a table.
fn batch<'a>(blank: usize, call: &CudaCall<'a>) -> (Vec<CudaArg<'a>>, [usize; 3]) {
    let [log_probs, labels, frames, counts] = check::exactly(&call.inputs[..4]);
    let ([texts, height, classes], [_, longest]) = (check::floats(log_probs), labels.dims());
    assert!(blank < classes, "the blank {blank} is no class of {log_probs:?}");
    check::row_major(labels, DType::I32, &[texts, longest]);
    check::row_major(frames, DType::I32, &[texts]);
    check::row_major(counts, DType::I32, &[texts]);
    let mut arguments = vec![log_probs.into()];
    arguments.extend([labels, frames, counts].map(|array| CudaArg::from(array.address)));
    arguments.extend([height, longest, classes, blank].map(CudaArg::from));
    (arguments, [texts, height, 2 * longest + 1])
}

pub(crate) fn paths(kernel: &CtcPaths, call: &CudaCall) -> Result<()> {
    let (mut arguments, shape @ [texts, _, width]) = batch(kernel.blank, call);
    let [table, losses] = check::exactly(call.outputs);
    arguments.extend([check::f32_pointer(table, &shape), check::f32_pointer(losses, &[texts])]);
    arguments.push(kernel.reversed.into());
    let grid = CudaGrid::new([texts, 1, 1], width.next_multiple_of(WARP).min(MAX_THREADS));
    // SAFETY: the shapes agree, and the kernel brings each length and label into range before it follows it.
    unsafe { call.launch(&SOURCE, "ctc_paths", grid, &arguments) }
}

pub(crate) fn gradient(kernel: &CtcGradient, call: &CudaCall) -> Result<()> {
    let (mut arguments, shape @ [texts, height, _]) = batch(kernel.blank, call);
    let ([onward, back, losses, dlosses], [gradient]) =
        (check::exactly(&call.inputs[4..]), check::exactly(call.outputs));
    arguments.extend([onward, back].map(|table| check::f32_pointer(table, &shape)));
    arguments.extend([losses, dlosses].map(|vector| check::f32_pointer(vector, &[texts])));
    arguments.extend([check::f32_pointer(gradient, &call.inputs[0].shape), (texts * height).into()]);
    // SAFETY: the shapes agree, and the kernel brings each length and label into range before it follows it.
    unsafe { call.launch(&SOURCE, "ctc_gradient", CudaGrid::covering(texts * height), &arguments) }
}
