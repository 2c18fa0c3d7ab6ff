"""Retrains a version by fitting new heads: the layers below stay, so cached features still hold."""

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from polyvote.common.arrays import softmax
from polyvote.common.errors import TrainingError
from polyvote.common.files import atomic_write, hash_file
from polyvote.engines.onnx_runtime import open_session
from polyvote.exchange.conventions import METADATA_KEY, Embedded
from polyvote.models.manifest import Bundle, Member, TrainingRecord
from polyvote.models.provenance import Provenance
from polyvote.training.checkpoints import Checkpoints, TrainedNetwork, TrainingSummary
from polyvote.training.datasets.training_data import TrainingData
from polyvote.training.export import check_export
from polyvote.training.hardware import Hardware
from polyvote.training.networks.pooling import STAGE_STRIDES
from polyvote.training.recipes import NetworkSpec, Settings
from polyvote.training.ridge_head import RidgeHead
from polyvote.training.ridge_member import FeaturePool, feature_cache, fit_ridge_member
from polyvote.training.trainer import record_learning, trained_network

_START_AFRESH = "train without --warm-start"


class WarmStart:
    def __init__(self, bundle: Bundle) -> None:
        """Refuses a version that does not say how it was trained."""
        self.manifest = manifest = bundle.manifest.without_student()
        if not manifest.training or manifest.unrecorded_members or manifest.members[0].is_student:
            raise TrainingError(f"{manifest.reference} was not made by `train`; {_START_AFRESH}")
        bundle.verify()
        self._files, self._record, self.provenance = (
            bundle.files,
            manifest.training,
            Provenance.of(bundle),
        )
        self.sizes = {member.preprocessing.height for member in manifest.members}
        self.reading = manifest.members[0].preprocessing.reading
        self.is_fine_tuned = not all(member.is_frozen for member in manifest.members)

    def require_no_leak(self, data: TrainingData) -> None:
        """Fine-tuned layers know their images for good, so no figure may come to rest on those."""
        learned, set_aside = self.provenance.learned, self.provenance.fitted
        hashes, groups = learned.hashes - set_aside.hashes, learned.groups - set_aside.groups
        dataset = data.dataset
        for index in data.held_out if self.is_fine_tuned else ():
            used = dataset.used(np.array([index]))
            if (
                used.hashes & hashes and not used.hashes & set_aside.hashes
            ) or used.groups & groups:
                raise TrainingError(
                    f"{dataset.samples[index].path} would be held out, but the live version was "
                    f"fine-tuned on it or on its group; {_START_AFRESH}"
                )

    def refit(
        self,
        member: Member,
        data: TrainingData,
        checkpoints: Checkpoints,
        home: Path,
        on_step: Callable[[float], None],
    ) -> TrainedNetwork:
        """The member with a new head. Its file is `checkpoints.model_path` of its name."""
        started, details = time.monotonic(), dict(member.details or {})
        body = _Body(self._files[member.sha256], member.name)
        # The first warm start names the layers, if their training did not.
        name = str(details.setdefault("features", member.sha256))
        pool = FeaturePool(body, Hardware("cpu", "fp32"), feature_cache(home), name)
        fitted = fit_ridge_member(
            self._spec(member),
            pool,
            data,
            member.preprocessing,
            math.inf,
            checkpoints.folder,
            on_step,
        )
        about = Embedded(labels=data.dataset.labels, preprocessing=member.preprocessing)
        pixels = data.images(member.preprocessing.height, data.parity_images).pixels(
            np.arange(len(data.parity_images))
        )
        features = torch.cat(
            pool.extract(torch.from_numpy(member.preprocessing.normalise(pixels))), dim=1
        )
        body.save(fitted.head, about, path := checkpoints.model_path(member.name))

        details |= {"views": fitted.views, "penalty": fitted.head.penalty}
        earlier = frozenset() if member.is_frozen else self._learned_by(member)
        lists = record_learning(data, checkpoints, about, fitted.learned, fitted.answers, earlier)
        changes = {"sha256": hash_file(path), "labels": about.labels, "details": details}
        member = member.model_copy(update=changes | lists)
        logits = features @ fitted.head.weights.T + fitted.head.bias
        check_export(member, path, data.parity_files, softmax(logits.numpy()))
        summary = TrainingSummary(
            seconds=time.monotonic() - started,
            loop_seconds=pool.seconds,
            details=details,
            member=member,
            loop_images=pool.images,
            timed=False,
            fallback=None,
        )
        return trained_network(
            summary, data, fitted.answers, fitted.strict_answers, fitted.detector
        )

    def record(self, data: TrainingData, seconds: float) -> TrainingRecord:
        settings = self._record.settings | {"warm_start": self.manifest.reference}
        changes = {"settings": settings, "seconds": round(seconds, 1)}
        return self._record.model_copy(update=changes | data.facts())

    def _learned_by(self, member: Member) -> frozenset[str]:
        return frozenset(self._files[str(member.learned_from)].read_text().split())

    def _spec(self, member: Member) -> NetworkSpec:
        details: dict[str, Any] = member.details or {}
        settings = Settings(
            size=member.preprocessing.height,
            head="ridge",
            frozen_stride=STAGE_STRIDES[-1] * member.is_frozen,
            views=max(1, details.get("views", 1)),
            augmentation=self._record.settings.get("augmentation", "none"),
            flips=self._record.settings.get("flips", True),
        )
        return NetworkSpec(member.name, settings, member.seed or 0)


class _Body:
    """A stored member up to its last layer. Calling it gives the parts that this layer reads."""

    def __init__(self, path: Path, name: str) -> None:
        self._model = onnx.load(path, "protobuf")
        graph = self._model.graph
        writers = {output: node for node in graph.node for output in node.output}
        self._head = writers[graph.output[0].name]
        if self._head.op_type != "Gemm":
            raise TrainingError(f"member {name} does not end in a linear layer; {_START_AFRESH}")
        joined = writers[self._head.input[0]]
        self._parts = list(joined.input if joined.op_type == "Concat" else self._head.input[:1])

    def __call__(self, images: Tensor) -> list[Tensor]:
        inputs = {self._model.graph.input[0].name: images.contiguous().numpy()}
        return list(map(torch.from_numpy, self._session.run(self._parts, inputs)))

    @functools.cached_property
    def _session(self) -> Any:
        # Protobuf merges messages that are written one after the other, which saves a large copy.
        outputs = onnx.ModelProto(
            graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=part) for part in self._parts])
        )
        content = self._model.SerializeToString() + outputs.SerializeToString()
        return open_session(content, ["CPUExecutionProvider"], torch.get_num_threads())

    def save(self, head: RidgeHead, about: Embedded, path: Path) -> None:
        """Write the member with this head. The body cannot be used afterwards."""
        vars(self).pop("_session", None)
        graph, (features, *old) = self._model.graph, self._head.input
        for tensor in [each for each in graph.initializer if each.name in old]:
            graph.initializer.remove(tensor)
        new = {"head.weight": head.weights, "head.bias": head.bias}
        graph.initializer.extend(numpy_helper.from_array(x.numpy(), n) for n, x in new.items())
        self._head.CopyFrom(
            helper.make_node("Gemm", [features, *new], list(self._head.output), transB=1)
        )
        graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(about.labels)
        helper.set_model_props(self._model, {METADATA_KEY: about.model_dump_json()})
        with atomic_write(path) as file:
            file.write(self._model.SerializeToString())
