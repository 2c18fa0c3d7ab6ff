"""Finds classes that the files' size, format or brightness give away."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from polyvote.common.arrays import Floats, Indices
from polyvote.common.concurrency import map_ahead
from polyvote.images import Reading
from polyvote.images.inputs import read_file
from polyvote.images.read import describe_file
from polyvote.training.audit.results import Shortcut
from polyvote.training.datasets.dataset import by_turns
from polyvote.training.datasets.decoding import Image, PixelCache

_MIN_IMAGES = 8  # on each side; fewer can be told apart by luck
_MOST_IMAGES = 5000
_MIN_INFORMEDNESS = 0.8  # the recall and the specificity together, less 1


def find_shortcuts(
    images: Sequence[Image], folds: Indices, cache: PixelCache, reading: Reading
) -> Iterator[Shortcut]:
    _, targets = np.unique([image.sample.label for image in images], return_inverse=True)
    order = np.random.default_rng(0).permutation(len(images))
    chosen = order[by_turns(targets[order])][: max(_MOST_IMAGES, 2 * _MIN_IMAGES * targets.max())]
    images, split = [images[n] for n in chosen], PredefinedSplit(folds[chosen] % 5)
    if split.get_n_splits() < 2:
        return
    files = list(map_ahead(lambda x: describe_file(read_file(x.sample.path), reading), images))
    formats = np.array([name for name, _ in files])
    properties: dict[Literal["size", "format", "brightness"], Floats] = {
        "size": np.array([(*size, size[0] / size[1]) for _, size in files], np.float32),
        "format": (formats[:, None] == np.unique(formats)).astype(np.float32),
        "brightness": np.array([[cache.pixels_of(x).mean()] for x in images], np.float32),
    }
    labels = np.array([image.sample.label for image in images])
    tree = DecisionTreeClassifier(max_depth=3, class_weight="balanced", random_state=0)
    for label in np.unique(labels).tolist():
        if min((own := labels == label).sum(), (~own).sum()) < _MIN_IMAGES:
            continue
        for name, values in properties.items():
            if np.ptp(values, axis=0).any():
                found = cross_val_predict(tree, values, own, cv=split)
                recall, specificity = found[own].mean(), 1 - found[~own].mean()
                if recall + specificity - 1 >= _MIN_INFORMEDNESS:
                    yield Shortcut(
                        label=label, given_away_by=name, recall=recall, specificity=specificity
                    )
