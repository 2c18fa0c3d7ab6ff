"""Counts the errors of `default` and of its rivals, on each data set's test split or first fold.

Every run is kept in a folder, so the table can be filled over several calls.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import frozen_rival
from benchmarks.report import print_machine, print_table
from benchmarks.tables import learn_and_test, write_table
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.exchange.exports import read_export
from polyvote.inference.ensemble import Ensemble
from tests.support.server import POLYVOTE

EARLIER = "2a55123"  # release 0.2.0, whose default was three to six ResNet50s
FEW = 10  # images a class


def polyvote(seconds, revision=None):
    def classify(learn, test, seed, keep):
        # A new home, so that no features are left from another run.
        with tempfile.TemporaryDirectory() as scratch:
            table, export = write_table(Path(scratch, "data.csv"), learn), Path(scratch, "export")
            command, variables = POLYVOTE, {"POLYVOTE_HOME": f"{scratch}/home"}
            if revision:
                source = subprocess.check_output(["git", "archive", revision])
                subprocess.run(["tar", "-x", "-C", scratch], input=source, check=True)
                command, variables["PYTHONPATH"] = [sys.executable, "-m", "app"], scratch
            options = {"env": os.environ | variables, "cwd": scratch, "stdout": sys.stderr}
            flags = ["--seed", str(seed), *(["--time-limit", str(seconds)] if seconds else [])]
            started = time.monotonic()
            subprocess.run([*command, "train", table, "--name", "x", *flags], check=True, **options)
            took = time.monotonic() - started
            subprocess.run([*command, "export", "x", "-o", export], check=True, **options)
            with Ensemble(read_export(export), REFERENCE_OPTIONS) as ensemble:
                answers, manifest = ensemble.predict([s.path for s in test]), ensemble.manifest
        votes = zip(*([vote.label for vote in answer.votes] for answer in answers), strict=True)
        sets = [s.label in (a.prediction_set or ()) for s, a in zip(test, answers, strict=True)]
        return [answer.label for answer in answers], {
            "seconds": round(took),
            "plan": manifest.training.settings.get("plan"),
            "weights": [round(weight, 2) for weight in manifest.fusion.weights],
            "member_errors": [errors(own, test) for own in votes],
            "reported": {name: own.summary() for name, own in manifest.metrics.items()},
            "unfamiliar": sum(bool(answer.unfamiliar) for answer in answers),
            "coverage": round(statistics.mean(sets), 3),
        }

    return classify


def frozen(backbone):
    def classify(learn, test, seed, keep):
        labels, classifier = frozen_rival.classify(backbone, learn, test, keep / "features")
        return labels, {"classifier": classifier}

    return classify


def from_few(classify):
    def from_a_sample(learn, test, seed, keep):
        shuffled = random.Random(seed).sample(learn, len(learn))
        labels = sorted({sample.label for sample in learn})
        few = [s for label in labels for s in [s for s in shuffled if s.label == label][:FEW]]
        return classify(few, test, seed, keep)

    return from_a_sample


RUNS = {
    "default": polyvote(600),
    "earlier": polyvote(600, EARLIER),
    "dinov2-small": frozen("dinov2-small"),
    "dinov2-base": frozen("dinov2-base"),
    "default-120": polyvote(120),
    "default-few": from_few(polyvote(600)),
    "dinov2-small-few": from_few(frozen("dinov2-small")),
    "dinov2-base-few": from_few(frozen("dinov2-base")),
    "no-flags": polyvote(None),
}
# Each of ours against the best, on each data set, of some rivals.
RATIOS = [
    ("default", ["earlier"]),
    ("default", ["dinov2-small"]),
    ("default", ["dinov2-small", "dinov2-base"]),
    ("default-120", ["dinov2-small"]),
    ("default-few", ["dinov2-small-few", "dinov2-base-few"]),
]


def errors(labels, samples):
    return sum(label != sample.label for label, sample in zip(labels, samples, strict=True))


def main(datasets, runs, seeds, keep):
    keep.mkdir(parents=True, exist_ok=True)
    for data in datasets:
        learn, test = learn_and_test(data)
        for run, seed in ((run, seed) for run in runs for seed in seeds):
            if not (path := keep / f"{data.stem}.{run}.{seed}.json").exists():
                labels, about = RUNS[run](learn, test, seed, keep)
                result = {"errors": errors(labels, test), "images": len(test), **about}
                print(data.stem, run, seed, result, file=sys.stderr, flush=True)
                path.write_text(json.dumps(result | {"labels": labels}))
    report([data.stem for data in datasets], keep)


def report(names, keep):
    def counts(name, run):
        return [json.loads(p.read_text())["errors"] for p in sorted(keep.glob(f"{name}.{run}.*"))]

    print_machine("torch", "timm", "scikit-learn")
    cells = {run: [counts(name, run) for name in names] for run in RUNS}
    rows = ([run, *(", ".join(map(str, cell)) for cell in own)] for run, own in cells.items())
    print_table(["Errors, for each seed", *names], [row for row in rows if any(row[1:])])
    for ours, rivals in RATIOS:
        if all(all(cells[run]) for run in (ours, *rivals)):
            # With few images a seed chooses them too, so all sides get the same seeds.
            sides = zip(*(cells[run] for run in (ours, *rivals)), strict=True)
            means = ([statistics.mean(side[: len(own[0])]) for side in own] for own in sides)
            # Half an error stands for none, which would make the whole mean 0 or infinite.
            ratios = [max(own, 0.5) / max(min(others), 0.5) for own, *others in means]
            print(f"{ours} over {' or '.join(rivals)}: {statistics.geometric_mean(ratios):.2f}")
