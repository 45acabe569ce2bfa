use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{Gather, ScatterAdd, at_index_zero},
};

use super::{check, walk::Walk, words};

static SOURCE: CudaSource = source!("walk.cuh", "gather.cu");

pub(crate) fn gather(&Gather { axis }: &Gather, call: &CudaCall) -> Result<()> {
    let ([table, indices], [out]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    check::dense(out);
    assert_eq!(out.dtype, table.dtype);
    launch("gather", [out, indices, table], axis, call)
}

pub(crate) fn scatter_add(&ScatterAdd { axis }: &ScatterAdd, call: &CudaCall) -> Result<()> {
    let ([values, indices], [table]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let dtypes = [values.dtype, table.dtype];
    assert!(dtypes.iter().all(|dtype| dtype.is_float()) || dtypes == [DType::I32; 2], "{values:?} into {table:?}");
    launch("scatter_add", [values, indices, table], axis, call)
}

fn launch(function: &'static str, [values, indices, table]: [&Array; 3], axis: usize, call: &CudaCall) -> Result<()> {
    assert_eq!(values.shape, indices.shape);
    let walk = Walk::new([values.layout(), indices.layout(), at_index_zero(table, indices, axis).layout()]).words();
    let [size, stride] = [table.shape[axis], table.strides[axis]].map(Into::into);
    let arguments = [values.into(), indices.address.into(), table.into(), words(&walk), size, stride];
    // SAFETY: the walk follows each array's own strides, and the kernel checks each index.
    unsafe { call.launch(&SOURCE, function, CudaGrid::covering(values.count()), &arguments) }
}
