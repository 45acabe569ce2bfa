"""Our saved model in torchvision, and our initial values beside its own."""

import math

import torch
from torch import Tensor
from torchvision.models import resnet50
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor, mobilenet_backbone
from torchvision.ops import FrozenBatchNorm2d

from .figures import Arrays, Figure, exact, worst

CLASSES = 91
MAX_SAMPLED = 50_000
# Frozen norms do not normalise, so ebbtide starts each block's last one here to keep a random backbone finite.
LAST_NORM_SCALE = 0.2


def mask_rcnn(weights: Arrays, size: int, mobilenet: bool) -> MaskRCNN:
    """As it is built for a pretrained backbone: the norms are frozen, and the layers up to a stride of 4."""
    if mobilenet:
        backbone = mobilenet_backbone(
            backbone_name="mobilenet_v3_large", weights=None, fpn=True, trainable_layers=4, returned_layers=[1, 2, 3, 5]
        )
    else:
        backbone = _resnet_fpn_extractor(resnet50(norm_layer=FrozenBatchNorm2d), trainable_layers=3)
    model = MaskRCNN(backbone, CLASSES, min_size=size, max_size=size * 5 // 3)
    model.load_state_dict(weights, strict=True)
    return model


def spread_gap(ours: Tensor, theirs: Tensor) -> float:
    """How far the standard deviations differ, in standard errors of a normal sample."""
    return float((ours.std() / theirs.std()).log().abs()) * math.sqrt(ours.numel())


def shape_gap(ours: Tensor, theirs: Tensor) -> float:
    """The two-sample Kolmogorov-Smirnov statistic, scaled so that chance passes 2.7 once in a million."""
    step = math.ceil(ours.numel() / MAX_SAMPLED)
    samples = [values.flatten()[::step].sort().values for values in (ours, theirs)]
    first, second = (torch.searchsorted(sample, torch.cat(samples), right=True) for sample in samples)
    return float((first - second).abs().max()) / math.sqrt(2 * len(samples[0]))


def compare(ours: Arrays) -> list[Figure]:
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=CLASSES)
    theirs = {name: value.clone() for name, value in model.state_dict().items() if "num_batches_tracked" not in name}
    model.load_state_dict(ours, strict=True)

    last_norms = [name for name in theirs if name.endswith("bn3.weight")]
    for name in last_norms:
        theirs[name].fill_(LAST_NORM_SCALE)
    drawn = [name for name, value in theirs.items() if value.min() < value.max()]
    constants = exact("initial constants", ((ours[name], theirs[name]) for name in theirs if name not in drawn))
    constants.note += f"; by design {len(last_norms)} bn3 scales are {LAST_NORM_SCALE}, not 1"
    return [
        Figure("tensors loaded with strict=True", len(ours), len(theirs), at_least=True),
        constants,
        worst("initial spread, in standard errors", {n: spread_gap(ours[n], theirs[n]) for n in drawn}, 5.0),
        worst("initial distribution, Kolmogorov-Smirnov", {n: shape_gap(ours[n], theirs[n]) for n in drawn}, 2.7),
    ]
