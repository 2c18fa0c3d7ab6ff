"""Works out which columns of a table hold the files, the labels and the groups."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from polyvote.common.errors import DataError
from polyvote.training.datasets.samples import ListOptions
from polyvote.training.datasets.table_formats import NoLabelsError, Table

# For each purpose, sets of usual names. The first set that the table has a name of decides.
_NAMES = {
    "path": (
        {"path"},
        {"filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "imagefilename"},
        {"image", "img", "imagename", "imgname", "imageid", "imgid", "isicid"},
        {"id", "idcode"},
    ),
    "label": (
        {"label"},
        {
            "class",
            "classname",
            "category",
            "choice",
            "diagnosis",
            "dx",
            "target",
            "species",
            "breed",
        },
    ),
    "group": ({"group"}, {"patient", "patientid", "subjectid"}, {"lesionid", "slideid", "caseid"}),
    "split": ({"split"},),
    "fold": ({"fold"},),
}
_WORDS = {"": 0.0, "false": 0.0, "true": 1.0}


@dataclass(frozen=True)
class Columns:
    positions: dict[str, int]
    """By purpose."""
    one_hot: list[int]
    """Where there is no column of labels, one for each class."""


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _usual(purpose: str, options: ListOptions) -> Sequence[Collection[str]]:
    given = getattr(options, f"{purpose}_column", None)
    return [{_plain(given)}] if given else _NAMES[purpose]


def header_likeness(options: ListOptions, cells: list[str]) -> int:
    """A title may mention one of the names, so a line that has both counts for more."""
    names = set(map(_plain, cells))
    path, label = (
        any(names.intersection(s) for s in _usual(p, options)) for p in ("path", "label")
    )
    return (path and len(cells) > 1) * (1 + label + ({"path", "label"} <= names))


def find_columns(table: Table, options: ListOptions, where: str) -> Columns:
    names, positions = list(map(_plain, table.header)), dict[str, int]()
    listed = ", ".join(repr(name[:40]) for name in table.header[:30])
    for purpose in _NAMES:
        choices, given = _usual(purpose, options), getattr(options, f"{purpose}_column", None)
        # In a table that was written for Polyvote, other columns are the user's own business.
        if purpose == "group" and {"path", "label"} <= set(names):
            choices = choices[:1]
        free = [n for n in range(len(names)) if n not in positions.values()]
        found = next(filter(None, ([n for n in free if names[n] in own] for own in choices)), [])
        if len(found) > 1 and names[found[0]] == names[found[1]]:
            raise DataError(f"{where}: two columns are named {table.header[found[0]].casefold()}")
        if len(found) > 1:
            either = " or ".join(repr(table.header[n]) for n in found)
            raise DataError(
                f"{where}: the {purpose} may be {either}; choose with --{purpose}-column"
            )
        if given and not found:
            raise DataError(f"{where}: there is no column {given!r}, only {listed}")
        positions |= {purpose: found[0]} if found else {}
    one_hot = [] if "label" in positions else _binary_columns(table, positions.values())
    for purpose, known in (("path", False), ("label", len(one_hot) > 1 or not table.rows)):
        if purpose not in positions and not known:
            raise NoLabelsError(
                f"{where}: no column is known to hold the {purpose}. Call one of {listed} "
                f"`{purpose}`, or name it with --{purpose}-column."
            )
    return Columns(positions, one_hot)


def as_number(cell: str) -> float:
    """An empty cell counts as 0, and text as NaN."""
    try:
        return _WORDS[cell.lower()] if cell.lower() in _WORDS else float(cell)
    except ValueError:
        return math.nan


def _binary_columns(table: Table, taken: Collection[int]) -> list[int]:
    """A stray word does not rule one out, so that its row can be reported."""

    def numbers(column: int) -> set[float]:
        cells = {row[column] for _, row in table.rows if column < len(row)} - {""}
        return set(filter(math.isfinite, map(as_number, cells)))

    named = (column for column, name in enumerate(table.header) if name and column not in taken)
    return [column for column in named if set() < numbers(column) <= {0, 1}]
