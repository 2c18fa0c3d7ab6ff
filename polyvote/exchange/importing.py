"""Makes one version out of ONNX files and exported folders."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import InvalidInputError
from polyvote.common.records import check_name
from polyvote.exchange.description import Stated
from polyvote.exchange.exports import read_export
from polyvote.exchange.onnx_check import adopt_model, check_member
from polyvote.exchange.scaling_search import find_scaling
from polyvote.models.manifest import Bundle, Manifest


def gather(
    name: str,
    sources: Sequence[Path],
    stated: Stated,
    rule: str | None,
    folder: Path,
    note: Callable[[str], None],
    labelled: Sequence[tuple[Path, str]] = (),
) -> Bundle:
    """Check every member. An export keeps its metrics only if its answers stay as they were.

    Adapted files are written in `folder`. `labelled` images decide a scaling that is not known.
    """
    check_name(name)
    if stated != Stated() and all(source.is_dir() for source in sources):
        raise InvalidInputError("an exported folder states its own labels and preprocessing")

    def read(source: Path) -> Bundle:
        if source.is_dir():
            return _checked_export(source)
        adopted, found = adopt_model(source, stated, folder), []
        if labelled and not adopted.knows_scaling:
            best, sentence = find_scaling(adopted, stated, labelled)
            adopted, found = adopt_model(source, best, folder), [sentence]
        for text in (*found, *adopted.notes):
            note(f"{source.name}: {text}")
        return Bundle(Manifest.of(name, [adopted.member]), {adopted.member.sha256: adopted.path})

    bundles = list(map_ahead(read, sources))
    files = {digest: path for bundle in bundles for digest, path in bundle.files.items()}
    first = bundles[0].manifest
    if len(bundles) == 1:
        # What was fitted holds for the same members under any rule. What was measured does not.
        fusion = first.fusion.model_copy(update={"rule": first.fusion.choose(rule)})
        changes: dict[str, object] = {
            "name": name,
            "fusion": fusion,
            "mode": first.choose_mode(None, rule),
        }
        changes["metrics"] = first.metrics if fusion.rule == first.fusion.rule else {}
        return dataclasses.replace(bundles[0], manifest=first.model_copy(update=changes))
    members = [member for bundle in bundles for member in bundle.manifest.members]
    return Bundle(Manifest.of(name, members, rule or "mean"), files)


def _checked_export(folder: Path) -> Bundle:
    bundle = read_export(folder)
    bundle.verify()
    list(map_ahead(lambda m: check_member(bundle.files[m.sha256], m), bundle.manifest.members))
    for precision, variant in bundle.variants.items():
        bundle.verify_variant(precision)
        for member in (m for m in bundle.manifest.members if m.sha256 in variant.files):
            check_member(bundle.files[variant.files[member.sha256]], member)
    return bundle
