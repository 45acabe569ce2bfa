#!/usr/bin/env python3
"""Generates large photos of small objects, and scores the objects on the tiles' seams against the others.

    large_photos.py generate DATA
    ebbtide train DATA --out RUN
    ebbtide predict DATA/valid --weights RUN/model.safetensors --out FOUND --no-overlays --masks none
    large_photos.py score DATA/valid FOUND/results.json --weights RUN/model.safetensors

An object is on a seam if a tile's edge cuts its box, or the line halfway through an overlap does. `score` prints one
JSON line with mask AP50 and AP75 for all objects, for those on seams and for the others. Every detection counts.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Entry = dict[str, Any]

ANNOTATIONS = "_annotations.coco.json"
CLASSES = ["disc", "square", "triangle"]
COLOURS = np.array([[205, 80, 70], [90, 190, 90], [90, 120, 220]])
NEIGHBOURS = 0.1  # The share of objects that are put right beside the one before.
CELL = 64  # Of the grid that finds the objects near a detection.


def shape(label: int, side: float, angle: float) -> np.ndarray:
    """A mask about `side` pixels across, cropped to its pixels."""
    y, x = (np.mgrid[-int(side) : int(side), -int(side) : int(side)] + 0.5) / (side / 2)
    if label == 0:
        mask = x**2 + y**2 <= 1
    else:
        edges, reach = (4, 0.8) if label == 1 else (3, 0.62)
        normals = angle + 2 * np.pi * np.arange(edges) / edges
        mask = np.all([x * np.cos(normal) + y * np.sin(normal) <= reach for normal in normals], axis=0)
    return mask[np.ix_(mask.any(axis=1), mask.any(axis=0))]


def background(width: int, height: int, random: np.random.Generator) -> np.ndarray:
    """Blotches at two scales, of which the finer is that of the objects."""
    pixels = np.zeros((height, width, 3), np.uint8)
    for scale, channels, most in [(400, 3, 70), (16, 1, 60)]:
        coarse = random.integers(15, most, (height // scale + 2, width // scale + 2, channels), np.uint8)
        pixels += np.asarray(Image.fromarray(np.repeat(coarse, 3 // channels, axis=2)).resize((width, height)))
    return pixels


def run_lengths(mask: np.ndarray, left: int, top: int, width: int, height: int) -> list[int]:
    columns, rows = np.nonzero(mask.T)
    places = (columns + left) * height + rows + top
    changes = np.setxor1d(places, places + 1)
    return np.diff(changes[changes < width * height], prepend=0, append=width * height).tolist()


def draw_photo(args: argparse.Namespace, random: np.random.Generator) -> tuple[np.ndarray, list[Entry]]:
    """An object that would cover another, or stick out of the photo, is left out."""
    width, height = args.width, args.height
    pixels, taken = background(width, height, random), np.zeros((height, width), bool)
    objects: list[Entry] = []
    for _ in range(args.objects):
        label = int(random.integers(len(CLASSES)))
        mask = shape(label, args.object_size * random.uniform(0.8, 1.2), random.uniform(0, 2 * np.pi))
        (rows, columns), left, top = mask.shape, int(random.integers(width)), int(random.integers(height))
        if objects and random.random() < NEIGHBOURS:
            left, top = objects[-1]["bbox"][0] + objects[-1]["bbox"][2], objects[-1]["bbox"][1]
        window = np.s_[top : top + rows, left : left + columns]
        if taken[window].shape != mask.shape or taken[window][mask].any():
            continue
        taken[window] |= mask
        pixels[window][mask] = COLOURS[label] + random.integers(-30, 20, 3)
        runs = {"size": [height, width], "counts": run_lengths(mask, left, top, width, height)}
        box, area = [left, top, columns, rows], int(mask.sum())
        objects.append({"category_id": label + 1, "bbox": box, "area": area, "iscrowd": 0, "segmentation": runs})
    return pixels + random.integers(0, 12, (height, width, 1), np.uint8), objects


def generate(args: argparse.Namespace) -> None:
    for number, (split, photos) in enumerate([("train", args.train), ("valid", args.valid)]):
        folder = args.data / split
        folder.mkdir(parents=True)
        images: list[Entry] = []
        annotations: list[Entry] = []
        for photo in range(1, photos + 1):
            pixels, objects = draw_photo(args, np.random.default_rng([args.seed, number, photo]))
            Image.fromarray(pixels).save(folder / f"{photo}.jpg", quality=92)
            images.append({"id": photo, "file_name": f"{photo}.jpg", "width": args.width, "height": args.height})
            annotations += [
                {**one, "id": at, "image_id": photo} for at, one in enumerate(objects, len(annotations) + 1)
            ]
        categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)]
        labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (folder / ANNOTATIONS).write_text(json.dumps(labels))
        print(f"{folder}: {photos} photos, {len(annotations)} objects")


def decompress(text: str) -> list[int]:
    """COCO's string form of run lengths: signed numbers in groups of five bits, from the fourth on as differences."""
    counts: list[int] = []
    groups: list[int] = []
    for code in text.encode():
        groups.append((code - 48) % 32)
        if code - 48 < 32:
            value = sum(group * 32**at for at, group in enumerate(groups)) - (groups[-1] >= 16) * 32 ** len(groups)
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            groups = []
    return counts


