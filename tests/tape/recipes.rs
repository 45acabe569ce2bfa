//! Which values can be made again, and for how long their recipes are remembered.

use ebbtide::{DType, Device, Generator, Param, Tensor, checkpoint, no_grad};
use ebbtide_testing::{Case, cases};

use crate::{
    kernels::{Halve, launches},
    support::{
        UNIT, assert_same, backward_from_ones, chain, checkpoint_if, input, leave_room, op_by_op, peak_of, random,
        within_room,
    },
};

pub fn cases() -> Vec<Case> {
    cases![
        what_no_tracked_op_made_can_be_evicted,
        the_outputs_of_checkpoints_can_be_evicted,
        side_branches_in_a_checkpoint_replay_once,
        a_running_total_remembers_no_earlier_step,
        an_inner_checkpoint_with_many_readers_replays_once,
        side_branches_within_a_budget_replay_about_once,
        a_checkpoint_does_not_raise_the_peak,
        an_older_graph_does_not_keep_every_steps_recipes,
        small_values_count_by_their_blocks,
        a_kept_activation_remembers_no_step,
        a_long_inference_remembers_a_bounded_number_of_calls,
    ]
}

const LAYERS: usize = 40;

/// Plainly the model takes at least a unit a layer. It must give the same gradient in a third of that.
fn assert_fits_in_a_third(name: &str, device: &Device, model: impl Fn(Tensor) -> Tensor) {
    let x = input(device).tracked();
    let step = || backward_from_ones(model(x.clone()))?.of(&x).unwrap().to_vec::<f32>();
    let expected = step().unwrap();
    assert!(peak_of(device, step) >= LAYERS * UNIT, "{name} saves too little to tell");
    let actual = within_room(LAYERS / 3 * UNIT, device, step).unwrap_or_else(|| panic!("{name} ran out of memory"));
    assert_same(&actual, &expected, DType::F32, device);
}

fn what_no_tracked_op_made_can_be_evicted(device: &Device) {
    op_by_op(device);
    let frozen = Param::new(random([UNIT / 4], 2, device));
    frozen.set_trainable(false);
    let noise = || Tensor::normal([UNIT / 4], 0.0, 1.0, &mut Generator::new(3), device);
    let layers: [(&str, &dyn Fn(Tensor) -> Tensor); 5] = [
        ("a mask", &|x| x.clone().gt(0.0).cast(DType::F32) * x),
        ("a frozen layer", &|x| x * ((frozen.tensor() * 0.1).tanh() + 1.0)),
        ("a teacher", &|x| no_grad(|| x.clone().sigmoid() + 0.5) * x),
        ("a detached value", &|x| (x.clone().detach().sigmoid() + 0.5) * x),
        ("scaled noise", &|x| (x + noise() * 0.1).tanh()),
    ];
    for (name, layer) in layers {
        assert_fits_in_a_third(name, device, |x| chain(x, &[LAYERS], layer));
    }
}

fn the_outputs_of_checkpoints_can_be_evicted(device: &Device) {
    op_by_op(device);
    assert_fits_in_a_third("regions", device, |x| chain(x, &[LAYERS, 2], &|x| (x * 1.2).tanh()));
}

/// Nothing saves the chain itself, and each link has a branch that is saved.
fn side_branches_in_a_checkpoint_replay_once(device: &Device) {
    let model = |x: Tensor, halve: &Halve| {
        checkpoint(|| {
            let start = (x.clone(), x);
            (0..300).fold(start, |(link, total), _| (halve.apply(link.clone()), total + link.tanh())).1
        })
    };
    let [forward, replays] = launches(device, model);
    assert!(replays <= forward, "{replays} replays of {forward} calls");
}

fn a_running_total_remembers_no_earlier_step(device: &Device) {
    let (x, halve) = (input(device).tracked(), Halve::default());
    let mut total = Tensor::zeros([UNIT / 4], DType::F32, device);
    for _ in 0..3 {
        let y = chain(x.clone(), &[4], &|x| halve.apply(x).tanh());
        total = halve.apply(total + y.clone().detach());
        assert!(halve.recipes() >= 4);
        backward_from_ones(y).unwrap();
        assert_eq!(halve.recipes(), 0);
    }
}

