"""How many planted flaws `audit` finds, beside cleanlab, and how its search for copies scales.

`python -m benchmarks.audit DATA... --keep DIR`
"""

import argparse
import dataclasses
import io
import itertools
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import timm
from PIL import Image, ImageEnhance
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

import polyvote
from benchmarks.report import print_machine, print_table
from benchmarks.tables import learn_and_test, write_table
from polyvote.images.near_duplicates import find_near_duplicates, thumbnail
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.audit import run
from tests.support.server import POLYVOTE

WRONG_SHARE, SEEDS, COPIES = 0.05, 2, 200


def wrong_labels(samples, seed, home):
    """How many were changed, how many of them each side's top tenth holds, and our seconds."""
    chance, labels, given = random.Random(seed), sorted({s.label for s in samples}), list(samples)
    changed = chance.sample(range(len(samples)), round(WRONG_SHARE * len(samples)))
    for n in changed:
        other = chance.choice([label for label in labels if label != samples[n].label])
        given[n] = dataclasses.replace(samples[n], label=other)
    seen, fit = [], run.out_of_fold

    def watched(features, widths, targets, folds):
        seen.extend([np.array(features), targets, folds])
        return fit(features, widths, targets, folds)

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(run, "out_of_fold", watched):
        started = time.monotonic()
        audit = polyvote.audit(write_table(Path(scratch, "data.csv"), given), home=home)
        took = time.monotonic() - started
    tenth = round(len(samples) / 10)
    ours = {each.path for each in audit.suspects[:tenth]}
    found = sum(str(samples[n].path.absolute()) in ours for n in changed)
    return len(changed), found, len(set(changed) & set(cleanlab_order(*seen)[:tenth])), took


def cleanlab_order(features, targets, folds):
    """From the same features and folds, with the regression that suits them best of three."""
    from cleanlab.rank import get_label_quality_scores  # in the `bench` extra

    left, sizes, _ = np.linalg.svd(scale(features.astype(float)), full_matrices=False)
    answers = [
        cross_val_predict(
            LogisticRegression(alpha=1 / strength, max_iter=300),
            left * sizes,  # the same fit, in fewer columns
            targets,
            cv=PredefinedSplit(folds % 5),
            method="predict_proba",
        )
        for strength in (0.0003, 0.003, 0.03)
    ]
    best = max(answers, key=lambda own: np.log(own[range(len(targets)), targets]).mean())
    return np.argsort(get_label_quality_scores(targets, best)).tolist()


def altered(path, kind, chance):
    """Saved again; or also resized, cropped, or moved as by a hand between two frames."""
    with Image.open(path) as opened:
        picture = opened.convert("RGB")
    width, height = picture.size
    if kind == 1:
        zoom = chance.uniform(0.5, 1.5)
        picture = picture.resize((round(zoom * width), round(zoom * height)))
    elif kind == 2:
        left, top, right, bottom = (chance.uniform(0, 0.08) for _ in range(4))
        picture = picture.crop(
            (left * width, top * height, width * (1 - right), height * (1 - bottom))
        )
    elif kind == 3:
        shift = chance.uniform(-0.03, 0.03) * width, chance.uniform(-0.03, 0.03) * height
        picture = picture.rotate(
            chance.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, translate=shift
        )
        picture = ImageEnhance.Brightness(picture).enhance(chance.uniform(0.9, 1.1))
    picture.save(file := io.BytesIO(), "JPEG", quality=chance.randint(60, 90))
    return file.getvalue()


def planted_copies(samples):
    """The recall and the precision. A data set's own near-duplicates count as one original."""
    chance, decode = random.Random(1), Preprocessing(height=128, width=128).decode
    smalls = [thumbnail(decode(sample.path.read_bytes())) for sample in samples]
    original = {n: own[0] for own in find_near_duplicates(smalls) for n in own}
    sources = chance.sample(range(len(samples)), COPIES)
    smalls += [
        thumbnail(decode(altered(samples[n].path, k % 4, chance))) for k, n in enumerate(sources)
    ]
    source = [original.get(n, n) for n in [*range(len(samples)), *sources]]
    pairs = [
        (one, copy)
        for own in find_near_duplicates(smalls)
        for one, copy in itertools.combinations(own, 2)
        if copy >= len(samples)
    ]
    right = [copy for one, copy in pairs if source[one] == source[copy]]
    return (
        len(set(right)) / COPIES,
        len(right) / len(pairs),
        len(original) - len(set(original.values())),
    )


def whole_audit(images):
    """Seconds and peak megabytes, for noise. A tiny network leaves what grows with the count."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(images):
            (folder := Path(scratch, "data", str(number % 5))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (64, 64), np.uint8)).save(
                folder / f"{number}.bmp"
            )
        network = timm.create_model("test_resnet")
        save_file(network.state_dict(), weights := Path(scratch, "tiny.safetensors"))
        flags = "--architecture", "test_resnet", "--weights", weights, "--home", f"{scratch}/home"
        started = time.perf_counter()
        command = [*POLYVOTE, "audit", folder.parent, *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as audit:
            _, status, usage = os.wait4(audit.pid, 0)
        assert status == 0
        return f"{time.perf_counter() - started:.0f}", f"{usage.ru_maxrss / 1024:.0f}"


def main(given):
    print_machine("torch", "cleanlab")
    rows = []
    for data in given.data:
        samples, _ = learn_and_test(data)
        changed, ours, theirs, took = zip(
            *(wrong_labels(samples, seed, given.keep) for seed in range(SEEDS)), strict=True
        )
        recall, precision, own = planted_copies(samples)
        counts = (", ".join(map(str, each)) for each in (ours, theirs))
        times = f"{took[0]:.0f}, {took[-1]:.0f}"
        rows.append(
            [data.stem, changed[0], *counts, f"{recall:.1%}", f"{precision:.1%}", own, times]
        )
    header = "Changed labels", "audit", "cleanlab", "Copies found", "Precision", "Own copies"
    print_table(["Data", *header, "Seconds: first, again"], rows)
    rows = ([f"{images:,}", *whole_audit(images)] for images in given.images)
    print_table(["Images", "Seconds for a whole audit", "Peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--keep", type=Path, required=True, help="a home for the features")
    parser.add_argument("--images", type=int, nargs="*", default=[5000, 50_000])
    main(parser.parse_args())
