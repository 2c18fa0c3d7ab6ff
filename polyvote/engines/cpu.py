"""How the CPU engines run an ensemble: a core for each member, and a call for each few images."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from numpy.typing import NDArray

from polyvote.common.arrays import Floats, Pixels
from polyvote.common.errors import LoadError
from polyvote.common.machine import Stopwatch
from polyvote.engines.interface import Engine, Inputs, ModelSpec, Output, Plan, Session
from polyvote.images.preprocessing import Preprocessing

Runner = Callable[[Sequence[NDArray[Any]]], list[NDArray[Any]]]
"""From a model's inputs to its outputs, in the order of its spec. Safe across threads."""

# A batch ends with some workers idle. Several rounds of work make that tail small.
_ROUNDS_PER_BATCH = 4


class CpuEngine(Engine):
    """A subclass gives its `name`, `packages` and `precisions`, and loads one model."""

    @abstractmethod
    def load(self, spec: ModelSpec, plan: Plan, *, max_images: int, streams: int) -> Runner:
        """For calls of up to `max_images`, of which `streams` may run at once."""

    def plans(self, precision: str, *, cores: int, members: int) -> list[Plan]:
        layout = partial(Plan.for_cores, self.name, self.device, precision, cores=cores)
        return [layout(members=members), layout(members=1)]

    def create_session(self, specs: Sequence[ModelSpec], plan: Plan) -> Session:
        return _CpuSession(self, specs, plan)


class _CpuSession:
    groups_members = False
    min_early_exit_images = 1

    def __init__(self, engine: CpuEngine, specs: Sequence[ModelSpec], plan: Plan) -> None:
        self._engine, self._specs, self._plan = engine, specs, plan
        # One 224 px image keeps a core busy. Smaller ones are grouped to share a pass over weights.
        pixels = max(spec.preprocessing.height * spec.preprocessing.width for spec in specs)
        self._images_per_call = min(32, max(1, 224 * 224 // pixels))
        self.batch_size = self._images_per_call * plan.workers * _ROUNDS_PER_BATCH
        with ThreadPoolExecutor(plan.workers) as loaders:
            self._runners = list(loaders.map(self._load, specs))

    def _load(self, spec: ModelSpec) -> Runner:
        # In adaptive mode the first members do most of the work, so they get more of the workers.
        streams = math.ceil(self._plan.workers / (spec.rank // 2 + 1))
        try:
            return self._engine.load(
                spec, self._plan, max_images=self._images_per_call, streams=streams
            )
        except Exception as error:  # the engines' errors share no narrower base
            raise LoadError(f"{self._plan} cannot load {spec.name}: {error}") from error

    def preprocess(self, pixels: Pixels, preprocessing: Preprocessing) -> Floats:
        return preprocessing.normalise(pixels)

    def split_batch(self, images: int, calls_each: int) -> list[slice]:
        """No call is too large, and every worker gets as many calls."""
        balanced = self._plan.workers // math.gcd(self._plan.workers, calls_each)
        count = min(images, balanced * math.ceil(images / self._images_per_call / balanced))
        return [slice(images * n // count, images * (n + 1) // count) for n in range(count)]

    def run(self, models: Sequence[int], inputs: Inputs) -> list[Output]:
        tensors, outputs = dict(inputs), []
        for index in models:
            spec, stopwatch = self._specs[index], Stopwatch()
            values = self._runners[index]([tensors[each] for each in spec.inputs])
            tensors.update(zip(spec.writes, values, strict=False))
            outputs.append(Output(values, stopwatch.ms))
        return outputs

    def close(self) -> None:
        self._runners.clear()
