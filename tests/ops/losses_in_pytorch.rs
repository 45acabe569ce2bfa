//! PyTorch's values and gradients, which scripts/loss_fixtures.py writes.

use ebbtide::{nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::failure::named;

pub fn cases() -> Vec<Case> {
    cases![losses_and_gradients_are_pytorchs]
}

fn losses_and_gradients_are_pytorchs(device: &Device) {
    let file = Weights::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ops/fixtures/losses.safetensors")).unwrap();
    let floats = |name: &str| Tensor::from_slice(&file.floats(name).unwrap(), file.shape(name).unwrap(), device);
    let ints = |name| floats(name).cast(DType::I32);
    let check = |name: &str, loss: &dyn Fn(Tensor) -> Tensor| {
        named(name, || {
            let expect = |actual: &Tensor, what: &str| {
                let expected = floats(&format!("{name}.{what}"));
                assert_eq!(actual.shape(), expected.shape());
                assert_close(actual, &expected.to_vec().unwrap(), tolerance(DType::F32));
            };
            let x = floats("logits").tracked();
            let value = loss(x.clone());
            expect(&value, "loss");
            expect(value.powf(2.0).sum_all().backward().unwrap().of(&x).unwrap(), "gradient");
        });
    };
    let (plain, none) = (CrossEntropyOptions::new, Reduction::None);
    let weighted = || plain().weight(floats("weight")).label_smoothing(0.1);
    check("ignored", &|x| x.cross_entropy_with(1, ints("labels").cast(DType::U8), plain().ignore_index(255)));
    check("weighted", &|x| x.cross_entropy_with(1, ints("labels"), weighted().ignore_index(255)));
    check("each", &|x| x.cross_entropy_with(1, ints("labels"), weighted().ignore_index(255).reduction(none)));
    check("last_axis", &|x| {
        x.cross_entropy_with(-1, ints("rows"), plain().ignore_index(-100).reduction(Reduction::Sum))
    });
    check("soft", &|x| x.cross_entropy_with(1, floats("soft"), weighted()));
    check("fused", &|x| x.linear_cross_entropy_with(floats("head"), ints("rows"), weighted()));
    check("fused_each", &|x| x.linear_cross_entropy_with(floats("head"), ints("rows"), weighted().reduction(none)));

    let options = BceOptions::new().weight(floats("head")).pos_weight(floats("weight").unsqueeze(1));
    check("bce", &|x| x.bce_with_logits_with(floats("soft"), options.clone()));
    check("kl", &|x| x.log_softmax(1).kl_div(floats("soft"), KlDivOptions::new().reduction(Reduction::BatchMean)));
    check("kl_log", &|x| x.log_softmax(1).kl_div(floats("soft").log(), KlDivOptions::new().log_target()));
    let options = CtcOptions::new().zero_infinity();
    check("ctc", &|x| {
        x.permute([2, 0, 1]).log_softmax(2).ctc_loss(ints("texts"), ints("frames"), ints("counts"), options)
    });
}
