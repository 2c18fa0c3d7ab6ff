"""An exported version: a folder that needs no registry."""

import shutil
import tempfile
from pathlib import Path

from polyvote.errors import ConflictError, NotFoundError
from polyvote.manifest import Bundle, Manifest
from polyvote.record import validating

MANIFEST_FILE = "manifest.json"


def _layout(manifest: Manifest) -> dict[Path, str]:
    """Each file's place in the folder, and its hash."""
    members = manifest.members
    lists = {member.learned_from for member in members if member.learned_from}
    return {Path("members", f"{member.name}.onnx"): member.sha256 for member in members} | {
        Path("learned", f"{digest[:16]}.txt"): digest for digest in lists
    }


def read_export(folder: Path) -> Bundle:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise NotFoundError(f"{folder} is not an exported ensemble: it has no {MANIFEST_FILE}")
    with validating(f"cannot read {path}"):
        manifest = Manifest.model_validate_json(path.read_bytes())
    return Bundle(manifest, {digest: folder / place for place, digest in _layout(manifest).items()})


def write_export(bundle: Bundle, folder: Path) -> None:
    """Fill a new or empty folder. The manifest comes last, so half an export never loads."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConflictError(f"{folder} already holds files; export to a new or empty folder")
    bundle.verify()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        staging = Path(temporary)
        for place, digest in _layout(bundle.manifest).items():
            (staging / place).parent.mkdir(exist_ok=True)
            shutil.copyfile(bundle.files[digest], staging / place)
        (staging / MANIFEST_FILE).write_text(bundle.manifest.model_dump_json(indent=2), "utf-8")
        for entry in sorted(staging.iterdir(), key=Path.is_file):
            entry.rename(folder / entry.name)
