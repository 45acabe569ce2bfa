use ebbtide::{
    DType, Device, Error, Tensor,
    op::{TapeEntry, grad_check},
};
use ebbtide_testing::{Case, cases, random_values};

pub fn cases() -> Vec<Case> {
    cases![a_wrong_element_is_named, one_percent_is_too_much, what_cannot_be_checked_is_an_error]
}

fn inputs(device: &Device) -> [Tensor; 2] {
    [1, 2].map(|seed| Tensor::from_slice(&random_values(6, seed), [2, 3], device))
}

/// Checks a sum whose rule multiplies the second gradient by `factors`, which should all be 1.
fn check_sum(factors: [f32; 6], device: &Device) -> ebbtide::Result<()> {
    grad_check(&inputs(device), |x| {
        let factors = Tensor::from_slice(&factors, [2, 3], device);
        TapeEntry::new(x).record(x[0].clone().detach() + x[1].clone().detach(), |dy, slots| {
            slots.add(0, dy.clone());
            slots.add(1, dy * factors);
        })
    })
}

#[track_caller]
fn assert_refused(outcome: ebbtide::Result<()>, words: &str) {
    assert!(matches!(&outcome, Err(Error::Invalid(message)) if message.contains(words)), "{outcome:?} lacks {words:?}");
}

fn a_wrong_element_is_named(device: &Device) {
    check_sum([1.0; 6], device).unwrap();
    for wrong in [-1.0, 0.0, f32::NAN, f32::INFINITY] {
        for element in 0..6 {
            let mut factors = [1.0; 6];
            factors[element] = wrong;
            assert_refused(check_sum(factors, device), &format!("input 1 at [{}, {}]", element / 3, element % 3));
        }
    }
}

fn one_percent_is_too_much(device: &Device) {
    assert_refused(check_sum([1.01; 6], device), "input 1 at");
}

fn what_cannot_be_checked_is_an_error(device: &Device) {
    assert_refused(grad_check(&inputs(device), |x| x[0].clone().exp()), "input 1, f32[2, 3]");
    assert_refused(grad_check(&inputs(device)[..1], |x| x[0].clone() * f32::NAN), "NaN");
    assert!(matches!(grad_check(&inputs(device), |x| x[0].clone().detach()), Err(Error::NotTracked)));
    let dry = Tensor::ones([2], DType::F32, &Device::dry());
    assert!(matches!(grad_check(&[dry], |x| x[0].clone().exp()), Err(Error::NoData)));
}
