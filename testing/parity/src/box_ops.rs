//! Anchors, matching, top-k and NMS, on the very inputs that `scripts/parity/box_ops.py` gives to torchvision.

use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, Result};
use ebbtide_parity::Arrays;
use ebbtide_vision::ops::boxes::{self, Draw, MAX_KEPT, Objects, Proposals};

const ANCHOR_SIZES: [f32; 5] = [32.0, 64.0, 128.0, 256.0, 512.0];

pub fn run(given: &Arrays, device: &Device, results: &mut Arrays) -> Result<()> {
    let floats = |name: &str| given.tensor::<f32>(&format!("ops.{name}"), device);
    let integers = |name: &str| given.tensor::<i32>(&format!("ops.{name}"), device);
    let heads = |case: &str| [0, 1, 2, 3, 4].map(|level| floats(&format!("{case}.head.{level}")));
    let mut keep = |name: &str, tensor: &Tensor| results.insert_tensor(format!("ops.{name}"), tensor);

    let grids = heads("suppress").map(|head| [head.shape()[2], head.shape()[3]]);
    let anchors = boxes::anchors(&grids, &ANCHOR_SIZES, grids[0].map(|side| 4 * side), device);
    keep("anchors", &anchors)?;

    let objects = Objects {
        boxes: floats("objects.boxes"),
        labels: integers("objects.labels"),
        counts: integers("objects.counts"),
    };
    let [labels, targets] = match_every_anchor(&anchors, &objects);
    keep("anchor_labels", &labels)?;
    keep("anchor_targets", &targets)?;

    let proposals = Proposals { boxes: floats("proposals.boxes"), counts: integers("proposals.counts") };
    let rois = boxes::sample_rois(&proposals, &objects, proposals.boxes.shape()[1], 0, Draw::new(0), true);
    keep("roi_boxes", &rois.boxes)?;
    keep("roi_labels", &rois.labels)?;
    keep("roi_objects", &rois.objects)?;
    keep("roi_targets", &rois.targets)?;

    let (sizes, probabilities) = (floats("sizes"), floats("probabilities"));
    for (case, rpn_iou, class_iou) in [("suppress", 0.7, 0.5), ("decode", 1.0, 1.0)] {
        let proposed = boxes::propose(&heads(case), &anchors, &sizes, 2000, rpn_iou);
        keep(&format!("{case}.proposed.boxes"), &proposed.boxes)?;
        keep(&format!("{case}.proposed.counts"), &proposed.counts)?;
        let deltas = floats(&format!("{case}.deltas"));
        let found = boxes::detect(&proposals, &probabilities, &deltas, &sizes, 0.05, class_iou, MAX_KEPT);
        keep(&format!("{case}.found.boxes"), &found.boxes)?;
        keep(&format!("{case}.found.scores"), &found.scores)?;
        keep(&format!("{case}.found.labels"), &found.labels)?;
        keep(&format!("{case}.found.counts"), &found.counts)?;
    }
    Ok(())
}

/// Labels `[N, A]` and targets `[N, A, 4]`. The op gives them for sampled anchors alone, so all take turns.
fn match_every_anchor(anchors: &Tensor, objects: &Objects) -> [Tensor; 2] {
    let ([images], indices) = (objects.counts.dims(), Vec::from_iter(0..anchors.shape()[0] as i32));
    let turn = |indices: &[i32]| {
        let given = Tensor::from_slice(&indices.repeat(images), [images, indices.len()], anchors.device());
        let samples = boxes::sample_anchors(anchors, objects, indices.len(), 0, Draw::new(0), Some(&given));
        (samples.labels, samples.targets)
    };
    let (labels, targets): (Vec<_>, Vec<_>) = indices.chunks(MAX_KEPT).map(turn).unzip();
    [Tensor::cat(labels, 1), Tensor::cat(targets, 1)]
}
