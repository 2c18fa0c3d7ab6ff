"""The options that users choose, and their limits. Light to import, so `--help` is instant."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Concatenate, Literal

from polyvote.common.errors import InvalidInputError

MAX_PIXELS = 128_000_000
MAX_IMAGE_BYTES = 1 << 30
MAX_INPUT_SIDE = 2048
MAX_MEMBERS = 1024
MOST_EXPLAINED = 6  # members whose maps are averaged
DEFAULT_COVERAGE = 0.95  # of prediction sets


Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Mode = Literal["full", "adaptive"]


def setting[Value](default: Value, description: str, **flag: Any) -> Value:
    """A dataclass field that the CLI offers as a flag and as a `POLYVOTE_*` variable."""
    return field(default=default, metadata={"help": description, **flag})


@dataclass(frozen=True)
class EngineOptions:
    device: Device = setting("auto", "Where members run. `cuda` fails without a working GPU.")
    precision: Precision = setting("auto", "`auto` takes the fastest that matches float32.")
    engine: str = setting(
        "auto", "`auto` takes the fastest that matches float32; `polyvote doctor` names the others."
    )
    cores: int | None = setting(
        None, "Cores for the members.", min=1, show_default="all that the process may use"
    )


def parse_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError as error:
        problem = f"an intensity range is two numbers, LOW,HIGH, and not {text[:80]!r}"
        raise InvalidInputError(problem) from error
    return low, high


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """What a caller may choose about a prediction.

    Each field is a keyword of `Ensemble.predict` and `Client.predict`, a flag, a query parameter
    of `/predict` and a v2 parameter. Besides Typer's own settings, a field may have:

    - `parser`, which reads the value from text, where it is not a plain number, word or switch;
    - `schema`, which adds to its OpenAPI description;
    - `json_only`, if it only shapes the full reply. `evaluate`, CSV and v2 then leave it out.
    """

    fusion: str | None = setting(None, "The fusion rule.", show_default="the version's")
    mode: Mode | None = setting(
        None, "`adaptive` skips members once the label is settled.", show_default="the version's"
    )
    top_k: int | None = setting(
        None, "List only this many of the likeliest classes.", json_only=True, schema={"minimum": 1}
    )
    intensity_range: tuple[float, float] | None = setting(
        None,
        "LOW,HIGH: the sensor's values that 0 and 255 stand for in 8-bit copies.",
        parser=parse_range,
        metavar="LOW,HIGH",
    )
    coverage: float = setting(
        DEFAULT_COVERAGE,
        "How often a prediction set should hold the true label.",
        schema={"exclusiveMinimum": 0, "exclusiveMaximum": 1},
    )
    calibrate: bool = setting(True, "Apply the version's calibration to the probabilities.")
    explain: bool = setting(False, "Add a class activation map.", json_only=True)
    preview: bool = setting(False, "Add each image as the members saw it.", json_only=True)
    max_pixels: int = setting(
        MAX_PIXELS,
        "Refuse an image with more pixels. A server's own limit cannot be raised.",
        min=1,
        schema={"minimum": 1},
    )

    def __post_init__(self) -> None:
        """The fusion rule and the mode depend on the version, so `Postprocessor` checks those."""
        if self.top_k is not None and self.top_k < 1:
            raise InvalidInputError("top_k must be at least 1")
        if not 0 < self.coverage < 1:
            raise InvalidInputError("coverage must lie between 0 and 1, as in 0.95")
        if self.max_pixels < 1:
            raise InvalidInputError("max_pixels must be at least 1")
        if (given := self.intensity_range) and not -math.inf < given[0] < given[1] < math.inf:
            raise InvalidInputError(
                "an intensity range is two finite numbers LOW,HIGH with LOW < HIGH"
            )

    @property
    def needs_pixels(self) -> bool:
        """Whether the resized images must be kept after the members have run."""
        return self.explain or self.preview


JSON_ONLY = frozenset(each.name for each in fields(PredictOptions) if "json_only" in each.metadata)


@dataclass(frozen=True, kw_only=True)
class ServerOptions(PredictOptions):
    """What a server takes in either protocol."""

    track: bool = setting(True, "Let the images count for drift, shadow and the review queue.")


@dataclass(frozen=True, kw_only=True)
class RequestOptions(ServerOptions):
    """The query of `/predict`: a server also has to know which version to ask, and for how long."""

    ensemble: str | None = setting(None, "NAME, NAME@VERSION or NAME@ALIAS.")
    timeout_s: float | None = setting(
        None, "A deadline that is shorter than the server's.", schema={"minimum": 0.5}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.timeout_s is not None and self.timeout_s < 0.5:
            raise InvalidInputError("timeout_s must be at least 0.5")


def keywords_from[Owner, Value, Options, Result, **Keywords](
    model: Callable[Keywords, Options],
) -> Callable[
    [Callable[[Owner, Value, Options], Result]],
    Callable[Concatenate[Owner, Value, Keywords], Result],
]:
    """Offer a method's last parameter, a dataclass of settings, as one keyword for each field.

    Type checkers, `help()` and notebooks all see the keywords. `None` stands for the default.
    """

    def decorate(method: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(method)
        def call(self: Owner, images: Value, **keywords: Any) -> Result:
            given = {name: value for name, value in keywords.items() if value is not None}
            return method(self, images, dataclass_type(**given))

        signature = inspect.signature(method)
        *leading, _ = signature.parameters.values()
        parameters = [*leading, *inspect.signature(model).parameters.values()]
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        lines = [f"{each.name}: {each.metadata['help']}" for each in fields(dataclass_type)]
        call.__doc__ = "\n".join([inspect.getdoc(method) or "", "", *lines])
        return call

    dataclass_type: Any = model
    return decorate
