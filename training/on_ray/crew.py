"""Hands every network to Ray at once. Ray places them, orders them and retries them."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from polyvote.common.cluster import divide
from polyvote.common.errors import ClusterError
from polyvote.training.datasets.wording import count
from polyvote.training.networks import Blueprint
from polyvote.training.on_ray import tasks
from polyvote.training.on_ray.board import Board
from polyvote.training.plans import Planned
from polyvote.training.progress import Progress
from polyvote.training.recipes import Settings
from polyvote.training.scheduling.crew import Tally, Where
from polyvote.training.scheduling.pacing import Pace
from polyvote.training.trainer import Blueprints, Order, Trainer
from polyvote.training.workspace import Finished

_RETRIES = 5  # for a lost worker; an error in training itself ends the run
_TASK_BYTES = 4 << 30  # the memory that is allowed for each
_POLL_S = 0.5
_PATIENCE_S = 45


class RayCrew:
    def __init__(self, where: Where, members: int, progress: Progress) -> None:
        share = divide(where.device, members, cores=where.ray_cores, least_bytes=_TASK_BYTES)
        self._share, self.width = share, share.places
        # A worker with a GPU decides for itself, since only it can tell whether the card works.
        device = where.device if share.device == "cuda" else "cpu"
        self._resources = tasks.Resources(device, share.cores)
        # By default, Ray ends a worker after each task that had a GPU, and PyTorch loads again.
        self._task = ray.remote(**share.request, max_retries=_RETRIES, max_calls=0)
        self._weights: dict[Blueprint, Any] = {}
        # On our own machine, so that it outlives any worker. A soft wish is not always followed.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        lasting = {"max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": here}
        self._board = ray.remote(num_cpus=0, **lasting)(Board).remote()
        # One for each worker, so that all load PyTorch side by side.
        hello = self._task(tasks.introduce)
        greetings = [hello.remote(self._resources) for _ in range(min(members, self.width))]
        while not (answered := ray.wait(greetings, timeout=_PATIENCE_S)[0]):
            wanted = count(share.cores, "core") + " and a GPU" * (share.device == "cuda")
            progress.note(f"Waiting for a machine with {wanted} free; --ray-cores asks for fewer.")
        release, self.hardware = ray.get(answered[0])
        if release != version("polyvote"):
            raise ClusterError(f"the cluster has Polyvote {release}, not {version('polyvote')}")

    def __str__(self) -> str:
        workers = f"{count(self.width, 'Ray worker')} of {count(self._share.cores, 'core')}"
        return f"{self.hardware.device} in {self.hardware.precision}, by up to {workers}"

    def pace(self, blueprints: Blueprints, settings: Settings, learned: int) -> Pace:
        task, weights = self._task(tasks.time_steps), self._sent(blueprints[settings])
        pace: Pace = ray.get(task.remote(self._resources, weights, settings, learned))
        return pace

    def make(
        self, trainer: Trainer, orders: Iterator[Order], tally: Tally, overdue: Callable[[], bool]
    ) -> Iterator[tuple[Planned, Finished]]:
        pending = self._submit(trainer, orders)
        unfinished = {trainer.key(planned): planned for planned, _ in pending.values()}
        begun: set[str] = set()
        while pending:
            ready, _ = ray.wait(list(pending), timeout=_POLL_S)
            for key, share in ray.get(self._board.collect.remote()):
                if planned := unfinished.get(key):
                    if share is None and key in begun:
                        tally.note(f"Member {planned.name} lost its worker, and starts again.")
                    begun.add(key)
                    tally.advance(planned, share or 0)
            for own in ready:
                planned, left = pending.pop(own)
                for files in ray.get([left, own]):
                    tasks.unpack(files, trainer.space)
                del unfinished[key := trainer.key(planned)]
                if not (finished := trainer.space.load(key)):
                    raise ClusterError(
                        f"a worker made another network than {planned.name}; install the same "
                        "versions of Polyvote and its libraries on every machine"
                    )
                yield planned, finished
            if not ready and overdue():
                while pending:
                    ray.cancel(pending.popitem()[0], force=True)

    def _submit(self, trainer: Trainer, orders: Iterator[Order]) -> dict[Any, tuple[Planned, Any]]:
        """By the future of a network's files: its plan, and the future of what its copies need."""
        make, material, pending = self._task(tasks.make_network), ray.put(trainer.material), {}
        inheritances: dict[str, Any] = {}
        for order in orders:
            planned, inherited = order.planned, {}
            if planned.parent:
                if (parent := trainer.key(planned.parent)) not in inheritances:  # from an old run
                    inheritances[parent] = ray.put(tasks.pack(trainer.space.inheritance(parent)))
                inherited = inheritances[parent]
            weights = self._sent(trainer.blueprints[planned.settings])
            task = make.options(name=f"train {planned.name}", num_returns=2)
            own, left = task.remote(
                self._resources, weights, material, order, inherited, self._board
            )
            pending[own], inheritances[trainer.key(planned)] = (planned, left), left
        return pending

    def _sent(self, blueprint: Blueprint) -> Any:
        """The starting weights, in the object store, so that workers need not reach the hub."""
        if blueprint.weights_file and blueprint not in self._weights:
            self._weights[blueprint] = ray.put(blueprint.weights_file.read_bytes())
        return self._weights.get(blueprint)
