use std::mem;

use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{AdamWStep, CompactAdamWStep, FindNotFinite, SgdStep, UpdateWeights, WeightStep},
};

use super::{check, tiling::BLOCK_THREADS, words};

pub(super) static SOURCE: CudaSource = source!("optimizer.cu");

/// Their descriptions fit in a launch's 4 KiB of parameters.
const ARRAYS_A_LAUNCH: usize = 96;
const WEIGHTS_A_LAUNCH: usize = 42;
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
            *row = [array.address, array.dtype.code(), array.count() as u64, blocks as u64];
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

pub(crate) fn update_weights(UpdateWeights(steps): &UpdateWeights, call: &CudaCall) -> Result<()> {
    let (gradients, [not_finite]) = call.inputs.split_at(steps.len()) else { panic!("each step takes one gradient") };
    check_verdict(not_finite);
    let function = match steps[0] {
        WeightStep::Sgd(_) => "sgd",
        WeightStep::AdamW(_) => "adamw",
        WeightStep::CompactAdamW(_) => "compact_adamw",
    };
    // All are checked before the first is changed.
    let (mut outputs, mut updates) = (call.outputs, Vec::with_capacity(steps.len()));
    for (step, gradient) in steps.iter().zip(gradients) {
        assert_eq!(mem::discriminant(step), mem::discriminant(&steps[0]), "the steps are of one kind");
        let arrays = outputs.split_off(..step.arrays()).expect("each step has its arrays");
        if gradient.count() > 0 {
            check_update(step, gradient, arrays);
            updates.push((step, gradient, arrays));
        }
    }
    for updates in updates.chunks(WEIGHTS_A_LAUNCH) {
        let (mut table, mut blocks) = ([[0; 12]; WEIGHTS_A_LAUNCH], 0);
        for (row, &(step, gradient, arrays)) in table.iter_mut().zip(updates) {
            *row = describe(step, gradient, arrays, blocks);
            blocks += gradient.count().div_ceil(8 * BLOCK_THREADS);
        }
        let arguments = [words(table.as_flattened()), (updates.len() as i32).into(), not_finite.address.into()];
        // SAFETY: each weight's arrays are aligned and have the sizes that its count implies, and no thread goes past that.
        unsafe { call.launch(&SOURCE, function, CudaGrid::new([blocks, 1, 1], BLOCK_THREADS), &arguments)? };
    }
    Ok(())
}

fn check_update(step: &WeightStep, gradient: &Array, arrays: &[Array]) {
    check::dense(gradient);
    let are_aligned = arrays.iter().chain([gradient]).all(|array| array.address.is_multiple_of(16));
    assert!(are_aligned, "{step:?} needs aligned arrays, got {gradient:?} and {arrays:?}");
    let (WeightStep::CompactAdamW(_), [weight, m, v, largest]) = (step, arrays) else {
        return arrays.iter().chain([gradient]).for_each(|array| check::laid_out_like(array, DType::F32, gradient));
    };
    let count = gradient.count();
    check::laid_out_like(weight, weight.dtype, gradient);
    check::row_major(m, DType::U8, &[count]);
    check::row_major(v, DType::U8, &[count]);
    check::row_major(largest, DType::BF16, &[count.div_ceil(CompactAdamWStep::BLOCK), 2]);
    let are_floats = [gradient, weight].iter().all(|array| matches!(array.dtype, DType::F32 | DType::BF16));
    assert!(are_floats, "{step:?} cannot update {weight:?} from {gradient:?}");
}

/// An `Update` of `optimizer.cu`.
fn describe(step: &WeightStep, gradient: &Array, arrays: &[Array], first_block: usize) -> [u64; 12] {
    let adamw = |AdamWStep { lr, rates, corrections, eps, weight_decay }| {
        [lr, rates[0], rates[1], corrections[0], corrections[1], eps, weight_decay, AdamWStep::MAX_GRADIENT]
    };
    let (settings, seed) = match *step {
        WeightStep::Sgd(SgdStep { lr, momentum, weight_decay }) => {
            ([lr, momentum, weight_decay, 0., 0., 0., 0., 0.], 0)
        }
        WeightStep::AdamW(step) => (adamw(step), 0),
        WeightStep::CompactAdamW(CompactAdamWStep { step, seed }) => (adamw(step), seed),
    };
    let mut row = [0; 12];
    row.iter_mut().zip([gradient].into_iter().chain(arrays)).for_each(|(word, array)| *word = array.address);
    let dtypes = gradient.dtype.code() << 32 | arrays[0].dtype.code() << 48;
    row[5..8].copy_from_slice(&[gradient.count() as u64, seed, first_block as u64 | dtypes]);
    row[8..].copy_from_slice(&bytemuck::cast::<[f32; 8], [u64; 4]>(settings));
    row
}
