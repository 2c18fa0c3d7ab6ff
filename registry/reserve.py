"""Disk space that is set aside, so that deleting still works when the disk is full.

SQLite must write its journal before it can forget a row, and files go only after that.
"""

import os
from pathlib import Path

_MARGIN_BYTES = 1 << 17
_BLOCK_BYTES = 1 << 16


class Reserve:
    def __init__(self, home: Path) -> None:
        self._path, self._database = home / "reserve", home / "registry.db"

    def exists(self) -> bool:
        return self._path.exists()

    def fill(self) -> None:
        """A journal holds each page of the database at most once, and a few bytes about it."""
        size = self._database.stat().st_size if self._database.exists() else 0
        with self._path.open("ab") as file:
            while file.tell() < size + size // 100 + _MARGIN_BYTES:
                file.write(os.urandom(_BLOCK_BYTES))  # zeros may take no space

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
