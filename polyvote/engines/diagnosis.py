"""Runs a small model on each engine and device, to say which work and why the others don't."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from polyvote.arrays import softmax
from polyvote.engines import ENGINES, Plan, Slot
from polyvote.engines.trial import check_parity
from polyvote.errors import EngineError
from polyvote.isolation import CrashError, run_isolated
from polyvote.record import Record

_SIDE, _CLASSES = 16, 4


class Finding(Record):
    engine: str
    device: str
    works: bool
    precisions: tuple[str, ...] = ()
    problem: str | None = None


def diagnose(device: str = "auto") -> list[Finding]:
    findings = []
    for name, place in (key for key in ENGINES if device in ("auto", key[1])):
        try:
            working = run_isolated(functools.partial(_try_engine, name, place), timeout_s=120)
            findings.append(Finding(engine=name, device=place, works=True, precisions=working))
        except (EngineError, CrashError) as error:
            findings.append(Finding(engine=name, device=place, works=False, problem=str(error)))
    return findings


def require_device(device: str) -> None:
    findings = diagnose(device)
    if not any(finding.works for finding in findings):
        problems = "; ".join(f"{finding.engine}: {finding.problem}" for finding in findings)
        raise EngineError(f"device {device} does not work here. {problems}")


def _try_engine(name: str, device: str) -> tuple[str, ...]:
    """The engine's precisions, once each has given the answer that NumPy gives."""
    engine = ENGINES[name, device]
    precisions = engine.precisions()
    random = np.random.default_rng(0)
    weights = random.normal(size=(_CLASSES, 3, 1, 1)).astype(np.float32)
    batch = random.normal(size=(2, 3, _SIDE, _SIDE)).astype(np.float32)
    expected = np.einsum("nchw,kc->nkhw", batch, weights[..., 0, 0]).clip(0).mean(axis=(2, 3))
    with tempfile.TemporaryDirectory() as folder:
        slot = Slot(Path(folder, "small.onnx"), _SIDE, _SIDE, max_images=len(batch), streams=1)
        onnx.save(_small_model(numpy_helper.from_array(weights, "weights")), slot.path)
        for precision in precisions:
            plan = Plan.side_by_side(name, device, precision, cores=1, members=1)
            found = engine.load(slot, plan)(batch)
            check_parity(softmax(expected)[None], softmax(found)[None])
    return precisions


def _small_model(weights: onnx.TensorProto) -> onnx.ModelProto:
    nodes = [
        helper.make_node("Conv", ["image", weights.name], ["mixed"]),
        helper.make_node("Relu", ["mixed"], ["active"]),
        helper.make_node("GlobalAveragePool", ["active"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["logits"]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", 3, _SIDE, _SIDE])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["n", _CLASSES])
    graph = helper.make_graph(nodes, "small", [image], [logits], [weights])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
