//! Losses are `f32`, whatever the dtype of the predictions.

use ebbtide_device::{
    DType,
    kernels::{CrossEntropy, CrossEntropyBackward, MapOp},
};

use super::{CrossEntropyOptions, map};
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// The mean cross entropy of logits `[R, C]` against `i32` labels `[R]`. Saves both, and two numbers a row.
    /// Backward overwrites the logits if nobody else holds them.
    ///
    /// Rows with a negative label do not count, and with no other row the loss is 0. A label from `C` up is an
    /// [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange). For other ranks and for options, see
    /// [`cross_entropy_with`](Self::cross_entropy_with).
    #[track_caller]
    pub fn cross_entropy(self, labels: Tensor) -> Self {
        self.cross_entropy_each(labels.clone()).sum_all() / CrossEntropyOptions::new().total_weight(labels)
    }

    /// Like [`cross_entropy`](Self::cross_entropy), with one loss a row. A negative label gives 0.
    #[track_caller]
    pub fn cross_entropy_each(self, labels: Tensor) -> Self {
        let fits = self.shape().len() == 2 && labels.shape() == [self.shape()[0]] && labels.dtype() == DType::I32;
        assert!(
            fits && self.dtype().is_float(),
            "cross_entropy needs [R, C] and i32 [R], got {self:?} and {labels:?}: \
             `cross_entropy_with` takes other ranks, u8 labels and probabilities"
        );
        let labels = labels.checked_below(self.shape()[1], "cross_entropy", "label");
        let entry = TapeEntry::new([&self]);
        let (logits, labels) = (self.unrounded().contiguous(), labels.contiguous());
        let [rows, classes] = logits.dims();
        let call = Call::new(logits.device(), CrossEntropy { classes }).inputs([&logits, &labels]);
        let [losses, normalisers] = call.output([rows], DType::F32).output([rows, 2], DType::F32).run_array();
        let Some(saved) = entry.wants_any().then(|| [&logits, &labels, &normalisers].map(Tensor::save)) else {
            return losses;
        };
        entry.record(losses, move |dy, slots| {
            let [logits, labels, normalisers] = saved.map(|saved| saved.take());
            let call =
                Call::new(logits.device(), CrossEntropyBackward).inputs([&labels, &normalisers, &dy.contiguous()]);
            let call = if logits.can_overwrite() {
                call.update(logits)
            } else {
                call.input(&logits).output([rows, classes], logits.dtype())
            };
            slots.add(0, call.run());
        })
    }

    /// The mean binary cross entropy of logits against targets from 0 to 1, of the same shape. Saves both.
    #[track_caller]
    pub fn bce_with_logits(self, targets: Tensor) -> Self {
        self.bce_with_logits_each(targets).mean_all()
    }

    /// Like [`bce_with_logits`](Self::bce_with_logits), with one loss an element.
    #[track_caller]
    pub fn bce_with_logits_each(self, targets: Tensor) -> Self {
        let for_targets = |[logits, _, dy]: [Tensor; 3]| map(MapOp::Mul { scale: -1.0 }, [logits, dy], DType::F32);
        self.against("bce_with_logits", targets, [MapOp::BceWithLogits, MapOp::BceWithLogitsBackward], for_targets)
    }

    /// The mean smooth L1 distance to targets of the same shape: quadratic under `beta`, linear above it. With a
    /// `beta` of 0 it is the L1 loss. Saves both.
    #[track_caller]
    pub fn smooth_l1(self, targets: Tensor, beta: f32) -> Self {
        self.smooth_l1_each(targets, beta).mean_all()
    }

    /// Like [`smooth_l1`](Self::smooth_l1), with one loss an element.
    #[track_caller]
    pub fn smooth_l1_each(self, targets: Tensor, beta: f32) -> Self {
        assert!(beta >= 0.0, "smooth_l1 needs a beta of at least 0, got {beta}");
        let backward = MapOp::SmoothL1Backward { beta };
        let for_targets = move |[x, targets, dy]: [Tensor; 3]| map(backward, [targets, x, dy], DType::F32);
        self.against("smooth_l1", targets, [MapOp::SmoothL1 { beta }, backward], for_targets)
    }

    /// The mean squared distance to targets of the same shape. Saves the differences.
    #[track_caller]
    pub fn mse(self, targets: Tensor) -> Self {
        self.expect_targets("mse", &targets);
        let difference = self.cast(DType::F32) - targets.cast(DType::F32);
        (difference.clone() * difference).mean_all()
    }

    /// An elementwise loss. Its derivatives take the prediction, the target and the gradient.
    #[track_caller]
    fn against(
        self,
        op: &str,
        targets: Tensor,
        [forward, backward]: [MapOp; 2],
        for_targets: impl FnOnce([Tensor; 3]) -> Tensor + Send + 'static,
    ) -> Self {
        self.expect_targets(op, &targets);
        let (entry, dtype) = (TapeEntry::new([&self, &targets]), self.dtype());
        let saved = entry.wants_any().then(|| (self.save(), targets.save()));
        let losses = map(forward, [self, targets], DType::F32);
        let Some((x, targets)) = saved else { return losses };
        entry.record(losses, move |dy, slots| {
            let operands = [x.take(), targets.take(), dy];
            if slots.wants(1) {
                slots.add(1, for_targets(operands.clone()));
            }
            if slots.wants(0) {
                slots.add(0, map(backward, operands, dtype));
            }
        })
    }

    #[track_caller]
    pub(super) fn expect_targets(&self, op: &str, targets: &Tensor) {
        self.expect_float(op);
        assert!(self.shape() == targets.shape(), "{op} needs equal shapes, got {self:?} and {targets:?}");
    }
}
