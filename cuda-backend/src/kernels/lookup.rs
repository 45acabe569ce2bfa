use ebbtide_device::{
    CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{AddRows, SelectRows},
};

use super::{check, divisor::divisor, words};

pub(super) static SOURCE: CudaSource = source!("lookup.cu");

pub(crate) fn select_rows(_: &SelectRows, call: &CudaCall) -> Result<()> {
    let ([table, indices], [out]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let ([table_rows, _], [rows, columns]) = (table.dims(), out.dims());
    check::row_major(table, table.dtype, &[table_rows, columns]);
    check::row_major(indices, DType::I32, &[rows]);
    check::row_major(out, out.dtype, &[rows, columns]);
    if out.dtype != table.dtype {
        assert!(table.dtype.is_float() && out.dtype.is_float(), "a lookup cannot take {table:?} to {out:?}");
        let (width, count) = (divisor(columns), out.count());
        let arguments =
            [table.into(), indices.address.into(), out.into(), table_rows.into(), words(&width), count.into()];
        // SAFETY: the shapes agree, and the kernel checks each index.
        return unsafe { call.launch(&SOURCE, "select_and_cast_rows", CudaGrid::covering(count), &arguments) };
    }

    let row_bytes = columns * table.dtype.size();
    let divides_all = |unit: &usize| (row_bytes as u64 | table.address | out.address).is_multiple_of(*unit as u64);
    let unit = [16, 4, 2].into_iter().find(divides_all).unwrap_or(1);
    let (width, count) = (divisor(row_bytes / unit), rows * row_bytes / unit);
    let [table, indices, out] = [table, indices, out].map(|array| array.address.into());
    let arguments = [table, indices, out, table_rows.into(), words(&width), count.into(), (unit as i32).into()];
    // SAFETY: the shapes agree, each row is whole aligned units, and the kernel checks each index.
    unsafe { call.launch(&SOURCE, "select_rows", CudaGrid::covering(count), &arguments) }
}

pub(crate) fn add_rows(_: &AddRows, call: &CudaCall) -> Result<()> {
    let ([added, indices], [table]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let ([rows, columns], [table_rows, _]) = (check::floats(added), table.dims());
    check::row_major(indices, DType::I32, &[rows]);
    check::row_major(table, DType::F32, &[table_rows, columns]);

    let (width, count) = (divisor(columns), added.count());
    let arguments =
        [added.into(), indices.address.into(), table.address.into(), table_rows.into(), words(&width), count.into()];
    // SAFETY: the shapes agree, and the kernel checks each index.
    unsafe { call.launch(&SOURCE, "add_rows", CudaGrid::covering(count), &arguments) }
}
