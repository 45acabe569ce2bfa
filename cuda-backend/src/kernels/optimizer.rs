use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{AdamWStep, CompactAdamWStep, FindNotFinite, SgdStep},
};

use super::{check, pack::Pack, tiling::BLOCK_THREADS, words};
use crate::compiler::dtype_code;

static SOURCE: CudaSource = source!("optimizer.cu");

/// Their descriptions fit in a launch's 4 KiB of parameters.
const ARRAYS_A_LAUNCH: usize = 96;
/// Four packs of eight for each thread.
const ELEMENTS_A_BLOCK: usize = 4 * 8 * BLOCK_THREADS;

/// Kernels read either kind as an `int`, since both are all zeros when they pass.
#[track_caller]
fn check_verdict(verdict: &Array) {
    let is_word = matches!(verdict.dtype, DType::I32 | DType::F32) && verdict.count() == 1;
    assert!(is_word, "a kernel expected one i32 or f32, got {verdict:?}");
}

pub(crate) fn find_not_finite(_: &FindNotFinite, call: &CudaCall) -> Result<()> {
    let [found] = check::exactly(call.outputs);
    check_verdict(found);
    // SAFETY: it writes four bytes.
    unsafe { call.launch(&SOURCE, "clear", CudaGrid::new([1; 3], 1), &[found.address.into()])? };
    for (before, arrays) in (0_i32..).step_by(ARRAYS_A_LAUNCH).zip(call.inputs.chunks(ARRAYS_A_LAUNCH)) {
        let (mut table, mut blocks) = ([[0; 4]; ARRAYS_A_LAUNCH], 0);
        for (row, array) in table.iter_mut().zip(arrays) {
            check::dense(array);
            let is_readable = array.dtype.is_float() && (array.count() == 0 || array.address.is_multiple_of(16));
            assert!(is_readable, "a kernel expected aligned floats, got {array:?}");
            *row = [array.address, dtype_code(array.dtype), array.count() as u64, blocks as u64];
            blocks += array.count().div_ceil(ELEMENTS_A_BLOCK);
        }
        let arguments = [
            words(table.as_flattened()),
            (arrays.len() as i32).into(),
            before.into(),
            (found.dtype == DType::F32).into(),
            found.address.into(),
        ];
        // SAFETY: each array is dense and aligned, and its blocks read only up to its count.
        unsafe { call.launch(&SOURCE, "find_not_finite", CudaGrid::new([blocks, 1, 1], BLOCK_THREADS), &arguments)? };
    }
    Ok(())
}

/// Enqueues a step on the gradient and `updated`. `settings` are the fields of its struct.
#[track_caller]
fn step(function: &'static str, updated: &[&Array], settings: &[f32], call: &CudaCall) -> Result<()> {
    let [gradient, not_finite] = check::exactly(call.inputs);
    check_verdict(not_finite);
    check::dense(gradient);
    let arrays = [&[gradient], updated].concat();
    for array in &arrays {
        check::laid_out_like(array, DType::F32, gradient);
    }
    let width = Pack::widest(gradient.count(), &arrays).width();
    let (count, settings) = (gradient.count() / width, CudaArg::Struct(bytemuck::cast_slice(settings)));
    let rest = [not_finite.address.into(), count.into(), (width > 1).into(), settings];
    let arguments: Vec<_> = arrays.into_iter().map(CudaArg::from).chain(rest).collect();
    // SAFETY: each array holds `count` packs.
    unsafe { call.launch(&SOURCE, function, CudaGrid::covering(count), &arguments) }
}

pub(crate) fn sgd(kernel: &SgdStep, call: &CudaCall) -> Result<()> {
    let updated = match call.outputs {
        // Without momentum the kernel ignores the stand-in for the velocity.
        [weight] if kernel.momentum == 0.0 => [weight, weight],
        [weight, velocity] => [weight, velocity],
        outputs => panic!("{kernel:?} cannot update {outputs:?}"),
    };
    step("sgd", &updated, &[kernel.lr, kernel.momentum, kernel.weight_decay], call)
}

fn adamw_settings(&AdamWStep { lr, rates, corrections, eps, weight_decay }: &AdamWStep) -> [f32; 8] {
    [lr, rates[0], rates[1], corrections[0], corrections[1], eps, weight_decay, AdamWStep::MAX_GRADIENT]
}

pub(crate) fn adamw(kernel: &AdamWStep, call: &CudaCall) -> Result<()> {
    step("adamw", &check::exactly::<3>(call.outputs).each_ref(), &adamw_settings(kernel), call)
}

pub(crate) fn compact_adamw(kernel: &CompactAdamWStep, call: &CudaCall) -> Result<()> {
    let ([gradient, not_finite], [weight, m, v, largest]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let count = gradient.count();
    check_verdict(not_finite);
    check::dense(gradient);
    check::laid_out_like(weight, weight.dtype, gradient);
    check::row_major(m, DType::U8, &[count]);
    check::row_major(v, DType::U8, &[count]);
    check::row_major(largest, DType::BF16, &[count.div_ceil(CompactAdamWStep::BLOCK), 2]);
    let are_floats = [gradient, weight].iter().all(|array| matches!(array.dtype, DType::F32 | DType::BF16));
    let are_aligned = call.outputs.iter().chain([gradient]).all(|array| array.address.is_multiple_of(16));
    assert!(are_floats && are_aligned, "{kernel:?} cannot update {:?} from {gradient:?}", call.outputs);
    let settings = adamw_settings(&kernel.step);
    let pointers = [m, v, largest, not_finite].map(|array| array.address.into());
    let rest = [count.into(), kernel.seed.into(), CudaArg::Struct(bytemuck::cast_slice(&settings))];
    let arguments = [&[gradient.into(), weight.into()], &pointers[..], &rest].concat();
    // SAFETY: the arrays are aligned and have the sizes that `count` implies, and no thread goes past that.
    unsafe { call.launch(&SOURCE, "compact_adamw", CudaGrid::covering(count.div_ceil(8)), &arguments) }
}
