"""Trains each network in a Ray task, which Ray places, orders and retries.

Workers share no disk with anyone: files come and go as bytes. Imported only if Ray is asked for.
"""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from polyvote.common.cluster import resources_per_worker
from polyvote.common.errors import ClusterError
from polyvote.common.machine import limit_resources
from polyvote.common.options import Device
from polyvote.training.checkpoints import MAPS_FILE, Checkpoints, TrainedNetwork
from polyvote.training.datasets.training_data import TrainingData
from polyvote.training.hardware import Hardware, openmp_threads, set_up_hardware
from polyvote.training.networks import Backbone, Backbones
from polyvote.training.progress import Progress
from polyvote.training.recipes import NetworkSpec, Settings
from polyvote.training.scheduling.executor import Profile, Resources, TaskProgress, profile_network
from polyvote.training.scheduling.progress_actor import ProgressActor
from polyvote.training.trainer import Task, Trainer
from polyvote.training.wording import count

Files = dict[str, bytes]

_RETRIES = 5  # for a lost worker; an error in training itself ends the run
_TASK_BYTES = 4 << 30  # the memory that is allowed for each
_POLL_S = _REPORT_EVERY_S = 0.5
_PATIENCE_S = 45


class RayExecutor:
    queues_tasks = True

    def __init__(self, resources: Resources, members: int, progress: Progress) -> None:
        share = resources_per_worker(
            resources.device, members, cores=resources.ray_cores, min_memory_bytes=_TASK_BYTES
        )
        self.workers = share.capacity
        # A worker with a GPU decides for itself, since only it can tell whether the GPU works.
        self._worker = _Worker(resources.device if share.device == "cuda" else "cpu", share.cores)
        # By default, Ray ends a worker after each task that had a GPU, and PyTorch loads again.
        self._remote = ray.remote(**share.request, max_retries=_RETRIES, max_calls=0)
        self._weights: dict[Backbone, Any] = {}
        # On our own machine, so that it outlives any worker. Soft affinity may be ignored.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        lasting = {"max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": here}
        self._reports = ray.remote(num_cpus=0, **lasting)(ProgressActor).remote()
        # One for each worker, so that all load PyTorch side by side.
        describe = self._remote(_describe_worker)
        starting = [describe.remote(self._worker) for _ in range(min(members, self.workers))]
        while not (started := ray.wait(starting, timeout=_PATIENCE_S)[0]):
            wanted = count(share.cores, "core") + " and a GPU" * (share.device == "cuda")
            progress.note(f"Waiting for a machine with {wanted} free; --ray-cores asks for fewer.")
        release, self.hardware = ray.get(started[0])
        if release != version("polyvote"):
            raise ClusterError(f"the cluster has Polyvote {release}, not {version('polyvote')}")

    def __str__(self) -> str:
        workers = f"{count(self.workers, 'Ray worker')} of {count(self._worker.cores, 'core')}"
        return f"{self.hardware.device} in {self.hardware.precision}, by up to {workers}"

    def profile(self, backbone: Backbone, settings: Settings, train_images: int) -> Profile:
        arguments = self._worker, self._shared_weights(backbone), settings, train_images
        profile: Profile = ray.get(self._remote(_profile_on_worker).remote(*arguments))
        return profile

    def run(
        self,
        trainer: Trainer,
        tasks: Sequence[Task],
        progress: TaskProgress,
        deadline: float,
        has_member: bool,
    ) -> Iterator[tuple[NetworkSpec, TrainedNetwork]]:
        pending = self._submit(trainer, tasks)
        unfinished = {trainer.key(task.spec): task.spec for task in tasks}
        started: set[str] = set()
        while pending:
            ready, _ = ray.wait(list(pending), timeout=_POLL_S)
            for key, done in ray.get(self._reports.collect.remote()):
                if spec := unfinished.get(key):
                    if done is None and key in started:
                        progress.note(f"Member {spec.name} lost its worker, and starts again.")
                    started.add(key)
                    progress.update(spec, done or 0)
            for own in ready:
                spec, for_copies = pending.pop(own)
                for files in ray.get([for_copies, own]):
                    _unpack(files, trainer.checkpoints)
                del unfinished[key := trainer.key(spec)]
                if not (network := trainer.checkpoints.load(key)):
                    raise ClusterError(
                        f"a worker trained another network than {spec.name}; install the same "
                        "versions of Polyvote and its libraries on every machine"
                    )
                has_member = has_member or bool(network.summary.member)
                yield spec, network
            if not ready and has_member and time.monotonic() > deadline:
                while pending:
                    ray.cancel(pending.popitem()[0], force=True)

    def _submit(
        self, trainer: Trainer, tasks: Sequence[Task]
    ) -> dict[Any, tuple[NetworkSpec, Any]]:
        """By the future of a network's files: its spec, and the future of what its copies need."""
        train, data, pending = self._remote(_train_on_worker), ray.put(trainer.data), {}
        for_copies: dict[str, Any] = {}
        for task in tasks:
            spec, key, parent_files = task.spec, trainer.key(task.spec), {}
            if spec.parent:
                if (parent := trainer.key(spec.parent)) not in for_copies:  # from an earlier run
                    for_copies[parent] = ray.put(
                        _pack(trainer.checkpoints.files_for_copies(parent))
                    )
                parent_files = for_copies[parent]
            weights = self._shared_weights(trainer.backbones[spec.settings])
            own, for_copies[key] = train.options(name=f"train {spec.name}", num_returns=2).remote(
                self._worker, weights, data, task, parent_files, self._reports
            )
            pending[own] = spec, for_copies[key]
        return pending

    def _shared_weights(self, backbone: Backbone) -> Any:
        """The starting weights, in the object store, so that workers need not reach the hub."""
        if backbone.weights_file and backbone not in self._weights:
            self._weights[backbone] = ray.put(backbone.weights_file.read_bytes())
        return self._weights.get(backbone)


