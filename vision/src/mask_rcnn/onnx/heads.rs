//! The RPN, the box head and the mask head. Any of their lists may be empty.

use super::{
    super::{MaskRcnnOptions, box_head, detect, mask_head, rpn},
    boxes::{self, ABSENT, Scored, Selection},
    framing::Framing,
    graph::Attribute::Ints,
    layers::Layers,
    roi_align::roi_align,
    value::Value,
};
use crate::ops::boxes::{MIN_DETECTION_SIDE, MIN_PROPOSAL_SIDE, Weights};

pub struct Heads<'a, 'g> {
    pub layers: &'a Layers,
    pub options: &'a MaskRcnnOptions,
    pub framing: &'a Framing<'g>,
    /// P2 to P6.
    pub pyramid: Vec<Value<'g>>,
}

impl<'g> Heads<'_, 'g> {
    /// `[P, 4]`, the best first.
    pub fn propose(&self) -> Value<'g> {
        let (layers, framing) = (self.layers, self.framing);
        framing.image.graph.begin_stage("rpn");
        let keep = detect::proposals_for(self.options.most_detections);
        let selection = Selection {
            weights: Weights::ANCHORS,
            min_side: MIN_PROPOSAL_SIDE,
            min_score: ABSENT,
            max_iou: rpn::NMS_IOU,
            keep,
        };
        let of_level = |(&level, size): (&Value<'g>, f32)| {
            let hidden = layers.units(level, "rpn.head.conv");
            let predict = |conv| layers.conv(hidden, conv).permute([0, 2, 3, 1]);
            let [logits, best] = predict("rpn.head.cls_logits").reshape([-1]).top(keep);
            let deltas = predict("rpn.head.bbox_pred").reshape([1, -1, 4]).gather(1, best);
            let anchors = boxes::anchors(best, level, size, framing.padded);
            let (Scored { boxes, scores }, _) =
                selection.survivors(anchors, deltas, logits.unsqueeze(0), framing.box_limits);
            (boxes, scores)
        };
        let (boxes, scores): (Vec<_>, Vec<_>) = self.pyramid.iter().zip(rpn::ANCHOR_SIZES).map(of_level).unzip();
        let [_, best] = Value::concat(0, &scores).top(keep);
        Value::concat(0, &boxes).gather(0, best)
    }

    /// The detections, the best first, and their labels.
    pub fn classify(&self, proposals: Value<'g>) -> (Scored<'g>, Value<'g>) {
        const HEAD: &str = "roi_heads.box_head";
        let (layers, options) = (self.layers, self.options);
        proposals.graph.begin_stage("box_head");
        // The first model has two linear layers. v2 has numbered convolutions, then a flattening and one linear layer.
        let convs = layers.numbered(HEAD, "0").len();
        let linears = if convs == 0 { vec!["fc6".into(), "fc7".into()] } else { vec![(convs + 1).to_string()] };
        let features = layers.units(roi_align(&self.pyramid, proposals, box_head::POOLED), HEAD).unary("Flatten");
        let hidden = linears.iter().fold(features, |x, name| layers.linear(x, &format!("{HEAD}.{name}")).relu());

        let classes = options.classes_with_background as i64;
        let probabilities = layers.linear(hidden, "roi_heads.box_predictor.cls_score").unary("Softmax");
        let deltas = layers.linear(hidden, "roi_heads.box_predictor.bbox_pred").reshape([0, classes, 4]);
        let scores = probabilities.slice(1, 1..classes).permute([1, 0]);
        let deltas = deltas.slice(1, 1..classes).permute([1, 0, 2]);
        let (min_score, keep) = (options.min_score, options.most_detections);
        let selection = Selection {
            weights: Weights::ROIS,
            min_side: MIN_DETECTION_SIDE,
            min_score,
            max_iou: detect::NMS_IOU,
            keep,
        };
        let (survivors, groups) = selection.survivors(proposals, deltas, scores, self.framing.box_limits);
        let [_, best] = survivors.scores.top(keep);
        (survivors.pick(best), groups.gather(0, best) + 1)
    }

    /// Probabilities `[N, 28, 28]`. Only the channel of each box's own class is computed.
    pub fn segment(&self, boxes: Value<'g>, labels: Value<'g>) -> Value<'g> {
        const ENLARGE: &str = "roi_heads.mask_predictor.conv5_mask";
        let (layers, side) = (self.layers, mask_head::MASK_SIDE as i64);
        boxes.graph.begin_stage("mask_head");
        let small = layers.units(roi_align(&self.pyramid, boxes, mask_head::POOLED), "roi_heads.mask_head");
        let attributes = [("kernel_shape", Ints(&[2, 2])), ("strides", Ints(&[2, 2]))];
        let large = small.op("ConvTranspose", &layers.constants(small, ENLARGE), &attributes).relu();
        let [filters, biases] = layers.constants(large, "roi_heads.mask_predictor.mask_fcn_logits");
        let filters = filters.reshape([0, 1, -1]).gather(0, labels);
        let logits = filters.binary("MatMul", large.reshape([0, 0, side * side])).reshape([0, side, side]);
        (logits + biases.reshape([0, 1, 1]).gather(0, labels)).unary("Sigmoid")
    }
}
