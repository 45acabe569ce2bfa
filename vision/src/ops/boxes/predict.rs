//! From a head's raw predictions to a short list of boxes.

use ebbtide_autograd::Tensor;
use ebbtide_device::DType::{BF16, F16, F32, I32};

use super::{
    MAX_KEPT, Proposals,
    coder::{DecodeAnchors, DecodeClasses},
    launch::{HEAD_CHANNELS, RATIOS, check, check_limit, dense, run, size_of_axis},
    lists::{GatherBest, ScoresByClass},
    overlap::Suppress,
    select::{LONGEST_LIST, TopAnchors, TopScores},
};

/// What was found in each image, best first.
#[derive(Clone, Debug)]
pub struct Detections {
    /// `[N, keep, 4]`, padded with zeros.
    pub boxes: Tensor,
    /// `[N, keep]`, padded with zeros.
    pub scores: Tensor,
    /// `[N, keep]`: classes from 1, padded with -1.
    pub labels: Tensor,
    /// `[N]`
    pub counts: Tensor,
}

/// The RPN's proposals, `[N, keep, 4]` and best first.
///
/// `heads` has a map `[N, 16, H, W]` for each level: the objectness of the three ratios, four deltas for each ratio,
/// and an unused channel. `image_sizes` is `f32` `[N, 2]`. The best `keep` anchors of each level are decoded and
/// clipped; those with a side under 0.001 or a NaN are dropped; the rest are suppressed within their level.
/// Ties go to the earlier anchor. `keep` is at most [`MAX_KEPT`].
#[track_caller]
pub fn propose(heads: &[Tensor], anchors: &Tensor, image_sizes: &Tensor, keep: usize, nms_iou: f32) -> Proposals {
    const OP: &str = "propose";
    let (device, images, levels) = (anchors.device(), size_of_axis(image_sizes, 0), heads.len());
    let image_sizes = dense(OP, "the image sizes", image_sizes, &[F32], &[images, 2]);
    let (mut maps, mut anchor_count) = (Vec::new(), 0);
    for head in heads {
        let [height, width] = [2, 3].map(|axis| size_of_axis(head, axis));
        check(OP, "a head", head, &[F32, BF16, F16], &[images, HEAD_CHANNELS, height, width]);
        maps.push(head.clone().detach().channels_last());
        anchor_count += height * width * RATIOS;
    }
    let anchors = dense(OP, "the anchors", anchors, &[F32], &[anchor_count, 4]);
    check_limit(OP, "the number of anchors", anchor_count, LONGEST_LIST);
    check_limit(OP, "keep", keep, MAX_KEPT);

    let (maps, shape) = (Vec::from_iter(&maps), [images, levels, keep]);
    let [order] = run(device, TopAnchors, &maps, [(I32, &shape)]);
    let inputs = [&[&order, &anchors, &image_sizes], &maps[..]].concat();
    let [boxes, scores] = run(device, DecodeAnchors, &inputs, [(F32, &[images, levels, keep, 4]), (F32, &shape)]);
    let Detections { boxes, counts, .. } = best_survivors(&boxes, &scores, nms_iou, keep);
    Proposals { boxes, counts }
}

/// The detections among proposals `[N, P, 4]`.
///
/// `probabilities` is `f32` `[N, P, K]`, with the background first, `deltas` is `[N, P, K * 4]`, and `image_sizes` is
/// `f32` `[N, 2]`. Boxes that score above `min_score` are decoded and clipped; those with a side under 0.01 or a NaN
/// are dropped; the rest are suppressed within their class. Ties go to the lower class, then to the earlier proposal.
/// `P` and `keep` are at most [`MAX_KEPT`].
#[track_caller]
pub fn detect(
    proposals: &Proposals,
    probabilities: &Tensor,
    deltas: &Tensor,
    image_sizes: &Tensor,
    min_score: f32,
    nms_iou: f32,
    keep: usize,
) -> Detections {
    const OP: &str = "detect";
    let [images, length] = [0, 1].map(|axis| size_of_axis(&proposals.boxes, axis));
    let (device, classes) = (probabilities.device(), size_of_axis(probabilities, 2).max(1));
    let proposals = proposals.dense(OP, images);
    let probabilities = dense(OP, "the probabilities", probabilities, &[F32], &[images, length, classes]);
    let deltas = dense(OP, "the deltas", deltas, &[F32, BF16, F16], &[images, length, classes * 4]);
    let image_sizes = dense(OP, "the image sizes", image_sizes, &[F32], &[images, 2]);
    check_limit(OP, "the number of proposals", length, MAX_KEPT);
    check_limit(OP, "proposals times classes", length * classes, LONGEST_LIST);
    check_limit(OP, "keep", keep, MAX_KEPT);

    let shape = [images, classes - 1, length];
    let [order] = {
        let [scores] = run(device, ScoresByClass { min_score }, &[&probabilities, &proposals.counts], [(F32, &shape)]);
        run(device, TopScores, &[&scores], [(I32, &shape)])
    };
    let inputs = [&order, &proposals.boxes, &image_sizes, &probabilities, &deltas];
    let outputs = [(F32, &[images, classes - 1, length, 4][..]), (F32, &shape)];
    let [boxes, scores] = run(device, DecodeClasses, &inputs, outputs);
    best_survivors(&boxes, &scores, nms_iou, keep)
}

/// Suppresses within each group of `scores` `[N, groups, L]`, which are best first, and keeps the best of each image.
#[track_caller]
fn best_survivors(boxes: &Tensor, scores: &Tensor, max_iou: f32, keep: usize) -> Detections {
    let (device, shape @ [images, _, _]) = (boxes.device(), scores.dims());
    let [scores] = run(device, Suppress { max_iou }, &[boxes, scores], [(F32, &shape)]);
    let [order] = run(device, TopScores, &[&scores], [(I32, &[images, keep])]);
    let outputs = [(F32, &[images, keep, 4][..]), (F32, &[images, keep]), (I32, &[images, keep]), (I32, &[images])];
    let [boxes, scores, labels, counts] = run(device, GatherBest, &[boxes, &scores, &order], outputs);
    Detections { boxes, scores, labels, counts }
}
