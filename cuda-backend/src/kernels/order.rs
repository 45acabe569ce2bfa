use ebbtide_device::{
    CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{REDUCTION_WORKSPACE, Reduce, Sort},
};

use super::{
    check,
    divisor::divisor,
    tiling::{BLOCK_THREADS, Tiling},
    words,
};

pub(super) static SOURCE: CudaSource = source!("order.cu");

/// In the order of `Mode` in `order.cu`.
#[derive(Clone, Copy)]
enum Mode {
    Extreme,
    Position,
    Sum,
    Mean,
}

pub(crate) fn reduce(kernel: &Reduce, call: &CudaCall) -> Result<()> {
    let ([x], [out]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let shape @ [outer, reduced, inner] = x.dims();
    let (mode, greatest, dtype) = match *kernel {
        Reduce::Extreme { greatest } => (Mode::Extreme, greatest, x.dtype),
        Reduce::Position { greatest } => (Mode::Position, greatest, DType::I32),
        Reduce::IntegerSum => (Mode::Sum, false, DType::I32),
        Reduce::IntegerMean => (Mode::Mean, false, DType::F32),
    };
    let results = outer * inner;
    check::row_major(x, x.dtype, &shape);
    check::dense(out);
    assert!(out.dtype == dtype && out.count() == results, "{kernel:?} cannot take {x:?} to {out:?}");

    let launch = |tiling: Tiling, from: u64, to: u64| {
        let (fields, mode) = (tiling.words(), (mode as i32).into());
        let arguments =
            [x.into(), from.into(), to.into(), out.into(), words(&fields), mode, greatest.into(), reduced.into()];
        // SAFETY: the tiling has the shape of what it reads, and the workspace has room for each split's items.
        unsafe { call.launch(&SOURCE, "reduce", tiling.grid(), &arguments) }
    };
    let tiling = Tiling::split(shape, REDUCTION_WORKSPACE / size_of::<u64>() / results.max(1));
    if tiling.splits == 1 {
        return launch(tiling, 0, 0);
    }
    launch(tiling, 0, call.workspace)?;
    launch(Tiling::whole([1, tiling.splits, results]), call.workspace, 0)
}

pub(crate) fn sort(kernel: &Sort, call: &CudaCall) -> Result<()> {
    let ([x], [indices]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (&Sort { rows, columns, kept, descending }, pitch) = (kernel, kernel.pitch());
    check::row_major(x, x.dtype, &[rows, columns]);
    check::row_major(indices, DType::I32, &[rows, kept]);
    assert!(kept <= columns && columns <= 1 << 31, "{kernel:?} is out of range");

    let runs = |width: usize| [rows, columns, kept, pitch, width].map(|size| size as u64);
    let grid = |blocks| CudaGrid::new([blocks, 1, 1], BLOCK_THREADS);
    let (mut from, mut to) = (call.workspace, call.workspace + (rows * pitch * size_of::<u64>()) as u64);
    let (mut width, indices) = (columns.next_power_of_two().min(Sort::TILE), indices.address.into());

    let (fields, per_row) = (runs(width), divisor(columns.div_ceil(width)));
    let blocks = (rows * columns.div_ceil(width)).div_ceil(Sort::TILE / width);
    let arguments = [x.into(), from.into(), indices, words(&fields), words(&per_row), descending.into()];
    // SAFETY: the shapes agree, and a row's runs fit its pitch in the workspace.
    unsafe { call.launch(&SOURCE, "sort_runs", grid(blocks), &arguments)? };

    while width < columns {
        let (pairs, tiles) = (columns.div_ceil(2 * width), kept.min(2 * width).div_ceil(Sort::TILE));
        let (fields, counts) = (runs(width), [pairs, tiles].map(divisor));
        let arguments = [from.into(), to.into(), indices, words(&fields), words(&counts[0]), words(&counts[1])];
        // SAFETY: a merged run ends no later in its half of the workspace than its two parts do in the other.
        unsafe { call.launch(&SOURCE, "merge_runs", grid(rows * pairs * tiles), &arguments)? };
        (from, to, width) = (to, from, 2 * width);
    }
    Ok(())
}
