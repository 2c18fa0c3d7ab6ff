"""Lists the images that a table names."""

import unicodedata
from functools import partial
from pathlib import Path

from polyvote.common.errors import DataError
from polyvote.common.labels import clean_name
from polyvote.training.datasets.columns import Columns, as_number, find_columns, header_likeness
from polyvote.training.datasets.locating import locate
from polyvote.training.datasets.samples import (
    SPLIT_NAMES,
    SYSTEM_NAMES,
    Listing,
    ListOptions,
    Sample,
    is_hidden,
)
from polyvote.training.datasets.table_formats import NoLabelsError, read_table
from polyvote.training.wording import count, section, some

COLUMNS = ("path", "label", "split", "fold", "group")
_SEVERAL = "an image can have only one"


class _RowError(Exception):
    """One row makes no sense. The others are still read, so that all are reported at once."""


def list_table(path: Path, options: ListOptions, *, one_hot: bool = True) -> Listing:
    table = read_table(path, partial(header_likeness, options))
    columns = find_columns(table, options, f"{path}, line {table.header_line}")
    if columns.one_hot and not one_hot:
        raise NoLabelsError(f"{path} has no column of labels")
    rows, faults = [], []
    for number, cells in table.rows:
        try:
            rows.append(_parse_row(table.header, columns, cells))
        except _RowError as error:
            faults.append(f"line {number}: {error}")
    if faults:
        raise DataError(section(f"{path} has {count(len(faults), 'row')} to fix", faults))
    files, folders = locate(path, {row["path"] for row in rows})
    listed = [
        Sample(
            path=files[row["path"]],
            label=clean_name(row["label"]),
            split=SPLIT_NAMES.get(row["split"].casefold()),
            fold=_fold_name(row["fold"]) or None,
            group=clean_name(row["group"]) or None,
        )
        for row in rows
    ]
    if not (samples := tuple(each for each in listed if not _is_system_file(each.path))):
        raise DataError(f"{path} lists no images below its header")
    ignored = tuple(each.path for each in listed if _is_system_file(each.path))
    found = (f"Found the images of {path} in {some(folders)}.",) if folders else ()
    return Listing(samples, ignored=ignored, remarks=_remarks(path, table.header, columns) + found)


def _remarks(path: Path, header: list[str], columns: Columns) -> tuple[str, ...]:
    taken = [
        f"{header[column]!r} for the {purpose}"
        for purpose, column in columns.positions.items()
        if header[column].casefold() != purpose
    ]
    taken += [f"{len(columns.one_hot)} columns of 0 and 1 for the classes"] * bool(columns.one_hot)
    return (f"In {path}, took {', '.join(taken)}.",) if taken else ()


def _parse_row(header: list[str], columns: Columns, cells: list[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise _RowError("more cells than the header has; quote any value that holds the separator")
    cells = cells + [""] * (len(header) - len(cells))
    row = dict.fromkeys(COLUMNS, "") | {name: cells[n] for name, n in columns.positions.items()}
    for n in (n for n in columns.one_hot if as_number(cells[n]) not in (0, 1)):
        raise _RowError(f"{cells[n][:40]!r} under {header[n]!r} is neither 0 nor 1")
    marked = [header[n] for n in columns.one_hot if as_number(cells[n])]
    if len(marked) > 1:
        raise _RowError(f"{row['path']!r} has the labels {' and '.join(marked)}; {_SEVERAL}")
    if row["label"].startswith(('{"choices"', '["')):
        raise _RowError(f"{row['path']!r} has the labels {row['label'][:80]}; {_SEVERAL}")
    row["label"] = marked[0] if marked else row["label"]
    for name in ("path", "label"):
        if not row[name]:
            raise _RowError(f"the {name} is empty")
        if any(unicodedata.category(character) == "Cc" for character in row[name]):
            raise _RowError(f"the {name} {row[name]!r} holds a control character")
    if row["split"] and row["split"].casefold() not in SPLIT_NAMES:
        raise _RowError(f"the split {row['split']!r} is not train, val or test")
    return row


def _fold_name(text: str) -> str:
    """Spreadsheets write the same fold as 3 or as 3.0."""
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return clean_name(text)


def _is_system_file(path: Path) -> bool:
    # A folder with a leading dot is no sign here: a table may well point into ~/.cache.
    return is_hidden(path.name) or any(part.casefold() in SYSTEM_NAMES for part in path.parts)
