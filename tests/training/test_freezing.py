import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import save_file

from polyvote.common.errors import TrainingError
from polyvote.common.records import Reference
from polyvote.training.networks import Backbone
from polyvote.training.networks.backbone import freeze
from polyvote.training.recipes import find_recipe
from tests.training.conftest import TINY


@pytest.fixture
def weights(tmp_path):
    def save(architecture):
        torch.manual_seed(0)
        path = tmp_path / f"{architecture}.safetensors"
        network = timm.create_model(architecture)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.reset_parameters()  # timm starts some at zero, which silences their layer
        save_file(network.state_dict(), path)
        return str(path)

    return save


def learning(network):
    """The stages and blocks with a parameter that is not frozen."""
    paths = (name.split(".") for name, p in network.named_parameters() if p.requires_grad)
    return {".".join(path[:2]) if path[0] == "blocks" else path[0] for path in paths}


def blocks(*ends):
    return {f"blocks.{number}" for number in range(*ends)}


@pytest.mark.parametrize(
    ("architecture", "stride", "left"),
    [
        ("resnet50", 8, {"layer3", "layer4", "fc"}),
        ("resnet50", 32, {"fc"}),
        ("resnet50", 64, {"fc"}),
        ("convnext_tiny", 32, {"head"}),
        ("vit_small_patch14_dinov2", 2, blocks(12) | {"norm", "head"}),
        ("vit_small_patch14_dinov2", 8, blocks(6, 12) | {"norm", "head"}),
        ("vit_tiny_patch16_224", 16, blocks(9, 12) | {"norm", "head"}),
        ("deit_tiny_distilled_patch16_224", 32, {"norm", "head", "head_dist"}),
    ],
)
def test_a_stride_freezes_the_stages_up_to_it(architecture, stride, left):
    with torch.device("meta"):
        network = timm.create_model(architecture, num_classes=3)
    assert freeze(network, stride)
    assert learning(network) == left


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"weights": "none"}, "no pretrained weights"),
        ({"activations": ["elu"]}, "new activations"),
        ({"frozen_stride": 1}, "no stage"),
    ],
)
def test_a_stride_that_was_asked_for_freezes_something_or_is_refused(weights, changes, reason):
    given = {"size": 32, "weights": weights("test_resnet"), "frozen_stride": 8} | changes
    recipe = find_recipe("default", **given)
    with pytest.raises(TrainingError, match=f"would freeze nothing.*{reason}"):
        Backbone("test_resnet", recipe.weights).build(recipe, classes=3, seed=0)


def test_the_default_recipe_trains_whole_what_it_cannot_freeze(train, data, weights):
    new_activations = "--weights", weights("test_resnet"), "--activations", "elu"
    for printed in (train(data), train(data, *new_activations)):
        assert "nothing frozen" in printed.err
        assert printed.json()["training"]["settings"]["frozen_stride"] == 0
        assert printed.json()["members"][0]["details"]["frozen_through"] is None


def test_frozen_layers_are_recorded_and_reach_every_copy_unchanged(train, data, registry, weights):
    flags = "--weights", weights("test_resnet"), "--perturbation", "pepb", "--copies", 1
    printed = train(data, *flags)
    assert "frozen through layer2." in printed.err
    assert printed.json()["training"]["settings"]["frozen_stride"] == 8
    bundle, kernels = registry.resolve(Reference("tints")).bundle, []
    for member in bundle.manifest.members:
        graph = onnx.load(bundle.files[member.sha256]).graph
        values = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        # The export folds batch normalisation in, which scales each kernel but keeps its shape.
        found = (values[node.input[1]] for node in graph.node if node.op_type == "Conv")
        kernels.append([each[0] / np.linalg.norm(each[0]) for each in found])
    same = [np.allclose(*pair, atol=1e-5) for pair in zip(*kernels, strict=True)]
    assert same == sorted(same, reverse=True)
    assert (same[0], same[-1]) == (True, False)


def test_copies_that_could_not_differ_are_refused_before_training(cli, data, weights):
    flags = "--architecture", "test_vit", "--weights", weights("test_vit"), "--perturbation", "pep"
    refused = cli("train", data, "--name", "x", *TINY, *flags, fails=True)
    assert "convolutions only" in refused.err
    assert "Training" not in refused.err
