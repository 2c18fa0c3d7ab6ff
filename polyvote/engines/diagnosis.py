"""Runs a small model on each engine and device, to say which work and why the others don't."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from polyvote.common.arrays import Floats, softmax
from polyvote.common.concurrency import CrashError, run_isolated
from polyvote.common.errors import EngineError
from polyvote.common.files import hash_file
from polyvote.common.records import Record
from polyvote.engines import ENGINES
from polyvote.engines.trial import answers, require_parity
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.manifest import Bundle, Manifest, Member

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
            require_parity(bundle.manifest, softmax(expected)[None], answers(bundle, plan, pixels))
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
