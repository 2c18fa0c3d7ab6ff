"""What a caller may choose about a prediction."""

from dataclasses import dataclass

from polyvote.common.errors import InvalidInputError
from polyvote.common.options import DEFAULT_COVERAGE, MAX_PIXELS, Mode
from polyvote.images import IntensityRange, check_range
from polyvote.models.manifest import Manifest


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    fusion: str | None = None
    top_k: int | None = None
    intensity_range: IntensityRange | None = None
    max_pixels: int = MAX_PIXELS
    mode: Mode | None = None
    coverage: float = DEFAULT_COVERAGE
    calibrate: bool = True
    explain: bool = False
    preview: bool = False

    def check(self, manifest: Manifest) -> None:
        """Refuse a question that has no answer, before any work is spent on it."""
        manifest.choose_mode(self.mode, self.fusion)
        if self.top_k is not None and self.top_k < 1:
            raise InvalidInputError("top_k must be at least 1")
        if not 0 < self.coverage < 1:
            raise InvalidInputError("coverage lies between 0 and 1, as in 0.95")
        check_range(self.intensity_range)
