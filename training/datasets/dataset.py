"""A data set that is ready to train on, and the part of one that a training loop sees."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Indices, Pixels
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import DataError
from polyvote.common.files import hash_bytes, hash_pixels
from polyvote.images.inputs import read_file
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.provenance import Used
from polyvote.training.datasets.check import check_images
from polyvote.training.datasets.corrections import apply_feedback
from polyvote.training.datasets.decoding import (
    Image,
    OnProgress,
    PixelCache,
    decode_all,
    link_near_duplicates,
)
from polyvote.training.datasets.folds import assign_folds
from polyvote.training.datasets.samples import COPIES, Listing
from polyvote.training.datasets.splits import SET_ASIDE, Part, assign_parts, find_clusters
from polyvote.training.wording import count, some

Levels = NDArray[np.uint8] | NDArray[np.float32]
"""Images [n, height, width, 3] on a scale of 0 to 255. Floats may stray outside it."""


class Dataset:
    """Checked, decoded and split images. Lists and arrays have one entry for each kept image."""

    def __init__(
        self,
        images: Sequence[Image],
        parts: Sequence[Part],
        cache: PixelCache,
        preprocessing: Preprocessing,
        notes: list[str],
        listed_labels: set[str],
        skipped_files: int,
    ) -> None:
        self.samples = [image.sample for image in images]
        self.file_hashes = [image.file_hash for image in images]
        self.pixel_hashes = [image.pixel_hash for image in images]
        self.perceptual_hashes = [image.perceptual_hash for image in images]
        self.parts = list(parts)
        self.folds = assign_folds(images, parts)
        self.labels = tuple(sorted({sample.label for sample in self.samples}))
        self.skipped_files, self.listed_labels = skipped_files, listed_labels
        self.skipped_labels = tuple(sorted(listed_labels - set(self.labels)))
        target_of = {label: target for target, label in enumerate(self.labels)}
        self.targets = np.array([target_of[sample.label] for sample in self.samples], np.int64)
        self.preprocessing = preprocessing
        self.notes = notes
        self._slots = [image.slot for image in images]
        self._cache = cache

    @property
    def fingerprint(self) -> str:
        """Changes with the files' contents, labels and parts, but not their paths or order."""
        labels = [sample.label for sample in self.samples]
        rows = sorted(zip(self.file_hashes, labels, self.parts, strict=True))
        return hash_bytes(json.dumps(rows).encode())

    @property
    def is_grouped(self) -> bool:
        """Whether the user has said, of most images, which others they are related to."""
        return 2 * sum(not (s.group or COPIES).startswith(COPIES) for s in self.samples) > len(self)

    def indices(self, part: Part) -> NDArray[np.intp]:
        return np.flatnonzero([own == part for own in self.parts])

    def pixels(self, indices: Sequence[int] | NDArray[np.integer]) -> Pixels:
        """uint8 [len(indices), height, width, 3], newly read and the caller's to change."""
        return self._cache.read([self._slots[index] for index in indices])

    def used(self, indices: NDArray[np.integer]) -> Used:
        hashes = (
            kind[index] for kind in (self.file_hashes, self.pixel_hashes) for index in indices
        )
        groups = (self.samples[index].group_key for index in indices)
        looks = (self.perceptual_hashes[index] for index in indices)
        return Used(*(frozenset(filter(None, each)) for each in (hashes, groups, looks)))

    def at_size(self, side: int, scratch: Path) -> Self:
        """The same images in the same parts, decoded again for another input size."""
        other = copy.copy(self)
        other.preprocessing = self.preprocessing.model_copy(update={"height": side, "width": side})
        other._cache, other._slots, other.pixel_hashes = PixelCache(scratch, side, side), [], []
        decode = other.preprocessing.decode
        for pixels in map_ahead(lambda sample: decode(read_file(sample.path)), self.samples):
            other._slots.append(other._cache.append(pixels))
            other.pixel_hashes.append(hash_pixels(pixels))
        return other

    def close(self) -> None:
        self._cache.close()

    def __len__(self) -> int:
        return len(self.samples)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prepare(
    listing: Listing,
    preprocessing: Preprocessing,
    *,
    scratch: Path,
    skip_bad: bool = False,
    known: Mapping[str, Part] = MappingProxyType({}),
    on_progress: OnProgress | None = None,
) -> Dataset:
    """Decode, check and split a data set, or raise one `DataError` that reports every problem.

    Pixels are cached in the folder `scratch`. `known` maps file hashes to the parts that they had
    in earlier versions. `on_progress` is called with the number of files done, and of all files.
    """
    own = (sample.label for sample in listing.samples if not sample.is_feedback)
    labels = {*listing.empty_classes, *own}
    cache = PixelCache(scratch, preprocessing.height, preprocessing.width)
    with ExitStack() as on_failure:
        on_failure.callback(cache.close)
        fitted, images, bad_files = decode_all(listing.samples, preprocessing, cache, on_progress)
        images, bad_files, on_feedback = apply_feedback(images, bad_files)
        classes = labels | {image.sample.label for image in images}
        images = link_near_duplicates(images, cache.pixels_of)
        images, left_out = check_images(images, bad_files, classes, skip_bad=skip_bad)
        images, parts, on_copies = _split(images, known)
        on_failure.pop_all()
    notes = [
        *listing.notes,
        *on_feedback,
        *left_out,
        *on_copies,
        *_split_notes(images, parts, known),
        *_range_notes(fitted),
    ]
    return Dataset(images, parts, cache, fitted, notes, labels, len(bad_files))


