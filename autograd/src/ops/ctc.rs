//! Connectionist temporal classification.

use ebbtide_device::{
    DType,
    kernels::{CtcGradient, CtcPaths},
};

use super::{Reduction, as_caller};
use crate::{Call, Saved, TapeEntry, Tensor};

const OP: &str = "ctc_loss";

/// The options of [`Tensor::ctc_loss`]. By default the blank is class 0, an impossible text has an infinite loss, and the
/// result is the mean.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CtcOptions {
    blank: usize,
    zero_infinity: bool,
    reduction: Reduction,
}

impl CtcOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The class that stands for no label.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// Gives a loss and a gradient of 0 to a text that does not fit its frames. Otherwise those are infinite and NaN.
    pub fn zero_infinity(self) -> Self {
        Self { zero_infinity: true, ..self }
    }

    /// What becomes of the texts' losses. For the mean, each is first divided by its number of labels, if it has any.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

impl Tensor {
    /// The negative log-likelihood of texts, over all their alignments with the frames of log-probabilities `[T, N, C]`.
    /// `targets` are `i32` labels `[N, S]`, padded with anything, and both lengths are `i32` `[N]`. A length past its axis,
    /// or a label that is no class or is the blank, is an [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange).
    ///
    /// Saves its inputs, and `T · (2S + 1)` numbers a text. The gradient is the true one. PyTorch's has the probabilities
    /// added, which the `log_softmax` before it takes out again, so both give the logits the same gradient.
    #[track_caller]
    pub fn ctc_loss(self, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, options: CtcOptions) -> Self {
        let CtcOptions { blank, zero_infinity, reduction } = options;
        let are_integers = [&targets, &input_lengths, &target_lengths].iter().all(|x| x.dtype() == DType::I32);
        let fits = |n| input_lengths.shape() == [n] && target_lengths.shape() == [n] && self.dtype().is_float();
        let [frames, texts, classes, longest] = match (&self.shape()[..], &targets.shape()[..]) {
            (&[t, n, c], &[rows, s]) if rows == n && fits(n) && are_integers => [t, n, c, s],
            _ => panic!(
                "{OP} needs floats [T, N, C], padded i32 targets [N, S] and two i32 lengths [N], \
                 got {self:?}, {targets:?}, {input_lengths:?} and {target_lengths:?}"
            ),
        };
        assert!(blank < classes, "{OP}: the blank {blank} is not one of the classes of {self:?}");
        let input_lengths = input_lengths.checked_within(frames + 1, OP, "input length");
        let target_lengths = target_lengths.checked_within(longest + 1, OP, "target length");
        let targets = checked_labels(targets, &target_lengths, classes, blank);

        let log_probs = self.transpose(0, 1);
        let entry = TapeEntry::new([&log_probs]);
        let inputs = [log_probs.unrounded(), targets, input_lengths, target_lengths.clone()];
        let inputs = as_caller(|| inputs.map(Tensor::contiguous));
        let [table, mut losses] = paths(&inputs, blank, false);
        if entry.wants_any() {
            let (inputs, results) = (inputs.each_ref().map(Tensor::save), [table.save(), losses.save()]);
            losses = entry.record(losses, move |dy, slots| {
                let (inputs, [onward, losses]) = (inputs.map(Saved::take), results.map(Saved::take));
                let [back, _] = paths(&inputs, blank, true);
                let zeros = Tensor::zeros(inputs[0].shape(), DType::F32, dy.device());
                let call = Call::new(dy.device(), CtcGradient { blank }).inputs(&inputs);
                slots.add(0, call.inputs([&onward, &back, &losses, &dy.contiguous()]).update(zeros).run());
            });
        }
        if zero_infinity {
            losses = losses.clone().masked_fill(losses.eq(f32::INFINITY), 0);
        }
        if reduction == Reduction::Mean {
            losses = losses / target_lengths.maximum(1).cast(DType::F32);
        }
        reduction.apply(losses, [texts].into())
    }
}

/// The table of [`CtcPaths`], and the losses.
#[track_caller]
fn paths(inputs: &[Tensor; 4], blank: usize, reversed: bool) -> [Tensor; 2] {
    let ([texts, frames, _], [_, longest]) = (inputs[0].dims(), inputs[1].dims());
    let call = Call::new(inputs[0].device(), CtcPaths { blank, reversed }).inputs(inputs);
    call.output([texts, frames, 2 * longest + 1], DType::F32).output([texts], DType::F32).run_array()
}

/// The labels with checks of those within their text's length, and with 0 for the padding.
#[track_caller]
fn checked_labels(labels: Tensor, lengths: &Tensor, classes: usize, blank: usize) -> Tensor {
    let [_, longest] = labels.dims();
    let is_used = Tensor::arange(0..longest as i32, DType::I32, labels.device()).lt(lengths.clone().unsqueeze(1));
    let is_blank = is_used.clone() & labels.clone().eq(blank as i32);
    let has_blank = |_| is_blank.max_all().cast(DType::I32);
    let fault = move |found| (found != 0).then(|| format!("a text has the blank, {blank}, among its labels"));
    is_used.if_else(labels, 0).checked_within(classes, OP, "label").checked(OP, has_blank, fault)
}