@dataclass
class Instance:
    """A true object or a detection."""

    pixels: set[int]
    cells: list[tuple[int, int]]
    is_on_seam: bool
    score: float

    @staticmethod
    def of(entry: Entry, seams: list[np.ndarray]) -> "Instance":
        counts, (left, top, width, height) = entry["segmentation"]["counts"], entry["bbox"]
        ends = np.cumsum(decompress(counts) if isinstance(counts, str) else counts).tolist()
        pixels = {at for start, end in zip(ends[::2], ends[1::2]) for at in range(start, end)}
        spans = [(left, left + width), (top, top + height)]
        columns, rows = (range(int(low) // CELL, int(high) // CELL + 1) for low, high in spans)
        is_cut = any(((lines > low) & (lines < high)).any() for lines, (low, high) in zip(seams, spans))
        return Instance(pixels, [(x, y) for x in columns for y in rows], is_cut, entry.get("score", 1.0))


def seam_lines(length: int, scale: float, side: int, overlap: int) -> np.ndarray:
    """Along one axis, in the photo's pixels."""
    scaled = max(1, int(length * scale + 0.5))
    if scaled <= side:
        return np.array([])
    steps = -(-(scaled - side) // (side - overlap))
    starts = [step * (scaled - side) // steps for step in range(steps + 1)]
    lines = [[later, (later + earlier + side) / 2, earlier + side] for earlier, later in pairwise(starts)]
    return np.ravel(lines) * length / scaled


def match(objects: list[Instance], found: list[Instance], least_iou: float) -> Iterator[tuple[float, bool, bool]]:
    """Each detection's score, whether it is right, and whether it is on a seam: a right one is where its object is."""
    near = defaultdict(list)
    for at, one in enumerate(objects):
        for cell in one.cells:
            near[cell].append(at)
    taken: set[int] = set()
    for one in sorted(found, key=lambda one: -one.score):
        free = {at for cell in one.cells for at in near[cell]} - taken
        ious = [(len(one.pixels & objects[at].pixels) / len(one.pixels | objects[at].pixels), at) for at in free]
        iou, best = max(ious, default=(0.0, 0))
        if iou >= least_iou:
            taken.add(best)
        yield one.score, iou >= least_iou, (objects[best] if iou >= least_iou else one).is_on_seam


def average_precision(verdicts: list[tuple[float, bool]], objects: int) -> float:
    """At COCO's 101 recalls."""
    right = np.cumsum([is_right for _, is_right in sorted(verdicts, key=lambda verdict: -verdict[0])])
    precisions = np.append(right / np.arange(1, len(right) + 1), 0)
    best = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(best[np.searchsorted(right / objects, np.linspace(0, 1, 101))].mean())


def read_tiling(args: argparse.Namespace) -> Entry:
    if args.tiling:
        return {"scale": args.tiling[0], "side": int(args.tiling[1]), "overlap": int(args.tiling[2])}
    with args.weights.open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__", {})
    if "tiling" not in metadata:
        raise SystemExit(f"{args.weights} has no tiling: give --tiling")
    return json.loads(metadata["tiling"])


def score(args: argparse.Namespace) -> None:
    labels, tiling = json.loads((args.data / ANNOTATIONS).read_text()), read_tiling(args)
    photos = {image["id"]: image["file_name"] for image in labels["images"]}
    classes = {category["id"]: category["name"] for category in labels["categories"]}
    seams = {
        image["file_name"]: [seam_lines(image[side], **tiling) for side in ["width", "height"]]
        for image in labels["images"]
    }
    objects, found = defaultdict(list), defaultdict(list)
    for entry in labels["annotations"]:
        photo = photos[entry["image_id"]]
        objects[classes[entry["category_id"]], photo].append(Instance.of(entry, seams[photo]))
    for entry in json.loads(args.results.read_text()):
        photo = Path(entry["file_name"]).name
        found[entry["category_name"], photo].append(Instance.of(entry, seams[photo]))

    groups = {"all": [False, True], "on_seams": [True], "others": [False]}
    report: Entry = {group: {} for group in groups}
    for key, least_iou in [("mask_ap50", 0.5), ("mask_ap75", 0.75)]:
        verdicts = {
            name: [one for photo in seams for one in match(objects[name, photo], found[name, photo], least_iou)]
            for name in classes.values()
        }
        for group, kinds in groups.items():
            counts = {
                name: sum(one.is_on_seam in kinds for photo in seams for one in objects[name, photo])
                for name in verdicts
            }
            aps = [
                average_precision([one[:2] for one in verdicts[name] if one[2] in kinds], count)
                for name, count in counts.items()
                if count
            ]
            report[group] |= {"objects": sum(counts.values()), key: round(float(np.mean(aps)), 4) if aps else None}
    print(json.dumps({"tiling": tiling, **report}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    generating = commands.add_parser("generate", help="write DATA/train and DATA/valid as COCO")
    generating.set_defaults(run=generate)
    generating.add_argument("data", type=Path)
    defaults = {"train": 12, "valid": 4, "width": 4000, "height": 7000, "objects": 1500, "object-size": 20, "seed": 0}
    for flag, default in defaults.items():
        generating.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
    scoring = commands.add_parser("score", help="score the results of `ebbtide predict` on a generated set")
    scoring.set_defaults(run=score)
    scoring.add_argument("data", type=Path, help="such as DATA/valid")
    scoring.add_argument("results", type=Path)
    tiling = scoring.add_mutually_exclusive_group(required=True)
    tiling.add_argument("--weights", type=Path, help="the model, whose file says where the seams are")
    tiling.add_argument("--tiling", type=float, nargs=3, metavar=("SCALE", "SIDE", "OVERLAP"))
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
