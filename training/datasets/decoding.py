"""Decodes every image of a data set once, fitting the intensity range on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from polyvote.common.arrays import Pixels
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import ImageError
from polyvote.common.files import hash_bytes, hash_pixels
from polyvote.images import Intensities, fit_reading, measure_intensity
from polyvote.images.inputs import read_file
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.datasets.cache import PixelCache
from polyvote.training.datasets.samples import Sample

OnProgress = Callable[[int, int], None]


@dataclass(frozen=True, slots=True)
class Image:
    """A sample whose pixels are in the cache, at `slot`."""

    sample: Sample
    file_hash: str
    pixel_hash: str
    slot: int


@dataclass(frozen=True, slots=True)
class BadFile:
    sample: Sample
    code: str
    reason: str


@dataclass(frozen=True, slots=True)
class _Decoded:
    pixels: Pixels
    file_hash: str
    pixel_hash: str


def decode_all(
    samples: Sequence[Sample],
    preprocessing: Preprocessing,
    cache: PixelCache,
    on_progress: OnProgress | None,
) -> tuple[Preprocessing, list[Image], list[BadFile]]:
    """The fitted preprocessing, then the good and the bad files in the order of `samples`."""
    outcomes: dict[int, Image | BadFile] = {}

    def record(index: int, result: _Decoded | BadFile) -> None:
        if isinstance(result, BadFile):
            outcomes[index] = result
        else:
            slot = cache.append(result.pixels)
            outcomes[index] = Image(samples[index], result.file_hash, result.pixel_hash, slot)
        if on_progress:
            on_progress(len(outcomes), len(samples))

    # No range changes an 8-bit image, so those are finished in the pass that measures the others.
    learnable = {index: sample for index, sample in enumerate(samples) if not sample.held_out}
    measured: list[Intensities | None] = []
    first_pass = map_ahead(partial(_measure_or_decode, preprocessing), learnable.values())
    for index, result in zip(learnable, first_pass, strict=True):
        if isinstance(result, _Decoded | BadFile):
            record(index, result)
        if not isinstance(result, BadFile):
            measured.append(None if isinstance(result, _Decoded) else result)

    reading = fit_reading(preprocessing.reading, measured)
    fitted = preprocessing.model_copy(update={"reading": reading})
    waiting = {index: sample for index, sample in enumerate(samples) if index not in outcomes}
    second_pass = map_ahead(partial(_decode, fitted), waiting.values())
    for index, result in zip(waiting, second_pass, strict=True):
        record(index, result)

    ordered = [outcomes[index] for index in range(len(samples))]
    images = [outcome for outcome in ordered if isinstance(outcome, Image)]
    return fitted, images, [outcome for outcome in ordered if isinstance(outcome, BadFile)]


def _measure_or_decode(
    preprocessing: Preprocessing, sample: Sample
) -> Intensities | _Decoded | BadFile:
    try:
        data = read_file(sample.path)
        intensities = measure_intensity(data, preprocessing.reading)
        return _decode_bytes(preprocessing, data) if intensities is None else intensities
    except ImageError as error:
        return _bad_file(sample, error)


def _decode(preprocessing: Preprocessing, sample: Sample) -> _Decoded | BadFile:
    try:
        return _decode_bytes(preprocessing, read_file(sample.path))
    except ImageError as error:
        return _bad_file(sample, error)


def _decode_bytes(preprocessing: Preprocessing, data: bytes) -> _Decoded:
    pixels = preprocessing.decode(data)
    return _Decoded(pixels, hash_bytes(data), hash_pixels(pixels))


def _bad_file(sample: Sample, error: ImageError) -> BadFile:
    # The error itself is dropped, since its traceback holds on to the whole file.
    return BadFile(sample, error.code, str(error))
