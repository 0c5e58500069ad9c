"""A small generated data set, written in both COCO's and ADE20K's layout.

Each picture is a striped or chequered ground with overlapping shapes. A class has its own outline
and its own range of hues; size, place, angle, shade and noise vary. Masks are the visible parts.
"""

import colorsys
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

SHAPES = {"disc": (24, 0.0), "square": (4, 0.33), "triangle": (3, 0.62)}  # corners, hue
GROUNDS = ("stripes", "checks")
SIZE = (96, 128)
_LEAST_VISIBLE = 0.5


def _ground(rng: np.random.Generator, kind: int) -> np.ndarray:
    y, x = np.indices(SIZE) * 2 * np.pi / rng.uniform(7, 12) + rng.uniform(0, 6)
    pattern = np.sign(np.sin(x) * np.sin(y)) if kind else np.sin(y + x * rng.uniform(-0.3, 0.3))
    shade = rng.uniform(90, 160) + rng.uniform(-15, 15, 3)
    return shade + pattern[..., None] * rng.uniform(20, 40)


def _outline(rng: np.random.Generator, corners: int) -> np.ndarray:
    radius = rng.uniform(14, 28)
    y, x = (rng.uniform(0.7 * radius, side - 0.7 * radius) for side in SIZE)
    canvas = Image.new("1", SIZE[::-1])
    ImageDraw.Draw(canvas).regular_polygon((x, y, radius), corners, rng.uniform(0, 360), fill=1)
    return np.array(canvas)


def _picture(rng: np.random.Generator) -> tuple[Image.Image, int, list[tuple[int, np.ndarray]]]:
    """The picture, its kind of ground, and each shape's class and visible mask."""
    ground = int(rng.integers(len(GROUNDS)))
    pixels = _ground(rng, ground)
    shapes: list[tuple[int, np.ndarray]] = []
    areas: list[int] = []
    for kind in rng.integers(len(SHAPES), size=rng.integers(2, 5)).tolist():
        corners, hue = list(SHAPES.values())[kind]
        mask = _outline(rng, corners)
        behind = [(other, visible & ~mask) for other, visible in shapes]
        if any(m.sum() < _LEAST_VISIBLE * area for (_, m), area in zip(behind, areas, strict=True)):
            continue
        shapes, areas = [*behind, (kind, mask)], [*areas, mask.sum()]
        colour = colorsys.hsv_to_rgb((hue + rng.uniform(-0.08, 0.08)) % 1, *rng.uniform(0.55, 1, 2))
        pixels[mask] = 255 * np.array(colour)
    pixels += rng.normal(0, 6, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), ground, shapes


def _annotation(kind: int, mask: np.ndarray) -> dict[str, Any]:
    encoded = rle.encode(np.asfortranarray(mask, np.uint8))
    return {
        "category_id": kind + 1,
        "bbox": rle.toBbox(encoded).tolist(),
        "area": int(mask.sum()),
        "iscrowd": 0,
        "segmentation": {"size": list(SIZE), "counts": encoded["counts"].decode()},
    }


def _write_split(root: Path, coco_name: str, ade_name: str, count: int, seed: list[int]) -> None:
    rng = np.random.default_rng(seed)
    coco, ade = root / "coco", root / "ade"
    folders = (coco / coco_name, ade / "images" / ade_name, ade / "annotations" / ade_name)
    for folder in (*folders, coco / "annotations"):
        folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number in range(1, count + 1):
        picture, ground, shapes = _picture(rng)
        name = f"{ade_name}_{number:05}"
        labels = np.full(SIZE, ground + 1, np.uint8)  # as in ADE20K, 0 would be unlabelled
        for kind, mask in shapes:
            labels[mask] = len(GROUNDS) + kind + 1
            annotations.append({"image_id": number, **_annotation(kind, mask)})
        for folder in folders[:2]:
            picture.save(folder / f"{name}.jpg", quality=95)
        Image.fromarray(labels).save(folders[2] / f"{name}.png")
        images.append(
            {"id": number, "file_name": f"{name}.jpg", "height": SIZE[0], "width": SIZE[1]}
        )
    truth = {
        "images": images,
        "annotations": [{"id": i, **a} for i, a in enumerate(annotations, 1)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(SHAPES, 1)],
    }
    (coco / "annotations" / f"instances_{coco_name}.json").write_text(json.dumps(truth))


def generate(root: Path, train: int = 400, val: int = 50, seed: int = 0) -> None:
    """Write `root/coco` and `root/ade`. The two splits are drawn independently."""
    _write_split(root, "train2017", "training", train, [seed, 0])
    _write_split(root, "val2017", "validation", val, [seed, 1])
