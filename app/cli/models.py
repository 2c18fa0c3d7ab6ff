"""`polyvote import` and `polyvote export`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from polyvote.app.api.training import require_training
from polyvote.app.cli.flags import Json, Promote, Version
from polyvote.app.cli.output import report_new_version
from polyvote.app.parsing import parse_stated
from polyvote.app.progress import say
from polyvote.app.settings import Home
from polyvote.common.errors import InvalidInputError

_HUB = "hf:"


def import_models(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The ensemble that gets a new version.")
    ],
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="ONNX files, exported folders or hf:OWNER/NAME."),
    ] = None,
    *,
    home: Home,
    labels: Annotated[
        str | None,
        typer.Option(help="a,b,c in the order of the outputs, or a file with one a line."),
    ] = None,
    size: Annotated[int | None, typer.Option(help="The input's side, if it is free.")] = None,
    mean: Annotated[
        str | None, typer.Option(help="R,G,B on 0 to 1.", show_default="ImageNet's")
    ] = None,
    std: Annotated[
        str | None, typer.Option(help="R,G,B on 0 to 1.", show_default="ImageNet's")
    ] = None,
    resampling: Annotated[
        str | None,
        typer.Option(help="nearest, bilinear, bicubic or lanczos.", show_default="bicubic"),
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="It takes blue first, as OpenCV.")] = False,
    data: Annotated[
        Path | None, typer.Option(help="Labelled images, to find a scaling that is not known.")
    ] = None,
    fusion: Annotated[str | None, typer.Option(help="The version's fusion rule.")] = None,
    promote: Promote = False,
    as_json: Json = False,
) -> None:
    """Register models as one version. If the first is from the hub, NAME may be left out."""
    from polyvote.common.records import check_name
    from polyvote.exchange.importing import gather

    stated = parse_stated(_listed(labels), size, mean, std, resampling, bgr or None)
    name, models = (
        ("imagenet", [name, *(models or ())]) if name.startswith(_HUB) else (name, models)
    )
    if not models:
        raise InvalidInputError("give a name for the ensemble, and then at least one model")
    check_name(name)
    registry = home.registry()
    with registry.scratch() as scratch:
        paths = [_fetch(each, scratch) for each in models]
        bundle = gather(name, paths, stated, fusion, scratch, say, _labelled(data) if data else ())
        manifest = registry.add_version(bundle, promote=promote)
    report_new_version(registry, manifest, as_json)


def _listed(labels: str | None) -> str | list[str] | None:
    """The lines of the file that `labels` names, if it does. Some exporters number them."""
    if not labels or not os.path.isfile(labels):  # noqa: PTH113 (a long list is no error here)
        return labels
    try:
        lines = [*filter(str.strip, Path(labels).read_text("utf-8-sig").splitlines())]
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInputError(f"cannot read the labels in {labels}: {error}") from error
    numbered = [re.fullmatch(rf"\s*{n}[\s:,]+(\S.*)", line) for n, line in enumerate(lines)]
    if all(numbered):
        return [each[1] for each in numbered if each]
    return lines[0] if len(lines) == 1 else lines


def _labelled(data: Path) -> list[tuple[Path, str]]:
    from polyvote.training.datasets import list_samples

    samples = [sample for sample in list_samples(data).samples if sample.split != "test"]
    if not samples:
        raise InvalidInputError(f"{data} has only a test split, on which nothing may be chosen")
    return [(sample.path, sample.label) for sample in samples]


def _fetch(model: str, folder: Path) -> Path:
    if not model.startswith(_HUB):
        return Path(model)
    require_training()
    from polyvote.training.hub import export_from_hub

    say(f"Fetching {model}.")
    return export_from_hub(model.removeprefix(_HUB), folder)


def export(
    version: Version,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    home: Home,
    probes: Annotated[
        bool, typer.Option("--probes", help="Add held-out images, group names and int8.")
    ] = False,
    single_file: Annotated[
        bool, typer.Option("--single-file", help="One ONNX model; -o may then name the file.")
    ] = False,
) -> None:
    """Write a version's manifest.json, members/*.onnx and model card to a folder."""
    from polyvote.common.records import Reference
    from polyvote.exchange.exports import write_export, write_single_file

    bundle = home.registry().resolve(Reference.parse(version)).bundle
    if single_file and probes:
        raise InvalidInputError("choose one of --single-file and --probes")
    if single_file:
        output = write_single_file(bundle, output)
        if bundle.manifest.mode == "adaptive":
            say("One file cannot stop early, so it answers as this version does in full mode.")
    else:
        write_export(bundle, output, probes=probes)
    print(f"Exported {bundle.manifest.reference} to {output}.")
