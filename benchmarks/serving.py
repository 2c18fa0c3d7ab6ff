"""Polyvote and LitServe serve the same members to the same clients."""

import contextlib
import statistics
import sys
import time
from collections import defaultdict

import numpy as np

from benchmarks import limit
from benchmarks.clients import CLIENTS, drive, only, peer, resident_mb, running
from benchmarks.report import print_machine, print_table
from benchmarks.work import count_operations
from polyvote.common.options import EngineOptions, PredictOptions
from polyvote.engines.specs import model_specs
from polyvote.inference.ensemble import Ensemble
from tests.support.server import POLYVOTE

ROUNDS, LONE_REQUESTS, GPU_REPEATS = 3, 8, 12
OURS, ADAPTIVE, EXACT = "Polyvote, default settings", "Polyvote, adaptive", "LitServe, ONNX Runtime"
UNSHARED = """
import math, polyvote.app.cli, polyvote.models.sharing
polyvote.models.sharing.MIN_WORK = math.inf
polyvote.app.cli.main()
"""


def commands_for(bundle, home, on_gpu):
    manifest = bundle.manifest.without_student()
    members, fusion = manifest.members, manifest.fusion
    sizes = [member.preprocessing.height for member in members]
    weights = ["--weights", *map(str, fusion.weights)] if fusion.rule == "weighted" else []

    def lit(engine, precision, *flags):
        paths = [bundle.files[bundle.runs_as(member, precision)] for member in members]
        return peer("lit", engine, sizes, paths, *weights, *flags)

    serve = "serve", "--home", home, "--ensemble", bundle.manifest.reference
    commands = {OURS: [*POLYVOTE, *serve], EXACT: lit("onnxruntime", "fp32")}
    if len(model_specs(bundle, "fp32")) > len(bundle.manifest.members):
        commands["Polyvote, nothing shared"] = [sys.executable, "-c", UNSHARED, *serve]
    if on_gpu:
        return commands | {f"{EXACT}, four workers": lit("onnxruntime", "fp32", "--workers", "4")}
    commands["LitServe, OpenVINO"] = lit("openvino", "fp32")
    if "int8" in bundle.variants and bundle.variants["int8"].files:
        commands["LitServe, given our int8 files"] = lit("openvino", "int8")
    return commands


def main(samples, bundle, home):
    """Each round sends a third of the test images, so every server answers them all."""
    photos = [sample.path.read_bytes() for sample in samples]
    truth = [bundle.manifest.labels.index(sample.label) for sample in samples]
    rates, latencies, answers = defaultdict(list), defaultdict(list), defaultdict(list)
    engine, plan = engine_rate(bundle, home, photos[: 2 * CLIENTS])
    if on_gpu := plan.device == "cuda":
        photos, truth = photos * GPU_REPEATS, truth * GPU_REPEATS
    print_machine("litserve", *(["onnxruntime-gpu"] if on_gpu else ["onnxruntime", "openvino"]))
    with contextlib.ExitStack() as stack:
        rivals, starts = {}, {}
        for name, command in commands_for(bundle, home, on_gpu).items():
            with only(None, [server for _, server in rivals.values()]):
                started = time.perf_counter()
                rivals[name] = stack.enter_context(running(command, photos[0]))
                starts[name] = time.perf_counter() - started
                drive(rivals[name][0], photos[: 256 if on_gpu else 8])
        servers = [server for _, server in rivals.values()]
        url, server = rivals[OURS]
        # A version with a student is adaptive unless it is told otherwise.
        rivals = {OURS: None, ADAPTIVE: (f"{url}?mode=adaptive", server)} | {
            name: (f"{url}?mode=full" if name.startswith("Polyvote") else url, server)
            for name, (url, server) in rivals.items()
        }
        # They take turns, so that a noisy spell hits all alike.
        for turn in np.array_split(np.arange(len(photos)), ROUNDS):
            sent = [photos[index] for index in turn]
            for name, (url, server) in rivals.items():
                with only(server, servers):
                    rate, _, found = drive(url, sent)
                    rates[name].append(rate)
                    answers[name] += np.argmax(found, axis=1).tolist()
                    latencies[name] += drive(url, sent[:LONE_REQUESTS], 1)[1]
        memory = {name: resident_mb(server) for name, (_, server) in rivals.items()}

    rate = {name: statistics.median(found) for name, found in rates.items()}
    header = ["Server", "Images/s (range)", "Default's lead", "Adaptive's lead", "Test accuracy"]
    print_table(
        [*header, "Labels as float32's", "One client, ms", "Resident MB", "First answer, s"],
        (
            [
                name,
                f"{rate[name]:.2f} ({min(rates[name]):.2f} to {max(rates[name]):.2f})",
                *(f"{rate[ours] / rate[name]:.2f}x" for ours in (OURS, ADAPTIVE)),
                *(f"{np.equal(answers[name], to).mean():.1%}" for to in (truth, answers[EXACT])),
                f"{1000 * statistics.median(latencies[name]):.0f}",
                f"{memory[name]:.0f}",
                f"{starts.get(name, starts[OURS]):.1f}",
            ]
            for name in rivals
        ),
    )
    print(f"Polyvote ran {plan}. HTTP reaches {rate[OURS] / engine:.0%} of its engine's own rate.")
    if not on_gpu:
        work = sum(count_operations(spec.load()) for spec in model_specs(bundle, "fp32"))
        best = limit.best_rate(plan)
        print(f"Its convolutions use {rate[OURS] * work / best:.0%} of the {best / 1e9:.0f} GOP/s.")


def engine_rate(bundle, home, photos):
    """The members alone: no HTTP, and the images decoded beforehand."""
    with Ensemble(bundle, EngineOptions(), home) as ensemble:
        prepared = [ensemble.decode(photo, PredictOptions())[0] for photo in photos]
        ensemble.run(prepared[:8])
        started = time.perf_counter()
        ensemble.run(prepared)
        return len(prepared) / (time.perf_counter() - started), ensemble.selection.plan
