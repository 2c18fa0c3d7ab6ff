"""From the DATA argument to labelled paths: class folders, folders of splits, or a CSV."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from polyvote.common.errors import DataError, NotFoundError
from polyvote.training.datasets.samples import (
    SPLIT_NAMES,
    SYSTEM_NAMES,
    Listing,
    Sample,
    Split,
    children,
    clean_name,
    is_hidden,
    is_image,
    walk,
)
from polyvote.training.wording import count, section

_FOLD_OR_SPLIT = re.compile(r"(?<![a-z])(fold|split|train|test|val)(?![a-z])", re.IGNORECASE)

COLUMNS = ("path", "label", "split", "fold", "group")
SEPARATORS = ",;\t|"


def list_samples(data: Path) -> Listing:
    """List a folder of class folders, a folder of splits of those, or a CSV. Decodes no image."""
    if not data.exists():
        raise NotFoundError(f"there is no file or folder at {data}")
    listing = _list_folders(data) if data.is_dir() else _list_csv(data)
    examples = {sample.label: sample.path for sample in reversed(listing.samples)}
    _refuse_undecodable_labels(examples)
    _refuse_lookalike_labels(examples)
    return listing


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


def _list_folders(root: Path) -> Listing:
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


class _RowError(Exception):
    """One row makes no sense. The others are still read, so that all are reported at once."""


def _list_csv(table: Path) -> Listing:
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
            if any(cells := [cell.strip() for cell in row]):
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
