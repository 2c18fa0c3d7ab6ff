"""The long forms of the tests of overload, swaps, kills and limits: `python -m benchmarks.soak`."""

import asyncio
import resource
import struct
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import psutil

from benchmarks.report import print_machine
from polyvote.registry import Registry
from tests.support.models import RED, colour_bundle, picture
from tests.support.scenarios import Traffic, kill_writers, swap_under_load
from tests.support.server import ADMIN, serving

OVERLOAD_S = 60
MEMORY_CAP_MB = 1024


def peak_rate(server, seconds=10):
    traffic, started = Traffic(server.url, {1: (1, 2)}), time.monotonic()
    asyncio.run(traffic.closed_loop(16, lambda: time.monotonic() > started + seconds))
    return traffic.statuses[200] / (time.monotonic() - started)


def overload(folder):
    # About the cost of two ResNet50s at 224 px.
    Registry(folder).add_version(colour_bundle(folder, layers=4, side=224))
    with serving(folder, engine=()) as server:
        before, samples = peak_rate(server), []
        traffic = Traffic(server.url, {1: (1, 2)})

        def sample():
            started = time.monotonic()
            for second in range(1, OVERLOAD_S + 1):
                time.sleep(max(0, started + second - time.monotonic()))
                samples.append((traffic.statuses[200], server.resident_mb()))

        threading.Thread(target=sample).start()
        asyncio.run(traffic.open_loop(10 * before, OVERLOAD_S))
        peak = (before + peak_rate(server)) / 2
    served = samples[-1][0] / OVERLOAD_S
    print(
        f"Overload: {10 * before:.0f} requests/s for {OVERLOAD_S} s gave {dict(traffic.statuses)}"
    )
    print(f"  served {served:.1f}/s, {served / peak:.0%} of the peak of {peak:.1f}/s")
    print(f"  wrong answers: {traffic.wrong_answers}")
    print(f"  resident MB every 10 s: {[round(mb) for _, mb in samples[9::10]]}")


def swaps(folder):
    gains = {1: (1, 2), 2: (3, 4)}
    for each in gains.values():
        Registry(folder).add_version(colour_bundle(folder, gains=each, layers=100))
    with serving(folder, engine=()) as server:
        traffic, resident_mb = swap_under_load(server, "colours", gains, swaps=100)
    print(f"100 swaps: {dict(traffic.statuses)}, wrong answers: {traffic.wrong_answers}")
    peaks = [round(max(resident_mb[start : start + 20])) for start in range(0, 100, 20)]
    print(f"  highest resident MB in each 20 swaps: {peaks}")


def kills(folder):
    acknowledged = kill_writers(folder / "home", folder, kills=100)
    print(f"100 kills: all {acknowledged} acknowledged changes kept, and every version whole")


def limits(folder):
    Registry(folder).add_version(colour_bundle(folder))
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 40_000, 8, 2, 0, 0, 0)
    small = picture(RED)
    vast = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    requests = {
        "2.4 gigapixels": ("/predict", {"content": vast}),
        "1,001 files": ("/predict", {"files": [("files", small)] * 1001}),
        "300 MB, declared": ("/predict", {"content": bytes(300 << 20)}),
        "300 MB, undeclared": ("/predict", {"content": iter([bytes(1 << 20)] * 300)}),
        "a model of 1,100 MB": ("/members", {"content": bytes(1100 << 20), "headers": ADMIN}),
    }
    with serving(folder) as server:
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_DATA, (MEMORY_CAP_MB << 20,) * 2)
        print(f"Limits, with the server's memory capped at {MEMORY_CAP_MB} MB:")
        for name, (path, body) in requests.items():
            reply = server.http.post(path, **body)
            assert server.predict(small).status_code == 200
            logged = [
                e for e in server.log() if e.get("request_id") == reply.headers["X-Request-ID"]
            ]
            print(f"  {name}: {reply.status_code} after {logged[0]['ms']:.0f} ms")


if __name__ == "__main__":
    print_machine("onnxruntime", "openvino")
    for part in (overload, swaps, kills, limits):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
