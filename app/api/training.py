"""`polyvote.train`: from labelled images to a registered version."""

import html
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from polyvote.app.api.keywords import read_keywords, show_keywords
from polyvote.app.api.training_options import TrainOptions
from polyvote.app.progress import ProgressDisplay
from polyvote.common.errors import InvalidInputError, TrainingError
from polyvote.common.labels import clean_name

if TYPE_CHECKING:
    from polyvote.ensembling.metrics import MeasuredOn, Metrics
    from polyvote.models.manifest import Manifest


@dataclass(frozen=True, repr=False)
class TrainResult:
    """A newly registered version."""

    manifest: "Manifest"  # noqa: UP037 (`help` evaluates it)
    live: bool
    """Whether the bare name means this version."""

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def reference(self) -> str:
        """`NAME@VERSION`, as `load` and `evaluate` take it."""
        return self.manifest.reference

    @property
    def metrics(self) -> dict[MeasuredOn, Metrics]:
        """`check`, `test` if the data has one, and the cross-validations if a member is frozen."""
        return self.manifest.metrics

    def _headline(self) -> str:
        members, classes = len(self.manifest.members), len(self.manifest.labels)
        size = f"{members} member{'s' * (members > 1)}, {classes} classes"
        return f"{self.reference} ({'live' if self.live else 'not live'}): {size}"

    def _titled(self) -> list[tuple[str, Metrics]]:
        from polyvote.ensembling.metrics import TITLES

        return [(TITLES[split], metrics) for split, metrics in self.metrics.items()]

    def __repr__(self) -> str:
        splits = (f"{title}: {metrics}" for title, metrics in self._titled())
        return "\n".join([self._headline(), *splits])

    def _repr_html_(self) -> str:
        splits = (f"<h4>{title}</h4>{metrics._repr_html_()}" for title, metrics in self._titled())
        return f"<h3>{html.escape(self._headline())}</h3>{''.join(splits)}"


class _Train[**Keywords](Protocol):
    def __call__(
        self, data: str | Path, name: str, *_: Keywords.args, **keywords: Keywords.kwargs
    ) -> TrainResult: ...


def _as_train[**Keywords](model: Callable[Keywords, object]) -> Callable[[Any], _Train[Keywords]]:
    """Gives type checkers and `help()` the dataclass's fields as the keywords."""
    return lambda function: cast(_Train[Keywords], show_keywords(function, model))


@_as_train(TrainOptions)
def train(data: str | Path, name: str, **keywords: Any) -> TrainResult:
    """Train, export, check and register a new version of `name`. Call it again to resume.

    `data` is a folder of class folders, one with train/, val/ and test/ of those, or a CSV.
    The keywords are the flags of `polyvote train`: `--time-limit 600` is `time_limit=600`.
    `home`, `database_url`, `store_url` and `share_probes` default to their `POLYVOTE_*` variables.

    Raises `TrainingError` if the version is no better than guessing. It is then registered, but
    not made live.
    """
    result = run_training(Path(data), name, read_keywords(train, TrainOptions, keywords))
    refuse_guessing(result.manifest)
    return result


def run_training(data: Path, name: str, options: TrainOptions) -> TrainResult:
    """As `train`, but a version that only guesses is returned too, for the command to print."""
    # Importing PyTorch counts against the time limit.
    started, reading, registry = time.monotonic(), options.reading(), options.registry()
    require_training()
    if options.warm_start:
        _check_warm_start(options)
    from polyvote.training import pipeline
    from polyvote.training.recipes import find_recipe

    job = pipeline.Job(
        data=data,
        name=name,
        recipe=find_recipe(options.recipe, **options.overrides()),
        seed=options.seed,
        reading=reading,
        resources=options.resources(),
        skip_bad=options.skip_bad,
        listing=options.listing(),
        feedback=options.feedback,
        new_labels=tuple(map(clean_name, options.new_label or ())),
        warm_start=options.warm_start,
        promote=options.promote,
        int8=options.int8,
        time_limit_s=options.time_limit,
        fixed=frozenset(options.overrides()),
        started=started,
    )
    with ProgressDisplay() as progress:
        manifest = pipeline.train(job, registry, progress)
    return TrainResult(manifest, registry.is_live(manifest))


def _check_warm_start(options: TrainOptions) -> None:
    given = [*options.overrides(), *options.reading().model_dump(exclude_defaults=True)]
    others = {
        "recipe": options.recipe != "default",
        "time_limit": options.time_limit,
        "ray": options.ray,
        "device cuda": options.device == "cuda",
    }
    if given := given + [name for name, is_given in others.items() if is_given]:
        raise InvalidInputError(
            "--warm-start keeps the live version's members, and fits their heads on this machine's "
            f"CPU, so it takes no --{given[0].replace('_', '-')}"
        )


def require_training() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "timm", "sklearn"))):
        raise TrainingError("training needs PyTorch; install Polyvote with the `train` extra")


def refuse_guessing(manifest: Manifest) -> None:
    if manifest.guesses:
        raise TrainingError(
            f"{manifest.reference} is no better than guessing, so it was not made live: "
            f"{manifest.baseline}. Give training more time or more images, and check the labels. "
            f"To serve it all the same, run `polyvote ensembles promote {manifest.reference}`."
        )
