"""Decodes every image of a data set once, into a file, so that memory does not grow with it."""

import math
import os
import statistics
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import ImageError, StorageError
from polyvote.common.files import hash_bytes, hash_pixels
from polyvote.common.options import MAX_PIXELS
from polyvote.images import Intensities, Reading, fit_reading, measure_intensity
from polyvote.images.inputs import read_file
from polyvote.images.near_duplicates import (
    FIXED_SCENE_IMAGES,
    find_near_duplicates,
    perceptual_hash,
    thumbnail,
)
from polyvote.images.preprocessing import Preprocessing
from polyvote.images.read import read_picture
from polyvote.training.datasets.samples import Sample

OnProgress = Callable[[int, int], None]

_FILES_MEASURED = 9


@dataclass(frozen=True)
class InMemoryPixels:
    """What a `PixelCache` becomes in another process."""

    images: Pixels

    def read(self, slots: Sequence[int]) -> Pixels:
        return self.images[np.array(slots, np.intp)]


class PixelCache:
    """Images of one size in a file with no name, which vanishes however the process ends.

    The file is read, not mapped, because mapped pages count as the process's own memory.
    """

    def __init__(self, folder: Path, height: int, width: int) -> None:
        self._folder = folder
        self._shape = (height, width, 3)
        self._image_bytes = math.prod(self._shape)
        self._length = 0
        self._seeking = threading.Lock()
        with self._storing():
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def append(self, pixels: Pixels) -> int:
        """Store uint8 [height, width, 3] and return its slot. All appends come before any read."""
        unwritten = memoryview(pixels.tobytes())
        with self._storing():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._length += 1
        return self._length - 1

    def read(self, slots: Sequence[int]) -> Pixels:
        """uint8 [len(slots), height, width, 3]. Safe in several threads or forked processes."""
        batch = np.empty((len(slots), *self._shape), np.uint8)
        for image, slot in zip(batch, slots, strict=True):
            data = self._read_at(slot * self._image_bytes)
            image[...] = np.frombuffer(data, np.uint8).reshape(self._shape)
        return batch

    def pixels_of(self, image: Image) -> Pixels:
        return np.asarray(self.read([image.slot])[0])

    def close(self) -> None:
        self._file.close()

    def __reduce__(self) -> tuple[type[InMemoryPixels], tuple[Pixels]]:
        """One array, of which Ray keeps a single copy on each machine."""
        mapped = np.memmap(self._file, np.uint8, "r", shape=(self._length, *self._shape))
        return InMemoryPixels, (np.asarray(mapped),)

    def _read_at(self, offset: int) -> bytes:
        if sys.platform == "win32":
            with self._seeking:
                self._file.seek(offset)
                return self._file.read(self._image_bytes)
        return os.pread(self._file.fileno(), self._image_bytes, offset)

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"decoded images cannot be stored in {self._folder}: {error.strerror}. "
                f"They take {self._image_bytes / 1000:,.0f} MB for every 1,000 images; "
                "free some space or choose a smaller --size."
            ) from error


@dataclass(frozen=True, slots=True)
class Image:
    """A sample whose pixels are in the cache, at `slot`."""

    sample: Sample
    file_hash: str
    pixel_hash: str
    slot: int
    perceptual_hash: str | None = None
    near_duplicates: int | None = None
    """A number that it shares with its near-duplicates, if it has any."""


@dataclass(frozen=True, slots=True)
class BadFile:
    sample: Sample
    code: str
    reason: str


@dataclass(frozen=True, slots=True)
class _Decoded:
    pixels: Pixels
    file_hash: str
    pixel_hash: str


