#!/usr/bin/env python3
"""Writes vision/data/tests/fixtures: seeded inputs, and what pycocotools, torchvision and Pillow make of them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.models.detection.transform import GeneralizedRCNNTransform

FOLDER = Path(__file__).parent.parent / "vision/data/tests/fixtures"
WIDTH, HEIGHT = 70, 45
Json = dict[str, Any]


def encode(mask: np.ndarray | torch.Tensor) -> str:
    return str(rle.encode(np.asfortranarray(np.asarray(mask), dtype=np.uint8))["counts"].decode())


def rasterise(polygons: list[list[float]]) -> np.ndarray:
    return np.asarray(rle.decode(rle.merge(rle.frPyObjects(polygons, HEIGHT, WIDTH))))


def paste(box: list[float], percents: list[int]) -> str:
    side = round(len(percents) ** 0.5)
    grid = torch.tensor(percents).reshape(1, 1, side, side) / 100
    return encode(paste_masks_in_image(grid, torch.tensor([box]), (HEIGHT, WIDTH))[0, 0] > 0.5)


def masks(random: np.random.Generator) -> list[Json]:
    """Polygons that cross themselves, each other and the image's edges, on whole and fractional coordinates."""
    cases = []
    for case in range(24):
        centre, reach = random.uniform(0, [WIDTH, HEIGHT]), random.choice([3, 15, 60])
        corners = [centre + random.uniform(-reach, reach, (random.integers(3, 7), 2)) for _ in range(1 + case % 4 // 3)]
        polygons = [polygon.round(case % 3).flatten().tolist() for polygon in corners]
        mask, size = rasterise(polygons), random.integers(10, 90, 2).tolist()
        resized = torch.nn.functional.interpolate(torch.tensor(mask)[None, None].float(), size[::-1])[0, 0]
        cases.append({"polygons": polygons, "rle": encode(mask), "area": int(mask.sum())})
        cases[-1] |= {"flipped": encode(mask[:, ::-1]), "size": size, "resized": encode(resized)}
    return cases


def pastes(random: np.random.Generator) -> list[Json]:
    cases = []
    for case in range(16):
        centre, half = random.uniform(0, [WIDTH, HEIGHT]), random.uniform(0.1, 25, 2)
        box = np.concatenate([centre - half, centre + half]).round(2).tolist()
        percents = (random.integers(10, 50, 28**2 if case == 0 else 16) * 2 + 1).tolist()
        cases.append({"bbox": box, "percents": percents, "rle": paste(box, percents)})
    return cases


def sizes(random: np.random.Generator) -> list[list[int]]:
    transform = GeneralizedRCNNTransform(800, 1333, [0.0], [1.0]).eval()
    cases = [[640, 480], [427, 640], [800, 800], [3000, 200], *random.integers(20, 1500, (40, 2)).tolist()]
    return [[*size, *transform.resize(torch.zeros(1, *size[::-1]))[0].shape[:0:-1]] for size in cases]


def resized_photos(random: np.random.Generator) -> Json:
    pixels = torch.tensor(random.integers(0, 256, (5, 7, 3)))
    resized = []
    for width, height in [(3, 2), (9, 6)]:
        planes = pixels.permute(2, 0, 1)[None].double()
        planes = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")
        resized.append([[width, height], planes[0].permute(1, 2, 0).flatten().numpy().round(2).tolist()])
    return {"size": [7, 5], "rgb": pixels.flatten().tolist(), "resized": resized}


def scoring(random: np.random.Generator) -> Json:
    """Crowds, equal scores, duplicates, a photo without objects and one without detections."""
    images = [{"id": at, "file_name": f"{at}.png", "width": WIDTH, "height": HEIGHT} for at in range(8)]
    annotations: list[Json] = []
    found: list[Json] = []
    for image in range(8):
        for place in range(5):
            x, y, w, h = random.integers([0, 0, 12, 12], [40, 20, 30, 25]).tolist()
            label, crowd = int(random.integers(1, 4)), place == 4
            polygons = [[x, y, x + w, y, x + w, y + h, x + w // 2, y + h, x, y + h // 2]]
            runs = {"size": [HEIGHT, WIDTH], "counts": encode(rasterise(polygons))}
            if image != 2:
                annotations.append({"id": len(annotations) + 1, "image_id": image, "category_id": label})
                annotations[-1] |= {"bbox": [x, y, w, h], "area": w * h, "iscrowd": int(crowd)}
                annotations[-1]["segmentation"] = runs if crowd else polygons
            for _ in range(0 if image == 5 else random.integers(1, 3)):
                box = (np.array([x, y, x + w, y + h]) + random.integers(-8, 9, 4) / 4).tolist()
                found.append({"image": image, "bbox": box, "score": int(random.integers(1, 10)) / 10})
                found[-1]["label"] = label if random.random() < 0.85 else int(random.integers(1, 4))
                found[-1]["percents"] = (random.integers(25, 50, 9) * 2 + 1).tolist()
    categories = [{"id": label, "name": name} for label, name in enumerate("abc", 1)]
    dataset = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    return {"dataset": dataset, "detections": found, "scores": coco_scores(json.loads(json.dumps(dataset)), found)}


def coco_scores(dataset: Any, found: list[Json]) -> Json:
    truth = COCO()
    truth.dataset = dataset
    truth.createIndex()
    results: Any = []
    for one in found:
        left, top, right, bottom = one["bbox"]
        results.append({"image_id": one["image"], "category_id": one["label"], "score": one["score"]})
        results[-1]["bbox"] = [left, top, right - left, bottom - top]
        results[-1]["segmentation"] = {"size": [HEIGHT, WIDTH], "counts": paste(one["bbox"], one["percents"])}
    scores = {}
    for kind, name in [("bbox", "box"), ("segm", "mask")]:
        scorer = COCOeval(truth, truth.loadRes(results), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
        scores[f"{name}_ap"], scores[f"{name}_ap50"] = scorer.stats[:2]
        scores[f"{name}_ap_by_class"] = scorer.eval["precision"][:, :, :, 0, -1].mean((0, 1)).tolist()
    return scores


def results(random: np.random.Generator) -> Json:
    """Objects of every size, with stated areas on the borders between sizes, and a photo past the cap of 12."""
    width, height = 260, 200
    images = [{"id": id_, "file_name": f"{id_}.png", "width": width, "height": height} for id_ in [9, 2, 5, 7]]
    annotations: list[Json] = []
    found: list[Json] = []
    for image, count in zip([9, 2, 5], [16, 6, 6], strict=True):
        for place in range(count):
            x, y = random.uniform(0, [110, 60]).round(1).tolist()
            w, h = (random.uniform(0.7, 1, 2) * random.choice([25, 70, 140])).round(1).tolist()
            category = 3 if image == 9 else int(random.choice([0, 3, 8]))
            area = {1: 32**2, 2: 96**2}.get(place, round(w * h * 0.8))
            annotations.append({"id": len(annotations) + 1, "image_id": image, "category_id": category})
            annotations[-1] |= {"bbox": [x, y, w, h], "area": area, "iscrowd": int(place == 5)}
            annotations[-1]["segmentation"] = [np.round([x, y, x + w, y, x + w, y + h, x, y + h / 2], 1).tolist()]
            for _ in range(random.integers(0, 3)):
                a, b, c, d = (np.array([x, y, w, h]) + random.normal(0, w / 20, 4)).round(1).tolist()
                runs = rle.frPyObjects([[a, b, a + c, b, a + c, b + d, a, b + d / 2]], height, width)[0]
                found.append({"image_id": image if random.random() < 0.9 else 7, "category_id": category})
                found[-1] |= {"score": int(random.integers(1, 10)) / 10, "bbox": [a, b, c, d]}
                found[-1]["segmentation"] = {"size": [height, width], "counts": runs["counts"].decode()}
    categories = [{"id": id_, "name": f"class {id_}"} for id_ in [8, 0, 3, 4]]
    dataset = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    cases = []
    for without, cap in [("", 100), ("", 12), ("bbox", 100), ("segmentation", 100)]:
        own = [{key: value for key, value in one.items() if key != without} for one in found]
        kinds = ["bbox"] if without == "segmentation" else ["bbox", "segm"]
        cases.append({"without": without, "cap": cap} | {kind: coco_stats(dataset, own, kind, cap) for kind in kinds})
    return {"dataset": dataset, "results": found, "cases": cases}


def coco_stats(dataset: Json, found: list[Json], kind: Any, cap: int) -> list[float]:
    truth = COCO()
    truth.dataset = json.loads(json.dumps(dataset))
    truth.createIndex()
    scorer = COCOeval(truth, truth.loadRes(json.loads(json.dumps(found))), kind)
    scorer.params.maxDets = [1, 10, cap]
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    # Its first figure looks for a cap of 100, whatever the cap is.
    precision = scorer.eval["precision"][:, :, :, 0, -1]
    return [precision[precision >= 0].mean(), *scorer.stats[1:]]


def photos() -> Json:
    """Saves photos of four flat quarters. Gives each one's upright size, and the colour in each quarter's middle."""
    quarters = np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [200, 200, 200]]], np.uint8)
    photo = Image.fromarray(quarters.repeat(16, 0).repeat(32, 1))
    photo.convert("CMYK").save(FOLDER / "cmyk.jpg", optimize=True)
    photo.convert("L").save(FOLDER / "grey.jpg", optimize=True)
    photo.convert("P").save(FOLDER / "palette.png")
    photo.save(FOLDER / "progressive.jpg", progressive=True)
    photo.save(FOLDER / "lossless.webp", lossless=True)
    photo.save(FOLDER / "deflated.tiff", compression="tiff_adobe_deflate")
    for orientation in [3, 6, 7]:
        exif = Image.Exif()
        exif[0x0112] = orientation
        photo.save(FOLDER / f"exif{orientation}.jpg", exif=exif, optimize=True)
    seen = {}
    for path in sorted(path for path in FOLDER.iterdir() if path.suffix != ".json"):
        upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        width, height = upright.size
        seen[path.name] = [
            upright.size,
            np.asarray(upright)[height // 4 :: height // 2, width // 4 :: width // 2].tolist(),
        ]
    return seen


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    makers = [masks, pastes, sizes, resized_photos, scoring, results]
    fixtures = {make.__name__: make(np.random.default_rng(0)) for make in makers}
    for name, fixture in (fixtures | {"photos": photos()}).items():
        (FOLDER / f"{name}.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
