#!/usr/bin/env python3
"""Writes what tests/ops/volumes.rs compares with: PyTorch's values and gradients for ops on sequences and volumes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

FILE = Path(__file__).parent.parent / "tests/ops/fixtures/volumes.safetensors"

# The function, and its inputs' shapes. Eight channels take a GPU's wide loads, and other counts its narrow ones.
Case = tuple[Callable[..., Tensor], list[list[int]]]


def case(function: str, *shapes: list[int], **options: Any) -> Case:
    return partial(getattr(functional, function), **options), list(shapes)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.group_norm(x, 2, weight, bias)


def instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.instance_norm(x, weight=weight, bias=bias)


SEQUENCE, IMAGE, VOLUME, ODD_VOLUME = [2, 8, 11], [1, 8, 6, 7], [1, 8, 3, 4, 5], [2, 3, 5, 3, 4]
CASES: dict[str, Case] = {
    "conv1d": case("conv1d", SEQUENCE, [8, 8, 3], [8], stride=2, padding=3, dilation=2),
    "conv1d depthwise": case("conv1d", SEQUENCE, [8, 1, 4], [8], padding=3, groups=8),
    "conv3d": case("conv3d", VOLUME, [8, 8, 3, 3, 3], [8], padding=1),
    "conv3d uneven": case("conv3d", ODD_VOLUME, [5, 3, 3, 1, 2], [5], stride=(2, 1, 3), padding=(1, 0, 2)),
    "conv3d dilated": case("conv3d", ODD_VOLUME, [2, 3, 2, 2, 3], [2], stride=(2, 2, 1), padding=1, dilation=(3, 2, 1)),
    "conv3d grouped": case("conv3d", VOLUME, [6, 4, 2, 3, 2], [6], groups=2),
    "conv3d depthwise": case("conv3d", VOLUME, [8, 1, 3, 2, 3], [8], stride=(2, 1, 2), padding=1, groups=8),
    "conv3d depthwise odd": case("conv3d", ODD_VOLUME, [3, 1, 2, 3, 1], [3], padding=1, dilation=(2, 1, 1), groups=3),
    "conv3d of one slice": case("conv3d", [2, 3, 1, 4, 5], [2, 3, 1, 3, 3], [2], stride=2),
    "conv3d empty": case("conv3d", [0, 3, 3, 3, 3], [2, 3, 2, 2, 2], [2]),
    "conv_transpose1d": case("conv_transpose1d", SEQUENCE, [8, 3, 4], [3], stride=3, padding=1, output_padding=2),
    "conv_transpose1d dilated": case("conv_transpose1d", SEQUENCE, [8, 2, 3], [2], output_padding=2, dilation=3),
    "conv_transpose2d": case(
        "conv_transpose2d", [1, 8, 3, 4], [8, 2, 3, 3], [2], stride=2, padding=1, output_padding=1
    ),
    "conv_transpose3d": case("conv_transpose3d", [1, 8, 2, 2, 3], [8, 8, 2, 2, 2], [8], stride=2),
    "conv_transpose3d grouped": case(
        "conv_transpose3d", [2, 4, 2, 3, 2], [4, 3, 3, 2, 3], [6], stride=(2, 1, 2), padding=1, groups=2
    ),
    "max_pool1d": case("max_pool1d", SEQUENCE, kernel_size=3, stride=2, padding=1),
    "max_pool1d dilated": case("max_pool1d", SEQUENCE, kernel_size=4, stride=3, padding=2, dilation=2, ceil_mode=True),
    "max_pool1d large": case("max_pool1d", [1, 2, 400], kernel_size=300, stride=50, padding=20),
    "max_pool2d ceil": case("max_pool2d", IMAGE, kernel_size=(3, 2), stride=2, padding=(0, 1), ceil_mode=True),
    "max_pool2d dilated": case("max_pool2d", IMAGE, kernel_size=(2, 3), stride=1, padding=1, dilation=(3, 2)),
    "max_pool2d large": case("max_pool2d", [1, 8, 17, 17], kernel_size=17, stride=1, padding=1),
    "max_pool3d": case("max_pool3d", VOLUME, kernel_size=3, stride=2, padding=1),
    "max_pool3d dilated": case("max_pool3d", ODD_VOLUME, kernel_size=2, dilation=(3, 1, 2), ceil_mode=True),
    "max_pool3d of equals": case("max_pool3d", VOLUME, kernel_size=(2, 3, 2), stride=1, padding=1),
    "max_pool3d empty": case("max_pool3d", [0, 3, 4, 4, 4], kernel_size=2),
    "avg_pool1d": case("avg_pool1d", SEQUENCE, kernel_size=3, stride=2, padding=1),
    "avg_pool1d past the end": case("avg_pool1d", SEQUENCE, kernel_size=12, stride=4, ceil_mode=True),
    "avg_pool2d ceil": case("avg_pool2d", IMAGE, kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True),
    "avg_pool2d without padding": case(
        "avg_pool2d", IMAGE, kernel_size=3, stride=1, padding=1, count_include_pad=False
    ),
    "avg_pool3d": case("avg_pool3d", VOLUME, kernel_size=(2, 3, 3), stride=(1, 2, 2), padding=1),
    "avg_pool3d ceil without padding": case(
        "avg_pool3d", ODD_VOLUME, kernel_size=3, stride=(3, 1, 2), padding=1, ceil_mode=True, count_include_pad=False
    ),
    "adaptive_avg_pool1d": case("adaptive_avg_pool1d", SEQUENCE, output_size=4),
    "adaptive_avg_pool3d": case("adaptive_avg_pool3d", VOLUME, output_size=(2, 5, 3)),
    "adaptive_avg_pool3d global": case("adaptive_avg_pool3d", ODD_VOLUME, output_size=1),
    "adaptive_max_pool1d": case("adaptive_max_pool1d", SEQUENCE, output_size=4),
    "adaptive_max_pool3d": case("adaptive_max_pool3d", ODD_VOLUME, output_size=(3, 2, 5)),
    "adaptive_max_pool3d of equals": case("adaptive_max_pool3d", VOLUME, output_size=2),
    "upsample_nearest1d": case("interpolate", SEQUENCE, size=17),
    "upsample_nearest3d": case("interpolate", VOLUME, size=(7, 3, 6)),
    "upsample_linear": case("interpolate", SEQUENCE, size=17, mode="linear"),
    "upsample_trilinear": case("interpolate", VOLUME, size=(7, 3, 6), mode="trilinear"),
    "upsample_trilinear aligned": case("interpolate", ODD_VOLUME, size=(3, 5, 6), mode="trilinear", align_corners=True),
    "upsample_trilinear empty": case("interpolate", [0, 3, 2, 2, 2], size=3, mode="trilinear"),
    "batch_norm of rows": (batch_norm, [[9, 8], [8], [8]]),
    "batch_norm of sequences": (batch_norm, [SEQUENCE, [8], [8]]),
    "batch_norm of volumes": (batch_norm, [ODD_VOLUME, [3], [3]]),
    "group_norm of rows": (group_norm, [[3, 16], [16], [16]]),
    "group_norm of sequences": (group_norm, [SEQUENCE, [8], [8]]),
    "group_norm of volumes": (group_norm, [VOLUME, [8], [8]]),
    "group_norm of six axes": (group_norm, [[2, 4, 2, 3, 2, 2], [4], [4]]),
    "instance_norm of sequences": case("instance_norm", SEQUENCE),
    "instance_norm of volumes": (instance_norm, [ODD_VOLUME, [3], [3]]),
    "pad_reflect of sequences": case("pad", SEQUENCE, pad=(10, 3), mode="reflect"),
    "pad_reflect of volumes": case("pad", ODD_VOLUME, pad=(0, 2, 1, 0, 2, 1), mode="reflect"),
    "pad_reflect empty": case("pad", [0, 2, 3], pad=(1, 2), mode="reflect"),
    "pad_replicate of sequences": case("pad", SEQUENCE, pad=(11, 0), mode="replicate"),
    "pad_replicate of volumes": case("pad", ODD_VOLUME, pad=(0, 2, 1, 0, 2, 1), mode="replicate"),
}


def draw(shape: list[int] | torch.Size, steps: int = 128) -> Tensor:
    """Values from -1 to 1 that both 16-bit floats hold exactly."""
    return torch.randint(-steps, steps + 1, tuple(shape)).double() / steps


def main() -> None:
    tensors: dict[str, Tensor] = {}
    for name, (function, shapes) in CASES.items():
        torch.manual_seed(0)
        inputs = [draw(shape, 1 if "equals" in name else 128).requires_grad_() for shape in shapes]
        y = function(*inputs)
        dy = draw(y.shape)
        tensors |= {f"{name}/y": y.detach().float(), f"{name}/dy": dy.bfloat16()}
        for index, (x, dx) in enumerate(zip(inputs, torch.autograd.grad(y, inputs, dy), strict=True)):
            tensors |= {f"{name}/x{index}": x.detach().bfloat16(), f"{name}/dx{index}": dx.float()}
    FILE.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, FILE)


if __name__ == "__main__":
    main()
