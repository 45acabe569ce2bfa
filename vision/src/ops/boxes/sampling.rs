//! The anchors and RoIs that a training step learns from, with their labels and targets.

use ebbtide_autograd::Tensor;
use ebbtide_device::DType::{F32, I32};

use super::{
    MAX_KEPT, Objects, Proposals,
    coder::{EncodeSamples, Weights},
    launch::{check_limit, dense, run, size_of_axis},
    lists::AppendObjects,
    overlap::Match,
    select::{Draw, LONGEST_LIST, Sample},
};

/// The anchors that reach the RPN's loss.
#[derive(Clone, Debug)]
pub struct AnchorSamples {
    /// `[N, samples]`, padded with -1.
    pub indices: Tensor,
    /// `[N, samples]`: 1 on an object, 0 on the background, and -1 for padding.
    pub labels: Tensor,
    /// `[N, samples, 4]`: the deltas to a positive's object, with weights of 1, and zeros for the rest.
    pub targets: Tensor,
}

/// The RoIs that reach the heads' losses. Each image has its positives first and its padding last.
#[derive(Clone, Debug)]
pub struct RoiSamples {
    /// `[N, samples, 4]`, padded with zeros.
    pub boxes: Tensor,
    /// `[N, samples]`: a positive's class, 0 on the background, and -1 for padding.
    pub labels: Tensor,
    /// `[N, samples]`: a positive's object within its image, and -1 for the rest.
    pub objects: Tensor,
    /// `[N, samples, 4]`: the deltas to a positive's object, with weights of 10, 10, 5 and 5, and zeros for the rest.
    pub targets: Tensor,
    /// `[N, 2]`: the positives, and all samples.
    pub counts: Tensor,
}

/// Draws `samples` of the anchors `[A, 4]` for each image: at most `max_positive` positives, and then negatives.
///
/// An anchor is positive from IoU 0.7 or if it ties an object's best IoU, and otherwise negative under 0.3. The same
/// seed draws the same on every device. `given`, `[N, samples]`, names the anchors to use instead; one that is neither
/// positive nor negative gets the label -1. `samples` is at most [`MAX_KEPT`].
#[track_caller]
pub fn sample_anchors(
    anchors: &Tensor,
    objects: &Objects,
    samples: usize,
    max_positive: usize,
    draw: Draw,
    given: Option<&Tensor>,
) -> AnchorSamples {
    const OP: &str = "sample_anchors";
    let (device, objects, length) = (anchors.device(), objects.dense(OP), size_of_axis(anchors, 0));
    let anchors = dense(OP, "the anchors", anchors, &[F32], &[length, 4]);
    check_limit(OP, "the number of anchors", length, LONGEST_LIST);
    check_limit(OP, "samples", samples, MAX_KEPT);

    let [images, slots] = objects.labels.dims();
    let matcher = Match { positive_from: 0.7, negative_under: 0.3, rescue: true, object_slots: images * slots };
    let [matches] = run(device, matcher, &[&objects.boxes, &objects.counts, &anchors], [(I32, &[images, length])]);
    let [indices] = match given {
        Some(given) => [dense(OP, "the given anchors", given, &[I32], &[images, samples])],
        None => run(device, Sample { max_positive, draw: Some(draw) }, &[&matches], [(I32, &[images, samples])]),
    };
    let RoiSamples { labels, targets, .. } = encode(Weights::ANCHORS, &[&indices, &matches, &anchors, &objects.boxes]);
    AnchorSamples { indices, labels, targets }
}

/// Draws `samples` RoIs for each image, from its proposals and its objects' own boxes: at most `max_positive`
/// positives, and then negatives. A RoI is positive from IoU 0.5. The same seed draws the same on every device.
///
/// With `take_all`, no box is added, nothing is drawn and `max_positive` does not apply: the positives and then the
/// negatives keep their order, as far as they fit. `samples` is at most [`MAX_KEPT`].
#[track_caller]
pub fn sample_rois(
    proposals: &Proposals,
    objects: &Objects,
    samples: usize,
    max_positive: usize,
    draw: Draw,
    take_all: bool,
) -> RoiSamples {
    const OP: &str = "sample_rois";
    let (device, objects) = (proposals.boxes.device(), objects.dense(OP));
    let [images, slots] = objects.labels.dims();
    let Proposals { boxes, counts } = proposals.dense(OP, images);
    let length = size_of_axis(&boxes, 1) + if take_all { 0 } else { slots };
    check_limit(OP, "the number of boxes", length, LONGEST_LIST);
    check_limit(OP, "samples", samples, MAX_KEPT);

    let ([boxes, counts], sampler) = if take_all {
        ([boxes, counts], Sample { max_positive: samples, draw: None })
    } else {
        let inputs = [&boxes, &counts, &objects.boxes, &objects.counts];
        let both = run(device, AppendObjects, &inputs, [(F32, &[images, length, 4]), (I32, &[images])]);
        (both, Sample { max_positive, draw: Some(draw) })
    };
    let matcher = Match { positive_from: 0.5, negative_under: 0.5, rescue: false, object_slots: images * slots };
    let inputs = [&objects.boxes, &objects.counts, &boxes, &counts];
    let [matches] = run(device, matcher, &inputs, [(I32, &[images, length])]);
    let [indices] = run(device, sampler, &[&matches], [(I32, &[images, samples])]);
    encode(Weights::ROIS, &[&indices, &matches, &boxes, &objects.boxes, &objects.labels])
}

/// Runs [`EncodeSamples`] on its inputs.
#[track_caller]
fn encode(weights: Weights, inputs: &[&Tensor]) -> RoiSamples {
    let [images, samples] = inputs[0].dims();
    let (floats, integers) = ((F32, &[images, samples, 4][..]), (I32, &[images, samples][..]));
    let outputs = [floats, integers, integers, floats, (I32, &[images, 2])];
    let [boxes, labels, objects, targets, counts] = run(inputs[0].device(), EncodeSamples(weights), inputs, outputs);
    RoiSamples { boxes, labels, objects, targets, counts }
}
