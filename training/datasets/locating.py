"""Finds the files that a table means, also by their ids or another machine's paths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from polyvote.common.errors import DataError
from polyvote.common.labels import clean_name
from polyvote.training.datasets.masks import MASK_WORD
from polyvote.training.datasets.samples import SPLIT_NAMES, Split, is_image, walk
from polyvote.training.wording import some

_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")  # Label Studio's
_DRIVE = re.compile("[A-Za-z]:/")

_Parts = tuple[str, ...]
# A folder, and how many leading parts of each written path it stands for.
_Base = tuple[Path, int]


def locate(table: Path, texts: Collection[str]) -> tuple[dict[str, Path], list[Path]]:
    """The files, and the folders in which they were found, if they had to be looked for.

    That is done only if none is where it says, so a missing file is never taken for another.
    """
    files = {text: _as_written(table.parent, text) for text in texts}
    if any(map(_is_file, files.values())):
        return files, []
    parts = {text: PurePosixPath(clean_name(text.replace("\\", "/"))).parts for text in texts}
    if not (found := _search(table, parts.values())):
        return files, []
    dropped, folders = _choose(table, found)
    by_tail = {tail: own for each in folders for tail, own in found[each, dropped].items()}
    for text, own in parts.items():
        tails = (spelling[dropped:] for spelling in _spellings(own))
        paths = next(filter(None, map(by_tail.get, tails)), [files[text]])
        if len(paths) > 1:
            raise DataError(f"in {table}, {text!r} may be any of {some(paths)}; add the suffix")
        files[text] = paths[0]
    return files, folders


def _choose(table: Path, found: Mapping[_Base, Collection[_Parts]]) -> tuple[int, list[Path]]:
    """The reading that finds the most files, and of those the one that keeps most of each path."""
    _, dropped = max(found, key=lambda base: (len(found[base]), -base[1]))
    tails = {folder: own for (folder, parts), own in found.items() if parts == dropped}
    if sum(map(len, tails.values())) == len({tail for own in tails.values() for tail in own}):
        return dropped, list(tails)  # such as part_1/ and part_2/
    unmasked = [folder for folder in tails if not MASK_WORD.search(folder.name)] or list(tails)
    most = max(len(tails[folder]) for folder in unmasked)
    if len(best := [folder for folder in unmasked if len(tails[folder]) == most]) > 1:
        raise DataError(f"{table} may mean the images in any of {some(best)}; move it into one")
    return dropped, best


def _spellings(parts: _Parts) -> tuple[_Parts, ...]:
    return (parts, (*parts[:-1], _UPLOAD_PREFIX.sub("", parts[-1]))) if parts else ()


def _splits_in(*names: str) -> set[Split]:
    words = re.findall("[a-z]+", " ".join(names).casefold())
    return {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}


def _is_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.is_file()
    return False


def _as_written(folder: Path, text: str) -> Path:
    """Also where the table was written on Windows, or the file named on a Mac."""
    text = text.replace("\\", "/")
    if not text.isascii():
        spellings = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
        text = next((name for name in spellings if _is_file(folder / name)), text)
    return Path(text) if _DRIVE.match(text) else folder / text


def _search(table: Path, written: Collection[_Parts]) -> dict[_Base, dict[_Parts, list[Path]]]:
    """For each way of reading the paths, the images that the rest of each path would then mean."""
    dropped_by_tail = defaultdict(set)
    for parts in (spelling for each in written for spelling in _spellings(each)):
        for dropped in range(len(parts)):
            dropped_by_tail[parts[dropped:]].add(dropped)
    # Kaggle numbers the images of train/ and of test/ alike.
    meant = _splits_in(table.stem, *{folder for parts in written for folder in parts[:-1]})
    found: dict[_Base, dict[_Parts, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in walk(table.parent):
        *folders, name = map(clean_name, path.relative_to(table.parent).parts)
        names = {name, clean_name(path.stem)}
        if not any((each,) in dropped_by_tail for each in names) or not is_image(path):
            continue
        if meant and (own := _splits_in(*folders)) and not meant & own:
            continue
        for kept in range(len(folders) + 1):
            for tail in ((*folders[len(folders) - kept :], each) for each in names):
                for dropped in dropped_by_tail.get(tail, ()):
                    found[path.parents[kept], dropped][tail].append(path)
    return found
