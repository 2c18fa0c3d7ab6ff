"""From the DATA argument to labelled paths: folders, a table, or a zip of either."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from polyvote.common.errors import DataError, NotFoundError
from polyvote.common.labels import clean_name, likeness
from polyvote.training.datasets.archives import is_archive, unpack
from polyvote.training.datasets.folders import list_folders
from polyvote.training.datasets.layouts import list_given_table, list_tables_in, unwrap
from polyvote.training.datasets.masks import find_masks
from polyvote.training.datasets.samples import AS_FOUND, Listing, ListOptions, is_image, walk
from polyvote.training.wording import count, section, some


def list_samples(
    data: Path, options: ListOptions = AS_FOUND, labels: Collection[str] = ()
) -> Listing:
    """List a table, or a folder or zip that has class folders, splits of those, or tables.

    Masks are left out. A lone folder named as one of the `labels` is a class, not a wrapper.
    """
    if not data.exists():
        raise NotFoundError(f"there is no file or folder at {data}")
    data = unpack(data) if (archived := is_archive(data)) else data
    root = unwrap(data, labels) if data.is_dir() else data.parent
    if data.is_dir():
        listing = list_tables_in(root, options, archived=archived)
    else:
        listing = list_given_table(data, options)
    if listing is None:
        if options.path_column or options.label_column or options.group_column:
            raise DataError(f"{root} has no table with the columns that were named")
        images = list(filter(is_image, walk(root)))
        unwanted, masks, remarks = _find_unwanted(images, root, options.exclude)
        listing = list_folders(root, images, unwanted)
    else:
        paths = [sample.path for sample in listing.samples]
        unwanted, masks, remarks = _find_unwanted(paths, root, options.exclude)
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
        spellings.setdefault(likeness(label), []).append(f"{label!r} (as for {path})")
    if clashes := [" and ".join(alike) for alike in spellings.values() if len(alike) > 1]:
        raise DataError(
            section("Some labels differ only in letter case, width or a full stop", clashes)
            + "\nSpell them the same if they are one class, or rename one if they are not."
        )
