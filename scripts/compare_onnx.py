#!/usr/bin/env python3
"""Checks that the file of `ebbtide export` gives, in onnxruntime, what `ebbtide predict --dtype f32` gives.

Boxes must agree within 0.1 px, scores within 0.0001, and masks to an IoU of 0.99. It prints the worst of each for each
photo, and exits with 1 if any misses. Without --weights it makes small models of its own: one that it trains, and others
with random weights. It needs onnx, onnxruntime, pycocotools, safetensors and pillow.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from detect_onnx import detect, detect_in_tiles, open_photo, scaled_size, tile_starts
from parity import shapes, small_models
from parity.exported import SCORE_GAP, Agreement, Entry, compare, corners

# In a tile's pixels: `predict` may join an object this near an overlap with another tile's.
SEAM_MARGIN = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="8-bit photos (default: generated ones, of three sizes)")
    parser.add_argument("--ebbtide", default="ebbtide", help="the command (default: %(default)s)")
    parser.add_argument("--weights", help="compare this model")
    parser.add_argument("--size", help="for both commands. A model with tiles then takes whole photos")
    parser.add_argument("--full-masks", action="store_true", help="also compare those that the file pastes, untiled")
    parser.add_argument("--steps", type=int, default=150, help="for the model that it trains (default: %(default)s)")
    return parser.parse_args()


@dataclass
class Runner:
    """Runs both sides with one model and the same flags."""

    command: str
    folder: Path
    full_masks: bool
    flags: tuple[str, ...] = ()

    def adding(self, *flags: str) -> "Runner":
        return replace(self, flags=(*self.flags, *flags))

    def run(self, *arguments: object) -> None:
        command = [self.command, *map(str, arguments), *self.flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(f"ebbtide {arguments[0]} failed:\n{result.stderr}")

    def compare(self, paths: list[Path]) -> Iterator[tuple[list[Entry], Agreement]]:
        file, out = self.folder / "model.onnx", self.folder / "found"
        self.run("export", "--out", file, "--overwrite", *["--full-masks"] * self.full_masks)
        onnx.checker.check_model(file, full_check=True)
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        notes = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}

        # Without a cap, `predict` would raise the model's for a crowded photo.
        flags = f"--device cpu --dtype f32 --no-overlays --masks none --max-detections {notes['max_detections']}"
        self.run("predict", *paths, "--out", out, "--overwrite", *flags.split())
        results = json.loads((out / "results.json").read_text())
        for number, path in enumerate(paths, 1):
            entries = [entry for entry in results if entry["image_id"] == number]
            yield entries, compare_photo(session, notes, open_photo(str(path)), entries)


def compare_photo(
    session: onnxruntime.InferenceSession, notes: dict[str, Any], photo: np.ndarray, entries: list[Entry]
) -> Agreement:
    cut = entries[-1]["score"] if len(entries) == notes["max_detections"] else notes["min_score"]
    if tiling := notes["tiling"]:
        found = [each for each in detect_in_tiles(session, photo, **tiling) if in_one_tile(each.box, photo, **tiling)]
        return compare(found, [entry for entry in entries if in_one_tile(corners(entry), photo, **tiling)], cut)
    has_full_masks = any(output.name == "full_masks" for output in session.get_outputs())
    pasted = session.run(["full_masks"], {"image": photo})[0] if has_full_masks else None
    return compare(detect(session, photo), entries, cut, pasted)


def in_one_tile(box: np.ndarray, photo: np.ndarray, scale: float, side: int, overlap: int) -> bool:
    """On seams the example's merging is simpler than `predict`'s, so only the other objects are compared."""
    lows, highs = box.reshape(2, 2) * scale + [[-SEAM_MARGIN], [SEAM_MARGIN]]
    return all(
        sum(start < high and low < start + side for start in tile_starts(length, side, overlap)) == 1
        for length, low, high in zip(scaled_size(photo, scale), lows, highs)
    )


def check_model(runner: Runner, paths: list[Path]) -> Iterator[tuple[str, bool, Agreement]]:
    results = list(runner.compare(paths))
    yield from ((path.name, agreement.holds, agreement) for path, (_, agreement) in zip(paths, results))
    bests = [(entries[0]["score"], path) for path, (entries, agreement) in zip(paths, results) if agreement.ious]
    if not bests:
        sys.exit("the model finds nothing to compare")
    score, path = min(bests)
    # Above that photo's best score, the heads' last lists are empty.
    [(entries, agreement)] = runner.adding("--min-score", str(min(score + SCORE_GAP, 1))).compare([path])
    yield "no detection", agreement.holds and not entries, agreement


def main() -> None:
    args, verdicts = parse_arguments(), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        runner, photos = Runner(args.ebbtide, folder, args.full_masks), args.photos or shapes.write_photos(folder)
        models = {args.weights: args.weights} if args.weights else small_models.make(runner.run, folder, args.steps)
        runner = runner.adding("--size", args.size) if args.size else runner
        for name, weights in models.items():
            print(name)
            for case, holds, agreement in check_model(runner.adding("--weights", weights), photos):
                print(f"  {'ok' if holds else 'MISS':4}  {case:14} {agreement}", flush=True)
                verdicts.append(holds)
    print(f"{sum(verdicts)} of {len(verdicts)} hold, in onnxruntime {onnxruntime.__version__}")
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
