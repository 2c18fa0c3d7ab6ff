import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from polyvote.evaluation.pruning import members_to_keep, rank_sizes
from polyvote.models.fitting import LabelledOutputs
from polyvote.models.graph import Graph
from polyvote.training.activations import ACTIVATIONS, replace_activations
from polyvote.training.export import to_onnx
from polyvote.training.quantising.activations import find_activations, simplify_activation
from polyvote.training.quantising.equalisation import equalise
from polyvote.training.quantising.qdq import candidates, observe, quantise
from polyvote.training.quantising.variant import METHODS
from tests.support.models import SIDE, residual_model
from tests.training.conftest import Branches, write_tinted

INPUTS = np.random.default_rng(0).normal(size=(16, 3, SIDE, SIDE)).astype(np.float32)


def run(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"image": INPUTS})[0]


@pytest.mark.parametrize("seed", range(3))
def test_equalising_keeps_the_network_and_evens_out_its_channels(tmp_path, seed):
    graph = Graph(model := onnx.load(residual_model(tmp_path / "m.onnx", seed)))
    exact, watched = run(model), [node.input[0] for node in candidates(graph)]
    before = observe(graph, watched, INPUTS)
    equalise(graph, stats := dict(before))
    assert run(graph.to_model()) == pytest.approx(exact, abs=1e-5)
    for name, after in observe(graph, watched, INPUTS).items():
        assert stats[name].high == pytest.approx(after.high, abs=1e-5)
    assert np.median(stats["b"].high) > 1.3 * np.median(before["b"].high)
    for method in METHODS:
        onnx.checker.check_model(rounded := quantise(graph, stats, method))
        assert 0 < abs(run(rounded) - exact).max() < 0.01


@pytest.mark.parametrize("max_input", [1, 255])
def test_an_activation_is_simplified_only_where_nothing_changes(max_input):
    torch.manual_seed(0)
    network = Branches()
    for name in ACTIVATIONS:
        network.append(nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 2, 1)))
        replace_activations(network[-1], SIDE, pool=[name], seed=0, max_input=max_input)
        for parameter in network[-1][1].parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    graph = Graph(model := to_onnx(network, torch.from_numpy(INPUTS)))
    exact, found = run(model), find_activations(graph)
    stats = observe(graph, [activation.source for activation in found], INPUTS)
    for activation in found:
        simplify_activation(graph, activation, stats[activation.source])
    np.testing.assert_allclose(run(graph.to_model()), exact, atol=0.01, rtol=0)
    for name, end in zip(ACTIVATIONS, graph.nodes[-1].input, strict=True):
        if max_input == 255 and name in ("melu8", "symmetric_galu", "splash"):
            graph.outputs = [end]
            steps = [node.op_type for node in graph.needed(graph.nodes)]
            assert steps == ["Conv", "PRelu", "Mul", "Add", "Conv"]


def test_convolutions_that_read_one_tensor_are_quantised_together(tmp_path):
    """OpenVINO gives wrong answers where only one of them is."""
    graph = Graph(onnx.load(residual_model(tmp_path / "m.onnx")))
    graph.nodes[5].input[1] = "projected"  # the shortcut, as in a ResNet's first block
    graph.nodes.insert(5, onnx.helper.make_node("Conv", ["a", "last"], ["projected"]))
    stats = observe(graph, [node.input[0] for node in candidates(graph)], INPUTS)
    nodes = quantise(graph, stats, METHODS[-1]).graph.node
    assert [node.input[0] for node in nodes if node.op_type == "QuantizeLinear"] == ["b", "c"]


def test_a_budget_passes_over_a_good_member_that_is_too_slow():
    beliefs = np.array([0.9, 0.8, 0.7])[:, None]
    answered = LabelledOutputs(np.stack([beliefs, 1 - beliefs], axis=2), np.zeros(1, int))
    sizes = rank_sizes("abc", [10, 3, 3], answered, answered, budget_ms=7)
    assert members_to_keep(sizes, most=3, budget_ms=7) == {"b", "c"}


def test_train_ends_by_putting_int8_to_the_gate(cli, train, tmp_path):
    data = tmp_path / "split"
    write_tinted(data / "train", 20)
    write_tinted(data / "val", 36, seed=1)
    train(data, "--activations", "all", epochs=3)
    shown = cli("ensembles", "show", "tints", "--json").json()
    variant = shown["variants"]["int8"]
    assert (len(variant["files"]), variant["parity"]["images"]) == (1, 4 * 54)
    assert 0 < variant["parity"]["worst_change"] <= 0.05
    assert shown["early_exit"]["confirmation"]["images"] == 54
