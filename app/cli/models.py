"""`polyvote import` and `polyvote export`."""

from pathlib import Path
from typing import Annotated

import typer

from app.cli.ensembles import report_new_version
from app.cli.flags import Home, Json, Promote, Version
from app.parsing import parse_stated


def import_models(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The ensemble that gets a new version.")
    ],
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="ONNX files or exported folders.")
    ],
    home: Home,
    labels: Annotated[str | None, typer.Option(help="a,b,c in the order of the outputs.")] = None,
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
    fusion: Annotated[str | None, typer.Option(help="The version's fusion rule.")] = None,
    promote: Promote = False,
    as_json: Json = False,
) -> None:
    """Register ONNX files or an exported folder as one version."""
    from polyvote.importing import gather

    stated = parse_stated(labels, size, mean, std, resampling)
    registry = home.registry()
    manifest = registry.add_version(gather(name, models, stated, fusion), promote=promote)
    report_new_version(registry, manifest, as_json)


def export(
    version: Version,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    home: Home,
    probes: Annotated[
        bool, typer.Option("--probes", help="Add the held-out images that int8 needs, and int8.")
    ] = False,
) -> None:
    """Write a version's manifest.json and members/*.onnx to a folder."""
    from polyvote.exports import write_export
    from polyvote.names import Reference

    bundle = home.registry().resolve(Reference.parse(version)).bundle
    write_export(bundle, output, probes=probes)
    print(f"Exported {bundle.manifest.reference} to {output}.")
