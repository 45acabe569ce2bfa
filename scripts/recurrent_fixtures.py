#!/usr/bin/env python3
"""Writes PyTorch's values and gradients for the LSTMs and GRUs of tests/nn/recurrent_values.rs."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

PATH = Path(__file__).parent.parent / "tests/nn/fixtures/recurrent.safetensors"
STEPS, BATCH, INPUTS, HIDDEN = 6, 4, 5, 3


@dataclass
class Case:
    layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    batch_first: bool = False
    has_state: bool = False
    lengths: list[int] | None = None
    # The results that reach the loss.
    used: str = "yhc"
    # One tensor is the input and every state.
    is_tied: bool = False


CASES = {
    "plain": Case(used="y"),
    "stacked": Case(layers=3, has_state=True),
    "padded": Case(layers=2, bidirectional=True, has_state=True, lengths=[3, 6, 1, 4]),
    "encoder": Case(bidirectional=True, bias=False, batch_first=True, lengths=[5, 2, 2, 4], used="h"),
    "tied": Case(layers=2, is_tied=True),
}


def draw(*shape: int) -> Tensor:
    """Multiples of 1/32 from -1 to 1, which every float dtype holds."""
    return torch.randint(-32, 33, shape).double() / 32


def record(states: str, case: Case) -> dict[str, Tensor]:
    kind = nn.LSTM if states == "hc" else nn.GRU
    steps, inputs = (case.layers, HIDDEN) if case.is_tied else (STEPS, INPUTS)
    net = kind(inputs, HIDDEN, case.layers, case.bias, case.batch_first, bidirectional=case.bidirectional).double()
    leaves: dict[str, Tensor] = dict(net.named_parameters())
    for weight in leaves.values():
        weight.data = draw(*weight.shape)
    x = leaves["x"] = (draw(BATCH, steps, inputs) if case.batch_first else draw(steps, BATCH, inputs)).requires_grad_()
    first = [x] * len(states) if case.is_tied else []
    for name in states if case.has_state else "":
        leaves[f"{name}0"] = draw(case.layers * (1 + case.bidirectional), BATCH, HIDDEN).requires_grad_()
        first.append(leaves[f"{name}0"])
    state = (tuple(first) if states == "hc" else first[0]) if first else None

    found = {}
    if case.lengths:
        found["lengths"] = torch.tensor(case.lengths)
        y, last = net(pack_padded_sequence(x, found["lengths"], case.batch_first, enforce_sorted=False), state)
        y, _ = pad_packed_sequence(y, case.batch_first, total_length=steps)
    else:
        y, last = net(x, state)
    results = dict(zip("y" + states, [y, *last] if states == "hc" else [y, last], strict=True))
    seeds = {name: draw(*result.shape) for name, result in results.items() if name in case.used}
    torch.autograd.backward([results[name] for name in seeds], list(seeds.values()))
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return found | leaves | results | {f"d{name}": gradient for name, gradient in (seeds | gradients).items()}


def main() -> None:
    torch.manual_seed(0)
    tensors = {}
    for (kind, states), (name, case) in itertools.product([("Lstm", "hc"), ("Gru", "h")], CASES.items()):
        for part, x in record(states, case).items():
            tensors[f"{kind} {name}/{part}"] = x.detach().float().contiguous()
    save_file(tensors, PATH)


if __name__ == "__main__":
    main()
