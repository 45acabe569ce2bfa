use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaSource, DType, Result,
    kernels::{GroupNormSums, REDUCTION_WORKSPACE, RowNorm, RowNormInputGrad, RowNormParamGrads, Sum},
};

use super::{
    check,
    pack::{Pack, packed},
    row_team::RowTeams,
    sum::add_up_splits,
    tiling::Tiling,
    words,
};

static SOURCE: CudaSource = source!("row_team.cuh", "sample_norm.cu");

/// A `float*` argument.
#[track_caller]
fn floats(array: &Array, shape: &[usize]) -> CudaArg<'static> {
    check::row_major(array, DType::F32, shape);
    array.address.into()
}

pub(crate) fn row_norm(kernel: &RowNorm, call: &CudaCall) -> Result<()> {
    let ([x, weight], [y, statistics]) = (check::exactly(&call.inputs[..2]), check::exactly(call.outputs));
    let teams @ RowTeams { rows, width, pack, .. } = RowTeams::new(&[x, y]);
    let (weight, statistics) = (floats(weight, &[width]), floats(statistics, &[rows, 2]));
    let bias = call.inputs.get(2).map_or(0_u64.into(), |bias| floats(bias, &[width]));
    let own = [x.into(), weight, bias, y.into(), statistics, kernel.centred.into(), kernel.eps.into()];
    // SAFETY: the shapes agree, and the kernel does not follow a null bias.
    unsafe { call.launch(&SOURCE, packed!("row_norm", pack), teams.grid(), &teams.after(&own)) }
}

pub(crate) fn input_grad(kernel: &RowNormInputGrad, call: &CudaCall) -> Result<()> {
    let ([dy, x, statistics, weight], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let teams @ RowTeams { rows, width, pack, .. } = RowTeams::new(&[dy, x, dx]);
    let (weight, statistics) = (floats(weight, &[width]), floats(statistics, &[rows, 2]));
    let own = [dy.into(), x.into(), statistics, weight, dx.into(), kernel.centred.into(), kernel.accumulate.into()];
    // SAFETY: the shapes agree.
    unsafe { call.launch(&SOURCE, packed!("row_norm_input_grad", pack), teams.grid(), &teams.after(&own)) }
}

pub(crate) fn param_grads(_: &RowNormParamGrads, call: &CudaCall) -> Result<()> {
    let [dy, x, statistics] = check::exactly(call.inputs);
    let [rows, width] = check::floats(x);
    check::laid_out_like(dy, x.dtype, x);
    let pack = Pack::widest(width, &[dy, x]);
    let own = [dy.into(), x.into(), floats(statistics, &[rows, 2])];
    // SAFETY: both matrices have this shape, and each row has its statistics.
    unsafe { sum_products(packed!("row_norm_param_grads", pack), &own, [1, rows, width], pack, call) }
}

pub(crate) fn group_sums(_: &GroupNormSums, call: &CudaCall) -> Result<()> {
    let ([x, centres], factors) = (check::exactly(&call.inputs[..2]), call.inputs.get(2));
    let ([images, channels, height, width], a) = (check::float_map(x), factors.unwrap_or(x));
    check::laid_out_like(a, x.dtype, x);
    let pack = Pack::widest(channels, &[a, x]);
    let own = [a.into(), x.into(), floats(centres, &[images, channels]), factors.is_none().into()];
    // SAFETY: both maps lie in this shape, and each image's channel has its centre.
    unsafe { sum_products(packed!("group_norm_sums", pack), &own, [images, height * width, channels], pack, call) }
}

/// Launches a kernel that ends in the device function of this name, and adds up its splits.
///
/// # Safety
/// `own` are the function's first arguments. Its operands lie as `[outer, rows, columns]`, and suit the pack.
unsafe fn sum_products(
    function: &'static str,
    own: &[CudaArg],
    [outer, rows, columns]: [usize; 3],
    pack: Pack,
    call: &CudaCall,
) -> Result<()> {
    const HALF: usize = REDUCTION_WORKSPACE / 2;
    let outputs = check::exactly::<2>(call.outputs);
    for output in outputs {
        let fits = output.dtype == DType::F32 && output.is_contiguous() && output.count() == outer * columns;
        assert!(fits, "{function} cannot write {output:?}");
    }
    let tiling = Tiling::split([outer, rows, columns / pack.width()], HALF / size_of::<f32>() / (outer * columns));
    let partials = [call.workspace, call.workspace + HALF as u64];
    let [products, sums] = if tiling.splits == 1 { outputs.map(|output| output.address) } else { partials };
    let fields = tiling.words();
    let arguments = [own, &[products.into(), sums.into(), words(&fields)]].concat();
    // SAFETY: the caller vouches for the operands, and each half of the workspace has room for every split's results.
    unsafe {
        call.launch(&SOURCE, function, tiling.grid(), &arguments)?;
        if tiling.splits > 1 {
            let plain = Sum { divisor: 1, squares: false, accumulate: false };
            add_up_splits(plain, products, tiling.splits, &outputs[0], call)?;
            add_up_splits(plain, sums, tiling.splits, &outputs[1], call)?;
        }
    }
    Ok(())
}
