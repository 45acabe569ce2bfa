"""The Rust side of a comparison, and the folder through which the two sides pass arrays."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from .figures import Arrays

ROOT = Path(__file__).resolve().parents[2]


def add_driver_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where both sides run")
    parser.add_argument("--driver", type=Path, help="a built ebbtide-parity; by default cargo builds it")


class Driver:
    def __init__(self, args: argparse.Namespace, folder: Path, flags: Sequence[str | Path] = ()) -> None:
        cargo = ["cargo", "run", "--quiet", "--manifest-path", ROOT / "testing/parity/Cargo.toml", "--"]
        self.folder = folder
        self.command = [args.driver.resolve()] if args.driver else cargo
        self.command += [*flags, "--cuda"] if args.device == "cuda" else [*flags]

    def run(self, turn: str) -> None:
        if status := subprocess.run([*self.command, turn, self.folder], check=False).returncode:
            sys.exit(f"the driver's turn `{turn}` failed with status {status}")

    def read(self, name: str) -> Arrays:
        return load_file(self.folder / f"{name}.safetensors")

    def write(self, name: str, arrays: Arrays) -> None:
        write_arrays(arrays, self.folder / f"{name}.safetensors")


def write_arrays(arrays: Arrays, path: Path) -> None:
    narrowed = {name: array.int() if array.dtype == torch.int64 else array for name, array in arrays.items()}
    save_file({name: array.cpu().contiguous().clone() for name, array in narrowed.items()}, path)
