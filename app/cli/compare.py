"""`polyvote compare`."""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polyvote.app.api.evaluation import check_report
from polyvote.app.api.training import require_training
from polyvote.app.api.training_options import RECIPES, DataOptions, RecipeOverrides, RunOptions
from polyvote.app.cli.flags import Csv, Json, Report, one_format
from polyvote.app.cli.output import print_json, print_table
from polyvote.app.progress import ProgressDisplay, say
from polyvote.app.settings import Home

if TYPE_CHECKING:
    from polyvote.training.comparison import Comparison

_COLUMNS = ["result", "data", "recipe", "fusion", "members", "networks", "images", "seconds"]
_COLUMNS += ["accuracy", "euc", "against", "difference", "low", "high", "p_value"]


def compare(
    data: Annotated[list[Path], typer.Argument(metavar="DATA...", help="One data set or several.")],
    recipe: Annotated[list[str], typer.Option(help=f"Once for each: {RECIPES}")],
    changes: RecipeOverrides,
    run: RunOptions,
    loading: DataOptions,
    home: Home,
    folds: Annotated[int, typer.Option(help="For data with no folds or test split.", min=2)] = 5,
    fold: Annotated[list[str] | None, typer.Option(help="Test on this fold only.")] = None,
    report: Report = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Cross-validate recipes side by side. Run it again to resume, or to add a recipe."""
    one_format(as_json, as_csv)
    check_report(report)
    require_training()
    from polyvote.training import comparison
    from polyvote.training.recipes import find_recipe

    recipes = [find_recipe(name, **changes.overrides()) for name in recipe]
    with ProgressDisplay() as progress:
        trials = comparison.cross_validate(
            data,
            recipes,
            progress,
            folds=folds,
            only_folds=fold or [],
            seed=run.seed,
            resources=run.resources(),
            reading=loading.reading(),
            skip_bad=loading.skip_bad,
            options=loading.listing(),
            home=home.folder(),
        )
    found = comparison.summarise(trials)
    if as_json:
        print_json(found)
    elif as_csv:
        _print_csv(found)
    else:
        _print_tables(found)
    if report:
        from polyvote.app.reports import write_report

        write_report(list(comparison.gather_report_data(trials)), report, found)
        say(f"Wrote {report}.")


def _print_csv(found: Comparison) -> None:
    from polyvote.inference.csv_export import spreadsheet_text

    writer = csv.DictWriter(
        sys.stdout,
        _COLUMNS,
        extrasaction="ignore",
        quoting=csv.QUOTE_NONNUMERIC,
        lineterminator="\n",
    )
    writer.writeheader()
    for row in _rows(found):
        texts = {
            key: spreadsheet_text(value) for key, value in row.items() if isinstance(value, str)
        }
        writer.writerow(row | texts)


def _rows(found: Comparison) -> Iterator[dict[str, object]]:
    def ends(interval: tuple[float, float] | None) -> dict[str, object]:
        return dict(zip(("low", "high"), interval or (), strict=False))

    for each in found.results:
        for rule, score in each.rules.items():
            yield {
                "result": "rule",
                **dict(each),
                "fusion": rule,
                **dict(score),
                **ends(score.accuracy_interval),
            }
        for members, accuracy in enumerate(each.accuracy_by_members, 1):
            about = {"data": each.data, "recipe": each.recipe, "fusion": "mean"}
            yield {"result": "members", **about, "members": members, "accuracy": accuracy}
    for test in ("bootstrap", "wilcoxon"):
        for difference in getattr(found, test):
            yield {"result": test, **dict(difference), **ends(difference.interval)}


def _print_tables(found: Comparison) -> None:
    print("Accuracy, and EUC in brackets, both in percent")
    print_table(
        ("data", "recipe", "networks", "seconds", *found.results[0].rules),
        (
            (
                each.data,
                each.recipe,
                each.networks,
                f"{each.seconds:.0f}",
                *(
                    f"{100 * score.accuracy:.1f}"
                    + ("" if score.euc is None else f" ({score.euc:.2f})")
                    for score in each.rules.values()
                ),
            )
            for each in found.results
        ),
    )
    print("\nAccuracy of the mean of the first 1, 2, ... members")
    print_table(
        ("data", "recipe", "percent"),
        (
            (each.data, each.recipe, " ".join(f"{100 * a:.1f}" for a in each.accuracy_by_members))
            for each in found.results
        ),
    )
    if found.bootstrap:
        print(
            "\nDifferences in points: a paired bootstrap within a data set, Wilcoxon's test across"
        )
        print_table(
            ("data", "recipe", "against", "difference", "95% interval", "p"),
            (
                (
                    each.data or "(all)",
                    each.recipe,
                    each.against,
                    f"{100 * each.difference:+.1f}",
                    " to ".join(f"{100 * end:+.1f}" for end in each.interval or ()),
                    f"{each.p_value:.2g}",
                )
                for each in (*found.bootstrap, *found.wilcoxon)
            ),
        )
