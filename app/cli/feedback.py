"""`polyvote feedback`: the images that people have labelled, and those that wait for review."""

import csv
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polyvote.app.cli.flags import Json, with_flags
from polyvote.app.cli.output import print_json, print_table
from polyvote.app.progress import say
from polyvote.app.settings import Home
from polyvote.common.errors import InvalidInputError, NotFoundError

if TYPE_CHECKING:
    from polyvote.registry import Feedback, Registry

_SHORT_ID = 12

Queue = Annotated[bool, typer.Option("--queue", help="The review queue, in place of the feedback.")]

commands = typer.Typer(help="List, export and delete corrections.", no_args_is_help=True)


@commands.command("list")
@with_flags
def list_feedback(name: str, home: Home, queue: Queue = False, as_json: Json = False) -> None:
    """List the labelled images that `train` will take in."""
    entries = _entries(home.registry(), name, queue)
    if as_json:
        print_json({"feedback": entries})
    elif entries:
        rows = (
            (
                each.id[:_SHORT_ID],
                each.label or "",
                f"{each.answer.label} ({each.answer.confidence:.0%}, @{each.answer.version})",
                each.sender or "",
                f"{each.received_at:%Y-%m-%d %H:%M}",
                each.filename,
            )
            for each in entries
        )
        print_table(("id", "label", "answer", "sender", "received (UTC)", "file"), rows)
    else:
        say(f"{name} has {'nothing to review' if queue else 'no feedback'}.")


@commands.command()
@with_flags
def export(
    name: str,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    home: Home,
    queue: Queue = False,
) -> None:
    """Write the images, and a labels.csv that `train` and `evaluate` can read."""
    from polyvote.common.records import name_from
    from polyvote.inference.csv_export import spreadsheet_text

    registry = home.registry()
    if not (entries := _entries(registry, name, queue)):
        raise NotFoundError(f"{name} has {'nothing to review' if queue else 'no feedback'}")
    if output.exists() and any(output.iterdir()):
        raise InvalidInputError(f"{output} is not empty; choose a new folder")
    output.mkdir(mode=0o700, parents=True, exist_ok=True)
    (output / "images").mkdir()
    found = {entry: path for entry in entries if (path := registry.feedback.file(entry))}
    # With a byte-order mark, without which Excel misreads accents.
    with (output / "labels.csv").open("x", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(["path", "label", "sender", "answer", "answered_by", "received_at", "id"])
        for entry, path in found.items():
            place = f"images/{entry.id[:_SHORT_ID]}-{name_from(entry.filename[-50:])}"
            shutil.copyfile(path, output / place)
            answer = entry.answer.label, f"{name}@{entry.answer.version}"
            cells = place, entry.label, entry.sender, *answer, entry.received_at.isoformat()
            writer.writerow(spreadsheet_text(cell or "") for cell in (*cells, entry.id))
    print(f"Wrote {len(found):,} image(s) to {output}.")
    if missing := len(entries) - len(found):
        raise NotFoundError(
            f"{missing:,} more are not on this machine; export those where they are"
        )


@commands.command()
@with_flags
def delete(
    name: str,
    home: Home,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="As `list` shows them.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="All the feedback, and the review queue.")
    ] = False,
    queue: Annotated[bool, typer.Option("--queue", help="The whole review queue.")] = False,
) -> None:
    """Delete images with their labels. Versions that have learned from them stay as they are."""
    if bool(ids) + everything + queue != 1:
        raise InvalidInputError("say what to delete: some ids, or --all, or --queue")
    registry = home.registry()
    if ids:
        deleted = registry.feedback.delete(name, ids)
    elif not (deleted := registry.feedback.clear(name, queued=queue or None)):
        registry.describe(name)  # which tells a slip in the name
    print(f"Deleted {deleted:,} image(s).")


def _entries(registry: Registry, name: str, queued: bool) -> list[Feedback]:
    if not (entries := registry.feedback.entries(name, queued=queued)):
        registry.describe(name)  # which tells a slip in the name
    return entries
