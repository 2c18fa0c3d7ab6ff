"""Retrains a version by fitting new heads: the layers below stay, so cached features still hold."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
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
from polyvote.images.near_duplicates import HashIndex, thumbnail
from polyvote.models.manifest import Bundle, Member
from polyvote.models.provenance import Provenance, Used
from polyvote.training.assembly import assemble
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
        self._files = bundle.files
        self._record = manifest.training
        self.sizes = {member.preprocessing.height for member in manifest.members}
        self.reading = manifest.members[0].preprocessing.reading

        # Fine-tuned layers know their images for good. Heads are replaced, and forget theirs.
        used = Provenance.of(bundle)
        self._set_aside, self._learned = used.fitted, Used()
        if tuned := [member for member in manifest.members if not member.is_frozen]:
            if manifest.groups and not bundle.groups:
                raise TrainingError(
                    f"the private record of what {manifest.reference} learned is not on this "
                    f"machine, so held-out images cannot be kept apart; {_START_AFRESH}"
                )
            hashes = frozenset[str]().union(*map(self._learned_by, tuned))
            self._learned = replace(used.learned, hashes=hashes)

    def require_no_leak(self, data: TrainingData) -> None:
        """No figure may come to rest on images that the layers were fine-tuned on."""
        dataset, learned, set_aside = data.dataset, self._learned, self._set_aside
        looks = HashIndex(sorted(learned.looks))

        def look_alikes(index: int) -> set[int]:
            small = thumbnail(dataset.pixels([index])[0]) if learned.looks else None
            if small is None or not dataset.perceptual_hashes[index]:
                return set()
            return set(looks.matches(small).tolist())

        used = {index: dataset.used(np.array([index])) for index in data.held_out.tolist()}
        new = {index for index, own in used.items() if own.hashes.isdisjoint(set_aside.hashes)}
        # The heads learned these too, so being like them does no harm.
        harmless = set[int]().union(*map(look_alikes, used.keys() - new))
        for index, own in used.items():
            known = index in new and (own.hashes & learned.hashes or look_alikes(index) - harmless)
            if known or own.groups & (learned.groups - set_aside.groups):
                raise TrainingError(
                    f"{dataset.samples[index].path} would be held out, but the live version was "
                    f"fine-tuned on it, on a copy or on its group; {_START_AFRESH}"
                )
        # Copies of tiny or plain images cannot be recognised.
        if learned.hashes and new == used.keys():
            raise TrainingError(
                "none of the live version's held-out images is in this data set, so it may be a "
                f"copy of what that version was fine-tuned on; {_START_AFRESH}"
            )

    def assemble(
        self,
        voters: Mapping[str, TrainedNetwork],
        data: TrainingData,
        checkpoints: Checkpoints,
        seconds: float,
    ) -> Bundle:
        """With the old version's rule and mode, and its sensitivity if it was given one."""
        old = self.manifest
        wanted = old.operating_point.wanted if old.operating_point else None
        if wanted and wanted.label not in data.dataset.labels:
            raise TrainingError(
                f"{old.reference} has a sensitivity for {wanted.label!r}, which the data set "
                f"lacks; {_START_AFRESH}"
            )
        settings = self._record.settings | {"warm_start": old.reference}
        changes = {"settings": settings, "seconds": round(seconds, 1)}
        record = self._record.model_copy(update=changes | data.facts())
        return assemble(
            old.name,
            voters,
            old.fusion.rule,
            record,
            data,
            checkpoints,
            learned_before=self._learned,
            mode=old.mode,
            sensitivity=wanted,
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
        inputs = torch.from_numpy(member.preprocessing.normalise(pixels))
        features = torch.cat(body(inputs), dim=1)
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
