"""Tells how a folder is laid out: inside a wrapper, with tables, or as class folders."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from polyvote.common.errors import DataError
from polyvote.common.labels import clean_name
from polyvote.training.datasets.samples import (
    SPLIT_NAMES,
    Listing,
    ListOptions,
    Sample,
    Split,
    children,
    is_image,
)
from polyvote.training.datasets.table import list_table
from polyvote.training.datasets.table_formats import SUFFIXES, NoLabelsError
from polyvote.training.wording import some

# Hugging Face's and Roboflow's. They hold the labels, whatever the folders beside them are called.
_ONE_HOT_TABLE = "_classes.csv"
_STANDARD_TABLES = "metadata.csv", "metadata.jsonl", _ONE_HOT_TABLE
_NOT_A_CLASS = re.compile(rf"(({'|'.join(SPLIT_NAMES)}|images?|imgs?|data|set)[-_ \d]*)+")


def unwrap(folder: Path, labels: Collection[str]) -> Path:
    """Goes into a lone folder, unless that is a split, one of the `labels`, or a plain class."""
    known = {*SPLIT_NAMES, *map(str.casefold, labels)}
    while True:
        inside = [each for each in children(folder) if each.is_dir() or _is_data(each)]
        if len(inside) != 1 or not inside[0].is_dir() or _name(inside[0]) in known:
            return folder
        if not any(each.is_dir() or _is_table(each) for each in children(inside[0])):
            return folder
        folder = inside[0]


def list_given_table(table: Path, options: ListOptions) -> Listing:
    """A standard table reads as its folder would."""
    listing = list_table(table, options)
    return (
        _with_splits(listing, table.parent)
        if table.name.casefold() in _STANDARD_TABLES
        else listing
    )


def list_tables_in(folder: Path, options: ListOptions, *, archived: bool) -> Listing | None:
    """None where the labels are the names of class folders.

    In a folder that was `archived`, the user cannot name a table, so any table of labels counts.
    """
    if own := _standard_listing(folder, options):
        return _with_splits(own, folder)
    folders = [each for each in children(folder) if each.is_dir()]
    splits = {
        each: _standard_listing(each, options) for each in folders if _name(each) in SPLIT_NAMES
    }
    if found := [_all_of(listing, each) for each, listing in splits.items() if listing]:
        bare = [each for each, listing in splits.items() if not listing]
        remarks = [remark for each in found for remark in each.remarks]
        remarks += [f"Left out {some(bare)}, which has no table of labels."] * bool(bare)
        return Listing(tuple(s for each in found for s in each.samples), remarks=tuple(remarks))
    named = bool(options.path_column or options.label_column or options.group_column)
    # Beside class folders, a table may say anything about the images.
    if not (named or archived) and _has_classes(folders):
        return None
    listing = _only_listing(folder, options, required=named or not folders)
    return listing and _with_splits(listing, folder)


def _has_classes(folders: list[Path]) -> bool:
    splits = (each for each in folders if _name(each) in SPLIT_NAMES)
    if any(inner.is_dir() for each in splits for inner in children(each)):
        return True
    return len(folders) > 1 and not all(_NOT_A_CLASS.fullmatch(_name(each)) for each in folders)


def _standard_listing(folder: Path, options: ListOptions) -> Listing | None:
    for table in (each for each in children(folder) if each.name.casefold() in _STANDARD_TABLES):
        with suppress(NoLabelsError):  # such as one of captions
            return _from(table, options, one_hot=table.name.casefold() == _ONE_HOT_TABLE)
    return None


def _only_listing(folder: Path, options: ListOptions, *, required: bool) -> Listing | None:
    """Of the one table that has labels. Kaggle's example of a submission has made-up ones."""
    found, refusals = {}, []
    for table in filter(_is_table, children(folder)):
        if "submission" not in table.stem.casefold():
            try:
                found[table] = _from(table, options, one_hot=True)
            except NoLabelsError as error:
                refusals.append(error)
    if len(found) > 1:
        raise DataError(f"{folder} has several tables of labels; give one of {some(list(found))}")
    if required and refusals and not found:
        raise refusals[0]
    return next(iter(found.values()), None)


def _from(table: Path, options: ListOptions, *, one_hot: bool) -> Listing:
    listing = list_table(table, options, one_hot=one_hot)
    return replace(listing, remarks=(f"Took the labels from {table}.", *listing.remarks))


def _all_of(listing: Listing, folder: Path) -> Listing:
    split = SPLIT_NAMES[_name(folder)]
    return replace(listing, samples=tuple(replace(s, split=split) for s in listing.samples))


def _with_splits(listing: Listing, root: Path) -> Listing:
    """Images in `test` or `CLASS/test` are of that split, unless the table gives splits itself."""
    if any(sample.split for sample in listing.samples):
        return listing

    def split_of(sample: Sample) -> Split | None:
        inside = sample.path.relative_to(root) if sample.path.is_relative_to(root) else Path()
        names = (clean_name(each).casefold() for each in inside.parts[:-1][:2])
        found = (SPLIT_NAMES.get(name) for name in names if name != sample.label.casefold())
        return next(filter(None, found), None)

    return replace(listing, samples=tuple(replace(s, split=split_of(s)) for s in listing.samples))


def _name(folder: Path) -> str:
    return clean_name(folder.name).casefold()


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def _is_data(path: Path) -> bool:
    return _is_table(path) or is_image(path)
