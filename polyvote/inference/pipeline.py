"""Decode, batch and run: the path of every image, in Python, the CLI, evaluation and the server.

`Pipeline.stream` cuts one caller's images into fixed batches, so that a run can be repeated
exactly. A server has many callers, and lets a `DynamicBatcher` choose the batches instead.
"""

import copy
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import cast

import numpy as np

from polyvote.common.arrays import Floats, Probabilities
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import ImageError, InferenceError, PolyvoteError
from polyvote.common.machine import Stopwatch
from polyvote.common.options import Mode, PredictOptions
from polyvote.engines.pool import MemberPool, Prepared
from polyvote.images import read_image
from polyvote.images.inputs import EncodedArray, ImageSource, check_array, read_file
from polyvote.inference.replies import Timing
from polyvote.models.appearance import measure
from polyvote.models.detector import Detector, is_blank

Output = Probabilities | PolyvoteError
"""One image's probabilities, [members, classes], or the reason why it has none."""

_NOT_RUN = PolyvoteError("the image has not been run")


@dataclass(eq=False, slots=True)
class Item:
    """One image on its way through the pipeline. One without `inputs` is not run."""

    filename: str
    inputs: Prepared = ()
    output: Output = _NOT_RUN
    unfamiliar: bool | None = None
    features: Floats | None = None
    """As the detector standardised them."""
    score: float = 0.0
    appearance: Probabilities | None = None
    decode_ms: float = 0.0


class Pipeline:
    """Safe to share between threads. A bad image keeps its place, and harms no other."""

    def __init__(
        self,
        pool: MemberPool,
        member_names: Sequence[str],
        detector: Detector | None,
        *,
        rejects_blanks: bool,
        measures_appearance: bool,
    ) -> None:
        self._pool, self._member_names, self.detector = pool, member_names, detector
        self._rejects_blanks, self._measures_appearance = rejects_blanks, measures_appearance
        self.batch_size, self.preprocessings = pool.batch_size, pool.preprocessings
        self.runs_inline = pool.runs_inline
        self.input_pixels = sum(each.height * each.width for each in pool.preprocessings)

    def decode(self, filename: str, image: ImageSource, options: PredictOptions) -> Item:
        """Read an image and resize it for the members, or record why it cannot be read."""
        stopwatch, item = Stopwatch(), Item(filename)
        try:
            item.inputs = self._preprocess(image, options)
        except ImageError as error:
            # A copy, because the raised error's traceback keeps the decoder's buffers alive.
            item.output = copy.copy(error)
        item.decode_ms = stopwatch.ms
        return item

    def run_batch(self, items: Iterable[Item], mode: Mode) -> Timing:
        """Run the members, and set each item's `output`."""
        timing = Timing()
        if decoded := [item for item in items if item.inputs]:
            self._run(decoded, mode, timing)
        return timing

    def stream[Source](
        self, sources: Iterable[Source], decode: Callable[[Source], Item], mode: Mode
    ) -> Generator[tuple[Sequence[Item], Timing]]:
        """Batches that have been run, in order and in bounded memory. Close it if you stop early.

        `decode` is called on many threads, and is `Pipeline.decode` with whatever the caller adds.
        """

        since_last_batch = Stopwatch()

        def run(batch: Sequence[Item]) -> tuple[Sequence[Item], Timing]:
            nonlocal since_last_batch
            timing = self.run_batch(batch, mode)
            timing.inference = min(timing.inference, since_last_batch.ms)  # an overlap counts once
            since_last_batch = Stopwatch()
            timing.decode = sum(item.decode_ms for item in batch)
            return batch, timing

        decoded = map_ahead(decode, sources, ahead=2 * self.batch_size)
        # Closed here, or a traceback that a notebook keeps would keep the decoding threads too.
        with closing(cast(Generator[Item], decoded)):
            # The next batch fills the workers that the end of this one leaves idle.
            yield from map_ahead(run, batched(decoded, self.batch_size, strict=False), ahead=1)

    def _preprocess(self, image: ImageSource, options: PredictOptions) -> Prepared:
        if isinstance(image, EncodedArray):
            image = read_image(image, max_pixels=options.max_pixels)
        if isinstance(image, np.ndarray):
            check_array(image, options.max_pixels)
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
            each.decode(data, stated_range=options.intensity_range, max_pixels=options.max_pixels)
            for each in self._pool.preprocessings
        )

    def _run(self, items: Sequence[Item], mode: Mode, timing: Timing) -> None:
        stopwatch = Stopwatch()
        try:
            outputs = self._pool.run([item.inputs for item in items], mode)
        except InferenceError as error:
            if len(items) == 1:
                items[0].output = copy.copy(error)
                return
            for item in items:  # one at a time, to find the image that makes a member fail
                self._run([item], mode, timing)
            return
        timing.inference += stopwatch.ms
        timing.shared += outputs.shared_ms
        timing.add_members(self._member_names, outputs.member_ms)
        if self.detector and outputs.features is not None:
            rows = self.detector.standardise(outputs.features)
            for item, row, score in zip(items, rows, self.detector.lengths(rows), strict=True):
                item.features, item.score = row, float(score)
                item.unfamiliar = not score <= 1 or (
                    self._rejects_blanks and is_blank(item.inputs[0])
                )
        if self._measures_appearance:
            for item, own in zip(items, measure([item.inputs[0] for item in items]), strict=True):
                item.appearance = own
        finite = np.isfinite(outputs.probabilities.sum(axis=(0, 2)))
        for index, item in enumerate(items):
            if finite[index]:
                item.output = outputs.probabilities[:, index]
            else:
                item.output = InferenceError("a member's output is not finite")
