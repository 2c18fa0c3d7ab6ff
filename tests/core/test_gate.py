"""Reduced precision, tried by rounding, since few processors have bf16."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from polyvote.common.errors import EngineError
from polyvote.common.options import EngineOptions
from polyvote.engines import ENGINES, Plan
from polyvote.engines.open_vino import OpenVinoCpu
from polyvote.engines.selection import benchmark_engines
from polyvote.engines.validation import measure_parity, predict_members
from polyvote.models.gate import choose_probes, save_probes, with_composites
from polyvote.models.graph import load_graph
from polyvote.models.manifest import Manifest
from tests.support.bf16 import RoundingOpenVino
from tests.support.models import BLUE, GREEN, MEAN, RED, bundle_of, member_of, residual_model


@pytest.fixture
def rounding(monkeypatch):
    monkeypatch.setitem(ENGINES, ("openvino", "cpu"), RoundingOpenVino())


def held_out(count, spread=60):
    random = np.random.default_rng(0)
    colours = MEAN * 255 + random.uniform(-spread, spread, (count, 1, 1, 3))
    return (colours + random.normal(0, 12, (count, 16, 16, 3))).clip(0, 255).astype(np.uint8)


def with_probes(folder, model, count, spread=60):
    save_probes(held_out(count, spread), folder / "probes")
    return dataclasses.replace(bundle_of("c", [model]), probes=folder / "probes")


@pytest.mark.usefixtures("rounding")
def test_auto_tries_bf16_only_with_enough_held_out_images(tmp_path):
    model, options = residual_model(tmp_path / "m.onnx"), EngineOptions(engine="openvino")
    few = benchmark_engines(with_probes(tmp_path, model, 49), options, cores=1)
    assert not [plan for plan in few.throughput if "bf16" in plan]
    assert "bf16 must be checked on 50 held-out images, and this version has 49" in few.reason
    enough = benchmark_engines(with_probes(tmp_path, model, 50), options, cores=1)
    assert [plan for plan in enough.throughput if "bf16" in plan]


@pytest.mark.usefixtures("rounding")
def test_bf16_serves_a_robust_member_and_not_one_that_rounding_upsets(tmp_path):
    options = EngineOptions(precision="bf16")
    robust = with_probes(tmp_path, residual_model(tmp_path / "a.onnx"), 60)
    assert "on 240 images" in benchmark_engines(robust, options, cores=1).reason
    without_probes = benchmark_engines(dataclasses.replace(robust, probes=None), options, cores=1)
    assert "only 0 of the originals are held-out images" in without_probes.reason
    touchy = with_probes(tmp_path, residual_model(tmp_path / "b.onnx", gain=3000), 60, spread=2)
    with pytest.raises(EngineError, match="rejected: on 240 images"):
        benchmark_engines(touchy, options, cores=1)


def test_the_stem_stays_in_float32(tmp_path, monkeypatch):
    """This stem adds a large offset and takes it away again, which bf16 cannot carry."""
    graph = load_graph(residual_model(tmp_path / "m.onnx"))
    offset, graph.nodes[0].input[0] = graph.add(np.float32([300])), "restored"
    graph.nodes[:0] = [
        helper.make_node("Add", ["image", offset], ["raised"]),
        helper.make_node("Sub", ["raised", offset], ["restored"]),
    ]
    onnx.save(graph.to_model(), path := tmp_path / "offset.onnx")
    assert [node.op_type for node in load_graph(path).stem()] == ["Add", "Sub", "Conv", "Relu"]
    bundle, images = bundle_of("c", [path]), held_out(20)
    exact = predict_members(bundle, Plan.reference(cores=1, members=1), images)
    [plan, _] = OpenVinoCpu().plans("bf16", cores=1, members=1)
    errors = []
    for everywhere in (False, True):
        monkeypatch.setitem(ENGINES, ("openvino", "cpu"), RoundingOpenVino(everywhere=everywhere))
        errors.append(abs(predict_members(bundle, plan, images) - exact).max())
    assert 0 < errors[0] < 0.005 < 0.05 < errors[1]


def test_an_int8_stem_ends_before_the_first_rounding(tmp_path):
    graph = load_graph(residual_model(tmp_path / "m.onnx"))
    step, graph.nodes[2].input[0] = graph.add(np.float32(0.1)), "rounded"
    graph.nodes[2:2] = [
        helper.make_node("QuantizeLinear", ["a", step], ["levels"]),
        helper.make_node("DequantizeLinear", ["levels", step], ["rounded"]),
    ]
    stem, rest = graph.split_at_stem()
    assert [node.op_type for node in stem.graph.node] == ["Conv", "Relu"]
    assert rest.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT


@pytest.mark.parametrize(
    ("before", "after", "count", "passes"),
    [
        (0.7, 0.749, 1, True),
        (0.7, 0.751, 1, False),  # one image is enough, whatever the mean
        (0.501, 0.499, 2, True),
        (0.501, 0.499, 3, False),  # close calls count
        (0.7, 0.706, 200, False),
        (0.7, np.nan, 1, False),
    ],
)
def test_the_limits(tmp_path, before, after, count, passes):
    manifest = Manifest.of("c", [member_of(residual_model(tmp_path / "m.onnx"), labels=("a", "b"))])
    expected, found = (np.tile([0.9, 0.1], (1, 200, 1)) for _ in range(2))
    expected[0, :count], found[0, :count] = (before, 1 - before), (after, 1 - after)
    assert measure_parity(manifest, expected, found).passes == passes


def test_probes_include_the_closest_calls():
    members = np.tile([0.99, 0.01], (2, 300, 1))
    members[:, 280:290] = 0.51, 0.49
    chosen = choose_probes(members)
    assert len(set(chosen)) == 100
    assert set(chosen) >= set(range(280, 290))


def test_composites_give_a_few_easy_images_their_close_calls(tmp_path):
    easy = np.tile(np.uint8([RED, GREEN, BLUE])[:, None, None], (7, 16, 16, 1))
    filled = with_composites(easy)
    assert (len(filled), len(with_composites(filled))) == (50, 50)
    assert np.array_equal(filled[:21], easy)
    bundle = bundle_of("one", [residual_model(tmp_path / "m.onnx")])
    [confidences] = predict_members(bundle, Plan.reference(cores=1, members=1), filled).max(axis=2)
    assert confidences[:21].min() > 0.8
    assert (confidences[21:] < 0.6).sum() >= 10
