#!/usr/bin/env python3
"""Draws step time against peak memory, from lines of `ebbtide bench --dtype bf16 --json` on standard input.

    plot_budgets.py docs/figures/budgets.svg < lines.jsonl

It needs matplotlib.
"""

import json
import sys

import matplotlib.pyplot as plt

# GiB reserved and ms for the same step on an H100. docs/benchmarks.md gives the method.
PYTORCH = {
    "as written": (25.76, 467),
    "folded norms": (14.46, 369),
    "compiled": (13.82, 336),
    "checkpointed": (11.85, 414),
    "compiled, budget 0.2": (8.61, 354),
    "4 images at a time": (2.58, 468),
    "2 images at a time": (1.90, 921),
}
BLUE, ORANGE = "#0072b2", "#d55e00"


def main() -> None:
    runs = sorted((json.loads(line) for line in sys.stdin), key=lambda run: run["peak_reserved_gib"])
    plt.rcParams["svg.hashsalt"] = "ebbtide"
    figure, axes = plt.subplots(figsize=(8.5, 4), layout="constrained")

    axes.plot(*zip(*PYTORCH.values()), "s", color=ORANGE, label="PyTorch")
    for name, point in PYTORCH.items():
        below = name.startswith("compiled")
        axes.annotate(name, point, (0, -13 if below else 7), textcoords="offset points", ha="center", fontsize=8)
    for is_split, style, label in [(False, "o-", "ebbtide, whole batch"), (True, "^--", "ebbtide, micro-batches")]:
        points = [(run["peak_reserved_gib"], run["step_ms"]) for run in runs if bool(run["micro_batch"]) == is_split]
        axes.plot(*zip(*points), style, color=BLUE, label=label)
        for point in points:
            axes.annotate(f"{point[1]:.0f}", point, (0, 7), textcoords="offset points", ha="center", fontsize=8)

    axes.set(xscale="log", xlim=(0.85, 32), ylim=(0, 1000), xlabel="peak reserved, GiB", ylabel="ms a step")
    ticks = [1, 2, 3, 4, 6, 8, 12, 16, 24]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_title("Mask R-CNN, 36 images of 800 px in bf16, on an H100", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
