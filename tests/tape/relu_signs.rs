//! A ReLU keeps one bit an element where nothing else needs its output.

use ebbtide::{ConvOptions, DType, Device, Generator, Param, PoolOptions, Result, Tensor, op::TapeEntry};
use ebbtide_autograd::ConvEpilogue;
use ebbtide_device::Need;
use ebbtide_testing::{Case, cases};

use crate::support::{
    BLOCK, MIB, allocated, assert_same, checkpoint_if, conv, conv_weight, evicted, peak_of, random, read, within_room,
};

pub fn cases() -> Vec<Case> {
    cases![
        a_vgg_block_keeps_bits_of_its_last_map,
        each_kind_of_relu_and_reader_keeps_bits,
        an_output_that_is_small_or_kept_anyway_costs_no_call,
        gradients_are_those_from_the_whole_output,
        zeros_and_nans_pass_no_gradient_at_any_length,
        gradients_of_gradients_are_those_from_the_whole_output,
        checkpoints_and_budgets_give_the_same_gradients,
        no_room_for_the_bits_is_no_error,
        nothing_is_replayed_for_the_bits,
    ]
}

/// 1 MiB in `f32`, which is the least that is packed.
const MAP: [usize; 4] = [2, 8, 128, 128];
const BITS: usize = MIB / 32;

type Op<'a> = &'a dyn Fn(Tensor) -> Tensor;

fn map(device: &Device) -> Tensor {
    random(MAP, 1, device).channels_last()
}

fn conv_relu(x: Tensor, weight: &Param) -> Tensor {
    x.conv2d_fused(weight.tensor(), ConvOptions::new().padding(1), ConvEpilogue { relu: true, ..Default::default() })
}

fn pool(x: Tensor) -> Tensor {
    x.max_pool2d(PoolOptions::new(2))
}

fn dropout(x: Tensor) -> Tensor {
    x.dropout(0.25, &mut Generator::new(3))
}

fn frozen(weight: Param) -> Param {
    weight.set_trainable(false);
    weight
}

/// The bytes that the tape holds for the sum of `forward`.
fn held_by(device: &Device, forward: impl FnOnce() -> Tensor) -> usize {
    let before = allocated(device);
    let _loss = forward().sum_all();
    allocated(device) - before - BLOCK
}

/// The result of `work`, and how many outputs it packed.
fn with_packs<R>(device: &Device, work: impl FnOnce() -> Result<R>) -> (R, usize) {
    let (result, profile) = device.profile(work).unwrap();
    (result, profile.by_op.iter().filter(|row| row.name == "ReLU's signs").map(|row| row.launches).sum())
}

/// Checks that `gradient` is the same whether or not a tensor holds the ReLU's output, which keeps it whole.
#[track_caller]
fn assert_packing_changes_nothing(x: &Tensor, relu: Op, gradient: impl Fn(Tensor) -> Result<Tensor>) {
    let [whole, packed] = [true, false].map(|is_held| {
        let (values, packs) = with_packs(x.device(), || {
            let y = relu(x.clone());
            let _held = is_held.then(|| y.clone());
            gradient(y)?.to_vec::<f32>()
        });
        assert_eq!(packs, usize::from(!is_held));
        values
    });
    assert_same(&packed, &whole, x.dtype(), x.device());
}

/// The sum, after the tape has had the look at its saves that any further kernel would give it.
fn total(y: Tensor) -> Tensor {
    let total = y.sum_all();
    total.device().sync().unwrap();
    total
}

/// Its gradient differs from element to element.
fn loss_of(y: Tensor) -> Tensor {
    total(y.sin())
}

fn a_vgg_block_keeps_bits_of_its_last_map(device: &Device) {
    for device in [device, &Device::dry()] {
        let (x, weight) = (map(device), conv_weight(2, device));
        let fused: Op = &|x| conv_relu(x, &weight);
        for layer in [fused, &|x| conv(x, &weight).relu()] {
            let winners = MIB / 16;
            assert_eq!(held_by(device, || pool(layer(layer(x.clone())))), MIB + BITS + winners);
        }
    }
}

fn each_kind_of_relu_and_reader_keeps_bits(device: &Device) {
    let (x, filter) = (map(device).tracked(), frozen(conv_weight(2, device)));
    let (matrix, bias) = (random([128, 128], 3, device), random([128], 4, device));
    let relus: [Op; 5] = [
        &|x| conv_relu(x, &filter),
        &|x| conv(x, &filter).relu(),
        &|x| (conv(x, &filter) + bias.clone()).relu(),
        &|x| x.linear_relu(matrix.clone(), None),
        &|x| x.linear(matrix.clone(), None).relu(),
    ];
    let readers: [Op; 6] = [&|y| y, &|y| y.mean([2, 3]), &dropout, &|y| y + x.clone(), &|y| conv(y, &filter), &|y| {
        y.linear(matrix.clone(), None)
    }];
    for (kind, relu) in relus.into_iter().enumerate() {
        let held = readers.map(|reader| held_by(device, || reader(relu(x.clone()))));
        assert_eq!(held, [BITS; 6], "ReLU {kind}");
    }
}

fn an_output_that_is_small_or_kept_anyway_costs_no_call(device: &Device) {
    let (x, weight) = (map(device).tracked(), conv_weight(2, device));
    let matrix = Param::new(random([128, 128], 3, device));
    let models: [Op; 6] = [
        &|x| conv(conv_relu(conv_relu(x, &weight), &weight), &weight),
        &|x| conv(conv(x, &weight).relu(), &weight),
        &|x| x.linear_relu(matrix.tensor(), None).linear(matrix.tensor(), None),
        // The input stands for an output that was never made, and the caller holds it.
        &|x| dropout(x.relu()),
        &|x| checkpoint_if(true, || pool(conv_relu(x, &weight))),
        &|x| pool(conv_relu(x.narrow(2, 0, 127), &weight)),
    ];
    let packs = models.map(|model| with_packs(device, || loss_of(model(x.clone())).backward()).1);
    assert_eq!(packs, [0; 6]);
    assert_eq!(held_by(device, || models[0](x.clone())), 2 * MIB);
}

