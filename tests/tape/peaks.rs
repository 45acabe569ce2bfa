//! Exact peaks of whole steps.

use ebbtide::{DType, Device, DeviceKind, Generator, PoolOptions, Tensor, checkpoint, no_grad};
use ebbtide_device::kernels::CONV_WORKSPACE;
use ebbtide_testing::{Case, cases, new_device_like};

use crate::support::{Net, UNIT, allocated, backward_from_ones, chain, input, op_by_op, peak_of};

pub fn cases() -> Vec<Case> {
    cases![
        a_by_value_chain_peaks_at_one_buffer,
        a_tracked_chain_that_saves_nothing_peaks_at_one_buffer,
        checkpoints_lower_the_peak,
        nested_regions_lower_it_further,
        a_replay_frees_its_intermediates,
        a_region_keeps_only_what_it_read,
        the_dry_device_is_exact_for_ops_without_a_workspace,
        the_dry_device_predicts_a_networks_memory,
    ]
}

/// In units, for a chain of ops that each save their output.
fn step_peak(device: &Device, counts: &[usize]) -> f64 {
    let x = input(device).tracked();
    peak_of(device, || backward_from_ones(chain(x.clone(), counts, &Tensor::tanh)).unwrap()) as f64 / UNIT as f64
}

fn a_by_value_chain_peaks_at_one_buffer(device: &Device) {
    let ops = |x: Tensor| (x.relu() * 2.0 + 1.0).log().sqrt().reshape([32, 32]).transpose(0, 1).tanh().clamp(0.0, 0.5);
    assert_eq!(peak_of(device, || ops(input(device))), UNIT);
    assert_eq!(peak_of(device, || no_grad(|| ops(input(device).tracked()))), UNIT);
    assert_eq!(peak_of(device, || no_grad(|| checkpoint(|| ops(input(device).tracked())))), UNIT);
    // The second operand is as good to overwrite as the first.
    let held = input(device);
    assert_eq!(peak_of(device, || chain(input(device), &[8], &|x| held.clone() - x)), UNIT);
}

fn a_tracked_chain_that_saves_nothing_peaks_at_one_buffer(device: &Device) {
    assert_eq!(peak_of(device, || chain(input(device).tracked(), &[8], &|x| x * 2.0 + 1.0)), UNIT);
}

fn checkpoints_lower_the_peak(device: &Device) {
    op_by_op(device);
    // Every output, and the gradient.
    assert_eq!(step_peak(device, &[64]), 64.0 + 1.0);
    // The borders between regions, one region's outputs, and the gradient.
    assert_eq!(step_peak(device, &[4, 16]), 3.0 + 16.0 + 1.0);
    assert_eq!(step_peak(device, &[8, 8]), 7.0 + 8.0 + 1.0);
}

fn nested_regions_lower_it_further(device: &Device) {
    op_by_op(device);
    assert_eq!(step_peak(device, &[4, 4, 4]), 3.0 + 3.0 + 4.0 + 1.0);
    assert_eq!(step_peak(device, &[2, 2, 2, 2, 2, 2]), 5.0 + 2.0 + 1.0);
}

fn a_replay_frees_its_intermediates(device: &Device) {
    let x = input(device).tracked();
    let fork = |x: Tensor| x.clone() * 0.25 + x * 0.5;
    let step = || backward_from_ones(checkpoint(|| chain(x.clone(), &[20], &fork).tanh())).unwrap();
    // One buffer that each chain of forks overwrites, and the gradient.
    assert_eq!(peak_of(device, step), 2 * UNIT);
    op_by_op(device);
    // Both sides of one fork, and the gradient.
    assert_eq!(peak_of(device, step), 3 * UNIT);
}

fn a_region_keeps_only_what_it_read(device: &Device) {
    let y = checkpoint(|| chain(input(device).tracked(), &[10], &Tensor::tanh));
    assert_eq!(allocated(device), 2 * UNIT);
    drop(y);
    // With nothing to save, nothing needs the input either.
    let _y = checkpoint(|| chain(input(device).tracked(), &[10], &|x| x * 2.0));
    assert_eq!(allocated(device), UNIT);
}

fn the_dry_device_is_exact_for_ops_without_a_workspace(device: &Device) {
    let block = |x: Tensor| {
        let pooled = x.clone().max_pool2d(PoolOptions::new(2)).dropout(0.5, &mut Generator::new(0)).tanh();
        Tensor::cat([pooled.upsample_nearest(16), x.cast(DType::BF16).relu().cast(DType::F32)], 1).step_by(1, 2)
    };
    for counts in [&[12][..], &[3, 4], &[2, 3, 2]] {
        let [dry, real] = [Device::dry(), new_device_like(device)].map(|device| {
            backward_from_ones(chain(input(&device).reshape([1, 4, 16, 16]).tracked(), counts, &block)).unwrap();
            device.memory_stats()
        });
        assert_eq!(dry, real, "{counts:?}");
    }
}

fn the_dry_device_predicts_a_networks_memory(device: &Device) {
    for (dtype, depth) in [DType::F32, DType::BF16].into_iter().flat_map(|dtype| [0, 1, 2].map(|depth| (dtype, depth)))
    {
        let [(dry_held, dry_peak), (held, peak)] = [&Device::dry(), device].map(|device| {
            let (net, mut held) = (Net::new(dtype, device), [0; 2]);
            let peak = peak_of(device, || {
                let loss = net.loss(depth);
                held[0] = allocated(device);
                let _gradients = loss.backward().unwrap();
                held[1] = allocated(device);
            });
            (held, peak)
        });
        assert_eq!(dry_held, held, "{dtype} at depth {depth}");
        if device.kind() == DeviceKind::Cpu {
            // The CPU takes no workspace, so its peak need not be at a convolution.
            let at_a_convolution = dry_peak - CONV_WORKSPACE;
            assert!((peak / 2..=peak).contains(&at_a_convolution), "{at_a_convolution} and {peak}: {dtype}, {depth}");
        } else {
            assert_eq!(dry_peak, peak, "{dtype} at depth {depth}");
        }
    }
}
