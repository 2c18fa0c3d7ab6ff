"""Keeps on disk what frozen layers make of each image, so that they run on it only once."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from polyvote.common.files import hash_bytes

Parts = list[Tensor]

_EVICTED_AT_ONCE = 64


@dataclass(frozen=True)
class FeatureCache:
    """Past `max_bytes` the oldest entries go. A cache that cannot be used only costs time."""

    path: Path
    max_bytes: int

    def through(self, layers: str, images: Tensor, compute: Callable[[Tensor], Parts]) -> Parts:
        """What `compute(images)` gives. `layers` names all else that the result depends on."""
        keys = [hash_bytes(layers.encode() + image.numpy().tobytes()) for image in images]
        found: dict[str, bytes] = {}
        with suppress(sqlite3.Error, OSError), self._open() as database:
            for key in keys:
                found.update(database.execute("SELECT * FROM features WHERE key = ?", [key]))
        if missing := [index for index, key in enumerate(keys) if key not in found]:
            parts = compute(images[missing])
            new = {keys[i]: _pack([part[row] for part in parts]) for row, i in enumerate(missing)}
            with suppress(sqlite3.Error, OSError), self._open() as database:
                self._store(database, new)
            found |= new
        return [torch.stack(part) for part in zip(*(_unpack(found[k]) for k in keys), strict=True)]

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, value)")
            yield database

    def _store(self, database: sqlite3.Connection, new: dict[str, bytes]) -> None:
        database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", new.items())
        used = "SELECT (page_count - freelist_count) * page_size FROM " + ", ".join(
            f"pragma_{name}" for name in ("page_count", "freelist_count", "page_size")
        )
        evict = "DELETE FROM features WHERE rowid < (SELECT min(rowid) FROM features) + ?"
        while database.execute(used).fetchone()[0] > self.max_bytes:
            if not database.execute(evict, [_EVICTED_AT_ONCE]).rowcount:
                break


def _pack(parts: Parts) -> bytes:
    return safetensors.torch.save({str(n): part.contiguous() for n, part in enumerate(parts)})


def _unpack(content: bytes) -> Parts:
    parts = safetensors.torch.load(content)
    return [parts[str(n)] for n in range(len(parts))]
