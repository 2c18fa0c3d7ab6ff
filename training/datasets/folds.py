"""Deals images into folds for cross-validation, keeping copies and groups together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from polyvote.common.arrays import Floats, Indices
from polyvote.training.datasets.decoding import Image
from polyvote.training.datasets.samples import Sample
from polyvote.training.datasets.splits import Part, find_clusters, rank

FOLDS = 10
NOT_LEARNED = -1
"""In place of a fold, for an image that no fit may learn from."""


def assign_folds(images: Sequence[Image], parts: Sequence[Part]) -> Indices:
    """Each image's fold. Like the splits, they depend on no seed, path or order."""
    placed = zip(images, parts, strict=True)
    barred = {image.slot for image, part in placed if part == "test" or image.sample.held_out}
    learnable = [own for own in find_clusters(images) if barred.isdisjoint(x.slot for x in own)]
    held = [Counter[str]() for _ in range(FOLDS)]
    fold_of: dict[int, int] = {}
    # The largest first, so that the small ones can even out the folds.
    for cluster in sorted(learnable, key=lambda each: (-len(each), rank(each))):
        labels = Counter(image.sample.label for image in cluster)
        loads = [(sum(own[label] * n for label, n in labels.items()), own.total()) for own in held]
        held[fold := loads.index(min(loads))].update(labels)
        fold_of |= {image.slot: fold for image in cluster}
    return np.array([fold_of.get(image.slot, NOT_LEARNED) for image in images])


def related(samples: Sequence[Sample]) -> Indices:
    """A number for each sample, which the samples of a group share."""
    first: dict[str, int] = {}
    return np.array([first.setdefault(s.group_key or f"/{n}", n) for n, s in enumerate(samples)])


def cluster_folds(points: Floats, targets: Indices) -> Indices:
    """Folds that each hold one cluster of every class, so that look-alikes stay together.

    They stand in for groups that the user did not give, such as several shots of one scene.
    """
    # Here, since `optimize` reads data sets without scikit-learn.
    from sklearn.cluster import KMeans

    folds, random = np.zeros(len(targets), int), np.random.default_rng(0)
    for target in np.unique(targets):
        own = points[targets == target]
        clusters = KMeans(min(FOLDS, len(np.unique(own, axis=0))), random_state=0).fit_predict(own)
        folds[targets == target] = random.permutation(FOLDS)[clusters]
    return folds
