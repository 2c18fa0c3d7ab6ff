"""A first training, and a warm start after 30 more images have come as feedback.

`python -m benchmarks.retraining DATA [flags of the first train]`
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.report import print_machine, print_table
from benchmarks.tables import learn_and_test, write_table
from polyvote import Client, load
from tests.support.server import POLYVOTE, serving

ADDED = 30


def main(data, flags, home):
    learn, test = learn_and_test(data)
    random.Random(0).shuffle(learn)
    table, rows = write_table(home / "data.csv", learn[ADDED:]), []

    def train(title, *flags):
        started = time.monotonic()
        command = [*POLYVOTE, "train", table, "--name", "x", "--home", home, "--json", *flags]
        manifest, seconds = json.loads(subprocess.check_output(command)), time.monotonic() - started
        return title, manifest, seconds

    runs = [train("First training", *flags)]
    with serving(home) as server, Client(server.url, api_key="secret") as client:
        for sample in learn[:ADDED]:
            client.feedback("x", sample.path, sample.label)
    runs.append(train(f"Warm start, with {ADDED} more", "--warm-start"))
    for title, manifest, seconds in runs:
        with load(f"x@{manifest['version']}", home=home, engine="onnxruntime") as ensemble:
            answers = ensemble.predict([sample.path for sample in test])
        errors = sum(a.label != s.label for a, s in zip(answers, test, strict=True))
        checked = manifest["metrics"].get("cross_validation", manifest["metrics"]["check"])
        share = f"{seconds:.0f} ({seconds / runs[0][2]:.0%})"
        rows.append([title, share, f"{checked['accuracy']:.1%}", f"{errors} of {len(test)}"])
    print_machine("torch")
    print(runs[0][1]["training"]["settings"]["plan"]["flags"])
    print_table([data.stem, "Seconds", "Reported accuracy", "Test errors"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--keep", type=Path, help="a new home that keeps the versions")
    given, train_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        (home := given.keep or Path(scratch)).mkdir(exist_ok=True)
        main(given.data, train_flags, home)
