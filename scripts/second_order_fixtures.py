#!/usr/bin/env python3
"""Writes tests/tape/fixtures: PyTorch's gradients of gradients, for single ops and for a tiny WGAN-GP."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

FOLDER = Path(__file__).parent.parent / "tests/tape/fixtures"
ROWS, MAP = (4, 6), (2, 4, 6, 5)
Case = tuple[list[tuple[int, ...]], Callable[..., Tensor]]

CASES: dict[str, Case] = {
    "arithmetic": ([ROWS, (6,)], lambda a, b: (a * b - a / 3 + 2 * b) / (b * b + 1) + 2 / (a * a + 1)),
    "smooth": ([ROWS], lambda x: x.exp() + x.sigmoid() + x.tanh() + x.sin() * x.cos()),
    "roots": ([ROWS], lambda x: (x + 2).log() + (x + 2).sqrt() + (x + 2) ** 1.5 + x**2 + x**1),
    "rectifiers": ([ROWS], lambda x: F.leaky_relu(x, 0.2) + F.elu(x, 1.5) + F.softplus(x * 2)),
    "rsqrt": ([ROWS], lambda x: (x + 1.5).rsqrt()),
    "gelu": ([ROWS], lambda x: F.gelu(x * 2)),
    "gelu_tanh": ([ROWS], lambda x: F.gelu(x * 2, approximate="tanh")),
    "silu": ([ROWS], lambda x: F.silu(x * 2)),
    "kinks": ([ROWS], lambda x: x.relu() + x.abs() + x.clamp(-0.5, 0.5) + F.relu6(x * 4 + 3) / 6 + F.hardswish(x * 4)),
    "choices": ([ROWS, (6,)], lambda a, b: torch.where(a > 0, a, b) + a.maximum(b) * a.minimum(b * 0.5)),
    "views": ([ROWS], lambda x: torch.cat([x.T.reshape(4, 6)[:, 1:4], x[:, ::2], x.chunk(3, 1)[1]], 1)),
    "pad": ([ROWS], lambda x: F.pad(x, (1, 2), value=0.5) * F.pad(x, (3, 0))),
    "statistics": ([ROWS], lambda x: x.sum(1, keepdim=True) * x.mean(0) + x.var(0)),
    "matmul": ([(2, 3, 4), (2, 4, 3)], lambda a, b: a @ b),
    "tied": ([(4, 4)], lambda x: F.linear(x @ x, x)),
    "linear": ([(2, 3, 4), (5, 4), (5,)], lambda x, w, b: F.linear(x, w, b)),
    "linear_relu": ([(40, 2), (3, 2), (3,)], lambda x, w, b: F.linear(x, w, b).relu()),
    "conv": ([MAP, (3, 4, 3, 2), (3,)], lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1)),
    "sequence": ([(2, 3, 8), (2, 3, 3)], lambda x, w: F.avg_pool1d(F.conv1d(x, w, stride=2, padding=1), 2)),
    "volume": ([(1, 2, 3, 4, 3), (2, 2, 2, 3, 2)], lambda x, w: F.instance_norm(F.conv3d(x, w, padding=1))),
    "grouped": ([MAP, (4, 2, 2, 2)], lambda x, w: F.conv2d(x, w, dilation=2, groups=2)),
    "depthwise": ([MAP, (4, 1, 3, 3)], lambda x, w: F.conv2d(x, w, padding=1, groups=4)),
    "residual": ([MAP, (4, 4, 1, 1)], lambda x, w: (F.conv2d(x, w) + x).relu()),
    "transposed": ([MAP, (4, 2, 3, 3), (2,)], lambda x, w, b: F.conv_transpose2d(x, w, b, stride=2, padding=1)),
    "pooling": ([MAP], lambda x: F.avg_pool2d(x, 3, 2, 1) * F.adaptive_avg_pool2d(x, 3)),
    "resizing": ([MAP], lambda x: F.interpolate(x, (7, 8)) * F.interpolate(x, (7, 8), mode="bilinear")),
    "layer_norm": ([(2, 3, 6), (6,), (6,)], lambda x, w, b: F.layer_norm(x, (6,), w, b)),
    "rms_norm": ([ROWS, (6,)], lambda x, w: F.rms_norm(x, (6,), w, 1e-5)),
    "group_norm": ([MAP, (4,), (4,)], lambda x, w, b: F.group_norm(x, 2, w, b)),
    "batch_norm": ([MAP, (4,), (4,)], lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
    "batch_norm_relu": ([MAP, (4,), (4,)], lambda x, w, b: F.batch_norm(x, None, None, w, b, True).relu()),
    "batch_norm_residual": ([MAP, (4,), (4,)], lambda x, w, b: (F.batch_norm(x, None, None, w, b, True) + x).relu()),
    "fixed_norm": ([MAP, (4,), (4,)], lambda x, w, b: x * w[:, None, None] + b[:, None, None]),
}


def single_ops() -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, (shapes, op) in CASES.items():
        # Exact in bf16, and off every kink.
        inputs = [((torch.randint(-32, 32, shape) + 0.5) / 32).double().requires_grad_() for shape in shapes]
        y = op(*inputs).flatten()
        first = torch.autograd.grad((y * 0.25 + torch.arange(len(y))).sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(torch.stack([gradient.square().sum() for gradient in first]).sum(), inputs)
        for kind, values in [("input", inputs), ("first", list(first)), ("second", list(second))]:
            tensors |= {f"{name}.{kind}.{index}": value for index, value in enumerate(values)}
    return tensors


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.down = nn.Conv2d(3, 8, 4, 2, 1), nn.Conv2d(8, 8, 3, 2, 1)
        self.group_norm, self.layer_norm = nn.GroupNorm(2, 8), nn.LayerNorm(16)
        self.hidden, self.head = nn.Linear(32, 16), nn.Linear(16, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.leaky_relu(self.group_norm(self.down(F.leaky_relu(self.stem(x), 0.2))), 0.2)
        return self.head(F.gelu(self.layer_norm(self.hidden(F.avg_pool2d(x, 2).flatten(1)))))


def wgan() -> dict[str, Tensor]:
    critic, real, fake, share = Critic(), torch.randn(4, 3, 16, 16), torch.randn(4, 3, 16, 16), torch.rand(4, 1, 1, 1)
    mixed = (real * share + fake * (1 - share)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    loss = critic(fake).mean() - critic(real).mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()
    loss.backward()
    gradients = {f"gradient.{name}": param.grad for name, param in critic.named_parameters()}
    return {"real": real, "fake": fake, "share": share, "loss": loss} | critic.state_dict() | gradients


def main() -> None:
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    for name, tensors in [("second_order", single_ops()), ("wgan", wgan())]:
        plain = {key: tensor.detach().float().contiguous() for key, tensor in tensors.items()}
        save_file(plain, FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    main()
