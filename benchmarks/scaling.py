"""One Ray node against two, each pinned to a core: `python -m benchmarks.scaling DATA [flags]`.

Both train four members with those flags of `train`, and then serve them from PostgreSQL and S3.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.clients import CLIENTS, drive
from benchmarks.report import print_machine, print_table
from polyvote.training.datasets import list_samples
from tests.support import services
from tests.support.server import POLYVOTE, serving

ROUNDS, REQUESTS = 3, 100
NAME = "scaling"


def train(address, data, flags, home):
    """Seconds for the whole command, from its start to the registered version."""
    command = [*POLYVOTE, "train", data, "--name", NAME, "--members", "4", "--no-int8", *flags]
    started = time.perf_counter()
    made = subprocess.check_output([*command, "--ray", address, "--home", home, "--json"])
    assert len(json.loads(made)["members"]) == 4
    return time.perf_counter() - started


def serve(address, replicas, photos, home):
    """Images a second in each round. Both sizes serve the first version."""
    flags = "--ray", address, "--replicas", replicas, "--ensemble", f"{NAME}@1"
    with serving(home, *flags) as server:
        url = f"{server.url}/predict"
        drive(url, photos[: 2 * CLIENTS])
        return [drive(url, photos)[0] for _ in range(ROUNDS)]


def main(data, flags):
    print_machine("ray")
    samples = list_samples(data).samples
    photos = [samples[i * len(samples) // REQUESTS].path.read_bytes() for i in range(REQUESTS)]
    seconds, rates = {}, {}
    with contextlib.ExitStack() as stack:
        postgres, s3 = map(stack.enter_context, (services.postgres(), services.s3()))
        os.environ.update(s3.environment)
        os.environ["POLYVOTE_DATABASE_URL"] = postgres.new_database()
        os.environ["POLYVOTE_STORE_URL"] = s3.new_store()
        for nodes in (1, 2):
            with services.ray_cluster() as cluster, tempfile.TemporaryDirectory() as home:
                os.environ.update(cluster.environment)
                for core in sorted(os.sched_getaffinity(0))[:nodes]:
                    cluster.add_node(pinned_to=[core])
                seconds[nodes] = train(cluster.address, data, flags, home)
                rates[nodes] = serve(cluster.address, nodes, photos, home)

    rate = {nodes: statistics.median(found) for nodes, found in rates.items()}
    print_table(
        ["Nodes", "Training, s", "Speed-up", "Serving, images/s (range)", "Speed-up"],
        (
            [
                str(nodes),
                f"{seconds[nodes]:.0f}",
                f"{seconds[1] / seconds[nodes]:.2f}x",
                f"{rate[nodes]:.1f} ({min(rates[nodes]):.1f} to {max(rates[nodes]):.1f})",
                f"{rate[nodes] / rate[1]:.2f}x",
            ]
            for nodes in rates
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    given, train_flags = parser.parse_known_args()
    main(given.data, train_flags)
