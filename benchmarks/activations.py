"""Training with random activations beside ReLU: `python -m benchmarks.activations`."""

import argparse
import functools
import resource
import statistics
import sys
import time

from benchmarks.report import print_machine, print_table
from polyvote.common.concurrency import run_isolated

BATCH, WARM_STEPS, STEPS = 30, 1, 3
# The cost depends on which activations land on the large early layers, so take several draws.
SEEDS = 0, 1, 2


def measure(size, seed):
    """Seconds a step and peak megabytes of a ResNet50, which keeps its ReLUs if `seed` is None."""
    import timm
    import torch

    from polyvote.training.activations import ACTIVATIONS, replace_activations
    from polyvote.training.hardware import set_up_hardware

    hardware = set_up_hardware("cpu")
    network = timm.create_model("resnet50", num_classes=4, zero_init_last=False)
    if seed is not None:
        replace_activations(network, size, pool=list(ACTIVATIONS), seed=seed)
    network.to(memory_format=torch.channels_last)
    # No learning: noise would drive the weights to values that real training never sees.
    optimiser = torch.optim.SGD(network.parameters(), lr=0, momentum=0.9, fused=True)
    images = torch.randn(BATCH, 3, size, size).to(memory_format=torch.channels_last)
    seconds = []
    for _ in range(WARM_STEPS + STEPS):
        start = time.perf_counter()
        with hardware.autocast():
            loss = torch.nn.functional.cross_entropy(network(images), torch.arange(BATCH) % 4)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.median(seconds[WARM_STEPS:]), peak / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def main(size):
    print_machine("torch")
    runs = {"ReLU": None} | {f"Random, seed {seed}": seed for seed in SEEDS}
    found = {
        name: run_isolated(functools.partial(measure, size, seed), timeout_s=900)
        for name, seed in runs.items()
    }
    relu_s, relu_mb = found["ReLU"]
    print_table(
        ["Activations", "Images/s", "Time", "Peak MB", "Memory"],
        (
            [name, f"{BATCH / s:.1f}", f"{s / relu_s:.2f}x", f"{mb:.0f}", f"{mb / relu_mb:.2f}x"]
            for name, (s, mb) in found.items()
        ),
    )


if __name__ == "__main__":
    # By its own name, since the child processes cannot find a function of `__main__`.
    from benchmarks import activations

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128, help="the side of an image, in pixels")
    activations.main(parser.parse_args().size)
