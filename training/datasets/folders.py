"""Data sets laid out as class folders, with or without train/, val/ and test/ above them."""

import re
from collections.abc import Iterator
from pathlib import Path

from polyvote.common.errors import DataError
from polyvote.training.datasets.samples import SPLIT_NAMES, Listing, Sample, Split, clean_name
from polyvote.training.datasets.walking import children, is_image, walk

_FOLD_OR_SPLIT = re.compile(r"(?<![a-z])(fold|split|train|test|val)(?![a-z])", re.IGNORECASE)


def list_folders(root: Path) -> Listing:
    samples, labels, unlabelled, ignored = [], set(), [], []
    for entry, label, split in _entries(root):
        if label is not None:
            labels.add(label)
        for path in walk(entry):
            if not is_image(path):
                ignored.append(path)
            elif label is None:
                unlabelled.append(path)
            else:
                samples.append(Sample(path, label, split))
    if not samples:
        raise DataError(
            f"{root} has no images in class folders. Put each class in a folder of its own, "
            "or give a CSV with the columns path and label."
        )
    empty_classes = sorted(labels - {sample.label for sample in samples})
    return Listing(tuple(samples), tuple(empty_classes), tuple(unlabelled), tuple(ignored))


def _entries(root: Path) -> Iterator[tuple[Path, str | None, Split | None]]:
    """Class folders with their label and split, and whatever lies beside them with no label."""
    has_splits = _has_splits(root)
    for entry in children(root):
        if not has_splits:
            yield entry, _label_of(entry), None
        elif split := _split_of(entry):
            yield from ((child, _label_of(child), split) for child in children(entry))
        else:
            yield entry, None, None


def _has_splits(root: Path) -> bool:
    """Tells splits from classes that happen to be called "train" or "valid"."""
    folders = _subfolders(root)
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
