"""A user's image files and what they say about them, before any is decoded."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

from polyvote.common.errors import DataError, NotFoundError
from polyvote.images import IMAGE_SUFFIXES, looks_like_image
from polyvote.training.wording import count, some

Split = Literal["train", "val", "test"]

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

COPIES = "copies-"
"""Starts the name of a group that `audit` made, which tells nothing of patients or scenes."""

_SIGNATURE_BYTES = 256

SYSTEM_NAMES = frozenset(
    {
        "#recycle",
        "#snapshot",
        "$recycle.bin",
        "@eadir",
        "@recycle",
        "__macosx",
        "__pycache__",
        "desktop.ini",
        "dicomdir",
        "ehthumbs.db",
        "icon\r",
        "lost+found",
        "recycler",
        "system volume information",
        "thumbs.db",
    }
)


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    label: str
    split: Split | None = None
    fold: str | None = None
    group: str | None = None
    folder: str | None = None
    """The one inside its class that it lies in, whether or not that was taken as its group."""
    is_feedback: bool = False

    @property
    def group_key(self) -> str | None:
        """Letter case is ignored: joining two groups by mistake is harmless, parting one leaks."""
        return self.group.casefold() if self.group else None

    @property
    def held_out(self) -> bool:
        """Whether the user has ruled out learning from this image."""
        return self.split in ("val", "test")


@dataclass(frozen=True)
class ListOptions:
    exclude: Sequence[str] = ()
    """Patterns of files and folders to leave out."""
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None


AS_FOUND = ListOptions()


@dataclass(frozen=True)
class Listing:
    samples: tuple[Sample, ...]
    empty_classes: tuple[str, ...] = ()
    unlabelled: tuple[Path, ...] = ()
    ignored: tuple[Path, ...] = ()
    masks: tuple[Path, ...] = ()
    remarks: tuple[str, ...] = ()
    """On what was left out, and how folders inside a class were taken."""

    @property
    def notes(self) -> list[str]:
        """What was passed over, as sentences for the user."""
        passed_over = [
            (self.unlabelled, "image", "outside the class folders"),
            (self.ignored, "file", "with no image inside"),
        ]
        return [*self.remarks] + [
            f"Ignored {count(len(paths), noun)} {reason}: {some(paths)}."
            for paths, noun, reason in passed_over
            if paths
        ]


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Named files as they are, and the images in named folders, lazily and in sorted order."""
    paths = list(paths)
    for path in paths:
        if not path.exists():
            raise NotFoundError(f"there is no file or folder at {path}")
    return chain.from_iterable(
        filter(is_image, walk(path)) if path.is_dir() else [path] for path in paths
    )


def walk(path: Path) -> Iterator[Path]:
    """Every visible file at or below `path`, in sorted order."""
    if path.is_dir():
        for child in children(path):
            yield from walk(child)
    else:
        yield path


def children(folder: Path) -> list[Path]:
    """The visible files and folders directly in `folder`, sorted by name."""
    try:
        paths = sorted(folder.iterdir(), key=lambda path: path.name)
        return [path for path in paths if not is_hidden(path.name) and not _leads_back(path)]
    except OSError as error:
        raise DataError(f"the folder {folder} cannot be read: {error.strerror}") from error


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in SYSTEM_NAMES


def is_image(path: Path) -> bool:
    """Whether a file holds an image, or is named as one and so must be reported if it does not."""
    return path.suffix.lower() in IMAGE_SUFFIXES or looks_like_image(_first_bytes(path))


def _first_bytes(path: Path) -> bytes:
    """Enough to recognise any format, without reading through a video or waiting on a pipe."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_SIGNATURE_BYTES)
    return b""


def _leads_back(path: Path) -> bool:
    """Whether `path` is a link to a folder that we are already inside."""
    if not (path.is_symlink() and path.is_dir()):
        return False
    target = path.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in path.parents)
