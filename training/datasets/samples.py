"""What a user says about their images, before any is opened."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from polyvote.training.datasets.wording import count, some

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


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    label: str
    split: Split | None = None
    fold: str | None = None
    group: str | None = None

    @property
    def group_key(self) -> str | None:
        """Letter case is ignored: joining two groups by mistake is harmless, parting one leaks."""
        return self.group.casefold() if self.group else None

    @property
    def held_out(self) -> bool:
        """Whether the user has ruled out learning from this image."""
        return self.split in ("val", "test")


@dataclass(frozen=True)
class Listing:
    samples: tuple[Sample, ...]
    empty_classes: tuple[str, ...] = ()
    unlabelled: tuple[Path, ...] = ()
    ignored: tuple[Path, ...] = ()

    @property
    def notes(self) -> list[str]:
        """What was passed over, as sentences for the user."""
        passed_over = [
            (self.unlabelled, "image", "outside the class folders"),
            (self.ignored, "file", "with no image inside"),
        ]
        return [
            f"Ignored {count(len(paths), noun)} {reason}: {some(paths)}."
            for paths, noun, reason in passed_over
            if paths
        ]


def clean_name(text: str) -> str:
    """One spelling for names that look the same: Macs store accents as separate characters."""
    return unicodedata.normalize("NFC", " ".join(text.split()))
