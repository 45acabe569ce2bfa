use ebbtide_testing::{dry_without_host, new_device_like};

use super::*;

fn args(flags: &str) -> Args {
    Args::parse_from(["unet3d"].into_iter().chain(flags.split(' ')))
}

#[test]
fn it_learns_and_a_budget_changes_no_bit() {
    let [roomy, tight] = [(); 2].map(|()| new_device_like(&Device::cpu().unwrap()));
    let mut args = args("--batch 1 --side 22 --steps 4");
    let losses = train(&args, &roomy).unwrap();
    assert!(losses[3] < 0.9 * losses[0], "{losses:?}");
    args.budget = Some(Bytes(roomy.memory_stats().peak_allocated.0 * 3 / 4));
    assert_eq!(train(&args, &tight).unwrap(), losses);
}

#[test]
fn patches_fit_3_gib_and_a_whole_volume_32_by_recomputing_alone() {
    for flags in ["--steps 3 --budget 3GiB", "--steps 3 --batch 1 --side 352 --budget 32GiB"] {
        let (args, device) = (args(flags), dry_without_host());
        train(&args, &device).unwrap();
        assert!(Some(device.memory_stats().peak_reserved) <= args.budget, "{flags}");
    }
}