fn gradients_are_those_from_the_whole_output(device: &Device) {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let x = random([4, 8, 128, 128], 1, device).cast(dtype).channels_last().tracked();
        let (filter, matrix) = (frozen(conv_weight(2, device)), random([128, 128], 3, device) * 0.125);
        let relus: [Op; 3] =
            [&|x| conv_relu(x, &filter), &|x| conv(x, &filter).relu(), &|x| x.linear_relu(matrix.clone(), None)];
        // The gradient arrives as its own, broadcast, deferred, shared, in another layout, and as a sum in `f32`.
        let readers: [Op; 6] = [
            &pool,
            &|y| y.sum([2]),
            &dropout,
            &|y| y + x.clone(),
            &|y| y.transpose(1, 3).contiguous().avg_pool2d(PoolOptions::new(2)),
            &|y| (0..20).fold(y.clone(), |total, _| total * 0.5 + y.clone()),
        ];
        for (relu, reader) in relus.into_iter().flat_map(|relu| readers.map(|reader| (relu, reader))) {
            let loss = |y| loss_of(reader(y).sum([-1]));
            assert_packing_changes_nothing(&x, relu, |y| Ok(loss(y).backward()?.of(&x).unwrap().clone()));
        }
    }
}

fn zeros_and_nans_pass_no_gradient_at_any_length(device: &Device) {
    let pattern = [1.0, -1.0, 0.0, -0.0, f32::NAN, f32::INFINITY, 0.5];
    for (dtype, extra) in [(DType::F32, 0), (DType::F32, 3), (DType::BF16, 0), (DType::F16, 7)] {
        let count = MIB / dtype.size() + extra;
        let values = Vec::from_iter(pattern.into_iter().cycle().take(count));
        let x = Tensor::from_slice(&values, [count], device).cast(dtype).tracked();
        let infinite = Tensor::full([], f64::INFINITY, dtype, device);
        let (gradients, packs) = with_packs(device, || total(x.clone().relu()).backward_from(infinite));
        let expected = values.iter().map(|&value| if value > 0.0 { f32::INFINITY } else { 0.0 });
        assert_eq!(packs, 1);
        assert!(read(gradients.of(&x).unwrap()).into_iter().eq(expected), "{dtype} with {extra} more");
    }
}

fn gradients_of_gradients_are_those_from_the_whole_output(device: &Device) {
    let (x, weight) = (map(device).tracked(), conv_weight(2, device));
    let matrix = Param::new(random([128, 128], 3, device) * 0.125);
    let relus: [(Op, &Param); 3] = [
        (&|x| conv_relu(x, &weight), &weight),
        (&|x| conv(x, &weight).relu(), &weight),
        (&|x| x.linear_relu(matrix.tensor(), None), &matrix),
    ];
    for (relu, param) in relus {
        assert_packing_changes_nothing(&x, relu, |y| {
            let slope = loss_of(y.avg_pool2d(PoolOptions::new(2))).grad(&x)?;
            Ok(slope.powf(2.0).mean_all().backward()?.remove(param).unwrap())
        });
    }
}

fn checkpoints_and_budgets_give_the_same_gradients(device: &Device) {
    // No product or sum, whose workspace would set the peak on a GPU.
    let x = map(device).tracked();
    let same_size = || PoolOptions::new(3).stride(1).padding(1);
    let step = |checkpointed: bool| {
        let layer = |x: Tensor, _| checkpoint_if(checkpointed, || (x * 8.0).sin().relu()).avg_pool2d(same_size());
        let y = (0..6).fold(x.clone(), layer);
        y.backward_from(x.clone().detach())?.of(&x).unwrap().to_vec::<f32>()
    };
    let (plain, packs) = with_packs(device, || step(false));
    assert_eq!(packs, 5, "all but the last, which backward follows at once");
    assert_same(&step(true).unwrap(), &plain, DType::F32, device);
    let peak = peak_of(device, || step(false));
    for room in [peak - BITS, peak - MIB, peak - 2 * MIB, 4 * MIB] {
        let before = evicted(device);
        assert_same(&within_room(room, device, || step(false)).unwrap(), &plain, DType::F32, device);
        assert!(evicted(device) > before);
    }
}

fn no_room_for_the_bits_is_no_error(device: &Device) {
    let x = map(device).tracked();
    let held = || {
        let (before, y) = (allocated(device), x.clone().relu());
        y.check()?;
        let _on_the_tape = TapeEntry::new([&y]).record(x.clone(), |dy, slots| slots.add(0, dy));
        drop(y);
        let held = allocated(device) - before;
        device.sync().map(|()| held)
    };
    assert_eq!([MIB, MIB + BITS].map(|room| within_room(room, device, held)), [Some(MIB), Some(BITS)]);
}

fn nothing_is_replayed_for_the_bits(device: &Device) {
    let x = random(MAP, 1, device).tracked();
    let (before, saved) = (allocated(device), x.clone().exp());
    saved.check().unwrap();
    // The upload can lend the sum its bytes, and the sum's other term is about to go.
    let y = (random(MAP, 2, device) + saved).relu();
    let _on_the_tape = TapeEntry::new([&y]).record(x.clone(), |dy, slots| slots.add(0, dy));
    drop(y);
    assert_eq!(device.reclaim(usize::MAX, Need::All), MIB);
    assert_eq!(allocated(device) - before, MIB, "only the upload is left");
}
