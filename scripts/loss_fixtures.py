#!/usr/bin/env python3
"""Writes tests/ops/fixtures/losses.safetensors: small inputs, and PyTorch's losses and gradients for them."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

FILE = Path(__file__).parent.parent / "tests/ops/fixtures/losses.safetensors"


def main() -> None:
    torch.manual_seed(0)
    logits, head = torch.randn(3, 5, 8) * 2, torch.randn(5, 8)
    soft, weight = torch.randn(3, 5, 8).softmax(1), torch.rand(5) + 0.5
    labels, rows = torch.randint(5, (3, 8)), torch.randint(5, (3, 5))
    labels[:, ::3], rows[1, 2:] = 255, -100
    texts = torch.tensor([[1, 1, 4], [2, 3, -100], [3, 3, 3]])
    frames, counts = torch.tensor([8, 6, 4]), torch.tensor([3, 2, 3])

    def fused(x: torch.Tensor, reduction: str) -> torch.Tensor:
        scores = F.linear(x, head).transpose(1, 2)
        return F.cross_entropy(scores, rows, weight, reduction=reduction, label_smoothing=0.1)

    losses: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "ignored": lambda x: F.cross_entropy(x, labels, ignore_index=255),
        "weighted": lambda x: F.cross_entropy(x, labels, weight, ignore_index=255, label_smoothing=0.1),
        "each": lambda x: F.cross_entropy(x, labels, weight, ignore_index=255, reduction="none", label_smoothing=0.1),
        "last_axis": lambda x: F.cross_entropy(x.transpose(1, 2), rows, reduction="sum"),
        "soft": lambda x: F.cross_entropy(x, soft, weight, label_smoothing=0.1),
        "fused": lambda x: fused(x, "mean"),
        "fused_each": lambda x: fused(x, "none"),
        "bce": lambda x: F.binary_cross_entropy_with_logits(x, soft, head, pos_weight=weight[:, None]),
        "kl": lambda x: F.kl_div(x.log_softmax(1), soft, reduction="batchmean"),
        "kl_log": lambda x: F.kl_div(x.log_softmax(1), soft.log(), reduction="mean", log_target=True),
        "ctc": lambda x: F.ctc_loss(x.permute(2, 0, 1).log_softmax(2), texts, frames, counts, zero_infinity=True),
    }
    tensors = {"logits": logits, "head": head, "soft": soft, "weight": weight, "labels": labels, "rows": rows}
    tensors |= {"texts": texts, "frames": frames, "counts": counts}
    for name, loss in losses.items():
        x = logits.clone().requires_grad_()
        value = loss(x)
        # Squaring gives each loss a gradient of its own.
        (gradient,) = torch.autograd.grad(value.square().sum(), x)
        tensors |= {f"{name}.loss": value, f"{name}.gradient": gradient}
    FILE.parent.mkdir(exist_ok=True)
    save_file({name: tensor.detach().float().contiguous() for name, tensor in tensors.items()}, FILE)


if __name__ == "__main__":
    main()
