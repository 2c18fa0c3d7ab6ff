"""Overload, swaps and kills. The tests run them briefly, and `benchmarks.soak` at length."""

import asyncio
import collections
import itertools
import json
import random
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from polyvote.common.records import Reference
from tests.support.models import expected, picture
from tests.support.server import open_registry

BAD_FILES = (b"", b"<html>sign in</html>", picture((1, 2, 3), (200, 200), "JPEG")[:700])
_PART = b'--cut\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n%s\r\n'


@dataclass
class Traffic:
    """Sends pictures of random colours, so that an answer meant for another caller shows."""

    url: str
    gains: dict
    """Of each version's colour models."""
    draw: random.Random = field(default_factory=lambda: random.Random(0))
    statuses: collections.Counter = field(default_factory=collections.Counter)
    versions: collections.Counter = field(default_factory=collections.Counter)
    wrong_answers: int = 0

    def __post_init__(self):
        colours = [tuple(self.draw.choices(range(256), k=3)) for _ in range(200)]
        self._pictures = [(colour, picture(colour)) for colour in colours]

    async def send(self, session, bad_files=0, patience_s=None):
        colour, data = self.draw.choice(self._pictures)
        # Joined by hand, which is cheaper than a library's form: the sender shares the cores.
        parts = (_PART % file for file in (*self.draw.sample(BAD_FILES, bad_files), data))
        request = session.post(f"{self.url}/predict", data=b"".join((*parts, b"--cut--\r\n")))
        try:
            async with asyncio.timeout(patience_s), request as reply:
                body = await reply.read()
        except TimeoutError:
            self.statuses["left"] += 1
            return
        self.statuses[reply.status] += 1
        if reply.status == 200:
            self._check(json.loads(body), colour, bad_files)

    def _check(self, reply, colour, bad_files):
        *failures, answer = reply["predictions"]
        wanted = expected(colour, self.gains[reply["version"]])
        close = all(abs(answer["probabilities"][key] - wanted[key]) < 0.01 for key in wanted)
        self.wrong_answers += not close or ["error" in f for f in failures] != [True] * bad_files
        self.versions[reply["version"]] += 1

    async def closed_loop(self, clients, until):
        """Each client asks again as soon as it has its answer."""

        async def client(session):
            while not until():
                await self.send(session)

        async with _session() as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    async def open_loop(self, per_second, seconds):
        """Requests come whatever the server says. A tenth have a bad file, and a tenth leave."""
        started = time.monotonic()
        async with _session() as session, asyncio.TaskGroup() as group:
            for number in range(int(per_second * seconds)):
                await asyncio.sleep(started + number / per_second - time.monotonic())
                bad_files, leaves = (self.draw.random() < 0.1 for _ in range(2))
                patience_s = self.draw.uniform(0.001, 0.2) if leaves else None
                group.create_task(self.send(session, int(bad_files), patience_s))


def _session():
    headers = {"Content-Type": "multipart/form-data; boundary=cut"}
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)


def swap_under_load(server, name, gains, swaps):
    """Move `live` to and fro. Returns the traffic, and the resident memory after each swap."""
    traffic, resident_mb = Traffic(server.url, gains), []

    def swap():
        for version in itertools.islice(itertools.cycle(sorted(gains, reverse=True)), swaps):
            path, answered = f"/ensembles/{name}/aliases/live", traffic.versions[version]
            server.admin("PUT", path, json={"version": version}).raise_for_status()
            deadline = time.monotonic() + 60
            while traffic.versions[version] < answered + 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            resident_mb.append(server.resident_mb())

    async def run():
        swapping = asyncio.create_task(asyncio.to_thread(swap))
        await asyncio.gather(swapping, traffic.closed_loop(4, swapping.done))

    asyncio.run(run())
    return traffic, resident_mb


def kill_writers(home, scratch, kills, seed=0):
    """Kill a busy writer at random moments. Returns how many changes had been acknowledged."""
    draw, acknowledged = random.Random(seed), 0
    for round_number in range(kills):
        before = _versions(home)
        command = [sys.executable, "-m", "tests.support.writer", home, scratch, str(round_number)]
        root = Path(__file__).parents[2]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root) as writer:
            assert writer.stdout.readline() == "started\n"
            # On a slow machine, every kill would otherwise come before the first change.
            lines = [writer.stdout.readline()] if round_number % 2 else []
            time.sleep(draw.uniform(0, 0.4))
            writer.kill()
            events = [line.split() for line in (*lines, *writer.stdout) if line.endswith("\n")]
        assert writer.returncode == -9
        told = collections.defaultdict(set)
        for event, number in events:
            told[event].add(int(number))
        after = _versions(home)
        assert (before | told["added"]) - told["deleting"] <= after, "a version was lost"
        assert not after & told["deleted"], "a deleted version came back"
        assert len(after - before - told["added"]) <= 1, "more than the last change is unaccounted"
        acknowledged += len(told["added"]) + len(told["deleted"])
    return acknowledged


def _versions(home):
    """The version numbers, once every version has been found whole and `live` points at one."""
    registry, numbers = open_registry(home), set()
    for entry in registry.describe_all():
        numbers = {manifest.version for manifest in entry.versions}
        assert entry.aliases["live"] in numbers
        for number in numbers:
            registry.resolve(Reference(entry.name, number)).bundle.verify()
    return numbers
