//! The class loss and the box loss of a head, straight from its outputs and the samples on the device.

use std::ops::Range;

use ebbtide_autograd::{Call, Saved, TapeEntry, Tensor};
use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource,
    DType::{BF16, F16, F32, I32},
    HostInput, HostOutput, Kernel, Result,
};

use super::launch::{HEAD_CHANNELS, NULL, RATIOS, check, dense, pointer, position, quads, size_of_axis};

static SOURCE: CudaSource = CudaSource::new("losses.cu", include_str!("losses.cu"));

/// The smooth L1 loss is quadratic below this error.
const BETA: f32 = 1.0 / 9.0;

/// The RPN's binary cross entropy and its smooth L1 loss, each summed and then divided by `divisor`.
///
/// `outputs [R, 16]` has the head's channels at each sampled anchor's pixel. The others are those of
/// [`AnchorSamples`](super::AnchorSamples), as `[R]` and `[R, 4]`. Saves all four.
#[track_caller]
pub fn anchor_losses(
    outputs: Tensor,
    labels: &Tensor,
    targets: &Tensor,
    indices: &Tensor,
    divisor: f32,
) -> [Tensor; 2] {
    const OP: &str = "anchor_losses";
    let rows = size_of_axis(&outputs, 0);
    check(OP, "the outputs", &outputs, &[F32, BF16, F16], &[rows, HEAD_CHANNELS]);
    let indices = dense(OP, "the indices", indices, &[I32], &[rows]);
    losses(OP, outputs, [labels, targets], Some(indices), SampleLosses { rows, classes: 2, divisor })
}

/// The box head's cross entropy and its smooth L1 loss, each summed and then divided by `divisor`.
///
/// A row of `outputs` has four deltas for each of the `classes`, then their logits, and then any padding. The others
/// are those of [`RoiSamples`](super::RoiSamples), as `[R]` and `[R, 4]`. Saves all three.
#[track_caller]
pub fn roi_losses(outputs: Tensor, labels: &Tensor, targets: &Tensor, classes: usize, divisor: f32) -> [Tensor; 2] {
    const OP: &str = "roi_losses";
    let [rows, width] = [0, 1].map(|axis| size_of_axis(&outputs, axis));
    check(OP, "the outputs", &outputs, &[F32, BF16, F16], &[rows, width.clamp(5 * classes, 1 << 30)]);
    losses(OP, outputs, [labels, targets], None, SampleLosses { rows, classes, divisor })
}

#[track_caller]
fn losses(
    op: &str,
    outputs: Tensor,
    truth: [&Tensor; 2],
    anchors: Option<Tensor>,
    kernel: SampleLosses,
) -> [Tensor; 2] {
    let labels = dense(op, "the labels", truth[0], &[I32], &[kernel.rows]);
    let targets = dense(op, "the targets", truth[1], &[F32], &[kernel.rows, 4]);
    let entry = TapeEntry::new([&outputs]);
    let inputs: Vec<_> = [outputs.detach().contiguous(), labels, targets].into_iter().chain(anchors).collect();
    let sums = Call::new(inputs[0].device(), kernel).inputs(&inputs).output([], F32).output([], F32).run_vec();
    let saved: Vec<_> = inputs.iter().filter_map(|input| entry.save_for(0, input)).collect();
    let sums = entry.record_many(sums, move |gradients, slots| {
        let inputs: Vec<_> = saved.into_iter().map(Saved::take).collect();
        let (outputs, device) = (&inputs[0], inputs[0].device());
        let or_zero = |gradient: Option<Tensor>| gradient.unwrap_or_else(|| Tensor::zeros([], F32, device));
        let call =
            Call::new(device, SampleLossesBackward(kernel)).inputs(&Vec::from_iter(gradients.into_iter().map(or_zero)));
        slots.add(0, call.inputs(&inputs).output(outputs.shape(), outputs.dtype()).run());
    });
    sums.try_into().expect("there are two losses")
}

/// The outputs, the labels, the targets, and for anchors their indices → the two losses.
#[derive(Clone, Copy)]
struct SampleLosses {
    rows: usize,
    classes: usize,
    divisor: f32,
}

/// The columns of a sample that reach the losses. An anchor has one logit, and the background no deltas.
struct Sample {
    row: usize,
    label: usize,
    is_anchor: bool,
    logits: Range<usize>,
    deltas: Range<usize>,
}

impl Sample {
    /// The largest logit, and the sum of the exponentials below it.
    fn normalizer(&self, outputs: &[f32]) -> (f32, f32) {
        let logits = &outputs[self.logits.clone()];
        let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        (most, logits.iter().map(|logit| (logit - most).exp()).sum())
    }
}

