"""A loaded version: the one path from images to answers, for every interface."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from polyvote.answers import Outcome, make_answers
from polyvote.arrays import Pixels
from polyvote.engines.choice import choose_plan
from polyvote.engines.pool import MemberPool, Outputs, Prepared
from polyvote.errors import ImageError, InferenceError, InvalidInputError, LoadError
from polyvote.exports import read_export
from polyvote.files import read_file
from polyvote.home import compiled_folder, find_home
from polyvote.images import IntensityRange, check_range
from polyvote.limits import MAX_PIXELS
from polyvote.manifest import Bundle
from polyvote.options import Device, EngineName, EngineOptions, Mode, Precision
from polyvote.probes import synthetic_probes
from polyvote.replies import Failure, Prediction, PredictReply, Runtime, Timing
from polyvote.stopwatch import Stopwatch
from polyvote.threads import map_ahead

ImageSource = bytes | str | os.PathLike[str] | Pixels
"""An encoded file, its path, or uint8 [height, width, 3] pixels."""
_Decoded = tuple[str, Prepared | ImageError, float]  # with its name and the milliseconds it took


@dataclass(frozen=True)
class Question:
    """What a caller may choose about a prediction."""

    fusion: str | None = None
    top_k: int | None = None
    intensity_range: IntensityRange | None = None
    max_pixels: int = MAX_PIXELS
    mode: Mode | None = None


class Ensemble:
    """The members of one version, ready to run. Safe to share between threads."""

    def __init__(self, bundle: Bundle, options: EngineOptions, home: Path | None = None) -> None:
        bundle.verify()
        self.manifest = bundle.manifest
        # Only a registry knows when a member is gone, and its compiled copies can go too.
        cache = compiled_folder(home) if home else None

        def load(*, afresh: bool) -> MemberPool:
            self.choice = choose_plan(bundle, options, find_home(home), afresh=afresh)
            bundle.verify_variant(self.choice.plan.precision)
            return MemberPool(bundle, self.choice.plan, cache)

        try:
            self._pool = load(afresh=False)
        except LoadError:  # what worked when it was remembered, such as a GPU, may not work now
            self._pool = load(afresh=True)
        self.batch_size = self._pool.batch_size
        self.runtime = Runtime.model_validate(self.choice.plan, from_attributes=True)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        engine: EngineName = "auto",
        cores: int | None = None,
    ) -> Self:
        """Load a folder that `polyvote export` wrote."""
        options = EngineOptions(device, precision, engine, cores)
        return cls(read_export(Path(folder)), options)

    def predict(
        self,
        images: Iterable[ImageSource] | ImageSource,
        *,
        fusion: str | None = None,
        top_k: int | None = None,
        intensity_range: IntensityRange | None = None,
        mode: Mode | None = None,
    ) -> list[Prediction | Failure]:
        """One answer for each image, in order. A bad image gets a `Failure` and harms no other."""
        single = isinstance(images, bytes | str | os.PathLike) or getattr(images, "ndim", 4) < 4
        sources: Iterable[ImageSource] = [images] if single else images  # type: ignore[assignment,list-item]
        question = Question(fusion, top_k, intensity_range, mode=mode)
        return list(self.stream(sources, question, Timing()))

    def stream(
        self, images: Iterable[ImageSource], question: Question, timing: Timing
    ) -> Iterator[Prediction | Failure]:
        """Like `predict`, lazily and in bounded memory. The time spent is added to `timing`."""
        self.check(question)
        mode = self.mode(question)

        def decode(numbered: tuple[int, ImageSource]) -> _Decoded:
            number, image = numbered
            is_path = isinstance(image, str | os.PathLike)
            # A file's name need not be UTF-8, but a reply must be.
            name = os.fsencode(image).decode(errors="replace") if is_path else str(number)  # type: ignore[arg-type]
            return name, *self.decode(image, question)

        def run(batch: list[_Decoded]) -> tuple[Sequence[str], list[Outcome], Timing]:
            names, prepared, decode_ms = zip(*batch, strict=True)
            spent = Timing(decode=sum(decode_ms))
            return names, self.outcomes(prepared, spent, mode), spent

        decoded = map_ahead(decode, enumerate(images), ahead=2 * self.batch_size)
        batches = iter(lambda: list(itertools.islice(decoded, self.batch_size)), [])
        # The next batch fills the workers that the end of this one leaves idle.
        for names, outcomes, spent in map_ahead(run, batches, ahead=1):
            timing.add(spent)
            yield from self.answer(names, outcomes, question, timing)

    def mode(self, question: Question) -> Mode:
        return self.manifest.choose_mode(question.mode, question.fusion)

    def check(self, question: Question) -> None:
        """Refuse a question that has no answer, before any work is spent on it."""
        self.mode(question)
        if question.top_k is not None and question.top_k < 1:
            raise InvalidInputError("top_k must be at least 1")
        check_range(question.intensity_range)

    def decode(self, image: ImageSource, question: Question) -> tuple[Prepared | ImageError, float]:
        """The members' inputs, or why there are none, and the milliseconds that it took."""
        stopwatch = Stopwatch()
        try:
            return self._prepare(image, question), stopwatch.ms
        except ImageError as error:
            # A copy, because the raised error's traceback keeps the decoder's buffers alive.
            return copy.copy(error), stopwatch.ms

    def _prepare(self, image: ImageSource, question: Question) -> Prepared:
        if isinstance(image, np.ndarray):
            if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
                raise ImageError("unsupported", "an array must be uint8 [height, width, 3]")
            readings = [each.reading for each in self._pool.preprocessings]
            # Nothing tells how the array was made from the file's samples.
            if any(reading.intensity_range or reading.channels for reading in readings):
                raise ImageError(
                    "intensity_mismatch",
                    "this ensemble reads files with its own range or channels; pass the file",
                )
            return self._pool.prepare(image)
        if not isinstance(image, bytes | str | os.PathLike):
            raise TypeError(f"an image is bytes, a path or an array, not {type(image).__name__}")
        data = image if isinstance(image, bytes) else read_file(Path(image))
        return tuple(
            each.decode(data, stated_range=question.intensity_range, max_pixels=question.max_pixels)
            for each in self._pool.preprocessings
        )

    def run(self, images: Sequence[Prepared], mode: Mode = "full") -> Outputs:
        return self._pool.run(images, mode)

    def outcomes(
        self, images: Sequence[Prepared | ImageError], timing: Timing, mode: Mode = "full"
    ) -> list[Outcome]:
        """Run a batch. The images that failed to decode keep their places and their errors."""
        good = [image for image in images if not isinstance(image, ImageError)]
        ran = iter(self._run_apart(good, timing, mode))
        return [image if isinstance(image, ImageError) else next(ran) for image in images]

    def _run_apart(self, images: Sequence[Prepared], timing: Timing, mode: Mode) -> list[Outcome]:
        """An image that makes a member fail does not take the rest of its batch with it."""
        if not images:
            return []
        stopwatch = Stopwatch()
        try:
            outputs = self.run(images, mode)
        except InferenceError as error:
            if len(images) == 1:
                return [error]
            return [self._run_apart([image], timing, mode)[0] for image in images]
        timing.inference += stopwatch.ms
        timing.add_members(self.manifest.member_names, outputs.member_ms)
        finite = np.isfinite(outputs.probabilities.sum(axis=(0, 2)))
        return [
            outputs.probabilities[:, index]
            if sound
            else InferenceError("a member's output is not finite")
            for index, sound in enumerate(finite)
        ]

    def answer(
        self,
        filenames: Sequence[str],
        outcomes: Sequence[Outcome],
        question: Question,
        timing: Timing,
    ) -> list[Prediction | Failure]:
        stopwatch = Stopwatch()
        answers = make_answers(self.manifest, filenames, outcomes, question.fusion, question.top_k)
        timing.fusion += stopwatch.ms
        return answers

    def reply(
        self, predictions: list[Prediction | Failure], question: Question, timing: Timing
    ) -> PredictReply:
        return PredictReply(
            ensemble=self.manifest.name,
            version=self.manifest.version,
            fusion=self.manifest.fusion.choose(question.fusion),
            mode=self.mode(question),
            runtime=self.runtime,
            predictions=predictions,
            timing_ms=timing,
        )

    def warm_up(self) -> float:
        """Pay the engines' first-run costs now. Returns the milliseconds that an image takes."""
        images = [self._pool.prepare(synthetic_probes(1)[0])]
        self.run(images)
        stopwatch = Stopwatch()
        self.run(images)
        return stopwatch.ms

    def close(self) -> None:
        """Free the members' memory."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
