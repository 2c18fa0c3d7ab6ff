import onnx
import pytest
import timm
import torch

from polyvote.common.errors import TrainingError
from polyvote.common.records import Reference
from polyvote.training.networks import Backbone
from polyvote.training.networks.freezing import freeze
from polyvote.training.recipes import find_recipe
from tests.training.conftest import TINY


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


def test_frozen_layers_are_recorded_and_are_the_same_in_every_member(
    train, data, registry, weights
):
    flags = "--weights", weights("test_resnet"), "--perturbation", "pepb", "--copies", 1
    printed = train(data, *flags, members=2, epochs=2)
    assert "frozen through layer2." in printed.err
    assert printed.json()["training"]["settings"]["frozen_stride"] == 8
    bundle, layers = registry.resolve(Reference("tints")).bundle, []
    for member in bundle.manifest.members:
        graph = onnx.load(bundle.files[member.sha256]).graph
        values = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        # The export folds batch normalisation into each kernel and its bias.
        convolutions = (node.input[1:] for node in graph.node if node.op_type == "Conv")
        layers.append([b"".join(values[name].tobytes() for name in own) for own in convolutions])
    distinct = [len(set(layer)) for layer in zip(*layers, strict=True)]
    assert distinct == sorted(distinct)
    assert set(distinct) == {1, 4}


def test_copies_that_could_not_differ_are_refused_before_training(cli, data, weights):
    flags = "--architecture", "test_vit", "--weights", weights("test_vit"), "--perturbation", "pep"
    refused = cli("train", data, "--name", "x", *TINY, *flags, fails=True)
    assert "convolutions only" in refused.err
    assert "Training" not in refused.err
