"""Inference, from the images to the pasted masks."""

import math
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.roi_heads import expand_boxes
from torchvision.ops import box_iou

from .figures import Arrays, Figure, largest_gap

SAME_BOX_IOU = 0.99
# A score, an IoU or a pixel's probability sits on a threshold if it is this near.
NEAR = 1e-4
# How many boxes of the batch should reach NMS.
CANDIDATES = 600


@dataclass
class Detection:
    box: Tensor
    label: int
    score: float
    probabilities: Tensor
    pasted: Tensor

    def twin_among(self, others: list["Detection"]) -> "Detection | None":
        rivals = [other for other in others if other.label == self.label]
        if not rivals:
            return None
        overlap, index = box_iou(self.box[None], torch.stack([rival.box for rival in rivals]))[0].max(0)
        return rivals[index] if overlap >= SAME_BOX_IOU else None

    def pasted_box(self) -> list[int]:
        return list(expand_boxes(self.box[None], 30 / 28)[0].long().tolist())


def detect(model: MaskRCNN, images: list[Tensor], nudge: float = 0.0) -> list[list[Detection]]:
    """torchvision's detections, with both NMS thresholds moved by `nudge`."""
    grids: list[Tensor] = []
    rpn, heads = model.rpn, model.roi_heads
    with (
        torch.no_grad(),
        patch.object(rpn, "nms_thresh", rpn.nms_thresh + nudge),
        patch.object(heads, "nms_thresh", heads.nms_thresh + nudge),
        heads.register_forward_hook(lambda _module, _inputs, out: grids.extend(each["masks"] for each in out[0])),
    ):
        results = model.eval()(images)
    return [
        list(map(Detection, r["boxes"].cpu(), r["labels"].tolist(), r["scores"].tolist(), g[:, 0], r["masks"][:, 0]))
        for r, g in zip(results, grids)
    ]


@torch.no_grad()
def calibrate(model: MaskRCNN, images: list[Tensor]) -> None:
    """Centres and scales the random classifier, so that boxes of many classes pass whatever the backbone and size."""
    classifier = model.roi_heads.box_predictor.cls_score
    seen: list[Tensor] = []
    with (
        patch.object(model.roi_heads, "mask_roi_pool", None),
        classifier.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits)),
    ):
        model.eval()(images)
    mean = seen[0].mean(0)
    gain = 0.1 / seen[0].std(0).mean()
    for _ in range(100):
        if (((seen[0] - mean) * gain).softmax(1)[:, 1:] > model.roi_heads.score_thresh).sum() >= CANDIDATES:
            break
        gain *= 1.05
    classifier.weight.mul_(gain)
    classifier.bias.sub_(mean).mul_(gain)


def unpack(ours: Arrays, index: int, image: Tensor) -> list[Detection]:
    detections = []
    for at in range(int(ours[f"detections.{index}.count"])):
        box, label, score, probabilities, corner, pixels = (
            ours[f"detections.{index}.{at}.{field}"]
            for field in ("box", "label", "score", "probabilities", "corner", "pixels")
        )
        (left, top), (height, width) = corner.tolist(), pixels.shape
        pasted = image.new_zeros(image.shape[1:], dtype=torch.bool)
        pasted[top : top + height, left : left + width] = pixels.to(pasted)
        detections.append(Detection(box, int(label), float(score), probabilities, pasted))
    return detections


class Found:
    def __init__(self, model: MaskRCNN, images: list[Tensor]) -> None:
        self.model, self.images = model, images
        self.theirs = detect(model, images)
        self.nudged: list[list[list[Detection]]] = []

    def sits_on_threshold(self, lone: Detection, image: int) -> bool:
        """Whether its score is at a cut, or torchvision changes its mind about it when NMS is nudged."""
        heads, theirs = self.model.roi_heads, self.theirs[image]
        cut = theirs[-1].score if len(theirs) == heads.detections_per_img else heads.score_thresh
        if abs(lone.score - cut) <= NEAR:
            return True
        self.nudged = self.nudged or [detect(self.model, self.images, nudge) for nudge in (-NEAR, NEAR)]
        return len({lone.twin_among(run[image]) is None for run in (self.theirs, *self.nudged)}) > 1

    def compare(self, results: Arrays) -> list[Figure]:
        pairs: list[tuple[Detection, Detection]] = []
        lone: list[tuple[Detection, int]] = []
        for image, theirs in enumerate(self.theirs):
            ours = unpack(results, image, self.images[image])
            twins = [(their.twin_among(ours), their) for their in theirs]
            pairs += [(our, their) for our, their in twins if our]
            lone += [(their, image) for our, their in twins if not our]
            matched = {id(our) for our, _ in twins}
            lone += [(our, image) for our in ours if id(our) not in matched]
        excused = sum(self.sits_on_threshold(*each) for each in lone)
        note = f"{[len(theirs) for theirs in self.theirs]}, in {len({their.label for _, their in pairs})} classes"
        return [
            Figure("detections matched by class and IoU", len(pairs), 30, note, at_least=True),
            Figure("detections on one side only", len(lone) - excused, 0),
            Figure("detections excused, on a threshold", excused, math.ceil(len(pairs) / 50)),
            *compare_pairs(pairs),
        ]

    def summary(self) -> Arrays:
        """A row for each detection: its box, label and score, and the mean probability of each quarter of its mask."""

        def row(each: Detection) -> list[float]:
            quarters = torch.nn.functional.adaptive_avg_pool2d(each.probabilities[None], 2)
            return [*each.box.tolist(), each.label, each.score, *quarters.flatten().tolist()]

        return {f"detections.{image}": torch.tensor(list(map(row, found))) for image, found in enumerate(self.theirs)}


def compare_pairs(pairs: list[tuple[Detection, Detection]]) -> list[Figure]:
    if not pairs:
        return []
    # Pasting truncates the box, so an edge that sits on a whole number can move the mask by a pixel.
    aligned = [(our, their) for our, their in pairs if our.pasted_box() == their.pasted_box()]
    wrong = excused = inside = 0
    for our, their in aligned:
        differ = their.pasted[our.pasted != (their.pasted > 0.5)]
        near = int(((differ - 0.5).abs() <= NEAR).sum())
        wrong, excused, inside = wrong + len(differ) - near, excused + near, inside + int(our.pasted.sum())
    scores = torch.tensor([[our.score, their.score] for our, their in pairs])
    return [
        Figure("box edges, in pixels", max(largest_gap(our.box, their.box) for our, their in pairs), 1e-2),
        Figure("scores", largest_gap(*scores.T), 1e-4, f"from {scores.min():.3f} to {scores.max():.3f}"),
        Figure("mask probabilities", max(largest_gap(o.probabilities, t.probabilities) for o, t in pairs), 1e-3),
        Figure("pixels in pasted masks", inside, 1000, at_least=True),
        Figure("pasted pixels that differ", wrong, 0, f"{excused} more excused, on the threshold"),
        Figure("pasted masks excused, on a pixel's edge", len(pairs) - len(aligned), math.ceil(len(pairs) / 50)),
    ]
