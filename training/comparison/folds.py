"""Divides a data set into folds, each of which is the test set once."""

import dataclasses
from collections import Counter

from sklearn.model_selection import StratifiedGroupKFold

from polyvote.common.errors import DataError
from polyvote.common.files import hash_file
from polyvote.training.datasets import Listing, Sample


def make_folds(listing: Listing, count: int) -> dict[str, Listing]:
    """The user's own folds, or else their test split, or else `count` stratified folds."""
    # A given test split is never learned from, so it takes no part in folds.
    samples = tuple(sample for sample in listing.samples if sample.split != "test")
    given = [sample.fold for sample in samples]
    if any(given) and not all(given):
        raise DataError(f"{samples[given.index(None)].path} has no fold, though other rows do")
    if not any(given) and len(samples) < len(listing.samples):
        return {"test": listing}
    folds = [str(fold) for fold in given] if any(given) else _stratified(samples, count)

    def testing(name: str) -> Listing:
        marked = (
            dataclasses.replace(sample, split="test" if fold == name else "train")
            for sample, fold in zip(samples, folds, strict=True)
        )
        return dataclasses.replace(listing, samples=tuple(marked))

    return {name: testing(name) for name in sorted(set(folds))}


def _stratified(samples: tuple[Sample, ...], count: int) -> list[str]:
    """Groups and copies stay together. Hashes decide, so renaming files changes nothing."""
    labels = [sample.label for sample in samples]
    groups = [
        sample.group_key or (hash_file(sample.path) if sample.path.is_file() else "")
        for sample in samples
    ]
    if min(len(set(groups)), max(Counter(labels).values())) < count:
        raise DataError(f"there are too few images or groups for {count} folds; lower --folds")
    folds = [""] * len(samples)
    splitter = StratifiedGroupKFold(count)
    for number, (_, tested) in enumerate(splitter.split(labels, labels, groups), 1):
        for index in tested:
            folds[index] = str(number)
    return folds
