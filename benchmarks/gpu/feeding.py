"""Training, and the decoding that has to keep up with a GPU."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from benchmarks.report import print_table
from polyvote.common.machine import usable_cores
from polyvote.training.data_loaders import even_batches, training_loader
from polyvote.training.hardware import set_up_hardware
from polyvote.training.loop import TrainStep
from polyvote.training.networks import Backbone
from polyvote.training.recipes import find_recipe


class Pictures:
    def __init__(self, pixels):
        self._pixels, self.targets = pixels, np.arange(len(pixels)) % 4

    def pixels(self, indices, epoch=0):
        return self._pixels[indices]


def time_training(architecture, preprocessing, device, pixels, epochs):
    hardware, speeds = set_up_hardware(device), {}
    for name, recipe in {
        "Plain float32 PyTorch": "re",
        "Polyvote": "re",
        "Polyvote, `se`": "se",
    }.items():
        settings = find_recipe(
            recipe, size=preprocessing.height, augmentation="flips", learning_rate=1e-6
        )
        network, _ = Backbone(architecture, "none").build(settings, classes=4, seed=0)
        ours = name.startswith("Polyvote")
        free_bytes = hardware.free_gpu_bytes() * ours
        loader = training_loader(Pictures(pixels), settings, preprocessing, device, 0, free_bytes)
        step = TrainStep(network.train(), settings, hardware) if ours else plain(network, device)
        batches = even_batches(np.arange(len(pixels)), settings)
        for rounds in (1, epochs):  # the first warms up
            started = time.perf_counter()
            [step(*batch, 0) for batch in loader.batches(batches * rounds)][-1].item()
        speeds[name] = epochs * len(pixels) / (time.perf_counter() - started)
    first = next(iter(speeds.values()))
    rows = ([name, f"{speed:.0f}", f"{speed / first:.2f}x"] for name, speed in speeds.items())
    print_table([f"Training in {hardware.precision}", "Images/s", "Against plain"], rows)


def plain(network, device):
    optimiser = torch.optim.SGD(network.to(device).train().parameters(), lr=1e-6, momentum=0.9)

    def step(inputs, targets, _progress):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(inputs.contiguous()), targets)
        loss.backward()
        optimiser.step()
        return loss

    return step


def time_decoding(preprocessing, picture):
    Image.fromarray(picture).resize((500, 500)).save(file := io.BytesIO(), "JPEG", quality=90)
    rows = []
    for threads in sorted({1, max(1, usable_cores() // 2), usable_cores()}):
        with ThreadPoolExecutor(threads) as decoders:
            started = time.perf_counter()
            count = len(list(decoders.map(preprocessing.decode, [file.getvalue()] * 100 * threads)))
            rows.append([threads, f"{count / (time.perf_counter() - started):.0f}"])
    print_table(["Decoding threads", "500 px JPEGs a second"], rows)
