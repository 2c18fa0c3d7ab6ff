"""What labelling the images that `predict --rank` puts first gains over labelling random ones.

`python -m benchmarks.ranking DATA... --keep DIR`
"""

import argparse
import statistics
from pathlib import Path

import numpy as np

from benchmarks.features import extractor
from benchmarks.report import print_machine, print_table
from benchmarks.tables import learn_and_test
from polyvote.common.arrays import softmax
from polyvote.ensembling.calibration import margins
from polyvote.training.datasets.check import MIN_CLASS_IMAGES
from polyvote.training.datasets.folds import FOLDS
from polyvote.training.ridge_head import RidgeRegression

FIRST, MORE = 150, 60


def answers(features, widths, targets, learned):
    """On every image, from a head that is fitted as `train` fits it."""
    folds = np.arange(len(learned)) % FOLDS
    regression = RidgeRegression(
        features[learned], widths, targets[learned], np.arange(len(learned))
    )
    head = regression.fit(folds, np.ones(len(learned), bool))
    return softmax(features @ head.weights.numpy().T + head.bias.numpy())


def trial(features, widths, targets, pool, seed):
    """Test errors at first, with more images at random, and with more by their rank."""
    order = np.random.default_rng(seed).permutation(pool)
    each_class = [order[targets[order] == n][:MIN_CLASS_IMAGES] for n in np.unique(targets)]
    first = np.union1d(order[:FIRST], np.concatenate(each_class))
    rest, before = order[~np.isin(order, first)], answers(features, widths, targets, first)
    picks = rest[:MORE], rest[np.argsort(margins(before[rest]), kind="stable")[:MORE]]
    after = (answers(features, widths, targets, np.concatenate([first, each])) for each in picks)
    return [int((own.argmax(axis=1) != targets)[pool:].sum()) for own in (before, *after)]


def main(given):
    extract, rows = extractor(given.member, given.keep), []
    for data in given.data:
        learn, test = learn_and_test(data)
        features, widths = extract(sample.path.read_bytes() for sample in (*learn, *test))
        targets = np.unique([sample.label for sample in (*learn, *test)], return_inverse=True)[1]
        errors = np.array(
            [trial(features, widths, targets, len(learn), n) for n in range(given.seeds)]
        )
        gains = (errors[:, 1] - errors[:, 2]).tolist()
        error = statistics.stdev(gains) / len(gains) ** 0.5
        means = (f"{mean:.1f}" for mean in errors.mean(axis=0))
        rows.append([data.stem, *means, f"{statistics.mean(gains):.1f} ± {error:.1f}"])
    print_machine("torch")
    header = f"{FIRST} images", f"{MORE} more at random", f"{MORE} more by rank", "Gain ± s.e."
    print_table(["Mean test errors", *header], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--keep", type=Path, required=True, help="a home for the features")
    parser.add_argument("--member", default="convnext-tiny:128")
    parser.add_argument("--seeds", type=int, default=20)
    main(parser.parse_args())
