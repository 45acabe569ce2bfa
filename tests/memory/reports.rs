//! Every byte is in its right category, under its module or source line.

use ebbtide::{Category, Error, MemoryReport, Phase, prelude::*, scope};
use ebbtide_testing::{Case, cases};

use crate::{
    classifier::{Classifier, images},
    support::{UNIT, backward_from_ones, chain, input, leave_room, op_by_op},
};

pub fn cases() -> Vec<Case> {
    cases![
        a_step_moves_bytes_between_categories,
        a_checkpoints_input_is_kept_to_recompute,
        a_value_that_leaves_its_checkpoint_is_saved,
        holders_go_by_scope_or_else_by_line,
        it_adds_up_at_every_kernel_of_a_step,
        out_of_memory_carries_the_report,
    ]
}

pub fn assert_adds_up(report: &MemoryReport) {
    let MemoryReport { stats, categories, holders, cache, .. } = report;
    assert_eq!(categories.values().map(|bytes| bytes.0).sum::<usize>(), stats.allocated.0);
    assert_eq!(stats.allocated.0 + cache.0, stats.reserved.0);
    for (category, bytes) in categories {
        let held = holders.iter().filter(|holder| holder.category == *category).map(|holder| holder.bytes.0);
        assert_eq!(held.sum::<usize>(), bytes.0, "{category}");
    }
    assert_eq!(holders.iter().map(|holder| holder.tensors).sum::<usize>(), stats.blocks);
    assert!(holders.is_sorted_by(|a, b| a.bytes >= b.bytes));
}

/// Weights, optimiser state, gradients, saved activations, kept inputs, other tensors and workspace.
fn units(device: &Device) -> [usize; 7] {
    let report = device.memory_report();
    assert_adds_up(&report);
    assert_eq!(report.in_use_on_card.is_some(), device.kind() == DeviceKind::Cuda);
    report.categories.values().map(|bytes| bytes.0 / UNIT).collect::<Vec<_>>().try_into().unwrap()
}

fn a_step_moves_bytes_between_categories(device: &Device) {
    op_by_op(device);
    let mut weights: Vec<_> = (0..3).map(|_| Param::new(input(device))).collect();
    let (x, mut optimizer) = (input(device), AdamW::new(1e-3));
    for state in [0, 6] {
        assert_eq!(units(device), [3, state, 0, 0, 0, 1, 0]);
        // The products save their weights too, which stay weights.
        let y = weights.iter().fold(x.clone(), |x, weight| (x * weight.tensor()).tanh()) * 2.0;
        assert_eq!(units(device), [3, state, 0, 4, 0, 1, 0]);
        let mut gradients = backward_from_ones(y).unwrap();
        assert_eq!(units(device), [3, state, 3, 0, 0, 1, 0]);
        gradients.scale(0.5);
        drop(gradients.clip_norm(1.0));
        assert_eq!(units(device), [3, state, 3, 0, 0, 1, 0]);
        optimizer.step(&mut weights, gradients).unwrap();
    }
    drop((weights, optimizer, x));
    assert_eq!(units(device), [0; 7]);
}

fn a_checkpoints_input_is_kept_to_recompute(device: &Device) {
    op_by_op(device);
    let _y = chain(input(device).tracked(), &[3, 4], &|x| x.tanh() * 2.0);
    assert_eq!(units(device), [0, 0, 0, 0, 3, 1, 0]);
}

fn a_value_that_leaves_its_checkpoint_is_saved(device: &Device) {
    op_by_op(device);
    let saved = || device.memory_report().categories[&Category::SavedActivations].0;
    let x = input(device).tracked();
    let y = checkpoint(|| x.clone().tanh());
    assert_eq!(saved(), 0);
    let _total = y.clone().sum_all();
    assert_eq!(saved(), UNIT);
}

fn holders_go_by_scope_or_else_by_line(device: &Device) {
    op_by_op(device);
    let weight = Param::new(input(device));
    let x = scope("body", || chain(scope("first", || weight.tensor().tanh()), &[3], &|x| x.tanh()));
    let (y, saving_line) = (x.exp(), line!());
    let (y, last_line) = (y * 2.0, line!());
    let holders = || {
        let holders = device.memory_report().holders.into_iter();
        holders.map(|holder| (holder.name, holder.category, holder.tensors)).collect::<Vec<_>>()
    };
    let expected = [
        ("body".into(), Category::SavedActivations, 3),
        ("all".into(), Category::Weights, 1),
        ("body.first".into(), Category::SavedActivations, 1),
        (format!("{}:{saving_line}", file!()), Category::SavedActivations, 1),
        (format!("{}:{last_line}", file!()), Category::OtherTensors, 1),
    ];
    assert_eq!(holders(), expected);
    let _gradients = backward_from_ones(y).unwrap();
    assert_eq!(holders()[1], ("body.first".into(), Category::Gradients, 1));
}

fn it_adds_up_at_every_kernel_of_a_step(device: &Device) {
    let (mut model, images) = (Classifier::new(3, 1, device), images(8, device));
    let mut optimizer = Sgd::new(0.1).momentum(0.9);
    model.train(&images, true, &mut optimizer).unwrap();
    let before = device.memory_report().categories;
    device.reset_peak();
    let ((), timeline) = device.timeline(|| model.train(&images, true, &mut optimizer)).unwrap();
    assert_adds_up(&timeline.at_peak);
    assert_eq!(timeline.at_peak.stats.allocated, device.memory_stats().peak_allocated);
    assert_eq!(device.memory_report().categories, before);
    for point in &timeline.points {
        assert!(point.categories.values().map(|bytes| bytes.0).sum::<usize>() <= point.reserved.0);
        if point.op == "a convolution" {
            assert_eq!(point.categories[&Category::Workspace].0 > 0, device.kind() == DeviceKind::Cuda);
        }
        if point.phase != Phase::Forward {
            assert_eq!(point.categories[&Category::Weights], before[&Category::Weights]);
        }
    }
}

fn out_of_memory_carries_the_report(device: &Device) {
    let _ballast = scope("ballast", || leave_room(6 * UNIT, device));
    let hoard: Vec<_> = scope("hoard", || (0..5).map(|_| input(device)).collect());
    let (joined, line) = (hoard[0].clone().broadcast_to([2, UNIT / 4]).contiguous(), line!());
    let Err(Error::OutOfMemory(error)) = joined.check() else { panic!("it fits") };
    assert_adds_up(&error.report);
    assert_eq!((error.requested.0, &error.place), (2 * UNIT, &format!("{}:{line}", file!())));
    assert_eq!(Vec::from_iter(error.report.holders.iter().map(|holder| &holder.name)), ["ballast", "hoard"]);
    let message = error.to_string();
    for part in [&error.place, "needs 8.00 KiB", "budget of 2.00 MiB", "20.00 KiB     5×  hoard", "Try "] {
        assert!(message.contains(part), "no {part:?} in {message}");
    }
}
