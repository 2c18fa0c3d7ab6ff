"""An exported version: a folder that needs no registry."""

import shutil
import tempfile
from pathlib import Path

from polyvote.common.errors import ConflictError, NotFoundError
from polyvote.common.records import validating
from polyvote.exchange.model_card import model_card
from polyvote.models.gate import PROBES_ELSEWHERE
from polyvote.models.manifest import Bundle, Manifest
from polyvote.models.variants import Variant

MANIFEST_FILE = "manifest.json"
# What lies here is made of the user's images, or is of no use without them.
_PRIVATE = Path("private")
_PROBES, _VARIANT = _PRIVATE / "probes.npy", _PRIVATE / "int8.json"


def _layout(manifest: Manifest, variant: Variant | None) -> dict[Path, str]:
    """Each file's place in the folder, and its hash."""
    members = manifest.members
    models = {Path("members", f"{member.name}.onnx"): member.sha256 for member in members}
    if manifest.detector:
        models[Path("detector.npy")] = manifest.detector.sha256
    lists = manifest.digests - set(models.values())
    private = filter(None, {manifest.groups, *(variant.digests if variant else ())})
    return (
        models
        | {Path("learned", f"{digest[:16]}.txt"): digest for digest in lists}
        | {_PRIVATE / digest: digest for digest in private}
    )


def read_export(folder: Path) -> Bundle:
    path, variant = folder / MANIFEST_FILE, None
    if not path.is_file():
        raise NotFoundError(f"{folder} is not an exported ensemble: it has no {MANIFEST_FILE}")
    with validating(f"cannot read {path}"):
        manifest = Manifest.model_validate_json(path.read_bytes())
    if (path := folder / _VARIANT).is_file():
        with validating(f"cannot read {path}"):
            variant = Variant.model_validate_json(path.read_bytes())
    return Bundle(
        manifest,
        {digest: folder / place for place, digest in _layout(manifest, variant).items()},
        folder / _PROBES if (folder / _PROBES).is_file() else None,
        {variant.precision: variant} if variant else {},
    )


def write_export(bundle: Bundle, folder: Path, *, probes: bool = False) -> None:
    """Fill a new or empty folder. The manifest comes last, so half an export never loads."""
    _require_empty(folder)
    bundle.verify()
    bundle.verify_provenance()
    if probes and not bundle.has_all_probes:
        raise NotFoundError(f"cannot export {bundle.manifest.reference} whole: {PROBES_ELSEWHERE}")
    if variant := bundle.variants.get("int8") if probes else None:
        bundle.verify_variant(variant.precision)
    groups = bundle.manifest.groups if probes and bundle.groups else None
    manifest = bundle.manifest.model_copy(update={"groups": groups})
    sources = {place: bundle.files[d] for place, d in _layout(manifest, variant).items()}
    if probes and bundle.probes:
        sources[_PROBES] = bundle.probes
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        staging = Path(temporary)
        for place, source in sources.items():
            (staging / place).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, staging / place)
        if variant and variant.files:
            (staging / _VARIANT).write_text(variant.unchecked.model_dump_json(indent=2), "utf-8")
        (staging / "README.md").write_text(model_card(manifest), "utf-8")
        (staging / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), "utf-8")
        for entry in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
            entry.rename(folder / entry.name)


def write_single_file(bundle: Bundle, target: Path) -> Path:
    """Write a new .onnx file, or else fill a folder with that and the model card."""
    from polyvote.exchange.single_file import merge

    alone = target.suffix.lower() == ".onnx"
    if not alone:
        _require_empty(target)
    elif target.exists():
        raise ConflictError(f"{target} exists already")
    model, path = merge(bundle), target if alone else target / "ensemble.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
        (staged := Path(temporary, path.name)).write_bytes(model.SerializeToString())
        staged.rename(path)
    if not alone:
        (target / "README.md").write_text(model.doc_string, "utf-8")
    return path


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConflictError(f"{folder} already holds files; export to a new or empty folder")
