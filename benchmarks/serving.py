"""Polyvote and LitServe serve the same ONNX files to the same clients."""

import asyncio
import contextlib
import itertools
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import aiohttp
import numpy as np
import psutil

from benchmarks.members import POLYVOTE, SIZE
from benchmarks.report import print_machine, print_table
from polyvote.ensemble import Ensemble
from polyvote.names import Reference
from polyvote.options import EngineOptions
from registry import Registry

CLIENTS, REQUESTS, LONE_REQUESTS = 16, 48, 12


async def ask(session, url, photo):
    form = aiohttp.FormData()
    form.add_field("files", photo, filename="photo.jpg")
    async with session.post(f"{url}/predict", data=form, raise_for_status=True) as reply:
        answer = await reply.json()
    if "predictions" in answer:
        return list(answer["predictions"][0]["probabilities"].values())
    return answer["probabilities"]


async def drive(url, photos, clients):
    """Send every photo once. Returns images a second, each latency, and the answers."""
    pending, latencies, answers = enumerate(photos), [], [None] * len(photos)

    async def client(session):
        for index, photo in pending:
            sent = time.perf_counter()
            answers[index] = await ask(session, url, photo)
            latencies.append(time.perf_counter() - sent)

    async with aiohttp.ClientSession() as session:
        started = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return len(photos) / (time.perf_counter() - started), latencies, answers


@contextlib.contextmanager
def running(command, photo):
    """Start a server, with a free port as its last argument, and wait for its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server, url = psutil.Popen([*command, str(port)], **quiet), f"http://127.0.0.1:{port}"
    try:
        for _ in range(600):
            with contextlib.suppress(aiohttp.ClientError):
                asyncio.run(drive(url, [photo], 1))
                break
            time.sleep(0.2)
        yield url, server
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()
        server.wait()


def resident_mb(server):
    return sum(p.memory_info().rss for p in (server, *server.children(recursive=True))) / 2**20


def engine_rate(ensemble, prepared):
    """The members alone: no HTTP, and the images decoded beforehand."""
    started = time.perf_counter()
    ensemble.run(prepared)
    return len(prepared) / (time.perf_counter() - started)


def main(paths, home, export, rounds=3):
    print_machine("litserve", "onnxruntime", "openvino")
    photos = [path.read_bytes() for path in itertools.islice(itertools.cycle(paths), REQUESTS)]
    peer = [sys.executable, "-m", "benchmarks.litserve_peer"]
    commands = {
        "Polyvote, default settings": [*POLYVOTE, "serve", "--home", home, "--port"],
        "LitServe, ONNX Runtime": [*peer, "onnxruntime", export, str(SIZE)],
        "LitServe, OpenVINO": [*peer, "openvino", export, str(SIZE)],
    }
    registry = Registry(home)
    bundle = registry.resolve(Reference(registry.names()[0])).bundle
    rates, latencies, answers, alone = defaultdict(list), defaultdict(list), {}, []
    with contextlib.ExitStack() as stack:
        ensemble = stack.enter_context(Ensemble(bundle, EngineOptions(), home))
        prepared = [(bundle.manifest.members[0].preprocessing.decode(photo),) for photo in photos]
        ensemble.warm_up()
        servers = {name: stack.enter_context(running(c, photos[0])) for name, c in commands.items()}
        for url, _ in servers.values():
            asyncio.run(drive(url, photos[:CLIENTS], CLIENTS))

        # They take turns, so that a noisy spell hits all alike. Those that wait are stopped.
        for _ in range(rounds):
            with only(None, servers):
                alone.append(engine_rate(ensemble, prepared))
            for name, (url, _) in servers.items():
                with only(name, servers):
                    rate, _, answers[name] = asyncio.run(drive(url, photos, CLIENTS))
                    rates[name].append(rate)
                    latencies[name] += asyncio.run(drive(url, photos[:LONE_REQUESTS], 1))[1]
        memory = {name: resident_mb(server) for name, (_, server) in servers.items()}

    ours = next(iter(commands))
    rate = {name: statistics.median(found) for name, found in rates.items()}
    print_table(
        [
            "Server",
            f"{CLIENTS} clients, images/s (range)",
            "Polyvote's lead",
            "1 client, median ms",
            "Resident MB",
            "Largest change in a probability",
        ],
        (
            [
                name,
                f"{rate[name]:.2f} ({min(rates[name]):.2f} to {max(rates[name]):.2f})",
                f"{rate[ours] / rate[name]:.2f}x",
                f"{1000 * statistics.median(latencies[name]):.0f}",
                f"{memory[name]:.0f}",
                f"{abs(np.subtract(answers[name], answers[ours])).max():.0e}",
            ]
            for name in commands
        ),
    )
    engine = statistics.median(alone)
    print(f"Polyvote ran {ensemble.choice.plan}: {ensemble.choice.rates}")
    print(f"Its engine alone: {engine:.2f} images/s; HTTP reaches {rate[ours] / engine:.0%}.\n")


@contextlib.contextmanager
def only(name, servers):
    """Suspend every other server, since an idle LitServe worker polls."""
    others = [server for other, (_, server) in servers.items() if other != name]
    processes = [p for server in others for p in (server, *server.children(recursive=True))]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
