"""Lists a folder of class folders, or a folder of splits of those."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from polyvote.common.errors import DataError
from polyvote.common.labels import clean_name
from polyvote.training.datasets.masks import MASK_WORD
from polyvote.training.datasets.samples import (
    SPLIT_NAMES,
    Listing,
    Sample,
    Split,
    children,
    is_image,
    walk,
)
from polyvote.training.wording import count, some

_FOLD_OR_SPLIT = re.compile(r"(?<![a-z])(fold|split|train|test|val)(?![a-z])", re.IGNORECASE)
_MIN_CLASS_GROUPS = 5  # with fewer, tuning and check would take half of a class


def list_folders(root: Path, images: Sequence[Path], unwanted: Collection[Path]) -> Listing:
    """Of all the `images` below it, the `unwanted` count as absent, and so do their folders."""
    wanted = {path for path in images if path not in unwanted}
    gone = _with_folders(unwanted) - _with_folders(wanted)
    samples, labels, unlabelled, ignored = [], set(), [], []
    for entry, label, split in _entries(_beside_masks(root, gone), gone):
        if label is not None:
            labels.add(label)
        for path in (path for path in walk(entry) if path not in gone):
            if path not in wanted:
                ignored.append(path)
            elif label is None:
                unlabelled.append(path)
            else:
                *inner, _ = path.relative_to(entry).parts
                own = None if split or not inner else SPLIT_NAMES.get(inner[0].strip().casefold())
                group = clean_name("/".join(inner[bool(own) :][:1])) or None
                samples.append(Sample(path, label, split or own, group=group, folder=group))
    if not samples:
        raise DataError(
            f"{root} has no images in class folders. Put each class in a folder of its own, "
            "or give a CSV with the columns path and label."
        )
    empty_classes = sorted(labels - {sample.label for sample in samples})
    samples, remarks = _group_if_usable(samples)
    return Listing(
        tuple(samples), tuple(empty_classes), tuple(unlabelled), tuple(ignored), remarks=remarks
    )


def _with_folders(paths: Collection[Path]) -> set[Path]:
    folders = {path.parent for path in paths}
    return {*paths, *folders, *(above for folder in folders for above in folder.parents)}


def _beside_masks(folder: Path, gone: Collection[Path]) -> Path:
    """Of `images/CLASS` and `masks/CLASS`, the folder `images`. Any other folder is itself."""
    inside = _subfolders(folder)
    kept, lost = ([each for each in inside if (each in gone) == wanted] for wanted in (False, True))
    if len(kept) != 1 or _split_of(kept[0]):
        return folder
    names = {each.name for each in _subfolders(kept[0])}
    of_masks = (other for other in lost if MASK_WORD.search(other.name))
    mirrored = any(names & {each.name for each in _subfolders(other)} for other in of_masks)
    return kept[0] if mirrored else folder


def _group_if_usable(samples: list[Sample]) -> tuple[list[Sample], tuple[str, ...]]:
    """Each sample comes with its folder inside the class as its group, and may lose that."""
    if not (names := sorted({sample.group for sample in samples if sample.group})):
        return samples, ()
    found = f"The classes hold folders, with {count(len(names), 'name')}: {some(names)}."
    if not (obstacle := _obstacle_to_groups(samples)):
        return samples, (f"{found} Each name is taken as a group, and kept together.",)
    advice = "To make them groups or classes, list the images in a CSV."
    pooled = [replace(sample, group=None) for sample in samples]
    return pooled, (f"{found} Their images are pooled, since {obstacle}. {advice}",)


def _obstacle_to_groups(samples: Sequence[Sample]) -> str | None:
    splits, sizes = defaultdict(set), defaultdict[str, Counter[object]](Counter)
    for sample in samples:
        splits[sample.group_key or sample.path].add(sample.split)
        if not sample.held_out:
            sizes[sample.label][sample.group_key or sample.path] += 1
    if shared := [name for name, own in splits.items() if len(own) > 1]:
        return f"{shared[0]!r} is in more than one split, which may make the figures too good"
    for label, own in sizes.items():
        if len(own) < _MIN_CLASS_GROUPS:
            return f"{label!r} has fewer than {_MIN_CLASS_GROUPS} of them"
        if 2 * max(own.values()) > own.total():
            return f"one of them holds most of {label!r}"
    return None


def _entries(root: Path, gone: Collection[Path]) -> Iterator[tuple[Path, str | None, Split | None]]:
    """Class folders with their label and split, and whatever lies beside them with no label."""
    has_splits = _has_splits(root, gone)
    for entry in (each for each in children(root) if each not in gone):
        if not has_splits:
            yield entry, _label_of(entry), None
        elif split := _split_of(entry):
            inside = children(_beside_masks(entry, gone))
            yield from ((each, _label_of(each), split) for each in inside if each not in gone)
        else:
            yield entry, None, None


def _has_splits(root: Path, gone: Collection[Path]) -> bool:
    """Tells splits from classes that happen to be called "train" or "valid"."""
    folders = [folder for folder in _subfolders(root) if folder not in gone]
    others = [folder for folder in folders if not _split_of(folder)]
    splits = [folder for folder in folders if _split_of(folder) and _subfolders(folder)]
    if len(splits) == 1:
        for other in others:
            if any(map(is_image, walk(other))):
                raise DataError(
                    f"{splits[0]} looks like a split, but {other} beside it looks like a class. "
                    "Move or rename one of them, or list the images in a CSV."
                )
    disguised = [folder for folder in others if _holds_classes(folder)]
    if not splits and len(disguised) > 1:
        raise DataError(
            f"The folders in {root}, such as {disguised[0].name}, look like folds or splits, not "
            "classes. Name them train, val and test, or list the images in a CSV."
        )
    return bool(splits) or not others


def _holds_classes(folder: Path) -> bool:
    return bool(_FOLD_OR_SPLIT.search(folder.name)) and len(_subfolders(folder)) > 1


def _subfolders(folder: Path) -> list[Path]:
    return [child for child in children(folder) if child.is_dir()]


def _split_of(path: Path) -> Split | None:
    return SPLIT_NAMES.get(clean_name(path.name).casefold()) if path.is_dir() else None


def _label_of(path: Path) -> str | None:
    return clean_name(path.name) if path.is_dir() else None
