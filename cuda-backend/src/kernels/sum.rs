use ebbtide_device::{
    CudaCall, CudaSource, Result,
    kernels::{REDUCTION_WORKSPACE, Sum},
};

use super::{
    check,
    pack::{Pack, packed},
    tiling::Tiling,
    words,
};

pub(super) static SOURCE: CudaSource = source!("splits.cuh", "sum.cu");

/// A line of the cache in 16 bits. Narrow tiles leave the last split of each few partial sums to add up.
const LANES: usize = 8;

pub(crate) fn sum(kernel: &Sum, call: &CudaCall) -> Result<()> {
    let ([x], [out]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let [outer, reduced, inner] = check::floats(x);
    let results = outer * inner;
    check::dense(out);
    assert!(out.dtype.is_float() && out.count() == results, "a sum cannot take {x:?} to {out:?}");

    // Where the reduced axis is the innermost, packs lie along it.
    let fold = inner == 1;
    let pack = Pack::widest(if fold { reduced } else { inner }, &[x]);
    let shape = if fold { [outer, reduced / pack.width(), 1] } else { [outer, reduced, inner / pack.width()] };
    let set_bytes = outer * shape[2] * pack.width() * size_of::<f32>();
    let tiling = Tiling::wave(shape, LANES, REDUCTION_WORKSPACE / set_bytes.max(1));
    let (fields, divisor) = (tiling.words(), (kernel.divisor as f32).into());
    let [fold, squares, accumulate] = [fold, kernel.squares, kernel.accumulate].map(Into::into);
    let arguments = [x.into(), out.into(), call.workspace.into(), words(&fields), fold, squares, divisor, accumulate];
    // SAFETY: the tiling has the shape of `x`, and `out` holds one set of results. If there are splits, the workspace
    // has room for their sums, and there are fewer blocks than the kernel has counters.
    unsafe { call.launch(&SOURCE, packed!("sum", pack), tiling.grid(), &arguments) }
}
