"""Decoded images on disk, so that each is decoded once and memory does not grow with the data."""

import math
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.common.errors import StorageError


@dataclass(frozen=True)
class SentPixels:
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

    def close(self) -> None:
        self._file.close()

    def __reduce__(self) -> tuple[type[SentPixels], tuple[Pixels]]:
        """One array, of which Ray keeps a single copy on each machine."""
        mapped = np.memmap(self._file, np.uint8, "r", shape=(self._length, *self._shape))
        return SentPixels, (np.asarray(mapped),)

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
