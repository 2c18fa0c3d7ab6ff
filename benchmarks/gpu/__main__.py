"""Checks parity with float32, then times every installed GPU engine beside two baselines."""

import argparse
import gc
import itertools
import os
import shutil
import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.gpu import feeding, rivals
from benchmarks.gpu.members import make_member
from benchmarks.report import print_table
from benchmarks.work import count_operations
from polyvote.common.errors import EngineError
from polyvote.engines import ENGINES
from polyvote.engines.gpu.engine import BATCH_SIZES
from polyvote.engines.validation import require_parity
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.gate import synthetic_probes
from polyvote.models.manifest import Bundle, Manifest

BATCHES = 1, 8, 100
ROUNDS = 7


def seconds(run, *arguments):
    times = []
    for _ in range(2 + ROUNDS):
        started = time.perf_counter()
        run(*arguments)
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def matrix_rate(device, dtype):
    side = 8192 if device == "cuda" else 256
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / seconds(lambda: (left @ right)[0, 0].item())


def time_engines(networks, bundle, preprocessing, pixels, given, engines):
    """The seconds that each baseline and engine takes for each batch size."""
    device, half = given.device, torch.float16 if given.device == "cuda" else torch.float32
    no_tf32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with no_tf32, rivals.eager(networks, preprocessing, device, torch.float32) as run:
        exact = run(every_size := pixels[np.arange(sum(BATCH_SIZES)) % len(pixels)])
    runners = {
        "baseline: eager PyTorch": partial(rivals.eager, networks, preprocessing, device, half),
        "baseline: default ONNX Runtime": partial(
            rivals.default_onnx_runtime, bundle, preprocessing, device
        ),
    }
    for name in engines:
        runners[name] = partial(rivals.polyvote, bundle, name, device)
    found = {}
    for name, open_runner in runners.items():
        try:
            with open_runner() as run:
                if not name.startswith("baseline"):
                    require_parity(bundle.manifest, exact, run(every_size))
                found[name] = [seconds(run, pixels[:size]) for size in BATCHES]
        except Exception as error:  # such as a baseline that runs out of memory
            print(f"{name} was not timed: {error!s:.300}", flush=True)
        run = None
        gc.collect()
        torch.cuda.empty_cache()
    return found


def report(title, found, work, peak):
    baselines = [times for name, times in found.items() if name.startswith("baseline")]
    best = np.min(baselines or [[np.nan] * len(BATCHES)], axis=0)
    rows = (
        [
            name,
            *(f"{1000 * t:.1f} ms, {b / t:.2f}x" for t, b in zip(times, best, strict=True)),
            f"{BATCHES[-1] * work / times[-1] / peak:.0%}",
        ]
        for name, times in found.items()
    )
    print_table([title, *(f"Batch {size}" for size in BATCHES), "Share of the matrix rate"], rows)


def main(given, folder):
    device = given.device
    torch.backends.cudnn.benchmark = True
    peak = matrix_rate(device, torch.float16 if device == "cuda" else torch.float32)
    gpu = torch.cuda.get_device_name() if device == "cuda" else "No GPU: the CPU"
    print(f"{gpu}, torch {torch.__version__}: {peak / 1e12:.3g} TFLOP/s on a matrix product\n")
    preprocessing, pixels = (
        Preprocessing(height=given.size, width=given.size),
        synthetic_probes(100, given.size),
    )
    feeding.time_decoding(preprocessing, pixels[0])
    feeding.time_training(
        given.architecture, preprocessing, device, pixels[:90], 10 if device == "cuda" else 1
    )
    images = torch.from_numpy(preprocessing.normalise(pixels[:32])).to(device)
    made, files = {kind: [] for kind in given.kind or ["relu", "se"]}, {}
    # TensorRT builds for minutes a member, so it gets what time the others leave.
    names = given.engine or [
        name for name, place in ENGINES if place == device and works(name, device)
    ]
    phases = [[name for name in names if (name == "tensorrt") == last] for last in (False, True)]
    for engines, count, kind in itertools.product(
        filter(None, phases), given.members or [6, 18], made
    ):
        for seed in range(len(own := made[kind]), count):
            path = folder / f"{kind}{seed}.onnx"
            own.append(make_member(given.architecture, kind, seed, preprocessing, images, path))
            files[own[-1][1].sha256] = path
        networks, members = zip(*own[:count], strict=True)
        bundle = Bundle(Manifest.of(kind, members), files)
        found = time_engines(networks, bundle, preprocessing, pixels, given, engines)
        report(f"{count} {kind} members", found, count * count_operations(onnx.load(path)), peak)


def works(name, device):
    try:
        return ENGINES[name, device].precisions()
    except EngineError as error:
        print(f"{name} is not timed: {error}")


def give_up(scratch):
    """A compiler cannot be interrupted. What it has finished is cached for the next run."""
    print("Time is up. Run it again for the rest, with --kind, --members or --engine.", flush=True)
    shutil.rmtree(scratch)
    os._exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", action="append", help="by default, all that are installed")
    parser.add_argument("--kind", action="append", choices=["relu", "se"])
    parser.add_argument("--members", action="append", type=int)
    parser.add_argument("--seconds", type=float, default=465)
    parser.add_argument("--device", default="cuda", help="`cpu` only tries this script out")
    parser.add_argument("--architecture", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    with tempfile.TemporaryDirectory() as scratch:
        given = parser.parse_args()
        alarm = threading.Timer(given.seconds, give_up, [scratch])
        alarm.daemon = True
        alarm.start()
        main(given, Path(scratch))
