//! The losses with kernels of their own, replayed.

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::support::{assert_same, checkpoint_if, evicted, peak_of, random, read, within_room};

pub fn cases() -> Vec<Case> {
    cases![losses_give_the_same_bits_under_a_budget_and_in_a_checkpoint]
}

fn losses_give_the_same_bits_under_a_budget_and_in_a_checkpoint(device: &Device) {
    let [frames, texts, classes] = [512, 32, 8];
    let integers = |shape: &[usize], range| Tensor::random_integers(shape, range, &mut Generator::new(1), device);
    let (labels, words) = (integers(&[frames, texts], 0..9), integers(&[texts, 4], 1..8));
    let (lengths, counts) = (integers(&[texts], 20..513), integers(&[texts], 0..5));
    let (head, soft) = (random([classes, classes], 2, device), random([frames, texts, classes], 3, device).softmax(2));
    let weight = random([classes], 4, device) + 2.0;
    let options = || CrossEntropyOptions::new().weight(weight.clone()).label_smoothing(0.1);
    let losses: [&dyn Fn(Tensor) -> Tensor; 6] = [
        &|x| x.cross_entropy_with(-1, labels.clone(), options().ignore_index(8)),
        &|x| x.cross_entropy_with(1, soft.clone(), CrossEntropyOptions::new()),
        &|x| {
            x.linear_cross_entropy_with(
                head.clone(),
                labels.clone(),
                options().ignore_index(8).reduction(Reduction::None),
            )
        },
        &|x| x.bce_with_logits_with(soft.clone(), BceOptions::new().pos_weight(weight.clone())),
        &|x| x.log_softmax(2).kl_div(soft.clone(), KlDivOptions::new()),
        &|x| x.log_softmax(2).ctc_loss(words.clone(), lengths.clone(), counts.clone(), CtcOptions::new()),
    ];
    for dtype in [DType::F32, DType::BF16] {
        let x = random([frames, texts, classes], 5, device).cast(dtype).tracked();
        let step = |is_checkpointed| -> Result<Vec<f32>> {
            let terms = losses.iter().cycle().take(4 * losses.len()).enumerate().map(|(index, loss)| {
                checkpoint_if(is_checkpointed, || loss((x.clone() + index as f32).sin().softmax(1)).mean_all())
            });
            let gradients = terms.reduce(|total, term| total + term).unwrap().backward()?;
            Ok(read(gradients.of(&x).unwrap()))
        };
        let expected = step(false).unwrap();
        assert_same(&step(true).unwrap(), &expected, dtype, device);
        let [plain, least] = [false, true].map(|is_checkpointed| peak_of(device, || step(is_checkpointed)));
        let before = evicted(device);
        let actual = within_room(plain.midpoint(least), device, || step(false)).expect("it fits");
        assert!(evicted(device) > before);
        assert_same(&actual, &expected, dtype, device);
    }
}
