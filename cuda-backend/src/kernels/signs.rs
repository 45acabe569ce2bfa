use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{ApplySigns, PackSigns},
};

use super::{
    check,
    pack::{Pack, packed},
};

static SOURCE: CudaSource = source!("signs.cu");

pub(crate) fn pack(_: &PackSigns, call: &CudaCall) -> Result<()> {
    let ([x], [signs]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (grid, pack) = (grid_for(x, signs), Pack::widest(x.count(), &[x]));
    let arguments = [x.into(), signs.address.into(), x.count().into()];
    // SAFETY: `x` is `count` floats without gaps, in whole aligned packs, and `signs` has a bit for each.
    unsafe { call.launch(&SOURCE, packed!("pack_signs", pack), grid, &arguments) }
}

pub(crate) fn apply(kernel: &ApplySigns, call: &CudaCall) -> Result<()> {
    let ((dy, signs), [dx]) = (call.inputs.split_at(usize::from(!kernel.in_place)), check::exactly(call.outputs));
    let (dy, [signs]) = (dy.first().unwrap_or(dx), check::exactly(signs));
    check::laid_out_like(dy, dx.dtype, dx);
    let (grid, pack) = (grid_for(dx, signs), Pack::widest(dx.count(), &[dy, dx]));
    let arguments = [dy.into(), signs.address.into(), dx.into(), dx.count().into()];
    // SAFETY: `dy` and `dx` are `count` floats without gaps, in whole aligned packs, and `signs` has a bit for each.
    // A thread writes only the elements that it has read, so the two may be one array.
    unsafe { call.launch(&SOURCE, packed!("apply_signs", pack), grid, &arguments) }
}

/// A thread for each byte of `signs`, which must have a bit for each of `values`.
fn grid_for(values: &Array, signs: &Array) -> CudaGrid {
    assert!(values.dtype.is_float(), "only floats have packed signs, got {values:?}");
    check::dense(values);
    check::row_major(signs, DType::U8, &[values.count().div_ceil(8)]);
    CudaGrid::covering(signs.count())
}
