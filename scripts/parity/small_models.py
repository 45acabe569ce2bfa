"""Small Mask R-CNN files of every kind, made without PyTorch."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from . import shapes

Arrays = dict[str, np.ndarray]
SIDE = 96
NORM = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}


def make(ebbtide: Callable[..., None], folder: Path, steps: int) -> dict[str, str]:
    """Each model's file, by a name. Only the first two train for `steps`."""
    shapes.write_set(folder / "shapes/train", 64, SIDE)
    shapes.write_set(folder / "shapes/valid", 1, SIDE)

    def train(backbone: str, channels: int, steps: int) -> Path:
        flags = f"--backbone {backbone} --backbone-weights none --channels {channels} --size {SIDE} --batch 2"
        flags += f" --steps {steps} --save-every {steps} --eval-every {steps} --device cpu"
        ebbtide("train", folder / "shapes", "--out", folder / backbone, *flags.split())
        return folder / backbone / "model.safetensors"

    def edit(path: Path, name: str, change: Callable[[Arrays], Arrays], **notes: str) -> Path:
        edited = folder / f"{name}.safetensors"
        notes = safe_open(path, "np").metadata() | notes
        del notes["ebbtide_checksums"]
        save_file(change(load_file(path)), edited, notes)
        return edited

    trained, deep, mobile = train("resnet18", 16, steps), train("resnet50", 8, 1), train("mobilenet-v3", 24, 1)
    tiling = json.dumps({"scale": 0.3, "side": 160, "overlap": 16})
    paths = {
        f"resnet18 at step {steps}": trained,
        "the same in tiles": edit(trained, "tiled", dict, model_version="2", tiling=tiling),
        "random resnet50": edit(deep, "deep", stir),
        "random resnet50 v2": edit(deep, "v2", lambda v1: stir(as_v2(v1)), model_version="2", variant="v2"),
        "random mobilenet-v3": edit(mobile, "mobile", lambda new: enlarge(stir(new)), min_size="576", max_size="960"),
    }
    return {name: str(path) for name, path in paths.items()}


def stir(arrays: Arrays) -> Arrays:
    """New norms do nothing and new heads hardly move a box, so mistakes in either would not show."""
    random = np.random.default_rng(0)
    for name, spread in (("rpn.head.bbox_pred.bias", 0.3), ("roi_heads.box_predictor.bbox_pred.bias", 2)):
        arrays[name] += random.uniform(-spread, spread, arrays[name].shape).astype(np.float32)
    for norm in sorted(name.removesuffix("running_var") for name in arrays if name.endswith("running_var")):
        for field in NORM:
            arrays[norm + field] += random.uniform(-0.1, 0.1, arrays[norm + field].shape).astype(np.float32)
    return arrays


def enlarge(arrays: Arrays) -> Arrays:
    """In a large image, its boxes then come from every level of the pyramid, and are pooled from every one."""
    arrays["rpn.head.bbox_pred.bias"].reshape(-1, 4)[:, 2:] += [[1], [1.5], [2]]
    arrays["roi_heads.box_predictor.bbox_pred.bias"].reshape(-1, 4)[1:, 2:] += [[-4], [0], [4]]
    return arrays


def as_v2(v1: Arrays) -> Arrays:
    """Its further convolutions are others of their shape, mirrored."""
    v2 = {name.replace("box_head.fc6", "box_head.5"): array for name, array in v1.items() if ".fc7." not in name}
    for field in ("weight", "bias"):
        v2[f"rpn.head.conv.1.0.{field}"] = v1[f"rpn.head.conv.0.0.{field}"][::-1].copy()
    for index in range(4):
        v2[f"roi_heads.box_head.{index}.0.weight"] = v1[f"roi_heads.mask_head.{index}.0.weight"][::-1].copy()
        for units in (
            "backbone.fpn.inner_blocks",
            "backbone.fpn.layer_blocks",
            "roi_heads.box_head",
            "roi_heads.mask_head",
        ):
            unit = f"{units}.{index}"
            v2.pop(f"{unit}.0.bias", None)
            channels = len(v2[f"{unit}.0.weight"])
            v2 |= {f"{unit}.1.{field}": np.full(channels, value, np.float32) for field, value in NORM.items()}
    return v2
