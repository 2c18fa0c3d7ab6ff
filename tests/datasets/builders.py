"""Small real data sets. An image is known by its number: equal numbers give equal pixels."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from polyvote.images.preprocessing import Preprocessing
from polyvote.training.datasets import Dataset, Part, list_samples, prepare

SIDE = 8


def pixels_of(number: int) -> np.ndarray:
    return np.random.default_rng(number).integers(0, 256, (SIDE, SIDE, 3), np.uint8)


def texture(number, tint=(128, 128, 128)):
    """Blotches of several sizes, as a photo has."""
    random = np.random.default_rng(number)
    layers = (Image.fromarray(np.float32(random.normal(size=(n, n)))) for n in (4, 10, 24))
    grey = sum(np.asarray(layer.resize((96, 96), Image.Resampling.BICUBIC)) for layer in layers)
    return Image.fromarray(np.uint8((14 * grey[..., None] + tint).clip(0, 255)))


def saved_again(picture, cuts=(0, 0, 0, 0), zoom=1, quality=80):
    left, top, right, bottom = np.multiply(cuts, picture.width)
    box, side = (left, top, picture.width - right, picture.height - bottom), round(zoom * 96)
    picture.resize((side, side), box=box).save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def write_image(path: Path, number: int, image_format: str = "PNG") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels_of(number)).save(path, image_format)
    return path


def write_folders(root: Path, folders: Mapping[str, Iterable[int]]) -> Path:
    for folder, numbers in folders.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            write_image(root / folder / f"{number}.png", number)
    return root


def write_table(root: Path, rows: Iterable[tuple[int, str, str, str]]) -> Path:
    """Rows are (number, label, split, group). Images that are there already are used again."""
    root.mkdir(exist_ok=True)
    with (root / "data.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "group"])
        for number, *cells in rows:
            if not (root / f"{number}.png").exists():
                write_image(root / f"{number}.png", number)
            writer.writerow([f"{number}.png", *cells])
    return root / "data.csv"


def open_dataset(data: Path, **options: Any) -> Dataset:
    preprocessing = options.pop("preprocessing", Preprocessing(height=SIDE, width=SIDE))
    return prepare(list_samples(data), preprocessing, scratch=data.parent, **options)


def prepared(data: Path, **options: Any) -> Dataset:
    """A data set with its cache closed, for tests that read no pixels."""
    with open_dataset(data, **options) as dataset:
        return dataset


def parts_by_hash(dataset: Dataset) -> dict[str, Part]:
    return dict(zip(dataset.file_hashes, dataset.parts, strict=True))


def class_sizes(dataset: Dataset, part: Part) -> list[int]:
    targets = dataset.targets[dataset.indices(part)]
    return np.bincount(targets, minlength=len(dataset.labels)).tolist()
