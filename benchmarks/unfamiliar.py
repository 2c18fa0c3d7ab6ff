"""How well versions tell images of other data sets, and of a class that they never learned.

`python -m benchmarks.unfamiliar DATA... --keep DIR [flags of train]`
"""

import argparse
import contextlib
import dataclasses
import random
import subprocess
import sys
import time
from itertools import batched
from pathlib import Path

import numpy as np

from benchmarks.report import print_machine, print_table
from benchmarks.tables import learn_and_test, write_table
from polyvote.common.concurrency import map_ahead
from polyvote.common.machine import usable_cores
from polyvote.common.records import Reference
from polyvote.engines import Plan
from polyvote.engines.pool import MemberPool
from polyvote.ensembling.class_metrics import auc
from polyvote.images import read_image
from polyvote.models.detector import Detector, is_blank
from polyvote.models.manifest import Manifest
from polyvote.registry import Registry
from tests.support.server import POLYVOTE

FROM_EACH = 100  # of the other data sets' test images


def version(registry, name, samples, flags):
    if name not in registry.names():
        table = write_table(registry.home / f"{name}.csv", samples)
        command = [*POLYVOTE, "train", table, "--name", name, "--home", registry.home, *flags]
        subprocess.run(command, stdout=sys.stderr)  # one that only guesses is registered too
    return registry.resolve(Reference(name, 1)).bundle


@contextlib.contextmanager
def scorer(bundle, engine="onnxruntime", precision="fp32"):
    """Only the member that the detector reads is run. Yields a function, and the seconds spent."""
    manifest, spent = bundle.manifest, {"member": 0, "detector": 0}
    detector = Detector.read(bundle.files[manifest.detector.sha256])
    alone = Manifest.of("alone", [manifest.members[manifest.first_voter]])
    plan = Plan.for_cores(engine, "cpu", precision, cores=usable_cores(), members=usable_cores())
    pool = MemberPool(dataclasses.replace(bundle, manifest=alone), plan, features_of=0)

    def prepare(image):
        return pool.prepare(read_image(image.read_bytes()) if isinstance(image, Path) else image)

    def scores(images):
        found = []
        for batch in batched(map_ahead(prepare, images), pool.batch_size, strict=False):
            started = time.perf_counter()
            features = pool.run(batch).features
            spent["member"] += (ran := time.perf_counter()) - started
            blank = [manifest.detector.rejects_blanks and is_blank(each[0]) for each in batch]
            found += list(np.where(blank, np.inf, detector.scores(features)))
            spent["detector"] += time.perf_counter() - ran
        return np.array(found)

    with contextlib.closing(pool):
        yield scores, spent


def main(given, flags):
    registry, sets = Registry(given.keep), {data.stem: learn_and_test(data) for data in given.data}
    others = {
        name: [sample.path for sample in random.Random(0).sample(test, FROM_EACH)]
        for name, (_, test) in sets.items()
    }
    others["blank"] = [np.full((224, 224, 3), level, np.uint8) for level in range(0, 256, 15)]
    others["noise"] = list(np.random.default_rng(0).integers(0, 256, (18, 224, 224, 3), np.uint8))
    rows = []
    for name in given.only or sets:
        learn, test = sets[name]
        bundle, paths = version(registry, name, learn, flags), [sample.path for sample in test]
        reads, area = bundle.manifest.members[bundle.manifest.first_voter], ""
        if not given.no_auc:
            last = max(sample.label for sample in learn)
            rest = [sample for sample in learn if sample.label != last]
            with scorer(version(registry, f"{name}-less", rest, flags)) as (scores, _):
                area = f"{auc(scores(paths), np.array([s.label == last for s in test])):.2f}"
        plans = [("onnxruntime", "fp32")] + [("openvino", "int8")] * ("int8" in bundle.variants)
        for engine, precision in plans:
            with scorer(bundle, engine, precision) as (scores, spent):
                shares = [
                    scores(paths if other == name else own) > 1 for other, own in others.items()
                ]
            cost = spent["detector"] / spent["member"]
            about = f"{name}: {reads.architecture}, {precision}"
            rows.append([about, *(f"{own.mean():.1%}" for own in shares), area, f"{cost:.1%}"])
            print(rows[-1], file=sys.stderr, flush=True)
    print_machine("onnxruntime")
    print_table(["Called unfamiliar", *others, "AUC, new class", "Of the member's time"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--keep", type=Path, required=True, help="a home for the versions")
    parser.add_argument("--only", action="append", help="train on this data set only")
    parser.add_argument("--no-auc", action="store_true", help="halves the training")
    main(*parser.parse_known_args())
