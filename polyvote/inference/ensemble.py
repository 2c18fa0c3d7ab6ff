"""A loaded version: the one path from images to answers, for every interface."""

import copy
import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from polyvote.common.concurrency import batched, map_ahead
from polyvote.common.errors import DamagedFileError, ImageError, InferenceError, LoadError
from polyvote.common.files import compiled_folder, find_home
from polyvote.common.machine import Stopwatch
from polyvote.common.options import (
    Device,
    EngineName,
    EngineOptions,
    Mode,
    Precision,
    PredictOptions,
    keywords_from,
)
from polyvote.engines.choice import choose_plan
from polyvote.engines.pool import MemberPool, Outputs, Prepared
from polyvote.exchange.exports import read_export
from polyvote.images import read_image
from polyvote.images.inputs import (
    EncodedArray,
    ImageSource,
    check_array,
    data_url,
    listed,
    name_of,
    read_file,
)
from polyvote.inference.postprocessing import Outcome, Postprocessor
from polyvote.inference.replies import Failure, Prediction, PredictReply, Runtime, Timing
from polyvote.models.gate import synthetic_probes
from polyvote.models.manifest import Bundle

_Decoded = tuple[str, Prepared | ImageError, float]  # with its name and the milliseconds it took


class Ensemble:
    """The members of one version, ready to run. Safe to share between threads."""

    def __init__(self, bundle: Bundle, options: EngineOptions, home: Path | None = None) -> None:
        bundle.verify()
        self.manifest, self._bundle = bundle.manifest, bundle
        self._explaining = threading.Lock()  # each explanation opens members of its own
        # Only a registry knows when a member is gone, and its compiled copies can go too.
        cache = compiled_folder(home) if home else None

        def load(*, afresh: bool) -> MemberPool:
            self.choice = choose_plan(bundle, options, find_home(home), cache, afresh=afresh)
            bundle.verify_variant(self.choice.plan.precision, probes=False)
            return MemberPool(bundle, self.choice.plan, cache)

        try:
            self._pool = load(afresh=False)
        except LoadError:  # what worked when it was remembered, such as a GPU, may not work now
            self._pool = load(afresh=True)
        except DamagedFileError as error:  # of a variant: the members themselves were verified
            if options.precision != "auto":
                raise
            bundle = dataclasses.replace(bundle, variants={})
            self._pool = load(afresh=False)
            self.choice = self.choice.model_copy(update={"reason": str(error)})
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

    @keywords_from(PredictOptions)
    def predict(
        self, images: Iterable[ImageSource] | ImageSource, options: PredictOptions
    ) -> list[Prediction | Failure]:
        """One result for each image, in order. A bad image gets a `Failure` and harms no other."""
        return list(self.stream(listed(images), options, Timing()))

    def stream(
        self, images: Iterable[ImageSource], question: PredictOptions, timing: Timing
    ) -> Iterator[Prediction | Failure]:
        """Like `predict`, lazily and in bounded memory. The time spent is added to `timing`."""
        mode = self.manifest.choose_mode(question.mode, question.fusion)

        def decode(numbered: tuple[int, ImageSource]) -> _Decoded:
            number, image = numbered
            return name_of(image, number), *self.decode(image, question)

        def run(batch: list[_Decoded]) -> tuple[list[Prediction | Failure], Timing]:
            names, prepared, decode_ms = zip(*batch, strict=True)
            spent = Timing(decode=sum(decode_ms))
            answers = self.answer(names, self.outcomes(prepared, spent, mode), question, spent)
            self.illustrate(answers, prepared, question)
            return answers, spent

        decoded = map_ahead(decode, enumerate(images), ahead=2 * self.batch_size)
        batches = batched(decoded, self.batch_size)
        # The next batch fills the workers that the end of this one leaves idle.
        for answers, spent in map_ahead(run, batches, ahead=1):
            timing.add(spent)
            yield from answers

    def decode(
        self, image: ImageSource, question: PredictOptions
    ) -> tuple[Prepared | ImageError, float]:
        """The members' inputs, or why there are none, and the milliseconds that it took."""
        stopwatch = Stopwatch()
        try:
            return self._prepare(image, question), stopwatch.ms
        except ImageError as error:
            # A copy, because the raised error's traceback keeps the decoder's buffers alive.
            return copy.copy(error), stopwatch.ms

    def _prepare(self, image: ImageSource, question: PredictOptions) -> Prepared:
        if isinstance(image, EncodedArray):
            image = read_image(image, max_pixels=question.max_pixels)
        if isinstance(image, np.ndarray):
            check_array(image, question.max_pixels)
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
        question: PredictOptions,
        timing: Timing,
    ) -> list[Prediction | Failure]:
        stopwatch = Stopwatch()
        answers = Postprocessor(self.manifest, question).answer(filenames, outcomes)
        timing.fusion += stopwatch.ms
        return answers

    def illustrate(
        self,
        answers: Sequence[Prediction | Failure],
        images: Sequence[Prepared | ImageError],
        question: PredictOptions,
    ) -> None:
        """Add to the answers the previews and the explanations that the question asks for."""
        good = [
            (answer, image)
            for answer, image in zip(answers, images, strict=True)
            if not (isinstance(answer, Failure) or isinstance(image, ImageError))
        ]
        for answer, image in good if question.preview else ():
            answer.preview = data_url(image[0])
        if question.explain and good:
            from polyvote.inference.activation_maps import explain

            views = [dict(zip(self._pool.preprocessings, image, strict=True)) for _, image in good]
            with self._explaining:
                found = explain(self._bundle, views, [answer.label for answer, _ in good])
            for (answer, _), explanation in zip(good, found, strict=True):
                answer.explanation = explanation

    @property
    def explaining_bytes(self) -> int:
        """The memory that explaining takes while it lasts."""
        from polyvote.inference.activation_maps import memory_needed

        return memory_needed(self._bundle)

    def reply(
        self, predictions: list[Prediction | Failure], question: PredictOptions, timing: Timing
    ) -> PredictReply:
        postprocessor = Postprocessor(self.manifest, question)
        return PredictReply(
            ensemble=self.manifest.name,
            version=self.manifest.version,
            fusion=postprocessor.rule,
            mode=postprocessor.mode,
            calibration=postprocessor.calibration_status,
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
