"""What a worker does. It shares no disk with anyone: files come and go as bytes."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from polyvote.common.machine import allot
from polyvote.common.options import Device
from polyvote.training.cores import openmp_threads
from polyvote.training.hardware import Hardware, set_up_hardware
from polyvote.training.material import Material
from polyvote.training.networks import Blueprint
from polyvote.training.plans import Planned
from polyvote.training.recipes import Settings
from polyvote.training.scheduling.pacing import Pace, measure_pace
from polyvote.training.trainer import Blueprints, Order, Trainer
from polyvote.training.workspace import Workspace

Files = dict[str, bytes]
_POST_EVERY_S = 0.5


@dataclasses.dataclass(frozen=True)
class Resources:
    device: Device
    cores: int


def pack(paths: Iterable[Path]) -> Files:
    return {path.name: path.read_bytes() for path in paths}


def unpack(files: Files, space: Workspace) -> None:
    # A network's facts mark it as finished, so they come last.
    for name in sorted(files, key=lambda name: name.endswith(".json")):
        space.write(name, files[name])


def introduce(resources: Resources) -> tuple[str, Hardware]:
    return version("polyvote"), _set_up(resources)


def time_steps(
    resources: Resources, weights: bytes | None, settings: Settings, learned: int
) -> Pace:
    with _scratch(weights) as (_, source):
        blueprint = Blueprint(settings.architecture, source)
        return measure_pace(blueprint, settings, _set_up(resources), learned)


def make_network(
    resources: Resources,
    weights: bytes | None,
    material: Material,
    order: Order,
    inherited: Files,
    board: Any,
) -> tuple[Files, Files]:
    """Returns the network's own files, and those that it leaves to its copies."""
    with _scratch(weights) as (space, source):
        unpack(inherited, space)
        planned = _starting_from(source, order.planned)
        trainer = Trainer(material, Blueprints([planned]), _set_up(resources), space)
        key, posted = trainer.key(planned), time.monotonic()
        board.post.remote(key, None)

        def on_step(done: float) -> None:
            nonlocal posted
            if time.monotonic() - posted > _POST_EVERY_S:
                posted = time.monotonic()
                board.post.remote(key, done)

        trainer.make(dataclasses.replace(order, planned=planned), on_step)
        left = space.inheritance(key)
        new = (path for path in space.folder.iterdir() if path.name not in inherited)
        return pack(path for path in new if path not in left), pack(left)


def _set_up(resources: Resources) -> Hardware:
    allot(min(resources.cores, openmp_threads() or resources.cores))
    return set_up_hardware(resources.device)


@contextlib.contextmanager
def _scratch(weights: bytes | None) -> Iterator[tuple[Workspace, str]]:
    """An empty workspace, and the setting that names the starting weights on this machine."""
    with tempfile.TemporaryDirectory(prefix="polyvote-") as folder:
        if weights:
            (path := Path(folder, "start.safetensors")).write_bytes(weights)
        yield Workspace(Path(folder, "work")), str(path) if weights else "none"


def _starting_from(source: str, planned: Planned) -> Planned:
    settings = planned.settings.model_copy(update={"weights": source})
    parent = planned.parent and _starting_from(source, planned.parent)
    return dataclasses.replace(planned, settings=settings, parent=parent)
