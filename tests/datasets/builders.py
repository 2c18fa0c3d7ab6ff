"""Small real data sets. An image is known by its number: equal numbers give equal pixels."""

import csv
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
