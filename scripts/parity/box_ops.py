"""Anchors, matching, top-k and NMS, given identical inputs.

The inputs of the case `suppress` have no ties and decode without rounding, so its results must be equal bit for bit.
Those of `decode` go through `exp`, which rounds differently from place to place, so there NMS is off.
"""

from collections.abc import Iterator
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.rpn import concat_box_prediction_layers

from .figures import Arrays, Figure, distance, exact, largest_gap
from .weights import CLASSES

PROPOSALS = 600
MAX_FOUND = 4096


def padded(name: str, lists: list[Tensor]) -> Arrays:
    counts = torch.tensor([len(each) for each in lists])
    return {f"ops.{name}.boxes": pad_sequence(lists, batch_first=True), f"ops.{name}.counts": counts}


def crowded_proposals(count: int, objects: Tensor, size: tuple[int, int]) -> Tensor:
    """Boxes in whole pixels around the objects and a few other places, so that many overlap by about a half."""
    corners = torch.rand(6, 2) * torch.tensor(size[::-1]) * 0.7
    places = torch.cat([objects.cpu(), torch.cat([corners, corners + min(size) * 0.3], 1)])
    boxes = places[torch.randint(len(places), (count,))]
    boxes += (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) * (torch.rand(count, 4) - 0.5) * 0.6
    return torch.cat([boxes[:, :2].floor(), boxes[:, 2:].ceil()], 1).to(objects)


def random_heads(images: int, grids: list[torch.Size], case: str) -> list[Tensor]:
    """For each level `[N, 16, H, W]`: three logits, twelve deltas and an unused channel."""
    counts = [3 * grid.numel() for grid in grids]
    logits = torch.stack([torch.randperm(sum(counts)) for _ in range(images)]) * (4 / sum(counts)) - 2
    heads = []
    for grid, own_logits in zip(grids, logits.split(counts, 1)):
        deltas = torch.randn(images, 3, 4, *grid) * torch.tensor([0.3, 0.3, 2, 2])[:, None, None]
        if case == "suppress":
            deltas = (deltas * 16).round() / 16
            deltas[:, :, 2:] = 0
        else:
            # Only from far outside the image does a box at the cap of its size escape being clipped.
            deltas[:, :, :2] += 31.25 * (deltas[:, :, 2:] > 4.2)
        unused = torch.zeros(images, 1, *grid)
        heads.append(torch.cat([own_logits.reshape(images, 3, *grid), deltas.flatten(1, 2), unused], 1))
    return heads


