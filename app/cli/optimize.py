"""`polyvote optimize`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polyvote.app.api.evaluation import report_failures, warn_of_unrecorded
from polyvote.app.api.training import refuse_guessing, require_training
from polyvote.app.api.training_options import FileOptions
from polyvote.app.cli.flags import Json, Promote, Version
from polyvote.app.cli.output import print_json, print_table, report_new_version
from polyvote.app.parsing import parse_sensitivity
from polyvote.app.progress import ProgressDisplay, say
from polyvote.app.settings import Home
from polyvote.common.errors import InvalidInputError, TrainingError
from polyvote.common.options import MAX_INPUT_SIDE, Device, EngineOptions, Mode, setting

if TYPE_CHECKING:
    from polyvote.evaluation.pruning import Size
    from polyvote.training.optimize_options import StudentOptions


@dataclass(frozen=True)
class OptimizeFlags:
    max_members: int | None = setting(None, "Keep the best subset of this size.", min=1)
    budget_ms: float | None = setting(
        None, "Keep the best subset that takes this long an image here.", min=1e-6
    )
    default_mode: Mode | None = setting(None, "The mode for callers who name none.")
    sensitivity: str | None = setting(
        None,
        "Find this share of one class, as in malignant=0.95.",
        metavar="LABEL=SHARE",
        envvar=None,
    )
    int8: bool = setting(True, "Build an int8 variant.")
    device: Device = setting("auto", "Where members are scored and timed.")


@dataclass(frozen=True)
class StudentFlags:
    distill: bool = setting(
        False, "Train a small student, to answer easy images alone.", envvar=None
    )
    student_only: bool = setting(False, "Make the student a version of its own.", envvar=None)
    unlabelled: list[Path] | None = setting(
        None, "More images for the student to learn from. Once for each folder.", envvar=None
    )
    student: str = setting("convnext-tiny", "Its architecture: any of timm's.")
    student_weights: str = setting("imagenet", "Its starting weights, as for train's --weights.")
    student_size: int = setting(128, "The side of its input.", min=8, max=MAX_INPUT_SIDE)
    student_seconds: float = setting(600, "How long it may learn.", min=1)

    def options(self) -> StudentOptions | None:
        if not (self.distill or self.student_only):
            if self.unlabelled:
                raise InvalidInputError("--unlabelled is for a student; add --distill")
            return None
        require_training()
        from polyvote.training.optimize_options import StudentOptions

        network = self.student, self.student_weights, self.student_size
        unlabelled = tuple(self.unlabelled or ())
        return StudentOptions(*network, self.student_seconds, unlabelled, self.student_only)


def optimize(
    version: Version,
    data: Annotated[
        Path, typer.Option(help="Labelled images. Those that a member learned from are left out.")
    ],
    flags: OptimizeFlags,
    student: StudentFlags,
    files: FileOptions,
    home: Home,
    promote: Promote = False,
    as_json: Json = False,
) -> None:
    """Build int8, calibrate, fit adaptive mode, prune members, or distil a student."""
    from polyvote.common.records import Reference
    from polyvote.training.optimize import optimize_version
    from polyvote.training.optimize_options import OptimizeOptions

    registry, options = home.registry(), EngineOptions(flags.device)
    wanted = OptimizeOptions(
        flags.max_members,
        flags.budget_ms,
        flags.default_mode,
        flags.int8,
        promote,
        files.listing(),
        parse_sensitivity(flags.sensitivity),
        student.options(),
    )
    with ProgressDisplay() as progress:
        result = optimize_version(
            registry, Reference.parse(version), data, wanted, options, progress
        )
    say(
        f"Used {result.images['tuning']:,} images for tuning and {result.images['check']:,} for "
        f"the check, and left out {result.left_out:,} that a member may know."
    )
    warn_of_unrecorded(result.unrecorded_members)
    report_failures(result.failures)
    if as_json:
        print_json(result)
    else:
        _print_sizes(result.sizes)
        if result.variant:
            print(f"Variant {result.variant}.")
        if result.new_version:
            report_new_version(registry, result.new_version, as_json=False)
        else:
            print(f"{result.source} needs no new version.")
    if result.new_version or promote:
        source = registry.look_up(Reference.parse(result.source)).bundle.manifest
        refuse_guessing(made := result.new_version or source)
        if made.misses_sensitivity:
            raise TrainingError(
                f"{made.reference} finds clearly less of the class than was asked, so it was not "
                "promoted. Give more images of that class."
            )


def _print_sizes(sizes: list[Size]) -> None:
    print_table(
        ("members", "added", "ms an image", "check accuracy", "tuning log loss", "contribution"),
        (
            (
                size.members,
                size.added,
                f"{size.ms_per_image:.3g}",
                f"{size.check_accuracy:.1%}",
                f"{size.tuning_log_loss:.3f}",
                f"{size.contribution:+.3f}",
            )
            for size in sizes
        ),
    )
