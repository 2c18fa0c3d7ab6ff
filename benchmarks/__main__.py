"""Serving and training beside their peers: `python -m benchmarks DATA [flags of train]`."""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import serving, training
from polyvote.common.records import Reference
from polyvote.registry import Registry
from polyvote.training.datasets import list_samples
from tests.support.server import POLYVOTE

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("data", type=Path, help="train/ and test/, with class folders of JPEGs")
parser.add_argument("--only", choices=["serving", "training"])
parser.add_argument("--keep", type=Path, help="a home that keeps the ensemble for the next run")
parser.add_argument("--name", default="bench", help="of the ensemble in that home")
given, flags = parser.parse_known_args()

if given.only != "training":
    with tempfile.TemporaryDirectory() as scratch:
        registry = Registry(home := given.keep or Path(scratch))
        if given.name not in registry.names():
            flags = [
                "--name",
                given.name,
                "--home",
                home,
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
