"""Serving and training beside their peers: `python -m benchmarks PHOTOS`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import serving, training
from benchmarks.members import make_ensemble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of class folders with 250 JPEGs or more")
parser.add_argument("--only", choices=["serving", "training"])
parser.add_argument("--recipe", default="default", help="of the members that are served")
parser.add_argument("--keep", type=Path, help="a folder that keeps the members for the next run")
given = parser.parse_args()

if given.only != "training":
    with tempfile.TemporaryDirectory() as folder:
        home, export = make_ensemble(given.photos, given.keep or Path(folder), given.recipe)
        serving.main(sorted(given.photos.glob("*/*.jpg")), home, export)
if given.only != "serving":
    training.main(given.photos)
