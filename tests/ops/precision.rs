//! What keeps more than 16 bits: sums, log-probabilities, and the gradient of a weight that is cast once.

use ebbtide::{bf16, f16, prelude::*};
use ebbtide_testing::{Case, assert_close, cases, random_values};

pub fn cases() -> Vec<Case> {
    cases![
        sums_of_log_probabilities_are_those_of_f32,
        their_gradients_are_those_of_f32,
        a_sum_still_has_its_inputs_dtype,
        extremes_and_sorts_see_the_unrounded_values,
        a_cast_weight_sums_its_gradient_in_f32,
        a_cast_of_any_tensor_sums_many_terms_in_f32,
        a_finite_fill_stays_finite,
    ]
}

const HALVES: [DType; 2] = [DType::BF16, DType::F16];

fn read(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

fn sums_of_log_probabilities_are_those_of_f32(device: &Device) {
    let labels = Tensor::random_integers([512, 1], 0..1001, &mut Generator::new(0), device);
    // As preference training has it: two texts' log-probabilities, which nearly cancel.
    let margin = |logits: Tensor| {
        let mask = Tensor::ones([512, 1], logits.dtype(), device);
        let each = logits.log_softmax(1).gather(1, labels.clone()) * mask;
        let [chosen, rejected] = [0, 256].map(|start| each.clone().narrow(0, start, 256).sum_all());
        Tensor::stack([chosen.clone(), (chosen - rejected) * 0.5], 0)
    };
    for dtype in HALVES {
        let logits = (Tensor::from_slice(&random_values(512 * 1001, 1), [512, 1001], device) * 4.0).cast(dtype);
        let (narrow, wide) = (margin(logits.clone()), read(&margin(logits.clone().cast(DType::F32))));
        assert_eq!(narrow.dtype(), dtype);
        assert_close(&narrow.cast(DType::F32), &wide, 1e-6);
        let columns = |logits: Tensor| logits.log_softmax(0).index_select(1, labels.clone().squeeze(1)).mean([0]);
        assert_close(&columns(logits.clone()), &read(&columns(logits.cast(DType::F32))), 1e-6);
    }
    let ones = Tensor::ones([100_001], DType::F16, device);
    assert_eq!(read(&ones.clone().sum_all()), [100_001.0]);
    assert_close(
        &(ones.clone() * 8.0 / ones.sum_keep_axes([0])).max_all(),
        &[f16::from_f32(8.0 / 100_001.0).into()],
        0.0,
    );
}

fn their_gradients_are_those_of_f32(device: &Device) {
    let many = |count: usize, term: &dyn Fn(usize) -> Tensor| (0..count).map(term).reduce(|a, b| a + b).unwrap();
    let losses: [&dyn Fn(Tensor) -> Tensor; 4] = [
        &|x| {
            let logs = x.log_softmax(0);
            many(1000, &|at| logs.clone().narrow(0, usize::from(at >= 600), 1)).sum_all()
        },
        &|x| {
            let sum = x.sum_all();
            many(1000, &|_| sum.clone()) / 1000.0
        },
        &|x| {
            let sum = x.sum_all();
            sum.clone() * 1.002 - sum
        },
        &|x| {
            let sum = (x * 50_000.0).sum_all();
            sum.clone() * sum / 1e9
        },
    ];
    for (dtype, loss) in HALVES.into_iter().flat_map(|dtype| losses.map(|loss| (dtype, loss))) {
        let gradient = |dtype| {
            let x = Tensor::ones([2], dtype, device).tracked();
            loss(x.clone()).backward().unwrap().of(&x).unwrap().clone()
        };
        assert_eq!(gradient(dtype).dtype(), dtype);
        assert_close(&gradient(dtype), &read(&gradient(DType::F32)), 1e-2);
    }
}

fn a_sum_still_has_its_inputs_dtype(device: &Device) {
    let sum = Tensor::ones([1, 257, 1], DType::BF16, device).sum([1]);
    let one = Tensor::ones([1, 1], DType::BF16, device);
    assert_eq!((sum.dtype(), read(&sum), read(&(sum.clone() + one.clone()))), (DType::BF16, vec![257.0], vec![258.0]));
    let moved = sum.clone().reshape([]).to_device(&ebbtide_testing::new_device_like(device));
    assert_eq!(read(&(moved.clone() + moved.zeros_like().reshape([1]))), [257.0]);
    for rounded in [sum.clone().cast(DType::BF16), sum.clone().matmul(one), Param::new(sum.clone()).tensor()] {
        assert_eq!((rounded.dtype(), read(&rounded)), (DType::BF16, vec![256.0]));
    }
    assert_eq!(sum.item::<bf16>().unwrap(), bf16::from_f32(256.0));
}

fn extremes_and_sorts_see_the_unrounded_values(device: &Device) {
    // The sums 1,001, 1,000.5 and 1,001.5 are all 1,000 in bf16.
    let x =
        Tensor::from_slice(&[1000.0_f32, 1.0, 1000.0, 0.5, 1000.0, 1.5], [3, 2], device).cast(DType::BF16).tracked();
    let sums = || x.clone().sum([1]);
    assert_eq!(sums().top_k(0, 3).1.to_vec::<i32>().unwrap(), [2, 0, 1]);
    assert_eq!((sums().argmax(0).item::<i32>().unwrap(), read(&sums().max_all())), (2, vec![1001.5]));
    assert_eq!(read(&sums().gt(1000.75)), [1.0, 0.0, 1.0]);
    assert_eq!(read(sums().max_all().backward().unwrap().of(&x).unwrap()), [0.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
}

fn a_cast_weight_sums_its_gradient_in_f32(device: &Device) {
    let weight = Param::new(Tensor::ones([2, 2], DType::F32, device));
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::BF16, device);
    let both = || Tensor::from_slice(&[0, 1], [2], device);
    type Use<'a> = &'a dyn Fn(Tensor) -> Tensor;
    let uses: [(&str, Use); 8] = [
        ("*", &|w| w * ones(&[2, 2])),
        ("+", &|w| ones(&[2, 2]) + w),
        ("linear", &|w| ones(&[1, 2]).linear(w, None)),
        ("matmul", &|w| ones(&[1, 2]).matmul(w)),
        ("conv2d", &|w| ones(&[1, 2, 1, 1]).conv2d(w.reshape([2, 2, 1, 1]), None, ConvOptions::new())),
        ("slices", &|w| w.clone().narrow(0, 0, 1) + w.narrow(0, 1, 1)),
        ("parts", &|w| Tensor::cat(w.chunk(0, 2), 1)),
        ("lookups", &|w| {
            w.clone().index_select(0, both().narrow(0, 0, 1))
                + w.gather(0, both().unsqueeze(1).narrow(0, 1, 1).broadcast_to([1, 2]))
        }),
    ];
    for (name, op) in uses {
        let cast = weight.tensor().cast(DType::BF16);
        for shared in [cast.clone(), cast.transpose(0, 1)] {
            // In bf16 a sum of ones stops at 256, and 301 rounds to 300.
            let loss = (0..301).map(|_| op(shared.clone()).sum_all().cast(DType::F32)).reduce(|a, b| a + b).unwrap();
            assert_eq!(read(loss.backward().unwrap().get(&weight).unwrap()), [301.0; 4], "{name}");
        }
    }
    let cast = weight.tensor().cast(DType::BF16);
    let twice = (cast.clone() * 256.0).sum_all() + cast.sum_all();
    assert_eq!(read(twice.backward().unwrap().get(&weight).unwrap()), [257.0; 4]);
}

fn a_cast_of_any_tensor_sums_many_terms_in_f32(device: &Device) {
    let weights = [(); 2].map(|()| Param::new(Tensor::ones([1, 1], DType::F32, device)));
    let parts = || weights.iter().map(Param::tensor);
    let one = || Tensor::ones([1, 1], DType::BF16, device);
    let uses: [&dyn Fn(Tensor) -> Tensor; 3] = [&|w| w * 1.0, &|w| w * one().squeeze(0), &|w| one().linear(w, None)];
    for op in uses {
        for joined in [Tensor::cat(parts(), 0).cast(DType::BF16), Tensor::cat(parts().map(|w| w.cast(DType::BF16)), 0)]
        {
            let loss = (0..301).map(|_| op(joined.clone()).sum_all()).reduce(|a, b| a + b).unwrap();
            assert_eq!(read(loss.backward().unwrap().get(&weights[1]).unwrap()), [301.0]);
        }
    }
}

fn a_finite_fill_stays_finite(device: &Device) {
    let all = || Tensor::ones([2], DType::U8, device);
    for (dtype, least) in [(DType::F16, f16::MIN.to_f32()), (DType::BF16, bf16::MIN.to_f32())] {
        let x = || Tensor::from_slice(&[1.0_f32, 2.0], [2], device).cast(dtype);
        assert_eq!(read(&x().masked_fill(all(), f32::MIN).softmax(0)), [0.5; 2]);
        assert_eq!(read(&all().if_else(-1e9, x()).softmax(0)), [0.5; 2]);
        assert_eq!(read(&x().pad([(1, 0)], -1e300)), [least, 1.0, 2.0]);
        assert_eq!(read(&x().masked_fill(all(), f32::NEG_INFINITY)), [f32::NEG_INFINITY; 2]);
        assert_eq!(read(&Tensor::full([], f32::MIN.into(), dtype, device).eq(f32::MIN)), [1.0]);
    }
}
