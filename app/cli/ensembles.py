"""`polyvote ensembles`: looking after the registry."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polyvote.app.cli.flags import Json, Version, with_flags
from polyvote.app.cli.output import print_figures, print_json, print_table
from polyvote.app.progress import printable, say
from polyvote.app.settings import Home
from polyvote.common.errors import InvalidInputError
from polyvote.common.options import EngineOptions

if TYPE_CHECKING:
    from polyvote.registry import AbandonedRun, Registry

_UNTRIED = "in the fastest precision that matches float32, which its first load here finds"

Alias = Annotated[str, typer.Option(help="The alias to move.")]
Expected = Annotated[
    int | None,
    typer.Option(
        metavar="VERSION", min=0, help="Refuse unless the alias is at this version; 0 for none."
    ),
]
Number = Annotated[
    int | None, typer.Argument(metavar="[VERSION]", help="Or write NAME@VERSION.", min=1)
]

commands = typer.Typer(help="List, describe, promote, roll back and delete.", no_args_is_help=True)


@commands.command("list")
@with_flags
def list_ensembles(home: Home, as_json: Json = False) -> None:
    """List every version of every ensemble."""
    from polyvote.app.summaries import summarise
    from polyvote.registry import HOW_TO_TRAIN

    registry = home.registry()
    summaries = [summarise(entry) for entry in registry.describe_all()]
    runs = report_abandoned_runs(registry.home)
    if not summaries:
        say(f"There are no ensembles yet; {HOW_TO_TRAIN}.")
    if as_json:
        print_json({"ensembles": summaries} | ({"abandoned_runs": runs} if runs else {}))
    elif summaries:
        rows = (
            (
                f"{summary.name}@{version.version}",
                ", ".join(version.aliases),
                version.members,
                version.classes,
                f"{version.metrics['check'].accuracy:.1%}" if "check" in version.metrics else "",
                f"{version.created_at:%Y-%m-%d %H:%M}",
            )
            for summary in summaries
            for version in summary.versions
        )
        print_table(("version", "aliases", "members", "classes", "accuracy", "made (UTC)"), rows)


def report_abandoned_runs(home: Path) -> list[AbandonedRun]:
    from polyvote.registry import abandoned_runs

    runs = abandoned_runs(home)
    for run in runs:
        say(
            f"An interrupted training of {run.name} keeps {run.size_bytes / 2**20:,.1f} MB in "
            f"{run.folder}. Run the same `polyvote train` again to resume it, or remove that "
            "folder to free the space."
        )
    return runs


@commands.command()
@with_flags
def show(version: Version, home: Home, as_json: Json = False) -> None:
    """Describe one version, and how its ensemble's aliases have moved."""
    from polyvote.common.records import Reference
    from polyvote.engines.selection import cached_selection

    registry = home.registry()
    bundle = registry.look_up(Reference.parse(version)).bundle
    manifest, entry = bundle.manifest, registry.describe(bundle.manifest.name)
    selection = cached_selection(bundle, EngineOptions(), registry.home)
    if as_json:
        running = {"variants": bundle.variants, "runtime": selection and selection.plan}
        print_json(dict(manifest) | running | {"aliases": entry.aliases, "history": entry.history})
        return
    print(f"{manifest.reference}, fused by {manifest.fusion.rule}, in {manifest.mode} mode")
    print(f"With default settings it runs {f'with {selection.plan}' if selection else _UNTRIED}.")
    for variant in bundle.variants.values():
        print(printable(f"Variant {variant}."))
    if found := manifest.early_exit and manifest.early_exit.confirmation:
        print(
            f"Adaptive mode asked {found.mean_voters:.2f} members on average, and kept "
            f"{found.agreement:.1%} of the labels of {found.images:,} check images."
        )
    print(f"Labels: {printable(', '.join(manifest.labels))}")
    if record := manifest.training:
        print(printable(f"Recipe {record.recipe}, seed {record.seed}, {record.seconds:.0f} s"))
    print_table(
        ("member", "id", "architecture", "input"),
        (
            (
                m.name,
                m.id,
                m.architecture or "",
                f"{m.preprocessing.width}x{m.preprocessing.height}",
            )
            for m in manifest.members
        ),
    )
    print_figures(manifest)
    for move in entry.history:
        verb = "went back to" if move.rollback else "moved to"
        print(f"{move.moved_at:%Y-%m-%d %H:%M} UTC: {move.alias} {verb} version {move.version}")


@commands.command()
@with_flags
def promote(
    version: Annotated[
        str, typer.Argument(metavar="NAME", help="NAME@VERSION, or NAME for its newest.")
    ],
    home: Home,
    number: Number = None,
    alias: Alias = "live",
    expected_version: Expected = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it was found clearly worse.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Point an alias at a version. Running servers follow without dropping a request."""
    registry = home.registry()
    name, number = _name_and_number(registry, version, number)
    number = number or registry.describe(name).versions[-1].version
    if found := registry.check_promotion(name, alias, number, force=force):
        say(found)
    _move(registry, name, alias, number, expected_version, as_json)


@commands.command()
@with_flags
def rollback(
    name: str,
    home: Home,
    alias: Alias = "live",
    expected_version: Expected = None,
    as_json: Json = False,
) -> None:
    """Undo the last promotion."""
    _move(home.registry(), name, alias, None, expected_version, as_json)


@commands.command()
@with_flags
def delete(
    version: Annotated[str, typer.Argument(metavar="NAME", help="NAME@VERSION, or NAME for all.")],
    home: Home,
    number: Number = None,
    force: Annotated[bool, typer.Option("--force", help="Even if an alias points at it.")] = False,
) -> None:
    """Delete a version, or an ensemble with its feedback and interrupted trainings."""
    if not version.partition("@")[2].isdigit() and "@" in version:
        raise InvalidInputError("delete a version by its number; `unalias` removes an alias")
    registry = home.registry()
    name, number = _name_and_number(registry, version, number)
    registry.delete(name, number, force=force)
    print(
        f"Deleted {name}@{number}."
        if number
        else f"Deleted {name}, with all its versions and feedback."
    )


@commands.command()
@with_flags
def unalias(name: str, alias: str, home: Home) -> None:
    """Remove an alias other than `live`. Its version stays."""
    home.registry().remove_alias(name, alias)
    print(f"Removed the alias {name}@{alias}.")


def _name_and_number(registry: Registry, text: str, number: int | None) -> tuple[str, int | None]:
    """Here a bare name picks no version, where elsewhere it means the live one."""
    from polyvote.common.records import Reference, check_name

    if "@" in text and number:
        raise InvalidInputError("give the version once: NAME@VERSION, or NAME VERSION")
    if "@" not in text and not number:
        return check_name(text), None
    reference = Reference.parse(f"{text}@{number}" if number else text)
    return reference.name, registry.look_up(reference).bundle.manifest.version


def _move(
    registry: Registry,
    name: str,
    alias: str,
    number: int | None,
    expected: int | None,
    as_json: bool,
) -> None:
    """With no number, go back to the version before."""
    from polyvote.common.records import Reference

    registry.expect_alias(name, alias, expected)
    rollback, number = number is None, number or registry.rollback_target(name, alias)
    # A running server would keep the old version, but the next one to start would have none.
    registry.resolve(Reference(name, number)).bundle.verify()
    registry.move_alias(name, alias, number, rollback=rollback, expected=expected)
    if as_json:
        print_json({"name": name, "alias": alias, "version": number})
    else:
        print(f"{name}@{alias} is now version {number}.")
