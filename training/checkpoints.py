"""Keeps trained networks on disk, so that an interrupted run resumes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import JsonValue
from torch import Tensor

from polyvote.common.arrays import Probabilities
from polyvote.common.files import atomic_write, hash_bytes, hash_file
from polyvote.common.records import Record
from polyvote.models.manifest import Member
from polyvote.training.progress import Progress

MAPS_FILE = "frozen-maps.db"
"""A cache that must not outlast the training, since images can be rebuilt from it."""


class TrainingSummary(Record):
    """What is known of a network once it has been trained."""

    seconds: float
    loop_seconds: float
    """The part of `seconds` that grows with the epochs or, in a frozen member, the views."""
    details: dict[str, JsonValue]
    member: Member | None
    """None if it was not exported."""
    loop_images: int
    timed: bool
    """Whether the clock decided how long it trained."""
    fallback: str | None
    """Why it was not trained on a GPU."""


@dataclass(frozen=True)
class TrainedNetwork:
    summary: TrainingSummary
    held_out: Probabilities
    """Its answers, [images, classes], on the held-out images, by a fit that did not learn them."""
    on_train: Probabilities
    """The same on the training images. Only a frozen member has these; the rest are zeros."""
    strict: Probabilities
    """On the tuning and then the training images, with look-alikes left out of the fit as well."""
    detector: NDArray[np.uint8]
    """The file of a detector that reads its features, or no bytes if it can have none."""


@dataclass(frozen=True)
class Checkpoints:
    """Trained networks, each under a hash of everything that went into it."""

    folder: Path

    def model_path(self, key: str) -> Path:
        return self.folder / f"{key}.onnx"

    def save(self, key: str, trained: TrainedNetwork) -> None:
        """The summary is written last: it marks the network as finished."""
        with atomic_write(self.folder / f"{key}.npz") as file:
            arrays = {name: own for name, own in vars(trained).items() if name != "summary"}
            np.savez_compressed(file, **arrays)
        self.write(f"{key}.json", trained.summary.model_dump_json().encode())

    def has_networks(self) -> bool:
        return any(self.folder.glob("*.json"))

    def load(self, key: str) -> TrainedNetwork | None:
        try:
            summary = TrainingSummary.model_validate_json(
                (self.folder / f"{key}.json").read_bytes()
            )
            if summary.member and hash_file(self.model_path(key)) != summary.member.sha256:
                return None
            with np.load(self.folder / f"{key}.npz") as answers:
                return TrainedNetwork(summary, **answers)
        except OSError, ValueError, TypeError, EOFError, BadZipFile:
            return None

    def weights_path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def sigma_path(self, key: str) -> Path:
        return self.folder / f"{key}.sigma"

    def files_for_copies(self, key: str) -> list[Path]:
        """What a network's perturbed copies start from."""
        return [path for path in (self.weights_path(key), self.sigma_path(key)) if path.exists()]

    def save_weights(self, key: str, state: dict[str, Tensor]) -> None:
        self.sigma_path(key).unlink(missing_ok=True)
        packed = {name: value.cpu().contiguous() for name, value in state.items()}
        self.write(self.weights_path(key).name, safetensors.torch.save(packed))

    def store(self, content: bytes) -> str:
        """Write a file that a member names, under its own hash, and return that."""
        self.write(digest := hash_bytes(content), content)
        return digest

    def write(self, name: str, content: bytes) -> None:
        with atomic_write(self.folder / name) as file:
            file.write(content)


@contextmanager
def open_checkpoints(
    folder: Path, progress: Progress, *, keep: bool = False
) -> Iterator[Checkpoints]:
    """For one process at a time. Unless told to `keep` it, it is removed once the work succeeds."""
    lock = FileLock(folder.with_name(f"{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress.note("The same training is running in another process; waiting for it to end.")
        lock.acquire()
    try:
        yield Checkpoints(folder)
        if not keep:
            shutil.rmtree(folder)
    finally:
        (folder / MAPS_FILE).unlink(missing_ok=True)
        lock.release()
