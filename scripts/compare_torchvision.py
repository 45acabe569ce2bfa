#!/usr/bin/env python3
"""Checks that ebbtide's Mask R-CNN, ResNets and MobileNetV3 compute what torchvision's do.

Both sides get the same weights, images, sampled anchors and sampled RoIs, in f32 with TF32 off. It prints each figure
beside its limit, and exits with 1 if any misses. It needs torch, torchvision, safetensors and numpy.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
from parity import box_ops, detections, kinks, mobilenet, resnets, training, weights
from parity.driver import ROOT, Driver, add_driver_arguments, write_arrays
from parity.figures import Figure, print_table

FIXTURE = ROOT / "tests/mask_rcnn/torchvision.safetensors"
V2_FIXTURE = FIXTURE.with_name("torchvision_v2.safetensors")
MOBILENET_FIXTURE = FIXTURE.with_name("mobilenet.safetensors")
FIXTURE_SIZE = 128


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_driver_arguments(parser)
    parser.add_argument("--size", type=int, default=FIXTURE_SIZE, help="of the shorter side (default: %(default)s)")
    parser.add_argument("--mobilenet", action="store_true", help="build the detector on MobileNetV3, not ResNet-50")
    parser.add_argument("--v2", action="store_true", help="compare maskrcnn_resnet50_fpn_v2; its fixture is narrower")
    parser.add_argument("--backbone", type=Path, help="a file of ImageNet weights for the backbone")
    parser.add_argument("--write-fixture", action="store_true", help="keep torchvision's results for tests/mask_rcnn")
    args = parser.parse_args()
    if args.size < 64:
        parser.error("--size is at least 64")
    if args.v2 and args.mobilenet:
        parser.error("--v2 is compared on ResNet-50")
    args.narrow = args.v2 and args.write_fixture
    if args.write_fixture and (args.backbone or args.mobilenet or args.size != FIXTURE_SIZE or args.device != "cpu"):
        parser.error("the fixture is written on the CPU, at the default size and on a random ResNet")
    return args


def model_flags(args: argparse.Namespace) -> list[str | Path]:
    flags: list[str | Path] = ["--size", str(args.size)]
    flags += [f"--{flag}" for flag in ("mobilenet", "v2", "narrow") if getattr(args, flag)]
    flags += ["--backbone", args.backbone.resolve()] if args.backbone else []
    return flags


def compare(args: argparse.Namespace, driver: Driver) -> list[Figure]:
    driver.run("prepare")
    figures = [] if args.mobilenet or args.narrow else weights.compare(driver.read("initial"), args.v2)
    if args.v2:
        model = weights.mask_rcnn_v2(driver.read("model"), args.size, args.narrow).to(args.device)
    else:
        model = weights.mask_rcnn(driver.read("model"), args.size, args.mobilenet).to(args.device)
    images, targets = training.unpack_batch(driver.read("batch"), args.device)
    fixture = {"size": torch.tensor(args.size)}
    if args.write_fixture:
        fixture |= kinks.avoid(model, images, targets)
    else:
        detections.calibrate(model, images)
    driver.write("model", model.state_dict())

    step = training.Step(model, images, targets)
    found = detections.Found(model, images)
    ops = box_ops.Reference(model, images, targets)
    logits = resnets.Reference(driver.read, args.device)
    small = mobilenet.Reference(driver.read("mobilenet"), driver.read("batch")["mobilenet.images"], args.device)
    driver.write("given", step.samples | ops.inputs | logits.inputs)
    driver.run("compute")
    ours = driver.read("results")

    # Rounding flips a few ReLUs, which can move one parameter's gradient far more than the whole.
    figures += step.compare(ours, each_gradient_within=1e-3 if args.write_fixture else 3e-2)
    figures += found.compare(ours) + ops.compare(ours) + logits.compare(ours) + small.compare(ours)
    if args.write_fixture and all(figure.holds for figure in figures):
        driver.write("gradients", step.gradients)
        driver.run("sketch")
        path = V2_FIXTURE if args.v2 else FIXTURE
        write_arrays(fixture | step.samples | step.losses | driver.read("sketches") | found.summary(), path)
        print(f"wrote {path.relative_to(ROOT)}")
        if not args.v2:
            driver.write("gradients", small.results)
            driver.run("sketch")
            write_arrays(driver.read("sketches"), MOBILENET_FIXTURE)
            print(f"wrote {MOBILENET_FIXTURE.relative_to(ROOT)}")
    return figures


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    device = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    backbone = args.backbone.name if args.backbone else "random"
    print(f"torchvision {torchvision.__version__} on {device}, size {args.size}, backbone: {backbone}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        figures = compare(args, Driver(args, Path(folder), model_flags(args)))
    print_table(figures)
    sys.exit(0 if all(figure.holds for figure in figures) else 1)


if __name__ == "__main__":
    main()
