"""Checks that an engine computes the right results.

The parity gate compares a plan with float32 on a version's held-out images. `diagnose` needs no
version: it runs a small model on each engine and device, to say which work and why others don't.
"""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from polyvote.common.arrays import Floats, Pixels, Probabilities, softmax
from polyvote.common.concurrency import CrashError, run_isolated
from polyvote.common.errors import DamagedFileError, EngineError, LoadError
from polyvote.common.files import hash_file
from polyvote.common.records import Record
from polyvote.engines import ENGINES, INT8, Plan, machine_key
from polyvote.engines.pool import MemberPool
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.gate import (
    COPIES,
    Parity,
    augmented,
    synthetic_probes,
)
from polyvote.models.manifest import Bundle, Manifest, Member
from polyvote.models.variants import Variant, load_check

_SPOT_CHECK_IMAGES = 8
_FLOAT32_PROBES = 16  # another engine in float32 is either right or plainly broken


class ParityGate:
    """Compares plans with the reference, whose probabilities are worked out once."""

    def __init__(
        self, bundle: Bundle, probes: Sequence[Pixels], reference: Plan, cache: Path | None
    ) -> None:
        self._bundle, self._cache = bundle, cache
        # Synthetic images serve only for float32, and for a precision that was asked for by name.
        self._probes = [*probes, *synthetic_probes(max(0, _FLOAT32_PROBES - len(probes)))]
        self._expected = functools.cache(
            lambda count: predict_members(bundle, reference, augmented(self._probes, count))
        )

    def check(self, plan: Plan) -> Parity:
        """How closely the plan matches float32. Raises `EngineError` if not closely enough."""
        if variant := self._bundle.variants.get(plan.precision):
            return self._check_variant(plan, variant)
        count = _FLOAT32_PROBES if plan.precision == "fp32" else COPIES * len(self._probes)
        return self._compare(plan, self._probes, self._expected(count))

    def _check_variant(self, plan: Plan, variant: Variant) -> Parity:
        """Integer kernels differ between processors, so each kind must pass the gate itself."""
        passed = variant.passed_on(machine_key()) and plan.engine == INT8.name
        if passed and not self._bundle.has_all_probes:
            if any(member.sha256 not in variant.files for member in self._bundle.manifest.members):
                # The builder may have taken the answers of these from the reference.
                self.check(plan.model_copy(update={"precision": "fp32"}))
            return variant.parity
        try:
            self._bundle.verify_variant(plan.precision)
        except DamagedFileError as error:
            raise LoadError(str(error)) from error
        images, expected = load_check(self._bundle.files[str(variant.probes)])
        if passed:
            # It passed with the builder's threads. A few images show a fault that others bring out.
            found = predict_members(self._bundle, plan, images[-_SPOT_CHECK_IMAGES:], self._cache)
            before = expected[:, : len(images)][:, -_SPOT_CHECK_IMAGES:]
            if measure_parity(self._bundle.manifest, before, found).passes:
                return variant.parity
        return self._compare(plan, list(images), expected)

    def _compare(self, plan: Plan, probes: Sequence[Pixels], expected: Probabilities) -> Parity:
        images = list(augmented(probes, expected.shape[1]))
        # Images repeat until they fill every batch size.
        sizes = ENGINES[plan.engine, plan.device].parity_batch_sizes
        rows = np.resize(np.arange(len(images)), max(len(images), sum(sizes)))
        found = predict_members(self._bundle, plan, (images[row] for row in rows), self._cache)
        return require_parity(self._bundle.manifest, expected[:, rows], found)


def measure_parity(manifest: Manifest, expected: Probabilities, found: Probabilities) -> Parity:
    """Of the version's calibrated predictions, given two sets of [members, images, classes]."""
    # In full: the least change can make adaptive mode run one member more, in any precision.
    before, after = (manifest.fuse(each, mode="full") for each in (expected, found))
    parity = Parity.between(before, after, (expected, found))
    if not (manifest.has_student and manifest.early_exit) or manifest.operating_point:
        return parity
    # A student has no say in full mode, so it is also judged on the images that it answers alone.
    if not (alone := manifest.early_exit_rule.stops(expected[0], voters=1)).any():
        return parity
    voted = [
        each[:, alone] * (np.arange(len(each)) == 0)[:, None, None] for each in (expected, found)
    ]
    before, after = (manifest.fuse(each, mode="adaptive") for each in voted)
    own = Parity.between(before, after, (expected, found))
    return max(parity, own, key=lambda each: each.share_of_limits)


