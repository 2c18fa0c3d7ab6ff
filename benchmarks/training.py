"""Polyvote's training loop beside a plain float32 PyTorch loop, each in a process of its own."""

import functools
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.report import print_machine, print_table
from polyvote.common.concurrency import run_isolated

SIZE, BATCH, WARM_STEPS, STEPS = 224, 30, 2, 4


def images_per_second(step_ends):
    return BATCH * STEPS / (step_ends[WARM_STEPS + STEPS - 1] - step_ends[WARM_STEPS - 1])


def plain_loop(photos):
    """What PyTorch's tutorial on transfer learning has a user write."""
    import torch
    from torchvision import datasets, models, transforms

    steps = [
        transforms.Resize((SIZE, SIZE)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    data = datasets.ImageFolder(photos, transforms.Compose(steps))
    network = models.resnet50(num_classes=len(data.classes))
    optimiser = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9, weight_decay=1e-4)
    ends = []
    for images, targets in torch.utils.data.DataLoader(data, BATCH, shuffle=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images), targets).backward()
        optimiser.step()
        ends.append(time.perf_counter())
        if len(ends) == WARM_STEPS + STEPS:
            break
    return images_per_second(ends)


def polyvote_loop(photos):
    from polyvote.images.preprocessing import Preprocessing
    from polyvote.training.augmentations import augment
    from polyvote.training.data_loaders import DataLoader
    from polyvote.training.datasets import list_samples, prepare
    from polyvote.training.datasets.dataset import Subset
    from polyvote.training.hardware import set_up_hardware
    from polyvote.training.loop import Duration, fit
    from polyvote.training.networks import Backbone
    from polyvote.training.recipes import find_recipe

    # The same work as the plain loop's, without the short cuts that `resnet50` takes.
    hardware, recipe, ends = set_up_hardware("cpu"), find_recipe("re", augmentation="flips"), []
    preprocessing = Preprocessing(height=SIZE, width=SIZE)
    with prepare(list_samples(photos), preprocessing, scratch=Path(tempfile.gettempdir())) as data:
        images = Subset(data, data.indices("train")[: BATCH * (WARM_STEPS + STEPS)])
        loader = DataLoader(augment(images, recipe.augmentation, seed=0), preprocessing, "cpu")
        network, _ = Backbone("resnet50", "imagenet").build(recipe, len(data.labels), seed=0)
        fit(
            network,
            loader,
            loader,
            recipe,
            hardware,
            Duration(1),
            0,
            lambda _: ends.append(time.perf_counter()),
        )
    return images_per_second(ends)


def main(photos, rounds=2):
    print_machine("torch")
    loops = {"Polyvote": polyvote_loop, "Plain float32 PyTorch": plain_loop}
    found = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            found[name].append(run_isolated(functools.partial(loop, photos), timeout_s=900))
    speeds = {name: statistics.median(each) for name, each in found.items()}
    print_table(
        ["Loop", "Images/s", "Polyvote's lead"],
        (
            [name, f"{each:.2f}", f"{speeds['Polyvote'] / each:.2f}x"]
            for name, each in speeds.items()
        ),
    )
