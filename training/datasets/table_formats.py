"""Reads the rows of a table: a CSV, an Excel workbook, JSON Lines, or Label Studio's JSON."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polyvote.common.errors import DataError

SEPARATORS = ",;\t|"
SUFFIXES = ".csv", ".tsv", ".xlsx", ".jsonl", ".json"
# What keeps a spreadsheet from running a cell as a formula.
_ESCAPE = re.compile("^'(?=[=+@-])")
_MOST_WORKBOOK_BYTES = 500 << 20  # unpacked; a million rows take about half of that
_TITLE_LINES = 100

Row = tuple[int, list[str]]
"""A line's number, and its trimmed cells."""
Likeness = Callable[[list[str]], int]
"""How much some cells, in lower case, look like the header. 0 if not at all, and 1 if they
name only the files."""


class NoLabelsError(DataError):
    """The file does not say which image has which label. It may be there for another reason."""


@dataclass(frozen=True)
class Table:
    header_line: int
    header: list[str]
    rows: list[Row]


def read_table(path: Path, likeness: Likeness) -> Table:
    """A title may stand above the header. If no line looks like one, the first is taken."""
    try:
        if path.suffix.lower() == ".xlsx":
            return _from_workbook(path, likeness)
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        first = error.object.partition(b"\n")[0].decode("latin-1").casefold()
        labelled = likeness([cell.strip('"\r ') for cell in re.split(f"[{SEPARATORS}]", first)]) > 1
        raise (DataError if labelled else NoLabelsError)(
            f'{path}, line {line}: this is not UTF-8 text. Give a folder, or a table saved as "CSV'
            ' UTF-8".'
        ) from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error
    if not text.strip():
        raise NoLabelsError(f"{path} needs a header and rows, but the file is empty")
    if path.suffix.lower() in (".json", ".jsonl"):
        return _from_json(path, text)
    return _from_csv(path, io.StringIO(text).readlines(), likeness)


def _from_csv(path: Path, lines: list[str], likeness: Likeness) -> Table:
    def fit(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = lines[candidate[0]].split(candidate[1])
        own = likeness([cell.strip().strip('"').strip().casefold() for cell in cells])
        return own, 0 if own else min(len(cells), 2)

    starts = range(min(len(lines), _TITLE_LINES))
    start, separator = max(((n, each) for n in starts for each in SEPARATORS), key=fit)
    # Split again, properly: the name of another column may hold the separator.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows, number = [], start + 1
    try:
        for row in reader:
            if any(cells := [_ESCAPE.sub("", cell.strip()) for cell in row]):
                rows.append((number, cells))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {number}: check the quotation marks ({error})") from error
    return Table(*(rows or [(1, [])])[0], rows[1:])


def _from_workbook(path: Path, likeness: Likeness) -> Table:
    """Of the sheet that looks most like a list of images."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(each.file_size for each in archive.infolist())
        if size > _MOST_WORKBOOK_BYTES:
            raise DataError(
                f"{path} unpacks to over {_MOST_WORKBOOK_BYTES >> 20} MB; save it as CSV"
            )
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # which some programs state wrongly
            sheets = [
                list(_numbered(sheet.iter_rows(values_only=True))) for sheet in book.worksheets
            ]
    except DataError:
        raise
    except Exception as error:  # openpyxl's errors share no narrower base
        raise DataError(f"{path} is no Excel workbook that can be read: {error!s:.100}") from error
    starts = [(rows, n) for rows in sheets for n in range(min(len(rows), _TITLE_LINES))]
    if not starts:
        raise NoLabelsError(f"{path} needs a header and rows, but the file is empty")
    rows, start = max(starts, key=lambda at: likeness([c.casefold() for c in at[0][at[1]][1]]))
    return Table(*rows[start], rows[start + 1 :])


def _numbered(rows: Iterable[Iterable[object]]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if any(cells := list(map(_text, row))):
            yield number, cells


def _text(value: object) -> str:
    if isinstance(value, list) and len(value) <= 1:
        return _text(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip()


def _from_json(path: Path, text: str) -> Table:
    """A record counts as a line."""
    try:
        listed = text.lstrip().startswith("[")
        records = (
            json.loads(text) if listed else map(json.loads, filter(str.strip, text.split("\n")))
        )
        flat = [_from_task(each) if "annotations" in each else dict(each) for each in records]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise NoLabelsError(
            f"{path} is not a list of records, one an image: {error!s:.100}"
        ) from error
    header = list(dict.fromkeys(name for record in flat for name in record))
    return Table(1, header, list(_numbered(map(record.get, header) for record in flat)))


def _from_task(task: dict[str, Any]) -> dict[str, Any]:
    """Label Studio's record of an image, and of what each person chose for it."""
    results = (result for each in task["annotations"] for result in each["result"])
    choices = {choice for result in results for choice in result["value"].get("choices", ())}
    return {**task["data"], "label": sorted(choices)}
