"""What users wait for beside the networks: `python -m benchmarks.interfaces`.

The members are tiny, so that everything else shows.
"""

import io
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import helper
from PIL import Image

import polyvote
from benchmarks.clients import drive
from benchmarks.report import print_machine, print_table
from polyvote.common.options import EngineOptions
from polyvote.exchange.exports import write_export
from polyvote.models.manifest import Bundle, Manifest
from polyvote.registry import Registry
from tests.support.models import member_of, save_graph
from tests.support.server import POLYVOTE, serving

SIDE = 32
# Members, classes, the photo's size, and how many are sent.
CASES = {
    "1 image": (6, 3, (64, 64), 1),
    "1,000": (6, 3, (64, 64), 1000),
    "10,000": (6, 3, (64, 64), 10_000),
    "1,000 to 18 members": (18, 3, (64, 64), 1000),
    "1,000 to 108 members": (108, 3, (64, 64), 1000),
    "1,000 of 1,000 classes": (6, 1000, (64, 64), 1000),
    "20 of 12 megapixels": (6, 3, (4000, 3000), 20),
}


def noise_jpeg(width, height):
    coarse = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def tiny_bundle(folder, members, classes):
    nodes = [
        helper.make_node("GlobalAveragePool", ["image"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "mix"], ["logits"]),
    ]
    mixes = np.random.default_rng(0).normal(size=(members, 3, classes)).astype(np.float32)
    paths = [
        save_graph(folder / f"m{index}.onnx", nodes, {"mix": mix}, ("n", 3, SIDE, SIDE))
        for index, mix in enumerate(mixes)
    ]
    made = [member_of(path, [f"class {n}" for n in range(classes)], SIDE) for path in paths]
    files = {member.sha256: path for member, path in zip(made, paths, strict=True)}
    return Bundle(Manifest.of("tiny", made), files)


def seconds(work):
    started = time.perf_counter()
    work()
    return f"{time.perf_counter() - started:.3f}"


def command(*arguments):
    subprocess.run([*POLYVOTE, *arguments], check=True, capture_output=True)


def time_case(folder, members, classes, size, count):
    bundle, home, photo = tiny_bundle(folder, members, classes), folder / "home", noise_jpeg(*size)
    Registry(home).add_version(bundle)
    write_export(bundle, folder / "export")
    (folder / "photos").mkdir()
    for number in range(count):
        (folder / "photos" / f"{number}.jpg").write_bytes(photo)
    polyvote.Ensemble(bundle, EngineOptions(), home).close()  # the first trial
    started = time.perf_counter()
    with serving(home, engine=()) as server:
        ready = f"{time.perf_counter() - started:.3f}"
        with polyvote.Ensemble.load(folder / "export") as ensemble:
            ways = {
                "Python": lambda: ensemble.predict([photo] * count),
                "CLI, start included": lambda: command(
                    "predict", "tiny", folder / "photos", "--json", "--home", home
                ),
                "HTTP, up to 1,000 a request": lambda: [
                    server.predict(*[photo] * min(count, 1000)).raise_for_status()
                    for _ in range(0, count, 1000)
                ],
                "HTTP, 16 clients, one a request": lambda: drive(
                    f"{server.url}/predict", [photo] * count
                ),
            }
            return {way: seconds(work) for way, work in ways.items()} | {"Server's start": ready}


def main():
    print_machine("onnxruntime", "openvino")
    print(f"polyvote --help: {seconds(lambda: command('--help'))} s\n")
    rows = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            timed = time_case(Path(scratch), *case)
            rows.append([name, *timed.values()])
    print_table(["Seconds for", *timed], rows)


if __name__ == "__main__":
    main()
