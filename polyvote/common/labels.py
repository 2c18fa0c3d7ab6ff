"""Labels as people type them."""

import unicodedata
from collections.abc import Collection


def clean_name(text: str) -> str:
    """One spelling for names that look the same: Macs store accents as separate characters."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def likeness(label: str) -> str:
    """The same for labels that differ only in letter case, width or a last full stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def spelled_as(label: str, known: Collection[str]) -> str | None:
    """The one of the `known` labels that it stands for."""
    if label in known:
        return label
    alike = [each for each in known if likeness(each) == likeness(label)]
    return alike[0] if len(alike) == 1 else None
