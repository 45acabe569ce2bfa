use ebbtide_device::{
    Array, CudaCall, CudaSource, DType, Result,
    kernels::{REDUCTION_WORKSPACE, Sum},
};

use super::{
    check,
    pack::{Pack, packed},
    tiling::Tiling,
    words,
};

static SOURCE: CudaSource = source!("sum.cu");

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
    let tiling = Tiling::split(shape, REDUCTION_WORKSPACE / size_of::<f32>() / results.max(1));
    let first = Stage { pack, tiling, fold };
    if tiling.splits == 1 {
        // SAFETY: the tiling has the shape of `x`, and `out` holds one set of results.
        return unsafe { first.launch(*kernel, x, out, call) };
    }

    // The kernel reads only an array's address and dtype.
    let mut partials = *out;
    (partials.address, partials.dtype) = (call.workspace, DType::F32);
    // SAFETY: the workspace has room for a set of results from each split.
    unsafe {
        first.launch(Sum { divisor: 1, accumulate: false, ..*kernel }, x, &partials, call)?;
        add_up_splits(Sum { squares: false, ..*kernel }, call.workspace, tiling.splits, out, call)
    }
}

/// # Safety
/// `address` holds `splits` sets of `f32` results, each with as many as the dense `out`.
pub(super) unsafe fn add_up_splits(sum: Sum, address: u64, splits: usize, out: &Array, call: &CudaCall) -> Result<()> {
    let mut partials = *out;
    (partials.address, partials.dtype) = (address, DType::F32);
    let pack = Pack::widest(out.count(), &[&partials]);
    let stage = Stage { pack, tiling: Tiling::whole([1, splits, out.count() / pack.width()]), fold: false };
    // SAFETY: the tiling has the shape of the partial results.
    unsafe { stage.launch(sum, &partials, out, call) }
}

struct Stage {
    pack: Pack,
    tiling: Tiling,
    fold: bool,
}

impl Stage {
    /// # Safety
    /// `x` has the tiling's shape and suits the pack, and `out` has room for each split's results.
    unsafe fn launch(&self, sum: Sum, x: &Array, out: &Array, call: &CudaCall) -> Result<()> {
        let tiling = self.tiling.words();
        let [fold, squares, accumulate] = [self.fold, sum.squares, sum.accumulate].map(Into::into);
        let arguments = [x.into(), out.into(), words(&tiling), fold, squares, (sum.divisor as f32).into(), accumulate];
        // SAFETY: the caller vouches for the arrays.
        unsafe { call.launch(&SOURCE, packed!("sum", self.pack), self.tiling.grid(), &arguments) }
    }
}
