use ebbtide_device::{
    CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{CrossEntropy, CrossEntropyBackward, Softmax},
};

use super::check;

static SOURCE: CudaSource = source!("softmax.cu");

/// A block for each row, of whole warps, with about eight columns for each thread. Blocks loop over any further rows.
fn grid(rows: usize, columns: usize) -> CudaGrid {
    CudaGrid::new([rows.min(1 << 20), 1, 1], (columns / 8).next_power_of_two().clamp(32, 512))
}

pub(super) fn softmax(_: &Softmax, call: &CudaCall) -> Result<()> {
    let ([x], [y]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let [rows, columns] = check::floats(x);
    check::laid_out_like(y, x.dtype, x);
    // SAFETY: both arrays are `[rows, columns]`.
    unsafe { call.launch(&SOURCE, "softmax", grid(rows, columns), &[x.into(), y.into(), rows.into(), columns.into()]) }
}

pub(super) fn cross_entropy(_: &CrossEntropy, call: &CudaCall) -> Result<()> {
    let ([logits, labels], [losses]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let [rows, columns] = check::floats(logits);
    check::row_major(labels, DType::I32, &[rows]);
    check::row_major(losses, DType::F32, &[rows]);
    let arguments = [logits.into(), labels.address.into(), losses.address.into(), rows.into(), columns.into()];
    // SAFETY: the shapes agree, and the kernel checks each label before it follows it.
    unsafe { call.launch(&SOURCE, "cross_entropy", grid(rows, columns), &arguments) }
}

pub(super) fn cross_entropy_backward(_: &CrossEntropyBackward, call: &CudaCall) -> Result<()> {
    let ([logits, labels, dlosses], [dlogits]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let [rows, columns] = check::floats(logits);
    check::row_major(labels, DType::I32, &[rows]);
    check::row_major(dlosses, DType::F32, &[rows]);
    check::laid_out_like(dlogits, logits.dtype, logits);
    let arguments =
        [logits.into(), labels.address.into(), dlosses.address.into(), dlogits.into(), rows.into(), columns.into()];
    // SAFETY: the shapes agree, and a label is compared, never followed.
    unsafe { call.launch(&SOURCE, "cross_entropy_backward", grid(rows, columns), &arguments) }
}