@dataclasses.dataclass(frozen=True)
class _Worker:
    device: Device
    cores: int

    def set_up(self) -> Hardware:
        limit_resources(min(self.cores, openmp_threads() or self.cores))
        return set_up_hardware(self.device)


def _describe_worker(worker: _Worker) -> tuple[str, Hardware]:
    return version("polyvote"), worker.set_up()


def _profile_on_worker(
    worker: _Worker, weights: bytes | None, settings: Settings, train_images: int
) -> Profile:
    with _scratch(weights) as (_, source):
        backbone = Backbone(settings.architecture, source)
        return profile_network(backbone, settings, worker.set_up(), train_images)


def _train_on_worker(
    worker: _Worker,
    weights: bytes | None,
    data: TrainingData,
    task: Task,
    parent_files: Files,
    reports: Any,
) -> tuple[Files, Files]:
    """Returns the network's own files, and those that its copies start from."""
    with _scratch(weights) as (checkpoints, source):
        _unpack(parent_files, checkpoints)
        spec = _with_weights(task.spec, source)
        trainer = Trainer(data, Backbones(), worker.set_up(), checkpoints)
        key, reported = trainer.key(spec), time.monotonic()
        reports.report.remote(key, None)

        def on_step(done: float) -> None:
            nonlocal reported
            if time.monotonic() - reported > _REPORT_EVERY_S:
                reported = time.monotonic()
                reports.report.remote(key, done)

        trainer.train(dataclasses.replace(task, spec=spec), on_step)
        for_copies = checkpoints.files_for_copies(key)
        left = {*parent_files, MAPS_FILE}
        new = (path for path in checkpoints.folder.iterdir() if path.name not in left)
        return _pack(path for path in new if path not in for_copies), _pack(for_copies)


@contextlib.contextmanager
def _scratch(weights: bytes | None) -> Iterator[tuple[Checkpoints, str]]:
    """An empty checkpoint folder, and the setting that names the starting weights here."""
    with tempfile.TemporaryDirectory(prefix="polyvote-") as folder:
        if weights:
            (path := Path(folder, "start.safetensors")).write_bytes(weights)
        yield Checkpoints(Path(folder, "work")), str(path) if weights else "none"


def _with_weights(spec: NetworkSpec, source: str) -> NetworkSpec:
    settings = spec.settings.model_copy(update={"weights": source})
    parent = spec.parent and _with_weights(spec.parent, source)
    return dataclasses.replace(spec, settings=settings, parent=parent)


def _pack(paths: Iterable[Path]) -> Files:
    return {path.name: path.read_bytes() for path in paths}


def _unpack(files: Files, checkpoints: Checkpoints) -> None:
    # A network's summary marks it as finished, so it comes last.
    for name in sorted(files, key=lambda name: name.endswith(".json")):
        checkpoints.write(name, files[name])
