"""Finds how a model wants its pixels, by trying the usual ways on labelled images."""

import itertools
import random
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.common.errors import DataError, ImageError
from polyvote.common.machine import usable_cores
from polyvote.engines import Plan
from polyvote.engines.pool import MemberPool
from polyvote.exchange.conventions import SCALINGS
from polyvote.exchange.description import Stated
from polyvote.exchange.onnx_check import Adopted
from polyvote.images.inputs import read_file
from polyvote.models.manifest import Bundle, Manifest

_MOST_IMAGES = 64


def find_scaling(
    adopted: Adopted, stated: Stated, labelled: Sequence[tuple[Path, str]]
) -> tuple[Stated, str]:
    """What the user stated, with the best scaling and channel order, and a sentence on those."""
    member = adopted.member
    column = {label.casefold(): number for number, label in enumerate(member.labels)}
    if unknown := sorted({label for _, label in labelled if label.casefold() not in column}):
        raise DataError(f"the model has no label {unknown[0]!r}, which some of the images have")
    images: list[Pixels] = []
    targets = []
    for path, label in random.Random(0).sample(labelled, min(len(labelled), _MOST_IMAGES)):
        with suppress(ImageError):
            images.append(member.preprocessing.decode(read_file(path)))
            targets.append(column[label.casefold()])
    if not images:
        raise DataError("none of the labelled images can be read")

    def score(way: tuple[str, bool]) -> tuple[int, float]:
        name, swap = way
        order = slice(None, None, -1 if swap else 1)
        scaling = {key: values[order] for key, values in SCALINGS[name].items()}
        preprocessing = member.preprocessing.model_copy(update=scaling)
        tried = Manifest.of("tried", [member.model_copy(update={"preprocessing": preprocessing})])
        plan = Plan.reference(cores=usable_cores(), members=usable_cores())
        with closing(MemberPool(Bundle(tried, {member.sha256: adopted.path}), plan)) as pool:
            [answers] = pool.run([(image[..., order],) for image in images]).probabilities
        beliefs = np.nan_to_num(answers[np.arange(len(targets)), targets])
        return int((answers.argmax(axis=1) == targets).sum()), float(np.log(beliefs + 1e-7).mean())

    swaps = (False,) if adopted.knows_order else (False, True)
    scores = {way: score(way) for way in itertools.product(SCALINGS, swaps)}
    (name, swap), runner_up, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    sentence = (
        f"It does best with {'BGR ' * swap}pixels {name}: {scores[name, swap][0]} of "
        f"{len(targets)} images right, against {scores[runner_up][0]} for the next best way."
    )
    return stated.model_copy(update=SCALINGS[name] | ({"bgr": True} if swap else {})), sentence
