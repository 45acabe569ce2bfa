use ebbtide_device::{
    CudaCall, CudaSource, DType, Result,
    kernels::{CrossEntropy, CrossEntropyBackward, CrossEntropyToGradient, LogSoftmax, Softmax},
};

use super::{
    check,
    pack::{Pack, packed},
    row_team::RowTeams,
};

pub(super) static SOURCE: CudaSource = source!("row_team.cuh", "softmax.cu");

pub(crate) fn softmax(_: &Softmax, call: &CudaCall) -> Result<()> {
    let ([x], [y]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let teams = RowTeams::new(&[x, y]).wide();
    // SAFETY: the teams have the shape of both arrays.
    unsafe { call.launch(&SOURCE, packed!("softmax", teams.pack), teams.grid(), &teams.after(&[x.into(), y.into()])) }
}

pub(crate) fn log_softmax(_: &LogSoftmax, call: &CudaCall) -> Result<()> {
    let ([x], [y]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    check::row_major(y, DType::F32, &x.shape);
    assert!(y.address.is_multiple_of(16), "a kernel expected an aligned output, got {y:?}");
    let teams = RowTeams::new(&[x]).wide();
    let function = packed!("log_softmax", teams.pack);
    // SAFETY: the teams have the shape of both arrays.
    unsafe { call.launch(&SOURCE, function, teams.grid(), &teams.after(&[x.into(), y.into()])) }
}

pub(crate) fn cross_entropy(kernel: &CrossEntropy, call: &CudaCall) -> Result<()> {
    let ([logits, labels], [losses, normalisers]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let teams @ RowTeams { rows, width, pack, .. } = RowTeams::new(&[logits]).wide();
    assert!(kernel.classes <= width, "{kernel:?} cannot take {logits:?}");
    check::row_major(labels, DType::I32, &[rows]);
    check::row_major(losses, DType::F32, &[rows]);
    check::row_major(normalisers, DType::F32, &[rows, 2]);
    let [labels, losses, normalisers] = [labels, losses, normalisers].map(|array| array.address.into());
    let arguments = teams.after(&[logits.into(), labels, losses, normalisers, kernel.classes.into()]);
    // SAFETY: the shapes agree, and the kernel checks each label before it follows it.
    unsafe { call.launch(&SOURCE, packed!("cross_entropy", pack), teams.grid(), &arguments) }
}

pub(crate) fn cross_entropy_backward(_: &CrossEntropyBackward, call: &CudaCall) -> Result<()> {
    let ([labels, normalisers, dlosses], [dlogits]) = (check::exactly(&call.inputs[..3]), check::exactly(call.outputs));
    let logits = call.inputs.get(3).unwrap_or(dlogits);
    let teams @ RowTeams { rows, pack, .. } = RowTeams::new(&[logits, dlogits]).wide();
    check::row_major(labels, DType::I32, &[rows]);
    check::row_major(normalisers, DType::F32, &[rows, 2]);
    check::row_major(dlosses, DType::F32, &[rows]);
    let [labels, normalisers, dlosses] = [labels, normalisers, dlosses].map(|array| array.address.into());
    let arguments = teams.after(&[logits.into(), labels, normalisers, dlosses, dlogits.into()]);
    // SAFETY: the shapes agree, and a label is compared, never followed.
    unsafe { call.launch(&SOURCE, packed!("cross_entropy_backward", pack), teams.grid(), &arguments) }
}

pub(crate) fn cross_entropy_to_gradient(kernel: &CrossEntropyToGradient, call: &CudaCall) -> Result<()> {
    let ([labels], [logits, losses]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let teams @ RowTeams { rows, width, pack, .. } = RowTeams::new(&[logits]).wide();
    assert!(kernel.classes <= width, "{kernel:?} cannot take {logits:?}");
    check::row_major(labels, DType::I32, &[rows]);
    check::row_major(losses, DType::F32, &[rows]);
    let [labels, losses] = [labels, losses].map(|array| array.address.into());
    let arguments = teams.after(&[logits.into(), labels, losses, kernel.classes.into(), kernel.scale.into()]);
    // SAFETY: the shapes agree, and the kernel checks each label before it follows it.
    unsafe { call.launch(&SOURCE, packed!("cross_entropy_to_gradient", pack), teams.grid(), &arguments) }
}
