//! Parameters, and what can be done with their gradients.

use ebbtide::{DType, Device, Gradients, Param, Tensor};
use ebbtide_testing::{Case, assert_close, cases, random_values, tolerance};

use crate::{
    check::assert_exactly,
    failure::named,
    input::{FLOATS, Lie},
};

pub fn cases() -> Vec<Case> {
    cases![
        tied_weights_share_one_gradient,
        frozen_weights_and_state_get_none,
        accumulate_and_scale,
        norm,
        clip_norm,
        no_parameters_have_no_norm,
        a_gradient_can_be_replaced
    ]
}

fn vector(values: &[f32], device: &Device) -> Tensor {
    Tensor::from_slice(values, [values.len()], device)
}

/// The gradients of a loss whose slope against each tensor is the given one.
fn with_slopes(terms: impl IntoIterator<Item = (Tensor, Tensor)>) -> Gradients {
    let term = |(x, slope): (Tensor, Tensor)| (x * slope).sum_all().cast(DType::F32);
    terms.into_iter().map(term).reduce(|a, b| a + b).unwrap().backward().unwrap()
}

fn tied_weights_share_one_gradient(device: &Device) {
    let weight = Param::new(vector(&[2.0, 3.0], device));
    let tied = weight.clone();
    let mut gradients = (weight.tensor() * tied.tensor()).sum_all().backward().unwrap();
    assert_eq!((gradients.len(), tied.id()), (1, weight.id()));
    assert_exactly("by its tensor", gradients.of(&weight.tensor()).unwrap(), &[4.0, 6.0]);
    assert_exactly("removed", &gradients.remove(&tied).unwrap(), &[4.0, 6.0]);
    assert!(gradients.is_empty() && gradients.get(&weight).is_none());
}

fn frozen_weights_and_state_get_none(device: &Device) {
    let [trained, frozen] = [2.0, 3.0].map(|value| Param::new(vector(&[value], device)));
    let state = Param::state(vector(&[5.0], device));
    frozen.set_trainable(false);
    state.set_trainable(true);
    let loss = trained.tensor() * frozen.tensor() * state.tensor();
    // Backward uses the values that the forward pass read.
    frozen.set(vector(&[100.0], device)).unwrap();
    let gradients = loss.backward().unwrap();
    assert_eq!(gradients.len(), 1);
    assert_exactly("the trained weight", gradients.get(&trained).unwrap(), &[15.0]);
}

fn accumulate_and_scale(device: &Device) {
    let [a, b, c] = [(); 3].map(|()| Param::new(vector(&[0.0, 0.0], device)));
    let slope = |param: &Param, slope| (param.tensor(), vector(&[slope, -slope], device));
    let first = with_slopes([slope(&a, 1.0), slope(&b, 2.0)]);
    let mut total = Gradients::default();
    total.accumulate(first.clone());
    total.accumulate(with_slopes([slope(&b, 4.0), slope(&c, 8.0)]));
    total.scale(0.5);
    total.check().unwrap();
    for (param, expected) in [(&a, 0.5), (&b, 3.0), (&c, 4.0)] {
        assert_exactly("the total", total.get(param).unwrap(), &[expected, -expected]);
    }
    assert_exactly("a clone of the first part", first.get(&b).unwrap(), &[2.0, -2.0]);
}

fn norm(device: &Device) {
    let shapes: [&[usize]; 6] = [&[], &[0], &[5], &[16, 8, 3, 3], &[300_001], &[512, 512]];
    let slopes = shapes.map(|shape| random_values(shape.iter().product(), 3));
    for (dtype, lie) in FLOATS.into_iter().flat_map(|dtype| [(dtype, Lie::RowMajor), (dtype, Lie::ChannelsLast)]) {
        for count in 1..=shapes.len() {
            let term = |i: usize| {
                let slope = lie.floats(&slopes[i], shapes[i], dtype, device);
                (Param::new(slope.zeros_like()).tensor(), slope)
            };
            let norm = with_slopes((0..count).map(term)).norm().unwrap();
            let expected = slopes[..count].concat().into_iter().map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt();
            assert_eq!((norm.dims(), norm.dtype()), ([], DType::F32));
            named(format!("the norm of {:?} in {dtype}, {lie:?}", &shapes[..count]), || {
                assert_close(&norm, &[expected as f32], tolerance(DType::F32));
            });
        }
    }
}

fn clip_norm(device: &Device) {
    for (dtype, max_norm, factor) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 2.5, 0.5), (dtype, 6.0, 1.0)]) {
        // The gradient of a sum is a broadcast view.
        let [summed, single] = [4, 1].map(|count| Param::new(Tensor::zeros([count], dtype, device)));
        let input = Tensor::zeros([1], dtype, device).tracked();
        let loss = summed.tensor().sum_all() * 2.0 + single.tensor() * -3.0 + input.clone() * 100.0;
        let mut gradients = loss.backward().unwrap();
        named(format!("clipping {dtype} to {max_norm}"), || {
            assert_close(&gradients.clip_norm(max_norm).unwrap(), &[5.0], tolerance(DType::F32));
            assert_close(gradients.get(&summed).unwrap(), &[2.0 * factor; 4], tolerance(DType::F32));
            assert_close(gradients.get(&single).unwrap(), &[-3.0 * factor], tolerance(DType::F32));
            assert_close(gradients.of(&input).unwrap(), &[100.0], 0.0);
            assert_eq!(gradients.get(&single).unwrap().dtype(), dtype);
        });
    }
}

fn no_parameters_have_no_norm(device: &Device) {
    let mut gradients = vector(&[1.0], device).tracked().backward().unwrap();
    assert!(gradients.len() == 1 && gradients.norm().is_none() && gradients.clip_norm(1.0).is_none());
}

fn a_gradient_can_be_replaced(device: &Device) {
    let weight = Param::new(vector(&[1.0, 2.0], device));
    let mut gradients = with_slopes([(weight.tensor(), vector(&[0.5, -3.0], device))]);
    let clipped = gradients.get(&weight).unwrap().clone().clamp(-1.0, 1.0);
    gradients.insert(&weight, clipped * weight.tensor());
    assert_exactly("the new gradient", gradients.get(&weight).unwrap(), &[0.5, -2.0]);
    assert!(gradients.len() == 1 && !gradients.get(&weight).unwrap().is_tracked());
}
