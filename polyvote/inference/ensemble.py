"""`Ensemble`: a version that is loaded and ready to classify images."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Self

from polyvote.common.arrays import Pixels
from polyvote.common.errors import DamagedFileError, ImageError, LoadError
from polyvote.common.files import compiled_folder, find_home
from polyvote.common.machine import Stopwatch
from polyvote.common.options import (
    Device,
    EngineOptions,
    Mode,
    Precision,
    PredictOptions,
    keywords_from,
)
from polyvote.engines.pool import MemberPool, Outputs, Prepared
from polyvote.engines.selection import select_plan
from polyvote.exchange.exports import read_export
from polyvote.images.inputs import ImageSource, listed, name_of
from polyvote.inference.pipeline import Item, Pipeline
from polyvote.inference.postprocessing import Postprocessor
from polyvote.inference.replies import Failure, Prediction, Predictions, Runtime, Timing, html_table
from polyvote.models.detector import Detector
from polyvote.models.gate import synthetic_probes
from polyvote.models.manifest import Bundle

if TYPE_CHECKING:
    from polyvote.inference.activation_maps import Explainer

_SHOWN_LABELS = 20  # in a notebook


class Ensemble:
    """The members of one version, ready to run. Safe to share between threads."""

    def __init__(self, bundle: Bundle, options: EngineOptions, home: Path | None = None) -> None:
        bundle.verify()
        self.manifest, self._bundle = bundle.manifest, bundle
        # Only a registry knows when a member is gone, and its compiled copies can go too.
        cache = compiled_folder(home) if home else None

        stored = self.manifest.detector
        detector = Detector.read(bundle.files[stored.sha256]) if stored else None
        features_of = self.manifest.first_voter if stored else None

        def load(*, refresh: bool) -> MemberPool:
            self.selection = select_plan(bundle, options, find_home(home), cache, refresh=refresh)
            bundle.verify_variant(self.selection.plan.precision, probes=False)
            return MemberPool(bundle, self.selection.plan, cache, features_of)

        try:
            self._pool = load(refresh=False)
        except LoadError:  # what worked when it was remembered, such as a GPU, may not work now
            self._pool = load(refresh=True)
        except DamagedFileError as error:  # of a variant: the members themselves were verified
            if options.precision != "auto":
                raise
            bundle = dataclasses.replace(bundle, variants={})
            self._pool = load(refresh=False)
            self.selection = self.selection.model_copy(update={"reason": str(error)})
        if detector and detector.mean.shape != (self._pool.feature_count,):
            self._pool.close()
            raise DamagedFileError("the detector of unfamiliar images was made for another member")
        self.pipeline = Pipeline(
            self._pool,
            self.manifest.member_names,
            detector,
            rejects_blanks=bool(stored and stored.rejects_blanks),
            measures_appearance=bool(self.manifest.appearance),
        )
        self.runtime = Runtime.model_validate(self.selection.plan, from_attributes=True)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        engine: str = "auto",
        cores: int | None = None,
    ) -> Self:
        """Load a folder that `polyvote export` wrote."""
        options = EngineOptions(device, precision, engine, cores)
        return cls(read_export(Path(folder)), options)

    @keywords_from(PredictOptions)
    def predict(
        self, images: Iterable[ImageSource] | ImageSource, options: PredictOptions
    ) -> Predictions:
        """One result for each image, in order. A bad image gets a `Failure` and harms no other."""
        return Predictions(self.stream(listed(images), options, Timing()))

    def stream(
        self, images: Iterable[ImageSource], options: PredictOptions, timing: Timing
    ) -> Iterator[Prediction | Failure]:
        """Like `predict`, lazily and in bounded memory. The time spent is added to `timing`."""
        postprocessor = Postprocessor(self.manifest, options)

        def decode(numbered: tuple[int, ImageSource]) -> Item:
            number, image = numbered
            return self.pipeline.decode(name_of(image, number), image, options)

        batches = self.pipeline.stream(enumerate(images), decode, postprocessor.mode)
        with closing(batches):
            for items, spent in batches:
                timing.add(spent)
                results = postprocessor.process(items, timing)
                if options.explain:
                    self.explain(items, results)
                yield from results

    def decode(
        self, image: ImageSource, options: PredictOptions
    ) -> tuple[Prepared | ImageError, float]:
        """The members' inputs, or why there are none, and the milliseconds that it took."""
        item = self.pipeline.decode("", image, options)
        return item.output if isinstance(item.output, ImageError) else item.inputs, item.decode_ms

    def prepare(self, pixels: Pixels) -> Prepared:
        """The members' inputs, for an image that has been read their way."""
        return self._pool.prepare(pixels)

    def run(self, images: Sequence[Prepared], mode: Mode = "full") -> Outputs:
        """The members alone, on images that have been decoded."""
        return self._pool.run(images, mode)

    def explain(
        self,
        items: Sequence[Item],
        results: Sequence[Prediction | Failure],
        *,
        keep_open: bool = True,
    ) -> None:
        """Add a class activation map to each prediction."""
        good = [(i, r) for i, r in zip(items, results, strict=True) if isinstance(r, Prediction)]
        if not good:
            return
        images = [dict(zip(self._pool.preprocessings, i.inputs, strict=True)) for i, _ in good]
        labels = [prediction.label for _, prediction in good]
        explanations = self.explainer.explain(images, labels, keep_open=keep_open)
        for (_, prediction), explanation in zip(good, explanations, strict=True):
            prediction.explanation = explanation

    @functools.cached_property
    def explainer(self) -> Explainer:
        from polyvote.inference.activation_maps import Explainer  # onnx is slow to import

        return Explainer(self._bundle)

    def warm_up(self) -> float:
        """Pay the engines' first-run costs now. Returns the milliseconds that an image takes."""
        images = [self._pool.prepare(synthetic_probes(1)[0])]
        self.run(images)
        stopwatch = Stopwatch()
        self.run(images)
        return stopwatch.ms

    def close(self) -> None:
        """Free the members' memory and threads now, and not when the last reference goes."""
        vars(self).pop("explainer", None)
        self._pool.close()

    def __repr__(self) -> str:
        manifest = self.manifest
        return (
            f"<Ensemble {manifest.reference}: {len(manifest.members)} member(s), "
            f"{len(manifest.labels)} labels, {manifest.fusion.rule} fusion, {self._runs_on}>"
        )

    def _repr_html_(self) -> str:
        manifest, hidden = self.manifest, len(self.manifest.labels) - _SHOWN_LABELS
        labels = ", ".join(manifest.labels[:_SHOWN_LABELS]) + f" and {hidden:,} more" * (hidden > 0)
        rows = [
            ("members", len(manifest.members)),
            ("labels", labels),
            ("fusion", f"{manifest.fusion.rule}, in {manifest.mode} mode"),
            ("runtime", self._runs_on),
            *((split.replace("_", "-"), metrics) for split, metrics in manifest.metrics.items()),
        ]
        return html_table("Ensemble", ("version", manifest.reference), rows)

    @property
    def _runs_on(self) -> str:
        return f"{self.runtime.engine} {self.runtime.precision} on {self.runtime.device}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
