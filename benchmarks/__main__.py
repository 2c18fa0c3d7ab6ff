"""Polyvote beside its peers.

Speed: `python -m benchmarks DATA [flags of train]`.
Accuracy: `python -m benchmarks DATA... --only accuracy --keep DIR`.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import errors, serving, training
from polyvote.common.records import Reference
from polyvote.registry import Registry
from polyvote.training.datasets import list_samples
from tests.support.server import POLYVOTE

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("data", type=Path, nargs="+", help="for speed, train/ and test/ of JPEGs")
parser.add_argument("--only", choices=["serving", "training", "accuracy"])
parser.add_argument("--keep", type=Path, help="keeps the ensemble, or the results, for next time")
parser.add_argument("--name", default="bench", help="of the ensemble in that home")
parser.add_argument("--run", choices=errors.RUNS, action="append", help="by default, all of them")
parser.add_argument("--seeds", type=int, default=1, help="for each run of accuracy")
given, flags = parser.parse_known_args()

if given.only == "accuracy":
    if flags or not given.keep:
        parser.error("accuracy needs --keep, and takes no flags of train")
    errors.main(given.data, given.run or errors.RUNS, range(given.seeds), given.keep)
    sys.exit()
[given.data] = given.data

if given.only != "training":
    with tempfile.TemporaryDirectory() as scratch:
        registry = Registry(home := given.keep or Path(scratch))
        if given.name not in registry.names():
            flags = [
                "--name",
                given.name,
                "--home",
                home,
                "--recipe",
                "resnet50",
                "--members",
                "6",
                "--size",
                "224",
                *flags,
            ]
            subprocess.run([*POLYVOTE, "train", given.data, *flags], check=True, stdout=sys.stderr)
        tested = [sample for sample in list_samples(given.data).samples if sample.split == "test"]
        random.Random(0).shuffle(tested)
        serving.main(tested, registry.resolve(Reference(given.name)).bundle, home)
if given.only != "serving":
    training.main(given.data / "train")