def require_parity(manifest: Manifest, expected: Probabilities, found: Probabilities) -> Parity:
    if not (parity := measure_parity(manifest, expected, found)).passes:
        raise EngineError(str(parity))
    return parity


def predict_members(
    bundle: Bundle, plan: Plan, images: Iterable[Pixels], cache: Path | None = None
) -> Probabilities:
    """Every member's probabilities, of shape [members, images, classes]."""
    engine = ENGINES[plan.engine, plan.device]
    with contextlib.closing(MemberPool(bundle, plan, cache)) as pool:
        sizes = itertools.cycle(engine.parity_batch_sizes or [pool.batch_size])
        prepared = map(pool.prepare, images)
        batches = iter(lambda: list(itertools.islice(prepared, next(sizes))), [])
        return np.concatenate([pool.run(batch).probabilities for batch in batches], axis=1)


_SIDE, _CLASSES, _STEP = 16, 4, 1 / 16


class Finding(Record):
    engine: str
    device: str
    works: bool
    precisions: tuple[str, ...] = ()
    problem: str | None = None


def diagnose(device: str = "auto") -> list[Finding]:
    findings = []
    for name, engine_device in (key for key in ENGINES if device in ("auto", key[1])):
        if not ENGINES[name, engine_device].automatic:
            continue
        try:
            working = run_isolated(
                functools.partial(_try_engine, name, engine_device), timeout_s=120
            )
            findings.append(
                Finding(engine=name, device=engine_device, works=True, precisions=working)
            )
        except (EngineError, CrashError) as error:
            findings.append(
                Finding(engine=name, device=engine_device, works=False, problem=str(error))
            )
    return findings


def require_device(device: str) -> None:
    findings = diagnose(device)
    if not any(finding.works for finding in findings):
        problems = "; ".join(f"{finding.engine}: {finding.problem}" for finding in findings)
        raise EngineError(f"device {device} does not work here. {problems}")


def _try_engine(name: str, device: str) -> tuple[str, ...]:
    """The engine's precisions, once each has given the result that NumPy gives."""
    engine = ENGINES[name, device]
    precisions = engine.precisions()
    random = np.random.default_rng(0)
    # Whole steps, which every precision holds exactly.
    weights = random.integers(-16, 16, (_CLASSES, 3, 1, 1)).astype(np.float32) * _STEP
    pixels = random.integers(0, 32, (2, _SIDE, _SIDE, 3), np.uint8)
    preprocessing = Preprocessing(
        height=_SIDE, width=_SIDE, mean=(0, 0, 0), std=(1 / 255 / _STEP,) * 3
    )
    expected = (_STEP * pixels @ weights[..., 0, 0].T).clip(0).mean(axis=(1, 2))
    with tempfile.TemporaryDirectory() as folder:
        for precision in precisions:
            onnx.save(
                _small_model(weights, int8=precision == "int8"), path := Path(folder, "small")
            )
            digest, labels = hash_file(path), tuple(map(str, range(_CLASSES)))
            member = Member(name="small", sha256=digest, labels=labels, preprocessing=preprocessing)
            bundle = Bundle(Manifest.of("small", [member]), {digest: path})
            plan = engine.plans(precision, cores=1, members=1)[0]
            require_parity(
                bundle.manifest, softmax(expected)[None], predict_members(bundle, plan, pixels)
            )
    return precisions


def _small_model(weights: Floats, *, int8: bool) -> onnx.ModelProto:
    constants: dict[str, Any] = {"weights": weights}
    nodes = []
    if int8:
        constants = {
            "steps": (weights / _STEP).astype(np.int8),
            "step": np.float32(_STEP),
            "zero": np.uint8(0),
        }
        nodes = [
            helper.make_node("QuantizeLinear", ["image", "step", "zero"], ["levels"]),
            helper.make_node("DequantizeLinear", ["levels", "step", "zero"], ["rounded"]),
            helper.make_node("DequantizeLinear", ["steps", "step"], ["weights"]),
        ]
    nodes += [
        helper.make_node("Conv", ["rounded" if int8 else "image", "weights"], ["mixed"]),
        helper.make_node("Relu", ["mixed"], ["active"]),
        helper.make_node("GlobalAveragePool", ["active"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["logits"]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", 3, _SIDE, _SIDE])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["n", _CLASSES])
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "small", [image], [logits], tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
