//! Each allocation of a training step fails in turn. The loop then goes on as if nothing had happened.

use ebbtide::{Category, Error, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    classifier::{Classifier, images},
    support::{allocated, assert_same},
};

pub fn cases() -> Vec<Case> {
    cases![in_the_first_step_of_sgd, in_a_later_checkpointed_step_of_adamw, in_a_step_that_must_copy_its_weights]
}

#[derive(Clone, Copy)]
struct Training {
    optimizer: fn() -> Box<dyn Optimizer>,
    checkpointed: bool,
    steps_before: usize,
    /// Whether the program holds the old weights, so that the optimiser cannot overwrite them.
    holds_weights: bool,
}

impl Training {
    /// Makes `count` allocations fail from the step's `first` on, and repeats the step if that fails it. Gives the
    /// step's allocations, whether it failed, and the weights one step later, which show any change of state.
    fn run(self, first: usize, count: usize, device: &Device) -> (usize, bool, Vec<f32>) {
        let (mut model, images, mut optimizer) = (Classifier::new(2, 1, device), images(4, device), (self.optimizer)());
        let mut step = |model: &mut Classifier| model.train(&images, self.checkpointed, &mut *optimizer);
        (0..self.steps_before).for_each(|_| step(&mut model).unwrap());
        let weights = model.values(true);
        let to_hold = model.parameters().into_iter().filter(|(_, param)| self.holds_weights && param.is_trainable());
        let mut held: Vec<_> = to_hold.map(|(_, param)| param.tensor()).collect();
        let before = device.memory_report();

        device.fail_allocations(first..first.saturating_add(count));
        let result = step(&mut model);
        device.fail_allocations(0..0);
        let allocations = (device.memory_stats().allocations - before.stats.allocations) as usize;
        assert!(matches!(device.sync(), Ok(()) | Err(Error::OutOfMemory(_))));
        held.clear();
        if let Err(error) = &result {
            assert!(matches!(error, Error::OutOfMemory(_)), "allocation {first}: {error}");
            assert!(model.values(true) == weights, "a failure of allocation {first} changed a weight");
            let after = device.memory_report();
            assert_eq!((after.stats.blocks, after.categories), (before.stats.blocks, before.categories), "at {first}");
            step(&mut model).unwrap();
        }
        step(&mut model).unwrap();
        assert!(model.values(false).iter().all(|statistic| statistic.is_finite()));
        assert_eq!(device.memory_report().categories[&Category::Gradients], Bytes(0));
        (allocations, result.is_err(), model.values(true))
    }

    fn fail_each_allocation(self, device: &Device) {
        // A device without a budget would say that it is full.
        device.set_budget(Bytes(1 << 30)).unwrap();
        let (allocations, _, expected) = self.run(0, 0, device);
        assert!(allocations >= 40, "{allocations}");
        for first in 0..allocations {
            // A replay tries again, and running statistics may skip a step, so one failure need not fail the step.
            for count in [1, usize::MAX] {
                let (_, has_failed, weights) = self.run(first, count, device);
                assert!(has_failed || count == 1, "the step passed without allocation {first} of {allocations}");
                assert_same(&weights, &expected, DType::F32, device);
                assert_eq!(allocated(device), 0);
            }
        }
        device.empty_cache().unwrap();
        assert_eq!(device.memory_stats().reserved, Bytes(0));
    }
}

const SGD: Training = Training {
    optimizer: || Box::new(Sgd::new(0.1).momentum(0.9)),
    checkpointed: false,
    steps_before: 0,
    holds_weights: false,
};

fn in_the_first_step_of_sgd(device: &Device) {
    SGD.fail_each_allocation(device);
}

fn in_a_later_checkpointed_step_of_adamw(device: &Device) {
    Training { optimizer: || Box::new(AdamW::new(1e-3)), checkpointed: true, steps_before: 1, ..SGD }
        .fail_each_allocation(device);
}

fn in_a_step_that_must_copy_its_weights(device: &Device) {
    Training { steps_before: 1, holds_weights: true, ..SGD }.fail_each_allocation(device);
}