impl SampleLosses {
    /// Those that are not padding, with columns counted over all rows.
    fn samples<'a>(self, inputs: &'a [HostInput<'_>]) -> impl Iterator<Item = Sample> + 'a {
        let (width, anchors) = (inputs[0].shape[1], inputs.get(3).map(HostInput::slice::<i32>));
        inputs[1].slice::<i32>().iter().enumerate().filter_map(move |(row, &label)| {
            let (label, start) = (position(label, self.classes)?, row * width);
            let (logit, count, delta) = match anchors.map(|anchors| anchors[row].cast_unsigned() as usize % RATIOS) {
                Some(ratio) => (start + ratio, 1, start + RATIOS + 4 * ratio),
                None => (start + 4 * self.classes, self.classes, start + 4 * label),
            };
            let deltas = delta..delta + if label > 0 { 4 } else { 0 };
            Some(Sample { row, label, is_anchor: anchors.is_some(), logits: logit..logit + count, deltas })
        })
    }

    /// What the kernels of both directions start with.
    fn arguments<'a>(self, inputs: &'a [Array]) -> [CudaArg<'a>; 7] {
        let (outputs, Self { rows, classes, .. }) = (&inputs[0], self);
        assert!(outputs.is_contiguous() && outputs.shape[0] == rows);
        let anchors = inputs.get(3).map_or(NULL, |anchors| pointer(anchors, I32, &[rows]));
        let (labels, targets) = (pointer(&inputs[1], I32, &[rows]), pointer(&inputs[2], F32, &[rows, 4]));
        [outputs.into(), labels, targets, anchors, rows.into(), outputs.shape[1].into(), (classes as i32).into()]
    }
}

impl Kernel for SampleLosses {
    fn name(&self) -> &'static str {
        "a head's losses"
    }

    fn workspace_bytes(&self) -> usize {
        self.rows * size_of::<[f32; 2]>()
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (values, targets, mut sums) = (inputs[0].to_f32(), quads(&inputs[2]), [0.0_f64; 2]);
        for sample in self.samples(inputs) {
            sums[0] += f64::from(if sample.is_anchor {
                let logit = values[sample.logits.start];
                logit.max(0.0) - logit * sample.label as f32 + (-logit.abs()).exp().ln_1p()
            } else {
                let (most, sum) = sample.normalizer(&values);
                sum.ln() - (values[sample.logits.start + sample.label] - most)
            });
            for (delta, target) in values[sample.deltas].iter().zip(targets[sample.row]) {
                let error = (delta - target).abs();
                sums[1] += f64::from(if error < BETA { 0.5 * error * error / BETA } else { error - 0.5 * BETA });
            }
        }
        outputs.iter_mut().zip(sums).for_each(|(output, sum)| output.slice()[0] = sum as f32 / self.divisor);
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let first = [&self.arguments(call.inputs)[..], &[call.workspace.into()]].concat();
        let [of_class, of_box] = [0, 1].map(|output| pointer(&call.outputs[output], F32, &[]));
        let second = [call.workspace.into(), self.rows.into(), self.divisor.into(), of_class, of_box];
        // SAFETY: the arguments match, a row is as wide as its classes need, and the kernel checks each label. The
        // workspace has two floats for each row.
        unsafe {
            call.launch(&SOURCE, "sample_losses", CudaGrid::covering(32 * self.rows), &first)?;
            call.launch(&SOURCE, "add_up_losses", CudaGrid::new([1; 3], 1024), &second)
        }
    }
}

/// The gradients of the two losses, then their inputs → the gradient of the outputs.
struct SampleLossesBackward(SampleLosses);

impl Kernel for SampleLossesBackward {
    fn name(&self) -> &'static str {
        "the gradient of a head's losses"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let [from_class, from_box] = [0, 1].map(|input| inputs[input].slice::<f32>()[0] / self.0.divisor);
        let (values, targets) = (inputs[2].to_f32(), quads(&inputs[4]));
        outputs[0].with_f32(|gradient| {
            gradient.fill(0.0);
            for sample in self.0.samples(&inputs[2..]) {
                let (most, sum) = sample.normalizer(&values);
                for (class, at) in sample.logits.enumerate() {
                    let (predicted, truth) = match sample.is_anchor {
                        true => (1.0 / (1.0 + (-values[at]).exp()), sample.label > 0),
                        false => ((values[at] - most).exp() / sum, class == sample.label),
                    };
                    gradient[at] = (predicted - f32::from(truth)) * from_class;
                }
                for (at, target) in sample.deltas.zip(targets[sample.row]) {
                    gradient[at] = ((values[at] - target) / BETA).clamp(-1.0, 1.0) * from_box;
                }
            }
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let [from_class, from_box] = [0, 1].map(|input| pointer(&call.inputs[input], F32, &[]));
        let own = [self.0.divisor.into(), from_class, from_box, (&call.outputs[0]).into()];
        let arguments = [&self.0.arguments(&call.inputs[2..])[..], &own].concat();
        // SAFETY: as in forward, and the gradient is dense with the outputs' shape.
        unsafe { call.launch(&SOURCE, "sample_losses_backward", CudaGrid::covering(32 * self.0.rows), &arguments) }
    }
}
