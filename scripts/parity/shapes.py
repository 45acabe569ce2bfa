"""Generated photos of coloured shapes on noise, which a small detector learns in a hundred steps."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

TURN = np.linspace(0, 2 * np.pi, 24, endpoint=False)
# Each class's colour, and its corners from -1 to 1.
KINDS = {
    "ellipse": ((210, 60, 60), np.stack([np.cos(TURN), np.sin(TURN)], 1)),
    "rectangle": ((60, 210, 60), np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])),
    "triangle": ((70, 90, 220), np.array([[0, -1], [1, 1], [-1, 1]])),
}


def draw(path: Path, size: tuple[int, int], cell: int, share: float, seed: int) -> list[tuple[int, list[float]]]:
    """Puts a shape in about `share` of the cells of a grid, and gives each one's label and polygon."""
    random = np.random.default_rng(seed)
    photo, shapes = Image.new("RGB", size, (30, 30, 30)), []
    for corner in np.ndindex(size[0] // cell, size[1] // cell):
        if random.random() < share:
            kind = int(random.integers(len(KINDS)))
            colour, corners = list(KINDS.values())[kind]
            half = random.uniform(0.2, 0.45, 2) * cell
            centre = np.array(corner) * cell + random.uniform(half, cell - half)
            polygon = (centre + corners * half).flatten().tolist()
            ImageDraw.Draw(photo).polygon(polygon, colour)
            shapes.append((kind + 1, polygon))
    noise = random.integers(16, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(np.asarray(photo) + noise).save(path, compress_level=1)
    return shapes


def write_set(folder: Path, count: int, side: int) -> None:
    """Square photos of up to four shapes, and their COCO file."""
    folder.mkdir(parents=True)
    photos, objects = [], []
    for index in range(count):
        photos.append({"id": index, "file_name": f"{index}.png", "width": side, "height": side})
        for label, polygon in draw(folder / f"{index}.png", (side, side), side // 2, 0.7, index):
            objects.append({"image_id": index, "category_id": label, "segmentation": [polygon]})
    coco = {
        "images": photos,
        "annotations": [each | {"id": index} for index, each in enumerate(objects)],
        "categories": [{"id": label, "name": name} for label, name in enumerate(KINDS, 1)],
    }
    (folder / "_annotations.coco.json").write_text(json.dumps(coco))


def write_photos(folder: Path) -> list[Path]:
    """One without shapes, a small one, an upright one, and one so wide that its longer side limits the resizing."""
    paths = [folder / "blank.png"]
    draw(paths[0], (200, 200), 200, 0, 0)
    for seed, (width, height) in enumerate([(83, 71), (480, 641), (1203, 517)]):
        paths.append(folder / f"{width}x{height}.png")
        draw(paths[-1], (width, height), min(width, height) // 2, 0.8, 1000 + seed)
    return paths
