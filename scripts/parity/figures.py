"""Measured figures, their limits, and the table that shows them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

Arrays = dict[str, Tensor]


@dataclass
class Figure:
    """`at_least` marks a figure that shows that there was something to compare."""

    name: str
    value: float
    limit: float
    note: str = ""
    at_least: bool = False

    @property
    def holds(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit


def distance(ours: Tensor, theirs: Tensor) -> float:
    """In relative norm. It is infinite if the shapes differ or a value is NaN."""
    if ours.shape != theirs.shape:
        return math.inf
    theirs = theirs.double()
    error = (ours.to(theirs) - theirs).norm()
    return 0.0 if error == 0 else float((error / theirs.norm()).nan_to_num(math.inf, math.inf))


def largest_gap(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    return float((ours.cpu() - theirs.cpu()).abs().nan_to_num(math.inf, math.inf).max()) if ours.numel() else 0.0


def exact(name: str, pairs: Iterable[tuple[Tensor, Tensor]]) -> Figure:
    """Counts the values that differ. Where the shapes differ, all do."""
    wrong = total = 0
    for ours, theirs in pairs:
        same_shape = ours.shape == theirs.shape
        wrong += int(torch.sum(ours.cpu() != theirs.cpu())) if same_shape else max(ours.numel(), theirs.numel())
        total += theirs.numel()
    return Figure(f"{name}: values that differ", wrong if total else math.inf, 0, f"of {total:,}")


def worst(name: str, values: dict[str, float], limit: float) -> Figure:
    where = max(values, key=lambda key: math.inf if math.isnan(values[key]) else values[key])
    return Figure(name, values[where], limit, f"worst of {len(values)}: {where}")


def print_table(figures: list[Figure]) -> None:
    def show(number: float) -> str:
        return str(number) if isinstance(number, int) else f"{number:.1e}"

    width = max(len(figure.name) for figure in figures)
    print(f"{'':{width}}  {'measured':>8}  {'limit':>10}")
    for figure in figures:
        limit = f"{'>=' if figure.at_least else '<='} {show(figure.limit)}"
        verdict = "ok" if figure.holds else "MISS"
        print(f"{figure.name:{width}}  {show(figure.value):>8}  {limit:>10}  {verdict:4}  {figure.note}".rstrip())
    print(f"{sum(figure.holds for figure in figures)} of {len(figures)} hold")