fn a_kept_activation_remembers_no_step(device: &Device) {
    let (x, halve) = (input(device).tracked(), Halve::default());
    let kept = chain(x, &[4], &|x| halve.apply(x).tanh());
    backward_from_ones(kept.clone().tanh()).unwrap();
    assert_eq!(halve.recipes(), 0);
    kept.check().unwrap();
}

fn a_long_inference_remembers_a_bounded_number_of_calls(_: &Device) {
    let (dry, halve) = (Device::dry(), Halve::default());
    let start = input(&dry);
    let end = no_grad(|| chain(start.clone(), &[50_000], &|x| halve.apply(x)));
    assert!(halve.recipes() <= 5000, "{} recipes", halve.recipes());
    end.check().unwrap();
}

/// As additive attention reads its encoder: the sum saves nothing, and the `tanh` saves its output.
fn encoder_with_readers(x: Tensor, halve: &Halve, is_checkpointed: bool) -> Tensor {
    let encoded = checkpoint_if(is_checkpointed, || chain(x.clone(), &[100], &|x| halve.apply(x)));
    (0..100).fold(x, |total, i| total + (encoded.clone() + i as f32).tanh())
}

fn an_inner_checkpoint_with_many_readers_replays_once(device: &Device) {
    let [flat, nested] =
        [false, true].map(|inner| launches(device, |x, halve| checkpoint(|| encoder_with_readers(x, halve, inner)))[1]);
    assert!(nested <= 200, "{nested} replays of 100 calls, and {flat} without the inner checkpoint");
}

fn side_branches_within_a_budget_replay_about_once(device: &Device) {
    let (_ballast, kept) = (leave_room(45 * UNIT, device), input(device).tracked());
    let [forward, replays] = launches(device, |_, halve| {
        let start = (kept.clone(), kept.clone());
        (0..300).fold(start, |(link, total), _| (halve.apply(link.clone()), total + link.tanh())).1
    });
    assert!(replays <= 2 * forward, "{replays} replays of {forward} calls");
}

/// Nothing saves the wide chain. Each link has a side branch that saves one number.
fn a_checkpoint_does_not_raise_the_peak(device: &Device) {
    let x = input(device).tracked();
    let model = |x: Tensor| {
        let start = (x, Tensor::zeros([1], DType::F32, device));
        let step = |(link, total): (Tensor, Tensor), _| {
            let link = link * 0.99;
            (link.clone(), total + link.mean_keep_axes([0]).tanh())
        };
        (0..100).fold(start, step).1
    };
    let [plain, checkpointed] = [false, true].map(|wanted| {
        peak_of(device, || backward_from_ones(checkpoint_if(wanted, || model(x.clone()))).unwrap()) / UNIT
    });
    assert!(checkpointed <= plain, "{checkpointed} units with a checkpoint, and {plain} without");
}

fn an_older_graph_does_not_keep_every_steps_recipes(_: &Device) {
    let recipes = [8, 11, 16, 25].map(|length| {
        let (dry, halve) = (Device::dry(), Halve::default());
        let (_old, x) = (input(&dry).tracked().tanh(), input(&dry).tracked());
        let mut state = Tensor::zeros([UNIT / 4], DType::F32, &dry);
        for _ in 0..20_000 / length {
            let y = chain(state, &[length], &|h| halve.apply(h + x.clone()).tanh());
            state = y.clone().detach();
            backward_from_ones(y).unwrap();
        }
        halve.recipes()
    });
    assert!(recipes.iter().all(|&count| count <= 5000), "{recipes:?} recipes of 20,000 calls");
}

fn small_values_count_by_their_blocks(device: &Device) {
    let x = random([1], 1, device).tracked();
    let _y = chain(x.clone(), &[200], &Tensor::tanh);
    let _ballast = leave_room(0, device);
    let fits = Tensor::zeros([UNIT / 4], DType::F32, device).check().is_ok();
    assert!(fits, "16 blocks do not fit beside 199 that could be evicted");
}
