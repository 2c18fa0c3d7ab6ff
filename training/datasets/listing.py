"""From the DATA argument to labelled paths: class folders, folders of splits, or a CSV."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from polyvote.common.errors import DataError, NotFoundError
from polyvote.training.datasets.folders import list_folders
from polyvote.training.datasets.masks import find_masks
from polyvote.training.datasets.samples import Listing, clean_name, is_image, walk
from polyvote.training.datasets.table import list_table
from polyvote.training.wording import count, section, some


def list_samples(data: Path, exclude: Sequence[str] = ()) -> Listing:
    """List a folder of class folders, a folder of splits of those, or a CSV.

    Masks are left out, as is whatever matches a pattern in `exclude`.
    """
    if not data.exists():
        raise NotFoundError(f"there is no file or folder at {data}")
    if data.is_dir():
        images = list(filter(is_image, walk(data)))
        unwanted, masks, remarks = _find_unwanted(images, data, exclude)
        listing = list_folders(data, images, unwanted)
    else:
        listing = list_table(data)
        unwanted, masks, remarks = _find_unwanted(
            [s.path for s in listing.samples], data.parent, exclude
        )
        listing = replace(
            listing, samples=tuple(s for s in listing.samples if s.path not in unwanted)
        )
    listing = replace(listing, masks=tuple(masks), remarks=(*remarks, *listing.remarks))
    examples = {sample.label: sample.path for sample in reversed(listing.samples)}
    _refuse_undecodable_labels(examples)
    _refuse_lookalike_labels(examples)
    return listing


def _find_unwanted(
    images: list[Path], root: Path, exclude: Sequence[str]
) -> tuple[set[Path], list[Path], list[str]]:
    """The images to leave out, the masks among them, and sentences that count them."""
    unwanted, remarks = set[Path](), []
    for pattern in exclude:
        found = [path for path in images if _matches(path, root, pattern)]
        examples = f": {some(found)}" * bool(found)
        remarks.append(f"Left out {count(len(found), 'image')} matching {pattern!r}{examples}.")
        unwanted.update(found)
    if not (rest := [path for path in images if path not in unwanted]) and images:
        raise DataError("--exclude leaves no image")
    if masks := sorted(find_masks(rest)):
        remarks.append(f"Left out {count(len(masks), 'segmentation mask')}: {some(masks)}.")
    return unwanted.union(masks), masks, remarks


def _matches(path: Path, root: Path, pattern: str) -> bool:
    """At any depth, and a folder with all that it holds."""

    def plain(text: object) -> str:
        return clean_name(str(text)).replace("\\", "/").casefold()

    inside = path.relative_to(root) if path.is_relative_to(root) else path
    whole = PurePosixPath(plain(path.absolute()))
    wanted = PurePosixPath(plain(pattern).removeprefix("**/"))
    places = [whole, *whole.parents][: len(inside.parts)]
    return bool(wanted.parts) and any(place.match(str(wanted)) for place in places)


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