def decode_all(
    samples: Sequence[Sample],
    preprocessing: Preprocessing,
    cache: PixelCache,
    on_progress: OnProgress | None,
) -> tuple[Preprocessing, list[Image], list[BadFile]]:
    """The fitted preprocessing, then the good and the bad files in the order of `samples`."""
    outcomes: dict[int, Image | BadFile] = {}

    def record(index: int, result: _Decoded | BadFile) -> None:
        if isinstance(result, BadFile):
            outcomes[index] = result
        else:
            slot = cache.append(result.pixels)
            outcomes[index] = Image(samples[index], result.file_hash, result.pixel_hash, slot)
        if on_progress:
            on_progress(len(outcomes), len(samples))

    # No range changes an 8-bit image, so those are finished in the pass that measures the others.
    learnable = {index: sample for index, sample in enumerate(samples) if not sample.held_out}
    measured: list[Intensities | None] = []
    first_pass = map_ahead(partial(_measure_or_decode, preprocessing), learnable.values())
    for index, result in zip(learnable, first_pass, strict=True):
        if isinstance(result, _Decoded | BadFile):
            record(index, result)
        if not isinstance(result, BadFile):
            measured.append(None if isinstance(result, _Decoded) else result)

    reading = fit_reading(preprocessing.reading, measured)
    fitted = preprocessing.model_copy(update={"reading": reading})
    waiting = {index: sample for index, sample in enumerate(samples) if index not in outcomes}
    second_pass = map_ahead(partial(_decode, fitted), waiting.values())
    for index, result in zip(waiting, second_pass, strict=True):
        record(index, result)

    ordered = [outcomes[index] for index in range(len(samples))]
    images = [outcome for outcome in ordered if isinstance(outcome, Image)]
    return fitted, images, [outcome for outcome in ordered if isinstance(outcome, BadFile)]


def link_near_duplicates(images: Sequence[Image], read: Callable[[Image], Pixels]) -> list[Image]:
    smalls = list(map_ahead(lambda image: thumbnail(read(image)), images))
    linked = list(images)
    for number, hashes in enumerate(hash_copies(smalls, [image.sample.label for image in images])):
        for n, own in hashes.items():
            shared = number if len(hashes) > 1 else None
            linked[n] = replace(images[n], perceptual_hash=own, near_duplicates=shared)
    return linked


def hash_copies(smalls: Sequence[Pixels | None], labels: Sequence[str]) -> Iterator[dict[int, str]]:
    """Each set of near-duplicates, as perceptual hashes by position.

    A class that has a fixed scene of its own is left out.
    """
    sizes = Counter(labels)
    for positions in find_near_duplicates(smalls):
        held = Counter(labels[n] for n in positions).items()
        if all(own <= max(FIXED_SCENE_IMAGES, sizes[label] / 2) for label, own in held):
            yield {n: perceptual_hash(cast(Pixels, smalls[n])) for n in positions}


def usual_side(samples: Sequence[Sample], reading: Reading, enough: int) -> int:
    """The longer side of a typical file, or `enough` if that is less or no file can be read."""
    sides = []
    for sample in samples[:: max(1, len(samples) // _FILES_MEASURED)]:
        with suppress(ImageError):  # the data check reports it
            data = read_file(sample.path)
            sides.append(max(read_picture(data, reading, None, MAX_PIXELS, (enough, enough)).size))
    return min(enough, statistics.median_high(sides or [enough]))


def _measure_or_decode(
    preprocessing: Preprocessing, sample: Sample
) -> Intensities | _Decoded | BadFile:
    try:
        data = read_file(sample.path)
        intensities = measure_intensity(data, preprocessing.reading)
        return _decode_bytes(preprocessing, data) if intensities is None else intensities
    except ImageError as error:
        return _bad_file(sample, error)


def _decode(preprocessing: Preprocessing, sample: Sample) -> _Decoded | BadFile:
    try:
        return _decode_bytes(preprocessing, read_file(sample.path))
    except ImageError as error:
        return _bad_file(sample, error)


def _decode_bytes(preprocessing: Preprocessing, data: bytes) -> _Decoded:
    pixels = preprocessing.decode(data)
    return _Decoded(pixels, hash_bytes(data), hash_pixels(pixels))


def _bad_file(sample: Sample, error: ImageError) -> BadFile:
    # The error itself is dropped, since its traceback holds on to the whole file.
    return BadFile(sample, error.code, str(error))
