#!/usr/bin/env python3
"""Writes tests/ops/pytorch.safetensors: PyTorch's values and gradients for the cases of tests/ops/pytorch.rs."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

PATH = Path(__file__).parent.parent / "tests/ops/pytorch.safetensors"
EQUATIONS: dict[str, list[tuple[int, ...]]] = {
    "ij,jk->ik": [(3, 4), (4, 2)],
    "bqhd,bkhd->bhqk": [(2, 3, 2, 4), (2, 2, 2, 4)],
    "kj, Ij": [(2, 3), (4, 3)],
    "i,j->ji": [(3,), (2,)],
    "i,i": [(5,), (5,)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "iii->i": [(2, 2, 2)],
    "ijk->ki": [(2, 3, 2)],
    "...ij,...jk->...ik": [(2, 1, 2, 3), (3, 3, 2)],
    "i...,i...": [(3, 2), (3, 2, 1)],
    "...i->i": [(2, 2, 3)],
    "ij,ij->i": [(1, 3), (2, 1)],
    "bn,anm,bm->ba": [(2, 3), (2, 3, 4), (2, 4)],
    "ab,cd,bc->": [(2, 3), (2, 2), (3, 2)],
    ",i->i": [(), (3,)],
    "ab,bc->ac": [(2, 0), (0, 3)],
    "aab,bc->ac": [(0, 0, 2), (2, 3)],
}

Case = tuple[Callable[..., Tensor], list[Tensor]]


def draw(*shape: int, low: float = -2, high: float = 2) -> Tensor:
    """Multiples of 1/32, which every float dtype holds."""
    return torch.randint(int(low * 32), int(high * 32) + 1, shape).double() / 32


def given(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def scan(x: Tensor, decay: Tensor, axis: int) -> Tensor:
    x, decay = torch.broadcast_tensors(x, decay)
    state, states = torch.zeros(()), []
    for term, factor in zip(x.unbind(axis), decay.unbind(axis), strict=True):
        state = factor * state + term
        states.append(state)
    return torch.stack(states, axis)


def selective_scan(x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    states = scan((delta * x)[..., None] * b[:, :, None], (delta[..., None] * a).exp(), 1)
    return torch.einsum("bldn,bln->bld", states, c)


def cases() -> dict[str, Case]:
    kinks = torch.cat([given(0, 0.5, -0.5, 1.5, 2.5, -1), draw(18)]).reshape(2, 3, 4)
    divisors = given(0.75, -0.75, 0.25, -1.5)
    with_equal_row = torch.cat([draw(2, 7), torch.full((1, 7), 1.65625).double()])
    mamba = [draw(2, 6, 3), draw(2, 6, 3, low=0, high=1), draw(3, 2, high=0), draw(2, 6, 2), draw(2, 6, 2)]
    found: dict[str, Case] = {
        "rsqrt": (torch.rsqrt, [draw(2, 3, 4, low=0.5)]),
        "leaky_relu": (lambda x: F.leaky_relu(x, 0.2), [kinks]),
        "elu": (lambda x: F.elu(x, 1.5), [kinks]),
        "elu near 0": (F.elu, [given(-(2**-12), -(2**-13))]),
        "softplus": (F.softplus, [kinks]),
        "softplus far out": (F.softplus, [given(-100, -20, 19, 20, 21, 100)]),
        "sign": (torch.sign, [kinks]),
        "floor": (torch.floor, [kinks]),
        "round": (torch.round, [kinks]),
        "pow": (torch.pow, [draw(2, 3, 4, low=0.5), draw(3, 1)]),
        "pow at 0": (torch.pow, [given(0, 0, 0, 2), given(0, 1, 2, 0)]),
        "pow tied": (lambda x: x**x, [draw(3, 4, low=0.5)]),
        "floor_divide": (lambda a, b: a.detach() // b.detach(), [kinks, divisors]),
        "remainder": (torch.remainder, [kinks, divisors]),
        "remainder of a number": (lambda x: x % -0.75, [kinks]),
        "remainder tied": (lambda x: x % x, [divisors]),
        "std": (lambda x: x.std((0, -1)), [draw(2, 3, 4)]),
        "std kept": (lambda x: x.std(1, correction=0, keepdim=True), [draw(2, 3, 4)]),
        "std of equal values": (lambda x: x.std(-1), [with_equal_row]),
        "std past f16's squares": (lambda x: x.std(0), [given(-512, 0, 1024)]),
        "roll": (lambda x: x.roll((-1, 7), (1, -1)), [draw(2, 3, 4)]),
        "roll by half": (lambda x: x.roll((2, 3), (2, 1)), [draw(2, 3, 4)]),
        "masked_select": (lambda x, y: x.masked_select(y > 0), [draw(2, 1, 4), draw(3, 4)]),
        "masked_select tied": (lambda x: x[x > 0], [draw(2, 3, 4)]),
        "masked_select of none": (lambda x: x[x > 9], [draw(2, 3)]),
        "cumsum 0": (lambda x: x.cumsum(0), [draw(2, 3, 4)]),
        "cumsum 1": (lambda x: x.cumsum(1), [draw(2, 70, 2)]),
        "cumsum -1": (lambda x: x.cumsum(-1), [draw(2, 3, 11)]),
        "linear_scan": (partial(scan, axis=1), [draw(2, 67, 2), draw(2, 67, 2, low=-1, high=1)]),
        "linear_scan broadcast": (partial(scan, axis=-1), [draw(2, 1, 5), draw(3, 1, low=-1, high=1)]),
        "linear_scan of one step": (partial(scan, axis=0), [draw(1, 3), draw(1, 3)]),
        "linear_scan tied": (lambda x: scan(x, x, 0), [draw(9, 2, low=-1, high=1)]),
        "selective scan": (selective_scan, mamba),
        "einsum tied": (lambda x: torch.einsum("ij,kj->ik", x, x), [draw(3, 4)]),
        "grid_sample tied": (lambda x: F.grid_sample(x, x, align_corners=False), [draw(1, 2, 3, 2, low=-1, high=1)]),
    }
    for equation, shapes in EQUATIONS.items():
        found[f"einsum {equation}"] = (partial(torch.einsum, equation), [draw(*shape) for shape in shapes])
    # The first points lie on corners, on centres and far outside.
    points = torch.cat([given(-1, -1, 1, 1, 0, 0, -0.75, 0.5, 3.25, -5.5), draw(14, low=-1.5, high=1.5)])
    maps = {
        "map": [draw(2, 2, 3, 4), points.reshape(2, 2, 3, 2)],
        "row": [draw(1, 1, 1, 4), draw(1, 1, 3, 2)],
        "volume": [draw(1, 2, 2, 3, 2), draw(1, 2, 1, 3, 3, low=-1.25, high=1.25)],
    }
    paddings = ["zeros", "border", "reflection"]
    for kind, mode, padding, aligns in itertools.product(maps, ["bilinear", "nearest"], paddings, [False, True]):
        if kind == "map" or mode == "bilinear":
            sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligns)
            found[f"grid_sample {kind} {mode} {padding} {aligns}"] = (sample, maps[kind])
    return found


def main() -> None:
    torch.manual_seed(0)
    tensors = {}
    for name, (op, inputs) in cases().items():
        inputs = [x.clone().requires_grad_() for x in inputs]
        y = op(*inputs)
        tensors[f"{name}/y"], tensors[f"{name}/dy"] = y, draw(*y.shape, low=-1, high=1)
        if y.requires_grad:
            y.backward(tensors[f"{name}/dy"])
        for index, x in enumerate(inputs):
            tensors[f"{name}/x{index}"] = x
            if x.grad is not None:
                tensors[f"{name}/dx{index}"] = x.grad
    save_file({name: x.detach().float().contiguous() for name, x in tensors.items()}, PATH)


if __name__ == "__main__":
    main()
