use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{AdamWStep, SgdStep},
};

use super::{
    check,
    pack::{Pack, packed},
};

static SOURCE: CudaSource = source!("optimizer.cu");

/// The pack that suits these arrays, and how many of them each array holds.
#[track_caller]
fn flat_packs(arrays: &[&Array]) -> (Pack, usize) {
    check::dense(arrays[0]);
    for array in arrays {
        check::laid_out_like(array, DType::F32, arrays[0]);
    }
    let pack = Pack::widest(arrays[0].count(), arrays);
    (pack, arrays[0].count() / pack.width())
}

pub(super) fn sgd(step: &SgdStep, call: &CudaCall) -> Result<()> {
    let [gradient] = check::exactly(call.inputs);
    let (weight, velocity) = match call.outputs {
        [weight] if step.momentum == 0.0 => (weight, weight),
        [weight, velocity] => (weight, velocity),
        outputs => panic!("{step:?} cannot update {outputs:?}"),
    };
    let (pack, count) = flat_packs(&[gradient, weight, velocity]);
    let [lr, momentum, decay] = [step.lr, step.momentum, step.weight_decay].map(Into::into);
    let arguments = [gradient.into(), weight.into(), velocity.into(), count.into(), lr, momentum, decay];
    // SAFETY: each array holds `count` packs. Without momentum the kernel ignores the stand-in for the velocity.
    unsafe { call.launch(&SOURCE, packed!("sgd", pack), CudaGrid::covering(count), &arguments) }
}

pub(super) fn adamw(step: &AdamWStep, call: &CudaCall) -> Result<()> {
    let ([gradient], [weight, m, v]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (pack, count) = flat_packs(&[gradient, weight, m, v]);
    let AdamWStep { lr, rates, corrections, eps, weight_decay } = *step;
    let fields = [lr, rates[0], rates[1], corrections[0], corrections[1], eps, weight_decay];
    let step = CudaArg::Struct(bytemuck::bytes_of(&fields));
    let arguments = [gradient.into(), weight.into(), m.into(), v.into(), count.into(), step];
    // SAFETY: each array holds `count` packs.
    unsafe { call.launch(&SOURCE, packed!("adamw", pack), CudaGrid::covering(count), &arguments) }
}
