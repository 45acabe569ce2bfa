"""Our saved model in torchvision, and our initial values beside its own."""

import math

import torch
from torch import Tensor, nn
from torchvision.models import resnet18, resnet50
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn, maskrcnn_resnet50_fpn_v2
from torchvision.models.detection.backbone_utils import BackboneWithFPN, _resnet_fpn_extractor, mobilenet_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d

from .figures import Arrays, Figure, exact, worst

CLASSES = 91
NARROW_CHANNELS = 32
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


def narrow_v2(**sizes: int) -> MaskRCNN:
    """What `narrow_v2` is in testing/parity/src/scene.rs."""
    channels, norm = NARROW_CHANNELS, nn.BatchNorm2d
    stages = {f"layer{index + 1}": str(index) for index in range(4)}
    return MaskRCNN(
        BackboneWithFPN(resnet18(), stages, [64, 128, 256, 512], channels, norm_layer=norm),
        rpn_head=RPNHead(channels, 3, conv_depth=2),
        box_head=FastRCNNConvFCHead((channels, 7, 7), [channels] * 4, [4 * channels], norm_layer=norm),
        box_predictor=FastRCNNPredictor(4 * channels, CLASSES),
        mask_head=MaskRCNNHeads(channels, [channels] * 4, 1, norm_layer=norm),
        mask_predictor=MaskRCNNPredictor(channels, channels, CLASSES),
        **sizes,
    )


def mask_rcnn_v2(weights: Arrays, size: int, narrow: bool) -> MaskRCNN:
    """Frozen where `mask_rcnn` is, and in the norms of the pyramid and the heads."""
    sizes = {"min_size": size, "max_size": size * 5 // 3}
    model = narrow_v2(**sizes) if narrow else maskrcnn_resnet50_fpn_v2(weights=None, num_classes=CLASSES, **sizes)
    model.load_state_dict(weights, strict=True)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for module in [model.backbone.body.conv1, model.backbone.body.layer1, *norms]:
        module.requires_grad_(False)
    for norm in norms:
        # A step puts the whole model in training.
        norm.register_forward_pre_hook(lambda norm, _inputs: setattr(norm, "training", False))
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


def compare(ours: Arrays, v2: bool) -> list[Figure]:
    build = maskrcnn_resnet50_fpn_v2 if v2 else maskrcnn_resnet50_fpn
    model = build(weights=None, weights_backbone=None, num_classes=CLASSES)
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
