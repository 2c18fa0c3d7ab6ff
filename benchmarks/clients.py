"""Starts servers, and loads them."""

import asyncio
import contextlib
import subprocess
import sys
import time

import aiohttp
import psutil

from tests.support.services import free_ports, kill_family

CLIENTS = 16


def peer(server, engine, sizes, paths, *flags):
    program = sys.executable, "-m", f"benchmarks.peers.{server}"
    return [*program, engine, ",".join(map(str, sizes)), *paths, *flags]


async def ask(session, url, photo, raw):
    body = photo if raw else aiohttp.FormData()
    if not raw:
        body.add_field("files", photo, filename="photo.jpg")
    async with session.post(url, data=body, raise_for_status=True) as reply:
        answer = await reply.json()
    if "predictions" in answer:
        return list(answer["predictions"][0]["probabilities"].values())
    return answer["probabilities"]


def drive(url, photos, clients=CLIENTS, raw=False):
    """Send every photo once. Returns images a second, each latency, and the answers."""
    pending, latencies, answers = enumerate(photos), [], [None] * len(photos)

    async def client(session):
        for index, photo in pending:
            sent = time.perf_counter()
            answers[index] = await ask(session, url, photo, raw)
            latencies.append(time.perf_counter() - sent)

    async def run():
        async with aiohttp.ClientSession() as session:
            started = time.perf_counter()
            await asyncio.gather(*(client(session) for _ in range(clients)))
            return len(photos) / (time.perf_counter() - started), latencies, answers

    return asyncio.run(run())


@contextlib.contextmanager
def running(command, photo, raw=False):
    """Start a server on a free port, and wait for its first answer. Yields its URL and process."""
    [port] = free_ports(1)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = psutil.Popen([*command, "--port", str(port)], **quiet)
    url = f"http://127.0.0.1:{port}/predict"
    try:
        while server.poll() is None:
            with contextlib.suppress(aiohttp.ClientError):
                drive(url, [photo], 1, raw)
                break
            time.sleep(0.2)
        yield url, server
    finally:
        kill_family(server)
        server.wait()


def family(server):
    return [*server.children(recursive=True), server]


def cpu_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in family(server))


def resident_mb(server):
    return sum(process.memory_info().rss for process in family(server)) / 2**20


@contextlib.contextmanager
def only(chosen, servers):
    """Suspend every other server, since an idle LitServe worker polls."""
    others = [process for server in servers if server is not chosen for process in family(server)]
    for process in others:
        process.suspend()
    try:
        yield
    finally:
        for process in others:
            process.resume()
