use ebbtide_device::{CudaCall, CudaGrid, CudaSource, DType, Result, kernels::Scan};

use super::{check, words};

static SOURCE: CudaSource = source!("scan.cu");

/// A shorter piece is not worth a second pass.
const MIN_STEPS_A_PIECE: usize = 32;

pub(crate) fn scan(&Scan { backwards }: &Scan, call: &CudaCall) -> Result<()> {
    let (x, decays, [y]) = (&call.inputs[0], call.inputs.get(1), check::exactly(call.outputs));
    let shape @ [outer, steps, inner] = x.dims();
    call.inputs.iter().for_each(|input| check::row_major(input, x.dtype, &shape));
    check::dense(y);
    let are_integers = [x.dtype, y.dtype] == [DType::I32; 2] && decays.is_none();
    let fits = (are_integers || (x.dtype.is_float() && y.dtype.is_float())) && y.count() == x.count();
    assert!(fits, "a scan cannot take {:?} to {y:?}", call.inputs);
    if x.count() == 0 {
        return Ok(());
    }
    // A thread reads the summaries before its own piece, so more than the root of the steps would not pay.
    let pieces = (Scan::MAX_PIECES / (outer * inner)).min(steps.isqrt()).min(steps / MIN_STEPS_A_PIECE).max(1);
    let job = [outer, steps, inner, pieces, steps.div_ceil(pieces), backwards.into(), decays.is_some().into()];
    let job = job.map(|word| word as u64);
    let function = match x.dtype {
        DType::F32 => "scan_f32",
        DType::BF16 => "scan_bf16",
        DType::F16 => "scan_f16",
        _ => "scan_single",
    };
    for writes in [false, true].into_iter().skip(usize::from(pieces == 1)) {
        let arguments =
            [x.into(), decays.unwrap_or(x).into(), y.into(), call.workspace.into(), words(&job), writes.into()];
        // SAFETY: the arrays are dense and of one size, and each thread stays within its column. Summaries are used only
        // with several pieces, when there are at most `MAX_PIECES` threads, and the workspace has room for that many.
        unsafe { call.launch(&SOURCE, function, CudaGrid::covering(outer * pieces * inner), &arguments)? };
    }
    Ok(())
}
