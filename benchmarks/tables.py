"""A data set's two sides, and a CSV that `train` takes."""

import csv

from polyvote.training.comparison import make_folds
from polyvote.training.datasets import list_samples


def learn_and_test(data):
    """The samples outside and inside its test split, or its first fold."""
    samples = next(iter(make_folds(list_samples(data), 5).values())).samples
    return [s for s in samples if s.split != "test"], [s for s in samples if s.split == "test"]


def write_table(path, samples):
    rows = [(each.path.absolute(), each.label, each.group or "") for each in samples]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "group"), *rows])
    return path
