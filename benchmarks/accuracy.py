"""Trains on all folds but one, and asks a running server about that one.

`python -m benchmarks.accuracy DATA.csv FOLD [flags of polyvote train]`
"""

import argparse
import csv
import json
import subprocess
import tempfile
from pathlib import Path

from polyvote.registry import Registry
from polyvote.training.datasets import list_samples
from tests.support.server import POLYVOTE, serving

NAME = "folds"


def write_csv(path, samples):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((s.path.absolute(), s.label) for s in samples)]
        )
    return path


def main(data, fold, flags, home):
    def polyvote(*arguments):
        return json.loads(
            subprocess.check_output([*POLYVOTE, *arguments, "--json", "--home", home])
        )

    samples = list_samples(data).samples
    held_out = [sample for sample in samples if sample.fold == fold]
    if not Registry(home).names():
        seen = write_csv(home / "seen.csv", (sample for sample in samples if sample.fold != fold))
        polyvote("train", seen, "--name", NAME, *flags)
    [entry] = Registry(home).describe_all()
    name, manifest = entry.name, entry.versions[0]
    epochs = [member.details["epochs"] for member in manifest.members]
    print(f"Trained in {manifest.training.seconds:.0f} s; the members' epochs: {epochs}")
    evaluated = polyvote("evaluate", name, write_csv(home / "held_out.csv", held_out))
    offline = polyvote("predict", name, *(sample.path for sample in held_out))["predictions"]
    with serving(home, engine=()) as server:
        served = [server.predict(s.path.read_bytes()).json()["predictions"][0] for s in held_out]

    right = sum(answer["label"] == s.label for answer, s in zip(served, held_out, strict=True))
    same = sum(a["label"] == b["label"] for a, b in zip(served, offline, strict=True))
    members = ", ".join(f"{member['accuracy']:.1%}" for member in evaluated["members"])
    print(f"Over HTTP: {right} of {len(held_out)} right, {right / len(held_out):.1%}")
    print(f"polyvote evaluate: {evaluated['accuracy']:.1%}; members {members}")
    print(f"Labels that are the same with and without the server: {same}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("fold")
    parser.add_argument("--keep", type=Path, help="a home that keeps the ensemble for the next run")
    given, train_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.data, given.fold, train_flags, given.keep or Path(scratch))
