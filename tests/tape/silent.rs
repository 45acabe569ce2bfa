//! Programs that could train nothing without a word.

use ebbtide::{Error, op::TapeEntry, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::support::{random, read};

pub fn cases() -> Vec<Case> {
    cases![a_gradient_in_a_loss_is_refused, a_gradient_as_a_constant_is_not, a_tracked_activation_stays_on_the_tape]
}

/// A weight, an input, and the gradients of both.
fn first_pass(device: &Device) -> (Param, Tensor, Gradients) {
    let (weight, x) = (Param::new(random([2, 2], 0, device)), random([2, 2], 1, device).tracked());
    let gradients = x.clone().matmul(weight.tensor()).tanh().sum_all().backward().unwrap();
    (weight, x, gradients)
}

fn a_gradient_in_a_loss_is_refused(device: &Device) {
    let (weight, x, mut gradients) = first_pass(device);
    let slope = gradients.of(&x).unwrap().clone();
    let own_op = |x: Tensor| {
        let entry = TapeEntry::new([&x]);
        let y = x.detach().exp();
        if entry.wants_any() { entry.record(y, |_, _| unreachable!()) } else { y }
    };
    let mut penalties = vec![
        (slope.clone().powf(2.0).sum([1]).sqrt() - 1.0).powf(2.0),
        slope.clone().transpose(0, 1).cast(DType::BF16).log_softmax(0).max_all().cast(DType::F32),
        checkpoint(|| slope.clone().linear(weight.tensor(), None)),
        slope.clone().select_rows(Tensor::zeros([1], DType::I32, device)),
        own_op(slope),
        gradients.norm().unwrap(),
    ];
    penalties.push(gradients.clip_norm(0.1).unwrap());
    penalties.push(gradients.remove(&weight).unwrap());
    for (index, penalty) in penalties.into_iter().enumerate() {
        for loss in [weight.tensor().sum_all() + penalty.clone().sum_all(), penalty.sum_all()] {
            assert!(matches!(loss.backward(), Err(Error::GradientInLoss)), "penalty {index}");
        }
    }
}

fn a_gradient_as_a_constant_is_not(device: &Device) {
    let (weight, x, gradients) = first_pass(device);
    let slope = || gradients.of(&x).unwrap().clone();
    let stepped = Param::new(x.clone());
    stepped.set(stepped.tensor() - slope() * 0.1).unwrap();
    let constants = [
        slope().detach(),
        no_grad(|| slope() * 2.0),
        slope().gt(0.0).if_else(1.0, -1.0),
        (x.clone().detach() - slope()).tracked(),
        stepped.tensor(),
    ];
    for constant in constants {
        let gradients = (weight.tensor() * constant.clone()).sum_all().backward().unwrap();
        assert_eq!(read(gradients.get(&weight).unwrap()), read(&constant));
    }
    assert_eq!(read(weight.tensor().backward_from(slope()).unwrap().get(&weight).unwrap()), read(&slope()));
}

fn a_tracked_activation_stays_on_the_tape(device: &Device) {
    let weight = Param::new(Tensor::from_slice(&[1.0_f32, 2.0], [2], device));
    let gradients = |hidden: Tensor| {
        let gradients = (hidden.clone() * hidden.clone()).sum_all().backward().unwrap();
        (gradients.of(&hidden).map(read), gradients.get(&weight).map(read))
    };
    let (hidden, own) = (|| weight.tensor() * 3.0, Some(vec![6.0, 12.0]));
    assert_eq!(gradients(hidden().tracked()), (own.clone(), Some(vec![18.0, 36.0])));
    assert_eq!(gradients(checkpoint(|| hidden().tracked().tracked())), (own.clone(), Some(vec![18.0, 36.0])));
    assert_eq!(gradients(hidden().detach().tracked()), (own, None));
    assert_eq!(gradients(weight.tensor().tracked()), (Some(vec![2.0, 4.0]), Some(vec![2.0, 4.0])));
}
