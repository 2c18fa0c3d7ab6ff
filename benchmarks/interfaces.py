"""What users wait for beside the networks: `python -m benchmarks.interfaces`.

The members are tiny, so that everything else shows.
"""

import asyncio
import io
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import polyvote
from benchmarks.report import print_machine, print_table
from benchmarks.serving import drive
from polyvote.exports import write_export
from registry import Registry
from tests.support.models import colour_bundle
from tests.support.server import POLYVOTE, serving

COUNTS = 1, 1000, 10_000


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return f"{time.perf_counter() - started:.3f}"


def main(folder):
    print_machine("onnxruntime", "openvino")
    bundle, home = colour_bundle(folder, gains=range(1, 7), side=32), folder / "home"
    Registry(home).add_version(bundle)
    write_export(bundle, folder / "export")
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    photo = file.getvalue()
    for count in COUNTS:
        (folder / str(count)).mkdir()
        for number in range(count):
            (folder / str(count) / f"{number}.jpg").write_bytes(photo)

    def command(*arguments):
        subprocess.run([*POLYVOTE, *arguments], check=True, capture_output=True)

    def predict(count):
        command("predict", "colours", folder / str(count), "--csv", "--home", home)

    print(f"polyvote --help: {seconds(command, '--help')} s")
    print(f"The first polyvote predict, with the trial of engines: {seconds(predict, 1)} s")
    started = time.perf_counter()
    with serving(home, engine=()) as server:
        print(f"polyvote serve, until ready: {time.perf_counter() - started:.3f} s\n")
        with polyvote.Ensemble.load(folder / "export") as ensemble:
            ways = {
                "CLI, start included": predict,
                "Python": lambda count: ensemble.predict([photo] * count),
                "HTTP, 16 clients, an image a request": lambda count: asyncio.run(
                    drive(server.url, [photo] * count, 16)
                ),
                "HTTP, up to 1,000 images a request": lambda count: [
                    server.predict(*[photo] * min(count, 1000)).raise_for_status()
                    for _ in range(0, count, 1000)
                ],
            }
            rows = [
                [way, *(seconds(work, count) for count in COUNTS)] for way, work in ways.items()
            ]
    print_table(["Seconds for this many images", *(f"{count:,}" for count in COUNTS)], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
