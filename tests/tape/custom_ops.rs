//! Ops written with the public API alone. One counts its launches, which shows how much a replay does.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use ebbtide::{
    DType, Device, Error, Result, Tensor, checkpoint,
    op::{Call, CudaCall, CudaGrid, CudaSource, HostInput, HostOutput, Kernel, TapeEntry},
};
use ebbtide_testing::{Case, assert_close, cases, check_gradients};

use crate::support::{backward_from_ones, chain, input, random, read};

pub fn cases() -> Vec<Case> {
    cases![
        a_custom_kernel_runs_and_differentiates,
        a_custom_op_with_two_outputs,
        a_missing_kernel_is_an_error,
        a_replay_runs_each_call_once,
        nested_regions_replay_once_a_level,
        forks_and_joins_replay_once,
        a_replay_makes_only_what_is_needed,
    ]
}

static SOURCE: CudaSource = CudaSource::new(
    "halve.cu",
    r#"extern "C" __global__ void halve(Array x, Array y, long long count) {
        long long i = thread_index();
        if (i < count) store(y, i, 0.5f * load(x, i));
    }"#,
);

#[derive(Clone, Default)]
struct Halve {
    launches: Arc<AtomicUsize>,
}

impl Kernel for Halve {
    fn name(&self) -> &'static str {
        "halve"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        self.launches.fetch_add(1, Ordering::Relaxed);
        outputs[0].with_f32(|y| y.iter_mut().zip(inputs[0].to_f32().iter()).for_each(|(y, x)| *y = 0.5 * x));
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        self.launches.fetch_add(1, Ordering::Relaxed);
        let (x, y) = (&call.inputs[0], &call.outputs[0]);
        // SAFETY: `apply` makes both arrays dense and of one shape.
        unsafe { call.launch(&SOURCE, "halve", CudaGrid::covering(x.count()), &[x.into(), y.into(), x.count().into()]) }
    }
}

impl Halve {
    /// Saves nothing.
    fn apply(&self, x: Tensor) -> Tensor {
        let (entry, x) = (TapeEntry::new([&x]), x.contiguous());
        let y = Call::new(x.device(), self.clone()).input(&x).output(x.shape(), x.dtype()).run();
        entry.record(y, |dy, slots| slots.add(0, dy * 0.5))
    }
}

/// The launches of the forward pass, and those of backward.
fn launches(device: &Device, model: impl Fn(Tensor, &Halve) -> Tensor) -> [usize; 2] {
    let halve = Halve::default();
    let y = model(input(device).tracked(), &halve);
    let forward = halve.launches.swap(0, Ordering::Relaxed);
    backward_from_ones(y).unwrap();
    [forward, halve.launches.load(Ordering::Relaxed)]
}

fn a_custom_kernel_runs_and_differentiates(device: &Device) {
    let (x, halve) = (random([3, 5], 1, device), Halve::default());
    let expected: Vec<_> = read(&x).iter().map(|x| 0.5 * x).collect();
    assert_close(&halve.apply(x.clone().cast(DType::BF16)), &expected, 0.0);
    check_gradients(&[x], |x| checkpoint(|| halve.apply(x[0].clone().transpose(0, 1)).exp()));
}

/// `x²` and `x³`. Saves `x`.
fn powers(x: Tensor) -> Vec<Tensor> {
    let entry = TapeEntry::new([&x]);
    let (saved, x) = (entry.save_for(0, &x), x.detach());
    let square = x.clone() * x.clone();
    entry.record_many(vec![square.clone(), square * x], move |gradients, slots| {
        let x = saved.unwrap().take();
        for (gradient, slope) in gradients.into_iter().zip([x.clone() * 2.0, x.clone() * x * 3.0]) {
            gradient.into_iter().for_each(|gradient| slots.add(0, gradient * slope.clone()));
        }
    })
}

fn a_custom_op_with_two_outputs(device: &Device) {
    let inputs = [random([9], 1, device)];
    check_gradients(&inputs, |x| Tensor::cat(checkpoint(|| powers(x[0].clone().tanh())), 0));
    for used in 0..2 {
        check_gradients(&inputs, |x| checkpoint(|| powers(x[0].clone().tanh())).remove(used));
    }
}

fn a_missing_kernel_is_an_error(device: &Device) {
    struct Unwritten;
    impl Kernel for Unwritten {
        fn name(&self) -> &'static str {
            "the unwritten op"
        }
    }
    let y = Call::new(device, Unwritten).output([4], DType::F32).run().relu();
    assert!(matches!(y.to_vec::<f32>(), Err(Error::Unavailable(message)) if message.contains("the unwritten op")));
}

fn chain_launches(device: &Device, counts: &[usize]) -> [usize; 2] {
    launches(device, |x, halve| chain(x, counts, &|x| halve.apply(x).tanh()))
}

fn a_replay_runs_each_call_once(device: &Device) {
    assert_eq!(chain_launches(device, &[64]), [64, 0]);
    assert_eq!(chain_launches(device, &[1, 64]), [64, 64]);
    // A region's output stays for the next region, so three calls need no replay.
    assert_eq!(chain_launches(device, &[4, 16]), [64, 64 - 3]);
}

fn nested_regions_replay_once_a_level(device: &Device) {
    assert_eq!(chain_launches(device, &[1, 1, 1, 1, 64]), [64, 64]);
    // Of five levels of regions in pairs, all but the outermost replay half of the calls to get their borders back.
    // The innermost regions then replay the 32 calls that are not at their ends. The very last output was not kept.
    assert_eq!(chain_launches(device, &[2, 2, 2, 2, 2, 2]), [64, 4 * 32 + 32 + 1]);
}

/// A replay that followed each path would take 2⁴⁰ calls.
fn forks_and_joins_replay_once(device: &Device) {
    let diamonds = |x, halve: &Halve| chain(x, &[40], &|x| halve.apply(x.clone()) + halve.apply(x));
    assert_eq!(launches(device, |x, halve| checkpoint(|| diamonds(x, halve).tanh())), [80, 80]);
}

fn a_replay_makes_only_what_is_needed(device: &Device) {
    let model = |x: Tensor, halve: &Halve| {
        checkpoint(|| {
            let _unused = halve.apply(x.clone()).exp();
            let before_a_save = halve.apply(x.clone());
            halve.apply(before_a_save.tanh()) + halve.apply(x)
        })
    };
    assert_eq!(launches(device, model), [4, 1]);
}
