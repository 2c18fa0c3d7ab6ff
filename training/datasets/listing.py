"""From the DATA argument to labelled paths."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path

from polyvote.common.errors import DataError, NotFoundError
from polyvote.training.datasets.folders import list_folders
from polyvote.training.datasets.samples import Listing
from polyvote.training.datasets.tables import list_table
from polyvote.training.datasets.wording import section


def list_samples(data: Path) -> Listing:
    """List a folder of class folders, a folder of splits of those, or a CSV. Decodes no image."""
    if not data.exists():
        raise NotFoundError(f"there is no file or folder at {data}")
    listing = list_folders(data) if data.is_dir() else list_table(data)
    examples = {sample.label: sample.path for sample in reversed(listing.samples)}
    _refuse_undecodable_labels(examples)
    _refuse_lookalike_labels(examples)
    return listing


def _refuse_undecodable_labels(examples: Mapping[str, Path]) -> None:
    """Bytes that are not text, as an old archive leaves in folder names, fit in no manifest."""
    for label in examples:
        if any(unicodedata.category(character) == "Cs" for character in label):
            raise DataError(f"the class folder {label!a} has a name that is not UTF-8; rename it")


def _refuse_lookalike_labels(examples: Mapping[str, Path]) -> None:
    """Only the user knows whether "Cat" is a slip for "cat" or a class of its own."""
    spellings: dict[str, list[str]] = {}
    for label, path in sorted(examples.items()):
        likeness = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        spellings.setdefault(likeness, []).append(f"{label!r} (as for {path})")
    if clashes := [" and ".join(alike) for alike in spellings.values() if len(alike) > 1]:
        raise DataError(
            section("Some labels differ only in letter case, width or a full stop", clashes)
            + "\nSpell them the same if they are one class, or rename one if they are not."
        )