class Reference:
    @torch.no_grad()
    def __init__(self, model: MaskRCNN, images: list[Tensor], targets: list[Arrays]) -> None:
        self.rpn, self.heads = model.train().rpn, model.roi_heads
        batch, targets = model.transform(images, targets)
        maps = list(model.backbone(batch.tensors[:1]).values())
        self.sizes, self.anchors = batch.image_sizes, self.rpn.anchor_generator(batch, maps)
        objects, labels = [target["boxes"] for target in targets], [target["labels"] for target in targets]
        self.proposals = [
            crowded_proposals(PROPOSALS - 7 * image, objects[image], size) for image, size in enumerate(self.sizes)
        ]
        self.inputs = padded("objects", objects) | padded("proposals", self.proposals)
        self.inputs["ops.objects.labels"] = pad_sequence(labels, batch_first=True)
        self.inputs["ops.sizes"] = torch.tensor(self.sizes).float()
        # What torchvision gives, as a list for each image.
        self.lists: dict[str, list[Tensor]] = {}

        self.anchor_labels, matched = self.rpn.assign_targets_to_anchors(self.anchors, targets)
        self.anchor_targets = self.rpn.box_coder.encode(matched, self.anchors)
        self.match_rois(objects, labels)
        logits = self.untied_logits().to(batch.tensors)
        self.inputs["ops.probabilities"] = self.by_image(logits.softmax(-1))
        for case in ("suppress", "decode"):
            with (
                patch.object(self.rpn, "nms_thresh", self.rpn.nms_thresh if case == "suppress" else 1.0),
                patch.object(self.heads, "nms_thresh", self.heads.nms_thresh if case == "suppress" else 1.0),
                patch.object(self.heads, "detections_per_img", MAX_FOUND),
            ):
                self.propose(case, [level.shape[2:] for level in maps])
                self.detect(case, logits)

    def by_image(self, rows: Tensor) -> Tensor:
        return pad_sequence(list(rows.split([len(boxes) for boxes in self.proposals])), batch_first=True)

    def untied_logits(self) -> Tensor:
        """Each proposal has two of eight classes. No two of these probabilities are alike, and some are under 0.05."""
        rows = sum(len(boxes) for boxes in self.proposals)
        chosen = 0.01 + 0.4 * torch.randperm(2 * rows).reshape(rows, 2) / (2 * rows)
        classes = torch.tensor([1, 2, 3, 30, 31, 64, CLASSES - 2, CLASSES - 1])[torch.rand(rows, 8).argsort()[:, :2]]
        probabilities = torch.zeros(rows, CLASSES).scatter(1, classes, chosen)
        probabilities[:, 0] = 1 - chosen.sum(1)
        return probabilities.log()

    def match_rois(self, objects: list[Tensor], labels: list[Tensor]) -> None:
        matches, classes = self.heads.assign_targets_to_proposals(self.proposals, objects, labels)
        for boxes, own_objects, match, label in zip(self.proposals, objects, matches, classes):
            positive = label > 0
            order = torch.cat([positive.nonzero(), (~positive).nonzero()]).flatten()
            for name, values in {
                "roi_boxes": boxes[order],
                "roi_labels": label[order],
                "roi_objects": match.where(positive, -1)[order],
                "roi_targets": self.heads.box_coder.encode_single(own_objects[match[positive]], boxes[positive]),
            }.items():
                self.lists.setdefault(name, []).append(values)

    def propose(self, case: str, grids: list[torch.Size]) -> None:
        heads = [head.to(self.anchors[0]) for head in random_heads(len(self.sizes), grids, case)]
        self.inputs |= {f"ops.{case}.head.{level}": head for level, head in enumerate(heads)}
        logits, deltas = concat_box_prediction_layers(
            [head[:, :3].contiguous() for head in heads], [head[:, 3:15].contiguous() for head in heads]
        )
        boxes = self.rpn.box_coder.decode(deltas, self.anchors).view(len(self.sizes), -1, 4)
        counts = [3 * grid.numel() for grid in grids]
        self.lists[f"{case}.proposed.boxes"], _ = self.rpn.filter_proposals(boxes, logits, self.sizes, counts)

    def detect(self, case: str, logits: Tensor) -> None:
        deltas = torch.randn(len(logits), 4 * CLASSES).to(logits) * (3 if case == "decode" else 0)
        self.inputs[f"ops.{case}.deltas"] = self.by_image(deltas)
        found = self.heads.postprocess_detections(logits, deltas, self.proposals, self.sizes)
        self.lists |= {f"{case}.found.{field}": each for field, each in zip(("boxes", "scores", "labels"), found)}

    def compare(self, ours: Arrays) -> list[Figure]:
        def pairs(*names: str) -> Iterator[tuple[Tensor, Tensor]]:
            """Our lists are padded. Those without counts of their own are cut to torchvision's length."""
            for name in names:
                counts = ours.get(f"ops.{name.rpartition('.')[0]}.counts", [len(each) for each in self.lists[name]])
                yield from zip((row[:count] for row, count in zip(ours[f"ops.{name}"], counts)), self.lists[name])

        def decoded(name: str) -> Figure:
            gap = max(largest_gap(*pair) for pair in pairs(f"decode.{name}.boxes"))
            return Figure(f"decoding of {name} boxes, in pixels", gap, 1e-2)

        labels = torch.stack(self.anchor_labels).cpu()
        anchor_targets = ours["ops.anchor_targets"][labels > 0], torch.stack(self.anchor_targets).cpu()[labels > 0]
        found = (f"suppress.found.{field}" for field in ("boxes", "scores", "labels"))
        return [
            exact("anchors", [(ours["ops.anchors"], self.anchors[0])]),
            exact("anchor matching", [(ours["ops.anchor_labels"], labels)]),
            Figure("anchor targets", distance(*anchor_targets), 1e-5),
            exact("RoI matching", pairs("roi_boxes", "roi_labels", "roi_objects")),
            Figure("RoI targets", max(distance(*pair) for pair in pairs("roi_targets")), 1e-5),
            exact("top-k and NMS by level", pairs("suppress.proposed.boxes")),
            exact("top-k and NMS by class", pairs(*found)),
            decoded("proposed"),
            decoded("found"),
        ]
