#!/usr/bin/env python3
"""Finds the objects in photos with a file from `ebbtide export`: detect_onnx.py model.onnx PHOTO...

It needs onnxruntime, numpy and pillow.
"""

import json
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import compress, product

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageOps


@dataclass
class Found:
    box: np.ndarray
    label: int
    score: float
    probabilities: np.ndarray


@dataclass
class Piece:
    """What one tile has seen of an object."""

    found: Found
    tile: tuple[int, ...]
    is_cut: bool


def detect(session: InferenceSession, image: np.ndarray) -> list[Found]:
    """In one photo or tile, which is RGB as uint8 [height, width, 3]."""
    boxes, labels, scores, masks = session.run(["boxes", "labels", "scores", "masks"], {"image": image})
    return list(map(Found, boxes, labels.tolist(), scores.tolist(), masks))


def resize(image: np.ndarray, size: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The part from `start` to `end` of [height, width, channels] resized to `size`, all three being x, y.

    It is bilinear without antialiasing, as OpenCV's INTER_LINEAR is and pillow's `resize` is not.
    """
    (left, right, across), (top, bottom, down) = map(taps, image.shape[1::-1], size, start, end)
    upper, lower = (image[np.ix_(y, left)] * (1 - across) + image[np.ix_(y, right)] * across for y in (top, bottom))
    return upper * (1 - down[:, None]) + lower * down[:, None]


def taps(length: int, resized: int, first: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel of an axis: the two old ones around it, and the second's share."""
    centres = np.arange(first, end, dtype=np.float32) + 0.5
    source = (np.float32(length / resized) * centres - 0.5).clip(0)
    return source.astype(int), np.minimum(source.astype(int) + 1, length - 1), source[:, None] % 1


def paste_window(found: Found, height: int, width: int) -> tuple[tuple[slice, slice], np.ndarray]:
    """The rows and columns of the photo around the object, and its pixels there. The cost follows the box's area."""
    low, high = found.box[:2], found.box[2:]
    centre, half = (low + high) / 2, (high - low) / 2 * np.float32(30 / 28)
    first, end = (centre - half).astype(int), (centre + half).astype(int) + 1
    (left, top), (right, bottom) = window = np.clip([first, end], 0, [width, height])
    grid = np.pad(found.probabilities, 1)[..., None]
    return (slice(top, bottom), slice(left, right)), resize(grid, end - first, *(window - first))[..., 0] > 0.5


def paste(found: Found, height: int, width: int) -> np.ndarray:
    """The object's pixels, as bool [height, width]."""
    mask, (window, pixels) = np.zeros((height, width), bool), paste_window(found, height, width)
    mask[window] = pixels
    return mask


def scaled_size(photo: np.ndarray, scale: float) -> np.ndarray:
    return np.maximum((np.array(photo.shape[1::-1]) * scale + 0.5).astype(int), 1)


def tile_starts(length: int, side: int, overlap: int) -> list[int]:
    """Spread evenly from border to border."""
    spare = max(length - side, 0)
    steps = -(-spare // (side - overlap))
    return [step * spare // max(steps, 1) for step in range(steps + 1)]


def detect_in_tiles(session: InferenceSession, photo: np.ndarray, scale: float, side: int, overlap: int) -> list[Found]:
    """An object that is larger than the overlap may come in parts, or with a part missing."""
    scaled, pieces = scaled_size(photo, scale), []
    for tile in product(*(tile_starts(length, side, overlap) for length in scaled)):
        start, end = np.array(tile), np.minimum(np.add(tile, side), scaled)
        # The tile's edges, at infinity where no neighbour lies beyond them.
        before, after = np.where(start > 0, start, -np.inf), np.where(end < scaled, end, np.inf)
        for found in detect(session, (resize(photo, scaled, start, end) + 0.5).astype(np.uint8)):
            low, high = corners = found.box.reshape(2, 2) + start
            found.box = (corners * photo.shape[1::-1] / scaled).astype(np.float32).flatten()
            # A neighbour has a better view of what ends before the middle of their overlap.
            if np.min([high - before, after - low]) >= overlap / 2:
                pieces.append(Piece(found, tile, is_cut=np.min([low - before, after - high]) < 3))
    return merge(pieces, side)


def merge(pieces: list[Piece], side: int) -> list[Found]:
    """Drops each piece that lies mostly within a better one of its class from another tile. Whole ones are better."""
    pieces = sorted(pieces, key=lambda piece: (piece.is_cut, -piece.found.score))
    boxes, labels = np.array([piece.found.box for piece in pieces]), np.array([piece.found.label for piece in pieces])
    tiles, is_kept = np.array([piece.tile for piece in pieces]), np.zeros(len(pieces), bool)
    # Tiles that overlap start in the same cell of this grid, or in neighbouring ones.
    cells, nearby = [(piece.tile[0] // side, piece.tile[1] // side) for piece in pieces], defaultdict(list)
    for (at, (x, y)), right, down in product(enumerate(cells), (-1, 0, 1), (-1, 0, 1)):
        nearby[x + right, y + down].append(at)
    candidates = {cell: np.array(indices) for cell, indices in nearby.items()}
    for at, box in enumerate(boxes):
        near = candidates[cells[at]]
        rivals = boxes[near[is_kept[near] & (labels[near] == labels[at]) & (tiles[near] != tiles[at]).any(1)]]
        shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(1)
        is_kept[at] = (shared <= (box[2:] - box[:2]).prod() / 2).all()
    return sorted((piece.found for piece in compress(pieces, is_kept)), key=lambda found: -found.score)


def open_photo(path: str) -> np.ndarray:
    """An 8-bit photo, upright."""
    image = Image.open(path)
    # pillow would clip or cut the values, and only the decoder's raw mode tells that a colour photo has 16 bits.
    if image.mode[0] in "IF" or re.search(";16[BLN]", str(image.tile)):
        raise ValueError(f"{path} has over 8 bits a sample: make it 8-bit under the model's `contrast` first")
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    session = InferenceSession(sys.argv[1])
    notes = session.get_modelmeta().custom_metadata_map
    classes, tiling = json.loads(notes["classes"]), json.loads(notes["tiling"])
    for path in sys.argv[2:]:
        photo = open_photo(path)
        for found in detect_in_tiles(session, photo, **tiling) if tiling else detect(session, photo):
            box, pixels = found.box.round().astype(int).tolist(), paste_window(found, *photo.shape[:2])[1].sum()
            print(f"{path}: {classes[found.label - 1]} {found.score:.2f} at {box}, {pixels} pixels")


if __name__ == "__main__":
    main()
