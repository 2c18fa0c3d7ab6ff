"""Finds the files that a table means, also by their ids or another machine's paths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from polyvote.common.errors import DataError
from polyvote.training.datasets.samples import clean_name, is_image, walk
from polyvote.training.wording import some

_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")  # Label Studio's
_DRIVE = re.compile("[A-Za-z]:/")

# A folder, and how many leading parts of each written path it stands for.
_Base = tuple[Path, int]


def locate(table: Path, texts: Collection[str]) -> dict[str, Path]:
    """Only if none is where it says are they looked for, so a missing file is never another one."""
    written = {text: _as_written(table.parent, text) for text in texts}
    if any(map(_is_file, written.values())):
        return written
    found = _search(table.parent, texts)
    if not found:
        return written
    counts = {
        base: len({path for own in files.values() for path in own}) for base, files in found.items()
    }
    most = max(counts.values())
    dropped = min(parts for (_, parts), own in counts.items() if own == most)
    bases = {folder: files for (folder, parts), files in found.items() if parts == dropped}
    best = [folder for folder in bases if counts[folder, dropped] == most]
    # Kaggle numbers the images of train/ and of test/ alike.
    named = [
        folder for folder in bases if clean_name(folder.name).casefold().startswith(_topic(table))
    ]
    if sum(map(len, bases.values())) == len({text for files in bases.values() for text in files}):
        chosen = list(bases)  # such as part_1/ and part_2/
    elif len(chosen := [each for each in best if each in named] or named or best) > 1:
        raise DataError(f"{table} may mean the images in any of {some(chosen)}; move it into one")
    for text, paths in (pair for folder in chosen for pair in bases[folder].items()):
        if len(paths) > 1:
            raise DataError(f"in {table}, {text!r} may be any of {some(paths)}; add the suffix")
        written[text] = paths[0]
    return written


def _topic(table: Path) -> str:
    return re.split(r"[-_. ]", table.stem.casefold())[0] or table.name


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


def _search(folder: Path, texts: Collection[str]) -> dict[_Base, dict[str, list[Path]]]:
    """For each way of reading the paths, the images below `folder` that each would then mean."""
    by_name = defaultdict(list)
    for text in texts:
        *folders, name = PurePosixPath(clean_name(text.replace("\\", "/"))).parts or [""]
        for each in {name, _UPLOAD_PREFIX.sub("", name)}:
            by_name[each].append((text, folders))
    found: dict[_Base, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in walk(folder):
        wanted = [
            each for name in {path.name, path.stem} for each in by_name.get(clean_name(name), ())
        ]
        for text, folders in wanted if wanted and is_image(path) else ():
            for base in _bases(path, folders):
                found[base][text].append(path)
    return found


def _bases(path: Path, folders: list[str]) -> Iterator[_Base]:
    for dropped, parent in zip(range(len(folders), -1, -1), path.parents, strict=False):
        yield parent, dropped
        if not dropped or clean_name(parent.name) != folders[dropped - 1]:
            return
