"""Compares what an ONNX file has found in a photo with the entries of `predict`'s results."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from detect_onnx import Found, paste
from pycocotools import mask as rle

BOX_GAP, SCORE_GAP, MASK_IOU = 0.1, 1e-4, 0.99
# A score or a pixel's probability sits on a threshold if it is this near.
NEAR = 1e-4
Entry = dict[str, Any]


def corners(entry: Entry) -> np.ndarray:
    x, y, width, height = entry["bbox"]
    return np.array([x, y, x + width, y + height], np.float32)


def iou(a: np.ndarray, b: np.ndarray) -> float:
    return 1.0 if (a == b).all() else float((a & b).sum() / (a | b).sum())


def sits_on_threshold(found: Found, box: np.ndarray, mask: np.ndarray) -> bool:
    """Pasting truncates the box and cuts at 0.5. This pastes at the other side's box, and cuts just above and below."""
    nudged = (replace(found, box=box, probabilities=found.probabilities + nudge) for nudge in (-NEAR, NEAR))
    inner, outer = (paste(each, *mask.shape) for each in nudged)
    return bool((inner <= mask).all() and (mask <= outer).all())


@dataclass
class Agreement:
    """Each list has a value for each pair of objects. What is excused sits on a threshold."""

    box_gaps: list[float] = field(default_factory=list)
    score_gaps: list[float] = field(default_factory=list)
    ious: list[float] = field(default_factory=list)
    unpaired: int = 0
    excused: int = 0

    @property
    def holds(self) -> bool:
        are_near = all(gap <= BOX_GAP for gap in self.box_gaps) and all(gap <= SCORE_GAP for gap in self.score_gaps)
        are_few = self.excused <= -(-len(self.box_gaps) // 50)
        return are_near and are_few and not self.unpaired and all(each >= MASK_IOU for each in self.ious)

    def __str__(self) -> str:
        counts = f"{len(self.box_gaps):3} pairs, {self.unpaired} unpaired, {self.excused} excused"
        if not self.ious:
            return counts
        return (
            f"{counts}; boxes {max(self.box_gaps):.0e} px, scores {max(self.score_gaps):.0e}, IoU {min(self.ious):.4f}"
        )


def compare(found: list[Found], entries: list[Entry], cut: float, pasted: np.ndarray | None = None) -> Agreement:
    """Pairs each entry with the nearest object of its class. `cut` is the score from which objects were kept.

    `pasted` has the masks of `found`, if the file has pasted them.
    """
    agreement, left, lone = Agreement(), dict(enumerate(found)), []
    for entry in entries:
        box = corners(entry)
        gaps = {
            at: float(np.abs(each.box - box).max()) for at, each in left.items() if each.label == entry["category_id"]
        }
        if min(gaps.values(), default=np.inf) > 10 * BOX_GAP:
            lone.append(entry["score"])
            continue
        at = min(gaps, key=gaps.__getitem__)
        twin, theirs = left.pop(at), rle.decode(entry["segmentation"]) > 0
        agreement.box_gaps.append(gaps[at])
        agreement.score_gaps.append(abs(twin.score - entry["score"]))
        ours = paste(twin, *theirs.shape)
        overlap = min(iou(ours, theirs), 1 if pasted is None else iou(pasted[at], theirs))
        if iou(ours, theirs) < MASK_IOU and sits_on_threshold(twin, box, theirs):
            agreement.excused += 1
        else:
            agreement.ious.append(overlap)
    on_cut = [abs(score - cut) <= NEAR / 10 for score in lone + [each.score for each in left.values()]]
    agreement.excused += sum(on_cut)
    agreement.unpaired = on_cut.count(False)
    return agreement
