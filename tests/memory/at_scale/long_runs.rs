//! Many steps, and long tapes.

use ebbtide::{
    Error,
    prelude::*,
    vision::{
        Batch, Image, MaskRcnn, MaskRcnnOptions,
        data::{Mask, Target},
    },
};
use ebbtide_testing::dry_without_host;

use crate::{
    heap,
    standard_step::{CLASSES, MIB},
};

/// Images of random sizes, with up to 60 objects each. The objects lie in a corner that every image has.
pub fn varied_batch(images: usize, generator: &mut Generator, device: &Device) -> Batch {
    let mut below = |end: usize| generator.next_u64() as usize % end;
    let (widest, tallest, max_objects) = (1 + below(320), 1 + below(320), 1 + below(60));
    let draw = |_| {
        let [width, height] = [widest, tallest].map(|most| 320 + below(most));
        let mut target = Target::default();
        for _ in 0..below(max_objects + 1) {
            let [left, top, side] = [below(200), below(200), 16 + below(100)];
            target.boxes.push([left, top, left + side, top + side].map(|edge| edge as f32));
            target.labels.push(1 + below(CLASSES) as u32);
            target.masks.push(Mask::from_fn([width, height], [left, top, 4, 4], |_, _| true));
        }
        (Image::new("grey", Tensor::full([3, height, width], 0.5, DType::F32, device)), target)
    };
    let (images, targets) = (0..images).map(draw).unzip();
    Batch::new(images, targets)
}

#[track_caller]
pub fn assert_little_slack(device: &Device) {
    let stats = device.memory_stats();
    println!("{stats}");
    assert!(stats.peak_reserved.0 * 100 <= stats.peak_allocated.0 * 105, "{stats}");
}

/// The dry device is told its mask RoIs when the model is built, so each count has a model of its own.
#[test]
fn a_thousand_varied_steps_waste_little_and_hold_no_more_on_the_host() {
    let (device, mut generator, mut host_bytes) = (dry_without_host(), Generator::new(1), Vec::with_capacity(20));
    for round in 0..20 {
        let options = MaskRcnnOptions::new(CLASSES).dtype(DType::BF16).checkpointed(round % 2 == 1);
        let options = options.dry_mask_rois(generator.next_u64() as usize % (8 * 128));
        let (mut model, mut optimizer) =
            (MaskRcnn::new(options, &mut Init::new(&device, 0)), Sgd::new(0.1).momentum(0.9));
        for _ in 0..50 {
            let batch = varied_batch(8, &mut generator, &device);
            let gradients = model.losses(&batch, &mut generator).unwrap().total().backward().unwrap();
            optimizer.step(&mut model, gradients).unwrap();
        }
        host_bytes.push(heap::live_bytes());
    }
    assert_little_slack(&device);
    assert_eq!(device.memory_stats().allocated, Bytes(0));
    // That is about 40 bytes a step.
    assert!(host_bytes[19] - host_bytes[3] < 32 << 10, "{host_bytes:?}");
}

/// A chain with room for `1 / shortage` of its values. Gives the replays and the host's work, for each op.
fn under_pressure(ops: usize, shortage: usize) -> [f64; 2] {
    let device = dry_without_host();
    device.set_fusion(false);
    let x = Tensor::zeros([8 * MIB], DType::F32, &device).tracked();
    device.set_budget(Bytes(ops / shortage * 32 * MIB)).unwrap();
    let (requested, allocations) = (heap::requested_bytes(), device.memory_stats().allocations);
    (0..ops).fold(x.clone(), |x, _| x.tanh()).backward_from(x.clone()).unwrap();
    let replays = (device.memory_stats().allocations - allocations) as usize - ops;
    [replays, heap::requested_bytes() - requested].map(|total| total as f64 / ops as f64)
}

#[test]
fn the_work_is_about_linear_in_a_long_tape_under_pressure() {
    for shortage in [2, 10] {
        let [short, long] = [512 * shortage, 2048 * shortage].map(|ops| under_pressure(ops, shortage));
        // A quadratic cost would be four times as much.
        assert!(long[0] < 1.5 * short[0] && long[1] < 1.5 * short[1], "{long:?} against {short:?}");
    }
}

#[test]
fn a_failed_backward_is_linear_in_a_chain_of_views() {
    let work_for_each = |views: usize| {
        let device = dry_without_host();
        let mut rest = Tensor::zeros([views + 1], DType::F32, &device).tracked();
        let mut loss = rest.clone().sum_all();
        for _ in 0..views {
            rest = rest.slice(0, 1..);
            loss = loss + rest.clone().sum_all();
        }
        device.fail_allocations(0..1);
        let before = heap::requested_bytes();
        assert!(matches!(loss.backward(), Err(Error::OutOfMemory(_))));
        (heap::requested_bytes() - before) / views
    };
    let [short, long] = [500, 2000].map(work_for_each);
    assert!(long < 2 * short, "{long} against {short}");
}
