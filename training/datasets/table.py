"""Lists the images that a CSV names."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from polyvote.common.errors import DataError
from polyvote.training.datasets.samples import (
    SPLIT_NAMES,
    SYSTEM_NAMES,
    Listing,
    Sample,
    clean_name,
    is_hidden,
)
from polyvote.training.wording import count, section

COLUMNS = ("path", "label", "split", "fold", "group")
SEPARATORS = ",;\t|"
# What keeps a spreadsheet from running a cell as a formula.
_ESCAPE = re.compile("^'(?=[=+@-])")


class _RowError(Exception):
    """One row makes no sense. The others are still read, so that all are reported at once."""


def list_table(table: Path) -> Listing:
    lines = _read_lines(table)
    start, separator, header = _find_header(table, lines)
    samples, ignored, faults = [], [], []
    for number, cells in _rows(table, lines, start + 1, separator):
        try:
            sample = _parse_row(header, cells, table.parent)
        except _RowError as error:
            faults.append(f"line {number}: {error}")
            continue
        if _is_system_file(sample.path):
            ignored.append(sample.path)
        else:
            samples.append(sample)
    if faults:
        raise DataError(section(f"{table} has {count(len(faults), 'row')} to fix", faults))
    if not samples:
        raise DataError(f"{table} lists no images below its header")
    return Listing(tuple(samples), ignored=tuple(ignored))


def _read_lines(table: Path) -> list[str]:
    try:
        return io.StringIO(table.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f'{table}, line {line}: this is not UTF-8 text. Give a folder, or a table saved as "CSV'
            ' UTF-8".'
        ) from error
    except OSError as error:
        raise DataError(f"{table} cannot be read: {error.strerror}") from error


def _find_header(table: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, separator and column names. A title may stand above it."""
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            names = [cell.strip().strip('"').strip().casefold() for cell in line.split(separator)]
            if "path" in names and "label" in names:
                # Split again, properly: the name of another column may hold the separator.
                _, cells = next(_rows(table, lines, index, separator))
                header = [cell.casefold() for cell in cells]
                for name in COLUMNS:
                    if header.count(name) > 1:
                        raise DataError(f"{table}, line {index + 1}: two columns are named {name}")
                return index, separator, header
    found = f"line 1 is {lines[0].strip()[:80]!r}" if lines else "the file is empty"
    raise DataError(f"{table} needs a header with the columns path and label, but {found}")


def _rows(
    table: Path, lines: list[str], start: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row from `lines[start]` on that is not empty."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for row in reader:
            if any(cells := [_ESCAPE.sub("", cell.strip()) for cell in row]):
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{table}, line {number}: check the quotation marks ({error})") from error


def _parse_row(header: list[str], cells: list[str], folder: Path) -> Sample:
    if any(cells[len(header) :]):
        raise _RowError("more cells than the header has; quote any value that holds the separator")
    row = dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
    for name in ("path", "label"):
        if not row[name]:
            raise _RowError(f"the {name} is empty")
        if any(unicodedata.category(character) == "Cc" for character in row[name]):
            raise _RowError(f"the {name} {row[name]!r} holds a control character")
    split = SPLIT_NAMES.get(row["split"].casefold())
    if row["split"] and not split:
        raise _RowError(f"the split {row['split']!r} is not train, val or test")
    return Sample(
        path=_locate(folder, row["path"]),
        label=clean_name(row["label"]),
        split=split,
        fold=_fold_name(row["fold"]) or None,
        group=clean_name(row["group"]) or None,
    )


def _locate(folder: Path, text: str) -> Path:
    """The file meant, also where the table was written on Windows or the file named on a Mac."""
    text = text.replace("\\", "/")
    if not text.isascii():
        spellings = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
        with suppress(OSError):
            text = next((name for name in spellings if (folder / name).exists()), text)
    return folder / text


def _fold_name(text: str) -> str:
    """Spreadsheets write the same fold as 3 or as 3.0."""
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return clean_name(text)


def _is_system_file(path: Path) -> bool:
    # A folder with a leading dot is no sign here: a table may well point into ~/.cache.
    return is_hidden(path.name) or any(part.casefold() in SYSTEM_NAMES for part in path.parts)
