"""Counts the errors of `resnet50` beside those of one ResNet50 trained by the paper's settings.

`python -m benchmarks.recipes DATA... --keep DIR`. Each fold, or test split, is tested once, in
float32 with every member. What DIR already holds is not trained again.
"""

import argparse
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.accuracy import write_csv
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.inference.ensemble import Ensemble
from polyvote.registry import Registry
from polyvote.training.comparison import make_folds
from polyvote.training.datasets import list_samples
from tests.support.server import POLYVOTE

RIVALS = {
    "paper": ["--recipe", "re", "--members", "1", "--size", "128"],
    "resnet50": ["--recipe", "resnet50", "--time-limit", "600"],
}


def trained(name, samples, flags, home):
    if name not in Registry(home).names():
        table = write_csv(home / f"{name}.csv", samples)
        command = [*POLYVOTE, "train", table, "--name", name, "--home", home, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return Registry(home).resolve(Reference(name)).bundle


def test(name, bundle, samples, home, shortcuts):
    """With `shortcuts`, also count the labels that int8 and adaptive mode change."""
    paths, truth = [sample.path for sample in samples], [sample.label for sample in samples]
    with Ensemble(bundle, REFERENCE_OPTIONS) as ensemble:
        exact = ensemble.predict(paths)
    labels = [answer.label for answer in exact]
    found = Counter(images=len(truth), wrong=differences(labels, truth))
    alone = zip(*([vote.label for vote in answer.votes] for answer in exact), strict=True)
    epochs = [member.details["epochs"] for member in bundle.manifest.members]
    print(f"{name}: {bundle.manifest.training.seconds:.0f} s; epochs {epochs}")
    print(f"  each member is wrong on {[differences(own, truth) for own in alone]}")
    if shortcuts:
        with Ensemble(bundle, EngineOptions(), home) as ensemble:
            for mode in ("full", "adaptive"):
                answers = ensemble.predict(paths, mode=mode)
                found[f"changed in {mode} mode"] = differences([a.label for a in answers], labels)
                found[f"votes in {mode} mode"] = sum(len(answer.votes) for answer in answers)
        print(f"  default settings run {ensemble.selection.plan}")
    print(f"  {dict(found)}", flush=True)
    return found


def differences(ours, theirs):
    return sum(one != other for one, other in zip(ours, theirs, strict=True))


def main(given):
    pooled = defaultdict(Counter)
    for data in given.data:
        for fold, listing in make_folds(list_samples(data), 5).items():
            seen = [sample for sample in listing.samples if sample.split != "test"]
            held_out = [sample for sample in listing.samples if sample.split == "test"]
            for rival in (given.only or RIVALS) if fold in (given.fold or [fold]) else []:
                name = f"{data.stem}-{fold}-{rival}"
                bundle = trained(name, seen, RIVALS[rival], given.keep)
                pooled[rival].update(test(name, bundle, held_out, given.keep, given.shortcuts))
    for rival, found in pooled.items():
        print(f"Pooled, {rival}: {dict(found)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--keep", type=Path, required=True, help="a home for the ensembles")
    parser.add_argument("--only", choices=RIVALS, action="append")
    parser.add_argument("--fold", action="append")
    parser.add_argument("--shortcuts", action="store_true", help=test.__doc__)
    main(parser.parse_args())
