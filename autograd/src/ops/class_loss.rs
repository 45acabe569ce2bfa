//! Cross entropy along any axis, and with options.

use ebbtide_device::{
    Axis, DType, Shape,
    kernels::{ClassTargets, WeightedCrossEntropy, WeightedCrossEntropyToGradient},
};

use super::{CrossEntropyOptions, Reduction, as_caller};
use crate::{Call, Saved, TapeEntry, Tensor};

const OP: &str = "cross_entropy";
/// From here on, the two numbers a row that the plain kernels save are small beside the logits, and spare them a sweep.
const MANY_CLASSES: usize = 64;

impl Tensor {
    /// The cross entropy of logits of any rank, whose classes lie along `axis`.
    ///
    /// `targets` are `i32` or `u8` labels in the logits' shape without that axis, or probabilities of any float dtype in
    /// the logits' shape. Labels count as in [`cross_entropy`](Self::cross_entropy), but for the one that is ignored.
    ///
    /// It reads the logits in whatever order their axes lie. Saves both, and with few classes nothing more.
    /// Backward overwrites the logits if nobody else holds them.
    ///
    /// ```
    /// # use ebbtide_autograd::*;
    /// # use ebbtide_device::{DType, Device};
    /// # let device = Device::dry();
    /// let logits = Tensor::zeros([2, 3, 16, 16, 16], DType::BF16, &device);
    /// let labels = Tensor::zeros([2, 16, 16, 16], DType::U8, &device);
    /// let loss = logits.cross_entropy_with(1, labels, CrossEntropyOptions::new().ignore_index(255));
    /// ```
    #[track_caller]
    pub fn cross_entropy_with(self, axis: impl Axis, targets: Tensor, options: CrossEntropyOptions) -> Self {
        self.expect_float(OP);
        let (shape, is_soft, axis) = (self.shape(), targets.dtype().is_float(), self.axis(OP, axis));
        let positions: Shape = (0..shape.len()).filter(|&other| other != axis).map(|other| shape[other]).collect();
        assert!(
            targets.shape() == if is_soft { shape } else { positions },
            "{OP} along axis {axis} of {self:?} needs integer labels {positions:?} or probabilities {shape:?}, \
             got {targets:?}"
        );
        assert!(shape[axis] > 0, "{OP}: axis {axis} of {self:?} has no classes");
        assert!(!is_soft || options.ignored.is_none(), "{OP}: ignore_index needs integer labels, got {targets:?}");
        let options = options.for_classes(OP, shape[axis]);

        // With the axes in the order in which the logits lie, they need no copy.
        let order = self.layout().packed().order();
        let others = order.iter().filter(|&&other| other != axis);
        let position_order: Shape = others.map(|&other| other - usize::from(other > axis)).collect();
        let at = order.iter().position(|&other| other == axis).expect("an order has every axis");
        let [outer, inner]: [usize; 2] =
            [&order[..at], &order[at + 1..]].map(|side| side.iter().map(|&other| shape[other]).product());
        let logits = self.permute(order).reshape([outer, shape[axis], inner]);
        let targets = match is_soft {
            true => targets.permute(order).reshape(logits.shape()),
            false => targets.permute(position_order).reshape([outer * inner]).contiguous(),
        };

        // This comes first, so that what it needs is gone before the losses are made.
        let is_labelled_mean = options.reduction == Reduction::Mean && !is_soft;
        let total_weight = as_caller(|| is_labelled_mean.then(|| options.total_weight(targets.clone())));
        let is_plain = !is_soft && options.weight.is_none() && options.smoothing == 0.0;
        let losses = match is_plain && inner == 1 && shape[axis] >= MANY_CLASSES {
            true => logits.reshape([outer, shape[axis]]).cross_entropy_each(options.signed(targets)),
            false => logits.weighted_cross_entropy(targets, &options),
        };
        match (total_weight, options.reduction) {
            (Some(total_weight), _) => losses.sum_all() / total_weight,
            (None, Reduction::None) => {
                let inverse = position_order.inverse_order();
                losses.reshape(Shape::from_iter(position_order.iter().map(|&axis| positions[axis]))).permute(inverse)
            }
            (None, reduction) => reduction.apply(losses, positions),
        }
    }

    /// The losses `[outer * inner]` of logits `[outer, C, inner]`.
    #[track_caller]
    fn weighted_cross_entropy(self, targets: Tensor, options: &CrossEntropyOptions) -> Self {
        let ([outer, classes, inner], smoothing) = (self.dims(), options.smoothing);
        let settings = ClassTargets { classes, ignored: options.ignored.unwrap_or(-1), smoothing };
        let targets = match targets.dtype().is_float() {
            true => targets,
            false => targets.checked_as_labels(classes, options.ignored, OP),
        };
        let entry = TapeEntry::new([&self, &targets]);
        let (logits, targets) = (self.unrounded().contiguous(), targets.unrounded().contiguous());
        let call = Call::new(logits.device(), WeightedCrossEntropy(settings)).inputs([&logits, &targets]);
        let losses = call.inputs(&options.weight).output([outer * inner], DType::F32).run();
        if !entry.wants_any() {
            return losses;
        }
        let (logits, targets, weight) = (logits.save(), targets.save(), options.weight.as_ref().map(Tensor::save));
        entry.record(losses, move |dy, slots| {
            let (logits, targets, weight) = (logits.take(), targets.take(), weight.map(Saved::take));
            if slots.wants(1) {
                let factor = dy.clone().reshape([outer, 1, inner]) * (smoothing - 1.0);
                let slope = logits.clone().log_softmax(1).unrounded() * factor;
                slots.add(1, weight.iter().fold(slope, |slope, weight| slope * weight.clone().reshape([classes, 1])));
            }
            if slots.wants(0) {
                let call = Call::new(logits.device(), WeightedCrossEntropyToGradient(settings));
                slots.add(0, call.inputs([&once_if_repeated(dy), &targets]).inputs(&weight).update(logits).run());
            }
        })
    }
}

/// A sum's gradient is one number, which need not be written out for each position.
fn once_if_repeated(dy: Tensor) -> Tensor {
    if dy.layout().is_broadcast() { dy.narrow(0, 0, 1) } else { dy }.contiguous()
}
