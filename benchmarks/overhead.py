"""Tiny members, where HTTP and JSON are the cost: `python -m benchmarks.overhead`."""

import contextlib
import statistics
import tempfile
from pathlib import Path

from benchmarks.clients import CLIENTS, cpu_seconds, drive, only, peer, running
from benchmarks.interfaces import noise_jpeg
from benchmarks.report import print_machine, print_table
from polyvote.registry import Registry
from tests.support.models import colour_bundle
from tests.support.server import POLYVOTE

SIDE, REQUESTS, ROUNDS = 32, 800, 3


def main(folder):
    print_machine("litserve", "mosec", "onnxruntime")
    bundle, photo = colour_bundle(folder, gains=range(1, 7), side=SIDE), noise_jpeg(64, 64)
    Registry(folder / "home").add_version(bundle)
    members = (
        "onnxruntime",
        [SIDE] * len(bundle.files),
        bundle.files.values(),
        "--batch",
        str(CLIENTS),
    )
    commands = {
        "Polyvote": ([*POLYVOTE, "serve", "--home", folder / "home"], ["multipart", "raw"]),
        "LitServe": (peer("lit", *members), ["multipart"]),
        "LitServe, two workers": (peer("lit", *members, "--workers", "2"), ["multipart"]),
        "Mosec": (peer("mos", *members), ["raw"]),
    }
    with contextlib.ExitStack() as stack:
        rivals = {}
        for name, (command, bodies) in commands.items():
            started = stack.enter_context(running(command, photo, bodies[0] == "raw"))
            rivals |= {(name, body): started for body in bodies}
        servers, rates = {server for _, server in rivals.values()}, {key: [] for key in rivals}
        spent = {key: [] for key in rivals}
        for _ in range(ROUNDS):
            for (name, body), (url, server) in rivals.items():
                with only(server, servers):
                    before = cpu_seconds(server)
                    rates[name, body].append(drive(url, [photo] * REQUESTS, raw=body == "raw")[0])
                    spent[name, body].append(1000 * (cpu_seconds(server) - before) / REQUESTS)
    rate = {key: statistics.median(found) for key, found in rates.items()}
    print_table(
        ["Server", "Body", "Requests/s", "Polyvote's lead", "CPU ms a request"],
        (
            [
                *key,
                f"{r:.0f}",
                f"{rate['Polyvote', key[1]] / r:.2f}x",
                f"{statistics.median(spent[key]):.2f}",
            ]
            for key, r in rate.items()
        ),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
