//! The functions of `plan`, on a step whose memory is known by hand.

use ebbtide::{
    Error, Result,
    plan::{self, Recompute},
    prelude::*,
};

use crate::standard_step::{GIB, MIB, PLAIN};

/// One sample's value, and a whole number of the allocator's chunks.
const VALUE: usize = 32 * MIB;

/// It holds the input, ten outputs and the gradient. By recomputing it needs only the input, the gradient, and a value
/// that each op of a replay overwrites.
fn step(device: &Device, samples: usize) -> Result<()> {
    device.set_fusion(false);
    let x = Tensor::zeros([samples, VALUE / 4], DType::F32, device).tracked();
    let y = (0..10).fold(x.clone(), |x, _| x.tanh());
    let gradient = y.zeros_like();
    y.backward_from(gradient).map(drop)
}

#[test]
fn the_peak_and_the_least_budget_are_exact() {
    let one = |device: &Device| step(device, 1);
    assert_eq!(plan::peak(one).unwrap(), Bytes(12 * VALUE));
    assert_eq!(plan::least_budget(one).unwrap(), Bytes(3 * VALUE));
    for (recompute, least) in [(Recompute::Never, 12 * VALUE), (Recompute::AsNeeded, 3 * VALUE)] {
        let fits = [0, least - 1, least].map(|budget| plan::fits(Bytes(budget), recompute, one).unwrap());
        assert_eq!(fits, [false, false, true]);
    }
    assert_eq!([plan::peak(|_| Ok(())).unwrap(), plan::least_budget(|_| Ok(())).unwrap()], [Bytes(0); 2]);
}

#[test]
fn the_largest_batch_is_exact_and_capped() {
    let largest = |values, recompute, most| plan::largest_batch(Bytes(values * VALUE), recompute, most, step).unwrap();
    for values in [0, 11, 12, 59, 60, 61, 1000] {
        assert_eq!(largest(values, Recompute::Never, 4096), values / 12);
        assert_eq!(largest(values, Recompute::AsNeeded, 4096), values / 3);
    }
    assert_eq!([0, 1, 7].map(|most| largest(1000, Recompute::Never, most)), [0, 1, 7]);
}

#[test]
fn a_micro_batch_is_the_fastest_even_split() {
    let chosen = |values, batch: usize| {
        let in_parts = |device: &Device, size: usize| {
            (0..batch).step_by(size).try_for_each(|first| step(device, size.min(batch - first)))
        };
        plan::micro_batch(Bytes(values * VALUE), batch, in_parts).unwrap()
    };
    // These parts cost little, so the best are the largest that recompute nothing. In 144 values the whole would fit.
    assert_eq!([432, 144, 143, 60, 1].map(|values| chosen(values, 36)), [36, 12, 9, 5, 1]);
    // Seven fit, and six make as few parts.
    assert_eq!([chosen(84, 36), chosen(1, 1)], [6, 1]);
}

#[test]
fn other_errors_are_passed_on() {
    let reading = |device: &Device| Tensor::zeros([1], DType::F32, device).item::<f32>().map(drop);
    assert!(matches!(plan::peak(reading), Err(Error::NoData)));
    let largest = plan::largest_batch(Bytes(GIB), Recompute::Never, 8, |device, _| reading(device));
    assert!(matches!(largest, Err(Error::NoData)));
}

#[test]
fn a_budget_too_small_for_the_weights_or_the_batch_does_not_fit() {
    for budget in [0, 2 * MIB, 128 * MIB, 256 * MIB] {
        assert!(!plan::fits(Bytes(budget), Recompute::AsNeeded, |device| PLAIN.run_twice(device)).unwrap());
    }
}

#[test]
fn a_card_has_less_to_use_than_its_size() {
    assert!((23.25..24.0).contains(&plan::usable(Bytes(24 * GIB)).gib()));
    assert_eq!(plan::usable(Bytes(MIB)), Bytes(0));
}
