"""Tells how a folder is laid out: inside a wrapper, with tables, or as class folders."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from polyvote.common.errors import DataError
from polyvote.training.datasets.columns import NoColumnError
from polyvote.training.datasets.samples import (
    SPLIT_NAMES,
    Listing,
    ListOptions,
    children,
    clean_name,
    is_image,
)
from polyvote.training.datasets.table import list_table
from polyvote.training.datasets.table_formats import SUFFIXES
from polyvote.training.wording import some

# Hugging Face's and Roboflow's. They hold the labels, whatever the folders beside them are called.
_STANDARD_TABLES = "metadata.csv", "metadata.jsonl", "_classes.csv"
_NOT_A_CLASS = re.compile(r"(?<![a-z])(train|test|val|valid|images?|imgs?)(?![a-z])", re.IGNORECASE)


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


def list_tables_in(folder: Path, options: ListOptions) -> Listing | None:
    """None where the labels are the names of class folders."""
    folders = [each for each in children(folder) if each.is_dir()]
    if own := _standard_listing(folder, options):
        return _with_splits(own, folder)
    by_split = [
        (each, _standard_listing(each, options)) for each in folders if _name(each) in SPLIT_NAMES
    ]
    if found := [_with_splits(listing, folder) for _, listing in by_split if listing]:
        bare = [each for each, listing in by_split if not listing]
        remarks = [remark for each in found for remark in each.remarks]
        remarks += [f"Left out {some(bare)}, which has no table of labels."] * bool(bare)
        return Listing(tuple(s for each in found for s in each.samples), remarks=tuple(remarks))
    # Beside class folders, a table may say anything about the images, unless the user points to it.
    named = options.path_column or options.label_column or options.group_column
    if not (named or all(_NOT_A_CLASS.search(each.name) for each in folders)):
        return None
    if not named and any(each.is_dir() for own in folders for each in children(own)):
        return None
    return _only_listing(folder, options)


def _standard_listing(folder: Path, options: ListOptions) -> Listing | None:
    for table in (each for each in children(folder) if each.name.casefold() in _STANDARD_TABLES):
        with suppress(NoColumnError):  # such as one of captions
            return _from(table, options)
    return None


def _only_listing(folder: Path, options: ListOptions) -> Listing | None:
    """Of the one table that has labels. Kaggle's example of a submission has made-up ones."""
    found, refusals = {}, []
    for table in filter(_is_table, children(folder)):
        if "submission" not in table.stem.casefold():
            try:
                found[table] = _from(table, options)
            except DataError as error:
                refusals.append(error)
    if len(found) > 1:
        raise DataError(f"{folder} has several tables of labels; give one of {some(list(found))}")
    if refusals and not found:
        raise min(refusals, key=lambda error: isinstance(error, NoColumnError))
    return next(iter(found.values()), None)


def _from(table: Path, options: ListOptions) -> Listing:
    listing = list_table(table, options)
    return replace(listing, remarks=(f"Took the labels from {table}.", *listing.remarks))


def _with_splits(listing: Listing, root: Path) -> Listing:
    """Images in a folder such as `test` are of that split, unless the table says otherwise."""
    samples = []
    for sample in listing.samples:
        inside = (
            sample.path.relative_to(root).parts[:-1] if sample.path.is_relative_to(root) else ()
        )
        split = SPLIT_NAMES.get(clean_name(inside[0]).casefold()) if inside else None
        samples.append(replace(sample, split=sample.split or split))
    return replace(listing, samples=tuple(samples))


def _name(folder: Path) -> str:
    return clean_name(folder.name).casefold()


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def _is_data(path: Path) -> bool:
    return _is_table(path) or is_image(path)