def _split(
    images: list[Image], known: Mapping[str, Part]
) -> tuple[list[Image], list[Part], list[str]]:
    """With near-duplicates kept together if any split allows that, and a note on them."""
    sets = [
        own for own in find_clusters(images, by_group=False) if len({x.pixel_hash for x in own}) > 1
    ]
    if not sets:
        return images, assign_parts(images, known), []
    found = f"{sum(map(len, sets)):,} images have near-duplicates"
    try:
        return images, assign_parts(images, known), [f"{found}, with which they share a split."]
    except DataError:
        apart = [replace(image, perceptual_hash=None, near_duplicates=None) for image in images]
        note = f"{found}, too many to keep together. The figures will be too good."
        return apart, assign_parts(apart, known), [note]


def _range_notes(fitted: Preprocessing) -> Iterator[str]:
    if span := fitted.reading.intensity_range:
        yield f"High-bit-depth files are shown with {span[0]:g} as black and {span[1]:g} as white."
        if fitted.reading.accepts_8bit:
            yield "The data set has 8-bit files too, which are taken as they are."


def _split_notes(
    images: Sequence[Image], parts: Sequence[Part], known: Mapping[str, Part]
) -> Iterator[str]:
    """Where the split had to differ from what a user would expect."""
    placed = list(zip(images, parts, strict=True))
    moved = [
        image.sample.path for image, part in placed if known.get(image.file_hash, part) != part
    ]
    if moved:
        yield f"Moved {count(len(moved), 'image')} to another part than before: {some(moved)}."

    labels = {image.sample.label for image in images}
    for wanted in SET_ASIDE:
        present = {image.sample.label for image, part in placed if part == wanted}
        if absent := sorted(labels - present):
            yield f"The {wanted} part has no images of {some([repr(label) for label in absent])}."

    learned, available = parts.count("train"), len(parts) - parts.count("test")
    if any(image.sample.split == "val" for image in images):
        if len({part for image, part in placed if image.sample.split == "val"}) == 1:
            yield "The given val cannot be halved, so some training images are set aside as well."
    elif 2 * learned <= available:
        yield (
            f"Only {learned:,} of {available:,} images are learned from: there are too few images "
            "or groups to set less aside for tuning and check."
        )


def by_turns(targets: Indices) -> Indices:
    """An order with one image of each class before a second of any."""
    order = np.argsort(targets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return order[np.argsort(turns, kind="stable")]


class ImageSet(Protocol):
    @property
    def targets(self) -> Indices:
        """Each image's class."""

    def pixels(self, indices: Indices, epoch: int = 0) -> Levels:
        """A new array, always the same for one index and epoch. Safe to call from threads."""


@dataclass(frozen=True)
class Subset:
    """Some of a data set's images, as they were decoded."""

    dataset: Dataset
    chosen: Indices

    @property
    def targets(self) -> Indices:
        return self.dataset.targets[self.chosen]

    def pixels(self, indices: Indices, epoch: int = 0) -> Levels:
        return self.dataset.pixels(self.chosen[indices])
