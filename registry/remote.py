"""A registry's own folder in a store that several machines reach, such as an S3 bucket."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from polyvote.common.errors import InvalidInputError, PolyvoteError, StorageError
from polyvote.common.files import PARTIAL_SUFFIX

_CLAIM = "claim"


class Remote:
    """Nothing is imported or connected before the first use, which a full cache never makes."""

    def __init__(self, url: str, registry_id: str) -> None:
        # The text is not repeated, since it may hold a password.
        if "://" not in url or re.match(r"\s*s3a?://.*@", url, re.IGNORECASE):
            raise InvalidInputError(
                "the store's URL must look like s3://BUCKET/FOLDER or file:///FOLDER; "
                "S3's keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self._url, self._registry_id = url, registry_id

    def read_claim(self) -> str:
        """The mark by which a machine knows that it has the registry's store. Empty if none."""
        with self.reading(_CLAIM) as file:
            return file.read().decode() if file else ""

    def write_claim(self, claim: str) -> None:
        with self._at(_CLAIM, writing=True) as (store, path):
            store.pipe_file(path, claim.encode())

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[BufferedIOBase | None]:
        """None if there is no such file."""
        with self._at(name) as (store, path), contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(store.open(path, "rb"))
            except FileNotFoundError:
                file = None
            yield file

    def put(self, source: Path, digest: str) -> None:
        """Upload a file, unless a good copy is there."""
        with self.reading(digest) as file:
            if file and hashlib.file_digest(file, "sha256").hexdigest() == digest:
                return
        with self._at(digest, writing=True) as (store, path):
            # Not every kind of store shows a file only once it is whole.
            store.put_file(str(source), path + PARTIAL_SUFFIX)
            store.mv(path + PARTIAL_SUFFIX, path)

    def remove(self, name: str) -> None:
        with self._at(name) as (store, path):
            for each in (path, path + PARTIAL_SUFFIX):
                with contextlib.suppress(FileNotFoundError):
                    store.rm_file(each)

    @contextlib.contextmanager
    def _at(self, name: str, *, writing: bool = False) -> Iterator[tuple[Any, str]]:
        try:
            store, root = self._opened
            # S3 has no folders. There this would list the whole bucket, or try to create it.
            if writing and "s3" not in store.protocol:
                store.makedirs(root, exist_ok=True)
            yield store, f"{root}/{name}"
        except PolyvoteError:
            raise
        except Exception as error:  # each kind of store raises its own library's errors
            raise StorageError(f"cannot use the file store: {error!r}") from error

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        try:
            import fsspec

            # Other machines write too, so no listing may be remembered.
            store, root = fsspec.url_to_fs(self._url.strip(), use_listings_cache=False)
        except ImportError as error:
            raise StorageError(
                f"the file store needs a library: {error}. Polyvote's `s3` extra has those for S3"
            ) from error
        return store, f"{root.rstrip('/')}/{self._registry_id}"
