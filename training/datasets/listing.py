"""From the DATA argument to labelled paths."""

import unicodedata
from pathlib import Path

from polyvote.errors import DataError, NotFoundError
from training.datasets.folders import list_folders
from training.datasets.samples import Listing
from training.datasets.tables import list_table
from training.datasets.wording import section


def list_samples(data: Path) -> Listing:
    """List a folder of class folders, a folder of splits of those, or a CSV. Decodes no image."""
    if not data.exists():
        raise NotFoundError(f"there is no file or folder at {data}")
    listing = list_folders(data) if data.is_dir() else list_table(data)
    _refuse_lookalike_labels(listing)
    return listing


def _refuse_lookalike_labels(listing: Listing) -> None:
    """Only the user knows whether "Cat" is a slip for "cat" or a class of its own."""
    examples = {sample.label: sample.path for sample in reversed(listing.samples)}
    spellings: dict[str, list[str]] = {}
    for label, path in sorted(examples.items()):
        likeness = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        spellings.setdefault(likeness, []).append(f"{label!r} (as for {path})")
    if clashes := [" and ".join(alike) for alike in spellings.values() if len(alike) > 1]:
        raise DataError(
            section("Some labels differ only in letter case, width or a full stop", clashes)
            + "\nSpell them the same if they are one class, or rename one if they are not."
        )
