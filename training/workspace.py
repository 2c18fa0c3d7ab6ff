"""Keeps a run's finished members on disk, so that an interrupted run resumes."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from polyvote.arrays import Probabilities
from polyvote.atomic import atomic_write
from polyvote.hashes import hash_bytes, hash_file
from polyvote.manifest import Member
from training.progress import Progress


@dataclass(frozen=True)
class Finished:
    member: Member
    held_out: Probabilities
    """Its answers, [images, classes], on the images that it did not learn from."""


@dataclass(frozen=True)
class Workspace:
    folder: Path

    def model_path(self, name: str) -> Path:
        return self.folder / f"{name}.onnx"

    def save(self, finished: Finished) -> None:
        """The description is written last: it marks the member as finished."""
        name = finished.member.name
        with atomic_write(self.folder / f"{name}.npy") as file:
            np.save(file, finished.held_out)
        with atomic_write(self.folder / f"{name}.json") as file:
            file.write(finished.member.model_dump_json().encode())

    def load(self, name: str) -> Finished | None:
        try:
            member = Member.model_validate_json((self.folder / f"{name}.json").read_bytes())
            intact = hash_file(self.model_path(name)) == member.sha256
            return Finished(member, np.load(self.folder / f"{name}.npy")) if intact else None
        except (OSError, ValueError, EOFError):
            return None

    def save_hashes(self, hashes: Iterable[str]) -> str:
        """Write a member's `learned_from` file under its own hash, and return that."""
        content = "".join(f"{line}\n" for line in sorted(set(hashes))).encode()
        digest = hash_bytes(content)
        with atomic_write(self.folder / digest) as file:
            file.write(content)
        return digest


@contextmanager
def open_workspace(home: Path, key: str, progress: Progress) -> Iterator[Workspace]:
    """The folder for runs with this key. It is removed once a run succeeds."""
    folder = home / "runs" / key
    lock = FileLock(folder.with_name(f"{key}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress.note("The same training is running in another process; waiting for it to end.")
        lock.acquire()
    try:
        yield Workspace(folder)
        shutil.rmtree(folder)
    finally:
        lock.release()
