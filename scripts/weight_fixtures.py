#!/usr/bin/env python3
"""Writes tests/nn/fixtures: one small checkpoint, in each of the two formats of torch.save."""

import argparse
from pathlib import Path

import torch

FOLDER = Path(__file__).parent.parent / "tests/nn/fixtures"


def main() -> None:
    numbers = torch.arange(24.0)
    model = {
        "channels_last": numbers.reshape(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "view": numbers[4:10].reshape(2, 3).T,
        "half": numbers[:2].half(),
        "bfloat": numbers[:2].bfloat16(),
        "count": torch.tensor(7),
    }
    checkpoint = {"model": model, "args": argparse.Namespace(lr=0.1), "huge": torch.zeros(1).expand(2**31)}
    FOLDER.mkdir(exist_ok=True)
    torch.save(checkpoint, FOLDER / "zip.pth")
    torch.save(checkpoint, FOLDER / "legacy.pth", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    main()
