#!/usr/bin/env python3
"""Scores a Mask R-CNN file with torchvision and pycocotools, to set beside `ebbtide eval`.

    score_torchvision.py DATA/valid --weights model.safetensors

The file is ebbtide's, or a state dict of torchvision's as safetensors or .pth. It is loaded with strict=True and run
in f32 without TF32, one photo at a time. Prints one JSON line with COCO's 12 figures for boxes and for masks.
"""

import argparse
import contextlib
import copy
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors import safe_open
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn, maskrcnn_resnet50_fpn_v2
from torchvision.models.detection.backbone_utils import mobilenet_backbone, resnet_fpn_backbone
from torchvision.transforms.functional import pil_to_tensor

Entry = dict[str, Any]

ANNOTATIONS = "_annotations.coco.json"
COCO_OUTPUTS = 91


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors, and the metadata if the file is ebbtide's."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[4:] == b"\0\0\0\0{"
    if not is_safetensors:
        return torch.load(path, map_location="cpu", weights_only=True), {}
    with safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
        state = {name: file.get_tensor(name) for name in names}
    return state, metadata if metadata.get("model") == "mask_rcnn" else {}


def build_model(state: dict[str, torch.Tensor], metadata: dict[str, str], size: int | None) -> MaskRCNN:
    outputs = len(state["roi_heads.box_predictor.cls_score.bias"])
    shorter = size or int(metadata.get("min_size", 800))
    longest = int(metadata["max_size"]) if metadata and not size else shorter * 5 // 3
    options = {"num_classes": outputs, "min_size": shorter, "max_size": longest}
    backbone = metadata.get("backbone", "resnet50")
    if backbone == "resnet50":
        build = maskrcnn_resnet50_fpn_v2 if "rpn.head.conv.1.0.weight" in state else maskrcnn_resnet50_fpn
        model = build(weights=None, weights_backbone=None, **options)
    elif backbone == "mobilenet-v3":
        body = mobilenet_backbone(
            backbone_name="mobilenet_v3_large", weights=None, fpn=True, returned_layers=[1, 2, 3, 5]
        )
        model = MaskRCNN(body, **options)
    else:
        model = MaskRCNN(resnet_fpn_backbone(backbone_name=backbone, weights=None), **options)
    model.load_state_dict(state, strict=True)
    if outputs == COCO_OUTPUTS and "rpn.head.conv.weight" in state:  # the published COCO file
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eps = sys.float_info.min  # batch_norm refuses 0, and in f32 this is 0
    return model.eval()


def read_truth(path: Path) -> COCO:
    truth = COCO()
    truth.dataset = {"info": {}} | json.loads(path.read_text())
    for number, annotation in enumerate(truth.dataset["annotations"], 1):
        annotation["id"] = number  # pycocotools takes a match with id 0 for no match
        annotation.setdefault("iscrowd", 0)
    truth.createIndex()
    return truth


def category_ids(truth: COCO, metadata: dict[str, str], classes: int) -> list[int | None]:
    """The category of each label from 1: by name where the file has names, or else by order."""
    used = sorted({annotation["category_id"] for annotation in truth.anns.values()})
    if metadata:
        # An export can have an unused parent class of the same name as a real one.
        by_name = {truth.cats[number]["name"]: number for number in [*truth.cats, *used]}
        return [by_name.get(name) for name in json.loads(metadata["classes"])]
    if classes + 1 == COCO_OUTPUTS:
        return [number if number in truth.cats else None for number in range(1, COCO_OUTPUTS)]
    declared = sorted(truth.cats)
    for numbers in (used, declared, declared[1:]):
        if len(numbers) == classes:
            return list(numbers)
    sys.exit(f"the model has {classes} unnamed classes, and the data has {len(used)}")


@torch.no_grad()
def detect(model: MaskRCNN, photo: Path, device: str) -> list[Entry]:
    with Image.open(photo) as image:
        pixels = pil_to_tensor(ImageOps.exif_transpose(image).convert("RGB"))
    found = model([pixels.to(device) / 255])[0]
    found["boxes"][:, 2:] -= found["boxes"][:, :2]
    masks = (found["masks"][:, 0] > 0.5).byte().cpu().numpy()
    columns = [found[key].tolist() for key in ("labels", "scores", "boxes")]
    return [
        {"label": label, "score": score, "bbox": box, "segmentation": rle.encode(np.asfortranarray(mask))}
        for label, score, box, mask in zip(*columns, masks, strict=True)
    ]


def score(truth: COCO, results: list[Entry], kind: str) -> list[float]:
    if not results:
        return [0.0] * 12
    # With a box present, pycocotools would sort masks into sizes by their boxes' areas.
    other = "segmentation" if kind == "bbox" else "bbox"
    entries = [{key: value for key, value in entry.items() if key != other} for entry in results]
    scorer = COCOeval(copy.deepcopy(truth), truth.loadRes(entries), kind)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return [float(figure) for figure in scorer.stats]


def run(args: argparse.Namespace) -> Entry:
    torch.backends.cudnn.allow_tf32 = False
    annotations = args.data / ANNOTATIONS if args.data.is_dir() else args.data
    truth, (state, metadata) = read_truth(annotations), read_weights(args.weights)
    model = build_model(state, metadata, args.size).to(args.device)
    categories = category_ids(truth, metadata, model.roi_heads.box_predictor.cls_score.out_features - 1)
    results = [
        entry | {"image_id": image["id"], "category_id": categories[entry["label"] - 1]}
        for image in truth.imgs.values()
        for entry in detect(model, (args.images or annotations.parent) / image["file_name"], args.device)
        if categories[entry["label"] - 1] is not None
    ]
    boxes, masks = score(truth, results, "bbox"), score(truth, results, "segm")
    return {
        "box_ap": boxes[0],
        "mask_ap": masks[0],
        "box_stats": boxes,
        "mask_stats": masks,
        "photos": len(truth.imgs),
        "detections": len(results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help=f"a COCO annotation file, or a folder that holds {ANNOTATIONS}")
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--images", type=Path, help="the folder of the photos (default: that of the annotations)")
    parser.add_argument("--size", type=int, help="the shorter side for the model (default: the file's own, or 800)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):  # pycocotools prints its progress
        report = run(args)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
