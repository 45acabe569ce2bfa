"""One training step: the losses and the gradients."""

from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN

from .figures import Arrays, Figure, distance, worst

OUR_LOSS_NAMES = {
    "loss_objectness": "objectness",
    "loss_rpn_box_reg": "rpn_box",
    "loss_classifier": "class",
    "loss_box_reg": "roi_box",
    "loss_mask": "mask",
}


def unpack_batch(arrays: Arrays, device: str) -> tuple[list[Tensor], list[Arrays]]:
    images, targets = [], []
    for index in range(sum(name.endswith(".pixels") for name in arrays)):
        pixels, boxes, labels, masks = (
            arrays[f"{index}.{field}"].to(device) for field in ("pixels", "boxes", "labels", "masks")
        )
        images.append(pixels if pixels.is_floating_point() else pixels / 255)
        targets.append({"boxes": boxes, "labels": labels.long(), "masks": masks})
    return images, targets


def more_proposals(objects: Tensor) -> Tensor:
    """What a random RPN seldom proposes: boxes near the objects, and boxes large enough for every level."""
    near = objects.cpu().repeat(3, 1)
    near += (near[:, 2:] - near[:, :2]).repeat(1, 2) * (torch.rand(near.shape) - 0.5) * 0.3
    corners = torch.rand(64, 2) * 32
    large = torch.cat([corners, corners + 100 + 600 * torch.rand(64, 2)], 1)
    return torch.cat([near, large]).to(objects)


class Step:
    """torchvision's forward and backward pass, and the samples that it drew, always from the same seed."""

    def __init__(self, model: MaskRCNN, images: list[Tensor], targets: list[Arrays], backward: bool = True) -> None:
        torch.manual_seed(1)
        self.samples: Arrays = {}
        self.draw_anchors = model.rpn.fg_bg_sampler
        self.draw_rois = model.roi_heads.select_training_samples
        with (
            patch.object(model.rpn, "fg_bg_sampler", self.record_anchors),
            patch.object(model.roi_heads, "select_training_samples", self.record_rois),
        ):
            losses = model.train()(images, targets)
        if backward:
            torch.stack(list(losses.values())).sum().backward()
        self.losses = {f"loss.{OUR_LOSS_NAMES[name]}": loss.detach() for name, loss in losses.items()}
        self.gradients = {f"gradient.{name}": p.grad for name, p in model.named_parameters() if p.requires_grad}
        self.rois_by_level = model.roi_heads.box_roi_pool.map_levels(self.rois).bincount(minlength=4).tolist()

    def record_anchors(self, labels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        positives, negatives = self.draw_anchors(labels)
        for image, (positive, negative) in enumerate(zip(positives, negatives)):
            # P6 has so few anchors that chance may skip it, so its last one takes a negative's place.
            if labels[image][-1] == 0 and not negative[-1]:
                negative[negative.nonzero()[0]], negative[-1] = 0, 1
            self.samples[f"samples.{image}.anchors"] = (positive | negative).nonzero().flatten()
        self.positive_anchors = int(torch.cat(positives).sum())
        return positives, negatives

    def record_rois(self, proposals: list[Tensor], targets: list[Arrays]) -> Any:
        proposals = [torch.cat([boxes, more_proposals(target["boxes"])]) for boxes, target in zip(proposals, targets)]
        drawn = self.draw_rois(proposals, targets)
        self.rois, _, labels, _ = drawn
        self.samples |= {f"samples.{image}.rois": boxes for image, boxes in enumerate(self.rois)}
        self.positive_rois = int(torch.cat(labels).count_nonzero())
        return drawn

    def compare(self, ours: Arrays, each_gradient_within: float) -> list[Figure]:
        our_names = {name for name in ours if name.startswith("gradient.")}
        odd = sorted(our_names ^ self.gradients.keys())
        names = [name for name in self.gradients if name in our_names]
        whole = (torch.cat([side[name].flatten() for name in names]) for side in (ours, self.gradients))
        each = {name.removeprefix("gradient."): distance(ours[name], self.gradients[name]) for name in names}
        return [
            Figure("positive anchors", self.positive_anchors, 5, at_least=True),
            Figure("positive RoIs", self.positive_rois, 10, at_least=True),
            Figure("RoIs of the rarest level", min(self.rois_by_level), 1, str(self.rois_by_level), at_least=True),
            *(Figure(name, distance(ours[name], loss), 1e-5, f"{loss:.6f}") for name, loss in self.losses.items()),
            Figure("parameters that only one side trains", len(odd), 0, " ".join(odd[:3])),
            Figure("gradients that are all zero", sum(not value.any() for value in self.gradients.values()), 0),
            Figure("the whole gradient", distance(*whole), 1e-3),
            worst("each parameter's gradient", each, each_gradient_within),
        ]
