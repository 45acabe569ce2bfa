use ebbtide::{CtcOptions, DType, Device, Reduction, Tensor};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::{
    check::{Check, assert_exactly, only},
    input::{Lie, activation},
    reference::{Array, Real, for_each_index},
};

pub fn cases() -> Vec<Case> {
    cases![it_sums_over_every_alignment, a_text_with_more_states_than_threads, an_impossible_text_is_infinite_or_zero]
}

/// Each text is its number of frames and its labels. The padding is no label.
fn ctc(log_probs: Tensor, texts: &[(usize, &[i32])], options: CtcOptions) -> Tensor {
    let (device, count) = (&log_probs.device().clone(), texts.len());
    let longest = texts.iter().map(|(_, labels)| labels.len()).max().unwrap_or(0);
    let padded = texts.iter().flat_map(|(_, labels)| labels.iter().copied().chain([-100; 200]).take(longest));
    let targets = Lie::Transposed.upload(&Vec::from_iter(padded), 0, &[count, longest], device);
    let (frames, labels): (Vec<_>, Vec<_>) =
        texts.iter().map(|&(frames, labels)| (frames as i32, labels.len() as i32)).unzip();
    let [frames, labels] = [frames, labels].map(|lengths| Lie::Strided.upload(&lengths, 0, &[count], device));
    log_probs.ctc_loss(targets, frames, labels, options)
}

/// By the definition: it tries every path.
fn loss_of(log_probs: &Array, text: usize, (frames, labels): (usize, &[i32]), blank: usize) -> Real {
    let mut likelihood = Real::new(0.0);
    for_each_index(&vec![log_probs.shape[2]; frames], |path| {
        let spelt = path.chunk_by(|a, b| a == b).map(|run| run[0]).filter(|&class| class != blank);
        if spelt.map(|class| class as i32).eq(labels.iter().copied()) {
            likelihood = likelihood + (0..frames).map(|at| log_probs.at(&[at, text, path[at]])).sum::<Real>().exp();
        }
    });
    likelihood.ln() * -1.0
}

fn it_sums_over_every_alignment(device: &Device) {
    let mixed: &[(usize, &[i32])] = &[(6, &[1, 2, 1]), (5, &[2, 2]), (3, &[1, 1]), (4, &[]), (0, &[]), (1, &[2])];
    for (frames, texts, blank) in [(6, mixed, 0), (6, mixed, 3), (2, &[(2, &[])], 0), (0, &[(0, &[])], 0), (3, &[], 0)]
    {
        let each = |x: &[Array]| Array::from_fn(&[texts.len()], |at| loss_of(&x[0], at[0], texts[at[0]], blank));
        let lengths = Vec::from_iter(texts.iter().map(|(_, labels)| labels.len().max(1) as f32));
        let mean = |x: &[Array]| each(x).zip(&Array::new(&[texts.len()], &lengths), |loss, count| loss / count).mean();
        let check = || Check::new("ctc_loss", [activation(&[frames, texts.len(), 4]).shaped_by(|x| x - 1.5)]);
        let options = CtcOptions::new().blank(blank);
        check().gives(DType::F32).run(device, |x| ctc(only(x), texts, options.reduction(Reduction::None)), each);
        if !texts.is_empty() {
            check().gives(DType::F32).run(device, |x| ctc(only(x), texts, options), mean);
        }
    }
}

fn a_text_with_more_states_than_threads(device: &Device) {
    // With one frame to spare, either one of the labels is doubled or one of the gaps has a blank.
    let (count, frames) = (150, 151);
    let labels = Vec::from_iter((0..count as i32).map(|at| 1 + at % 2));
    let log_probs = Tensor::zeros([frames, 1, 3], DType::F32, device).tracked();
    let loss = ctc(log_probs.clone(), &[(frames, &labels)], CtcOptions::new().reduction(Reduction::Sum));
    let paths = (2 * count + 1) as f32;
    assert_close(&loss, &[-paths.ln()], tolerance(DType::F32));
    let expected = (0..frames).flat_map(|frame| {
        let [on_time, late] = [2 * (count - frame), 2 * frame].map(|paths| paths as f32);
        if frame % 2 == 0 { [1.0, on_time, late] } else { [1.0, late, on_time] }.map(|through| -through / paths)
    });
    assert_close(loss.backward().unwrap().of(&log_probs).unwrap(), &Vec::from_iter(expected), tolerance(DType::F32));
}

fn an_impossible_text_is_infinite_or_zero(device: &Device) {
    // Two equal labels need a blank between them, and the second text never has its blank.
    let log_probs =
        Tensor::from_slice(&[0.0, 0.0, f32::NEG_INFINITY, -1.0, 0.0, 0.0].repeat(2), [2, 3, 2], device).tracked();
    let (texts, options): (&[(usize, &[i32])], _) = (&[(2, &[1, 1]), (2, &[1]), (0, &[1])], CtcOptions::new());
    let run = |options: CtcOptions, losses: [f32; 3], first: f32| {
        let each = ctc(log_probs.clone(), texts, options.reduction(Reduction::None));
        assert_exactly("the losses", &each, &losses);
        let gradients = each.sum_all().backward().unwrap();
        assert_exactly(
            "the gradient",
            gradients.of(&log_probs).unwrap(),
            &[first, first, 0.0, -1.0, 0.0, 0.0].repeat(2),
        );
    };
    run(options, [f32::INFINITY, 2.0, f32::INFINITY], f32::NAN);
    run(options.zero_infinity(), [0.0, 2.0, 0.0], 0.0);
}
