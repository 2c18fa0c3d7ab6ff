"""Layers that members have in common run once, and change no answer."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyvote import Ensemble
from polyvote.common.arrays import softmax
from polyvote.common.options import EngineOptions, PredictOptions
from polyvote.engines import ENGINES, Plan
from polyvote.engines.gpu.onnx_runtime import OnnxRuntimeGpu
from polyvote.engines.pool import MemberPool
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.engines.specs import model_specs
from polyvote.ensembling.early_exit import EarlyExit
from polyvote.inference.replies import Timing
from polyvote.models.gate import Parity, synthetic_probes
from polyvote.training.quantising import variant
from tests.support.bf16 import RoundingOpenVino
from tests.support.models import SIDE, bundle_of, colour_bundle, staged_model

IMAGES = synthetic_probes(20, SIDE)
REFERENCE = Plan.reference(cores=2, members=2)
# The first two have two stages in common, the third has one of those, and the last has none.
FAMILY = [(0, 0, 0), (0, 0, 1), (0, 1, 2), (1, 0, 0)]


def family(folder, seeds=FAMILY):
    return bundle_of(
        "family", [staged_model(folder / f"m{n}.onnx", s) for n, s in enumerate(seeds)]
    )


def whole(bundle):
    """What the files themselves answer."""
    members = bundle.manifest.members
    batch = {"image": members[0].preprocessing.normalise(IMAGES)}
    sessions = (onnxruntime.InferenceSession(bundle.files[m.sha256]) for m in members)
    return np.array([softmax(session.run(None, batch)[0]) for session in sessions])


def run(bundle, plan, mode="full", **options):
    with contextlib.closing(MemberPool(bundle, plan, **options)) as pool:
        return pool.run([pool.prepare(image) for image in IMAGES], mode)


def test_each_layer_is_loaded_once(tmp_path):
    specs = model_specs(family(tmp_path), "fp32")
    assert [spec.members for spec in specs if spec.writes] == [(0, 1, 2), (0, 1)]
    convolutions = [sum(n.op_type == "Conv" for n in spec.load().graph.node) for spec in specs]
    assert convolutions == [3, 2, 2, 2, 4, 7]


@settings(max_examples=15, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 3), min_size=2, max_size=4))
def test_whatever_members_share_they_answer_as_their_files_do(seeds):
    with tempfile.TemporaryDirectory() as folder:
        bundle = family(Path(folder), seeds)
        found = run(bundle, REFERENCE, features_of=0)
        assert found.probabilities == pytest.approx(whole(bundle), abs=1e-5)
        alone = run(family(Path(folder), seeds[:1]), REFERENCE, features_of=0)
    assert found.features == pytest.approx(alone.features, abs=1e-5)
    assert (found.shared_ms > 0) == (len({own[0] for own in seeds}) < len(seeds))


@pytest.mark.parametrize(
    ("name", "precision", "workers", "tolerance"),
    [
        ("onnxruntime", "fp32", 1, 1e-5),
        ("openvino", "fp32", 2, 1e-5),
        ("rounding", "bf16", 2, 0.02),
        ("bound", "fp32", 4, 1e-5),
        ("bound", "fp16", 2, 5e-3),
        ("torch", "fp32", 2, 1e-5),
        ("torch", "fp16", 2, 5e-3),
    ],
)
def test_every_engine_shares_in_both_modes(
    tmp_path, monkeypatch, name, precision, workers, tolerance
):
    monkeypatch.setattr("polyvote.engines.gpu.engine.BATCH_SIZES", (1, 8, 32))
    monkeypatch.setitem(ENGINES, ("bound", "cpu"), OnnxRuntimeGpu("cpu"))
    monkeypatch.setitem(ENGINES, ("rounding", "cpu"), RoundingOpenVino())
    if name == "torch":
        torch = pytest.importorskip("torch")
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it takes long
    bundle, rule = family(tmp_path), EarlyExit(order=(3, 2, 0, 1), leads=(0.3, 0.25, 0.15))
    manifest = bundle.manifest.model_copy(update={"early_exit": rule})
    plan = Plan(engine=name, device="cpu", precision=precision, workers=workers, threads=1)
    pool = MemberPool(dataclasses.replace(bundle, manifest=manifest), plan, tmp_path / "cache")
    with contextlib.closing(pool):
        prepared = [pool.prepare(image) for image in IMAGES]
        full, adaptive = pool.run(prepared), pool.run(prepared, "adaptive")
    assert full.shared_ms > 0
    assert full.probabilities == pytest.approx(whole(bundle), abs=tolerance)
    assert adaptive.probabilities == pytest.approx(rule.replay(full.probabilities), abs=tolerance)
    assert len(set(adaptive.probabilities.any(axis=2).sum(axis=0))) > 2, "they must stop unevenly"


def test_a_compiled_member_is_not_taken_for_the_same_one_cut_elsewhere(tmp_path):
    plan = REFERENCE.model_copy(update={"engine": "openvino"})
    for seeds in (FAMILY[:2], FAMILY[:3:2], FAMILY[:1], FAMILY[:2]):
        bundle = family(tmp_path, seeds)
        found = run(bundle, plan, cache=tmp_path / "cache").probabilities
        assert found == pytest.approx(whole(bundle), abs=1e-5)


def test_members_that_read_images_differently_or_do_little_share_nothing(tmp_path):
    bundle = family(tmp_path, FAMILY[:2])
    first, second = bundle.manifest.members
    darker = second.preprocessing.model_copy(update={"mean": (0.9, 0.9, 0.9)})
    members = first, second.model_copy(update={"preprocessing": darker})
    manifest = bundle.manifest.model_copy(update={"members": members})
    for each in (dataclasses.replace(bundle, manifest=manifest), colour_bundle(tmp_path)):
        assert [spec.reads for spec in model_specs(each, "fp32")] == [(), ()]


def test_the_timing_shows_the_shared_layers_apart(tmp_path):
    with Ensemble(family(tmp_path), REFERENCE_OPTIONS) as ensemble:
        list(ensemble.stream(IMAGES, PredictOptions(), timing := Timing()))
    assert list(timing.members) == ["m0", "m1", "m2", "m3"]
    assert timing.shared > 0


@pytest.mark.parametrize("aim", [1e9, 0], ids=["as first made", "tuned as far as it goes"])
def test_members_still_share_in_int8(tmp_path, monkeypatch, aim):
    monkeypatch.setattr(variant, "_AIM", aim)
    monkeypatch.setattr(Parity, "passes", True)
    bundle, images = family(tmp_path, FAMILY[:2]), synthetic_probes(100, SIDE)
    built, files = variant.build_int8(bundle, images[:50], images[50:], tmp_path, Mock(), np.inf)
    assert ("2 int8 whole" in built.method) == bool(aim)
    quantised = dataclasses.replace(bundle, files=files, variants={"int8": built})
    assert [spec.members for spec in model_specs(quantised, "int8")] == [(0, 1), (0,), (1,)]
    plan = REFERENCE.model_copy(update={"engine": "openvino", "precision": "int8"})
    shared = run(quantised, plan).probabilities
    monkeypatch.setattr("polyvote.models.sharing.MIN_WORK", np.inf)
    assert shared == pytest.approx(run(quantised, plan).probabilities, abs=2e-3)
    assert 1e-4 < abs(shared - whole(bundle)).max() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["onnxruntime", "torch"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gpu_shares_too(tmp_path, engine, precision):
    with Ensemble(bundle := family(tmp_path), EngineOptions("cuda", precision, engine)) as ensemble:
        found = run(bundle, ensemble.selection.plan)
    assert found.shared_ms > 0
    assert found.probabilities == pytest.approx(whole(bundle), abs=5e-3)
