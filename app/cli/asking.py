"""What `predict` and `evaluate` share: the question, and the loading of a version."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from polyvote.app.cli.output import (
    say,
)
from polyvote.app.parsing import parse_range
from polyvote.app.settings import Home
from polyvote.common.options import DEFAULT_COVERAGE, MAX_PIXELS, EngineOptions, Mode, setting

if TYPE_CHECKING:
    from polyvote.inference.ensemble import Ensemble
    from polyvote.inference.options import PredictOptions
    from polyvote.models.manifest import Bundle


@dataclass(frozen=True)
class QuestionFlags:
    fusion: str | None = setting(None, "A fusion rule.", show_default="the version's")
    mode: Mode | None = setting(
        None, "`adaptive` stops once the label is settled.", show_default="the version's"
    )
    intensity_range: str | None = setting(
        None, "LOW,HIGH: the sensor's values that 0 and 255 stand for in 8-bit copies."
    )
    coverage: float = setting(DEFAULT_COVERAGE, "Of the prediction sets.")
    calibrate: bool = setting(True, "Apply the version's calibration.")
    max_pixels: int = setting(MAX_PIXELS, "Pixels in one image.", min=1)

    def question(self, top_k: int | None = None) -> "PredictOptions":
        from polyvote.inference.options import PredictOptions

        chosen = asdict(self)
        chosen["intensity_range"] = parse_range(self.intensity_range)
        return PredictOptions(top_k=top_k, **chosen)


def load_ensemble(
    version: str, question: "PredictOptions", options: EngineOptions, home: Home
) -> tuple["Ensemble", "Bundle"]:
    from polyvote.common.records import Reference
    from polyvote.inference.ensemble import Ensemble
    from polyvote.inference.postprocessing import Postprocessor

    registry = home.registry()
    bundle = registry.resolve(Reference.parse(version)).bundle
    if note := Postprocessor(bundle.manifest, question).calibration_status.note:
        say(f"There are no prediction sets: {note}.")
    say(f"Loading {bundle.manifest.reference}; the first time, this includes a trial of engines.")
    ensemble = Ensemble(bundle, options, registry.home)
    say(f"It runs with {ensemble.choice.plan}: {ensemble.choice.reason}")
    return ensemble, bundle
