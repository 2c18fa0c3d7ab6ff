"""The PyTorch engine and the GPU's way of training, on whichever device there is."""

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from polyvote.common.errors import LoadError
from polyvote.engines import ENGINES, Plan
from polyvote.engines.torch_backend.translating import translate
from polyvote.engines.validation import predict_members
from polyvote.exchange.conventions import Embedded
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.activations import ACTIVATIONS, replace_activations
from polyvote.training.data_loaders import DataLoader, DeviceDataLoader, training_loader
from polyvote.training.export import export_onnx
from polyvote.training.hardware import Hardware
from polyvote.training.loop import Duration, TrainStep, fit
from polyvote.training.networks import Backbone
from polyvote.training.recipes import Settings
from tests.support.models import LABELS, bundle_of, colour_model, spec_of
from tests.training.conftest import Branches

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
WAY = Preprocessing(height=32, width=32)
PIXELS = np.random.default_rng(0).integers(256, size=(9, 32, 32, 3), dtype=np.uint8)


class Images:
    targets = np.arange(len(PIXELS))

    def pixels(self, indices, epoch=0):
        return PIXELS[indices]


def exported(network, path):
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    export_onnx(network.eval(), Embedded(labels=LABELS, preprocessing=WAY), path)
    return path


def test_every_activation_is_translated(tmp_path):
    torch.manual_seed(0)
    network = Branches()
    for name in ACTIVATIONS:
        network.append(nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 2, 1)))
        replace_activations(network[-1], 32, pool=[name], seed=0, max_input=1)
    translated = translate(
        spec_of(exported(network, tmp_path / "m.onnx")), torch.device("cpu"), torch.float
    )
    images = 3 * torch.randn(2, 3, 32, 32)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        pairs = zip(translated(images)[0].split(2, 1), network(images).split(2, 1), strict=True)
    for name, (found, expected) in zip(ACTIVATIONS, pairs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0, err_msg=name)


@DEVICES
def test_the_compiled_engine_matches_float32(tmp_path, device):
    torch.manual_seed(0)
    plain = timm.create_model("resnet18", num_classes=3, channels=(8, 8, 16, 16))
    mixed = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(5400, 3))
    replace_activations(mixed, 32, pool=["melu4"], seed=0, max_input=1)
    paths = [exported(plain, tmp_path / "plain.onnx"), exported(mixed, tmp_path / "mixed.onnx")]
    bundle = bundle_of("both", paths, side=32)
    [plan] = ENGINES["torch", device].plans("fp32", cores=1, members=2)
    exact = predict_members(bundle, Plan.reference(cores=1, members=1), PIXELS)
    assert predict_members(bundle, plan, PIXELS) == pytest.approx(
        exact, abs=5e-3 if device == "cuda" else 1e-4
    )
    assert np.ptp(exact, axis=1).max(axis=1).min() > 1e-3  # each member tells the images apart


def test_an_operator_with_no_translation_is_refused_by_name(tmp_path):
    bundle = bundle_of("odd", [colour_model(tmp_path / "m.onnx", then=["Softsign"])])
    with pytest.raises(LoadError, match="no translation of Softsign"):
        predict_members(bundle, *ENGINES["torch", "cpu"].plans("fp32", cores=1, members=1), PIXELS)


@DEVICES
@pytest.mark.parametrize("augmentation", ["none", "app3", "app4"])
def test_images_kept_on_the_device_are_those_that_the_host_would_send(device, augmentation):
    settings, batches = Settings(size=32, augmentation=augmentation), [np.array([8, 0, 3])]
    on_device, streamed = (
        training_loader(Images(), settings, WAY, device, 0, n) for n in (1e9, 1e3)
    )
    assert (type(on_device), type(streamed)) == (DeviceDataLoader, DataLoader)
    batches.append(np.array([len(streamed) - 1, 1]))
    for found, wanted in zip(on_device.batches(batches), streamed.batches(batches), strict=True):
        torch.testing.assert_close(found, wanted)


@DEVICES
@pytest.mark.parametrize(
    ("augmentation", "flips", "ways"), [("turns", True, 8), ("flips", True, 4), ("turns", False, 1)]
)
def test_the_device_mirrors_in_the_same_ways_as_the_host(device, augmentation, flips, ways):
    settings = Settings(size=32, augmentation=augmentation, flips=flips)

    def seen(free_bytes):
        loader = training_loader(Images(), settings, WAY, device, 0, free_bytes)
        epochs = (next(loader.batches([np.array([4])], epoch))[0] for epoch in range(60))
        return {tuple(image[0, 0, 0, :8].argsort().tolist()) for image in epochs}

    assert seen(1e9) == seen(0)
    assert len(seen(1e9)) == ways


@DEVICES
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("optimiser", "learning_rate"), [("adam", 0.003), ("sgd", 0.05)])
def test_a_network_learns_in_half_precision(device, precision, optimiser, learning_rate):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 32), nn.Linear(32, len(PIXELS)))
    network.get_classifier = lambda: network[2]
    settings = Settings(optimiser=optimiser, learning_rate=learning_rate, head_rate_factor=1)
    train_step = TrainStep(network, settings, Hardware(device, precision))
    [batch] = DataLoader(Images(), WAY, device).batches([Images.targets])
    losses = [train_step(*batch, 0).item() for _ in range(12)]
    assert losses[-1] < losses[0] / 2


@DEVICES
@pytest.mark.parametrize(
    ("architecture", "precision", "stem", "next_layer"),
    [
        ("test_resnet", "bf16", ["conv1.0", "conv1.1", "conv1.2"], "conv1.3"),
        ("test_resnet", "fp16", ["conv1.0", "conv1.1", "conv1.2"], "conv1.3"),
        ("test_vit", "bf16", ["patch_embed.proj", "blocks.0.norm1"], "blocks.0.attn.qkv"),
        ("fg-unet", "bf16", ["down.0.0", "down.0.1"], "down.0.3"),
    ],
)
def test_the_stem_alone_stays_in_float32(device, architecture, precision, stem, next_layer):
    settings, types = Settings(size=16, batch_size=9), {name: [] for name in [*stem, next_layer]}
    network, _ = Backbone(architecture, "none").build(settings, classes=9, seed=0)
    for name, seen in types.items():
        network.get_submodule(name).register_forward_hook(
            lambda _, __, output, seen=seen: seen.append(output.dtype)
        )
    images = Images()
    images.pixels = lambda indices, epoch=0: PIXELS[indices, :16, :16]
    loader = DataLoader(images, WAY, device)
    fit(
        network,
        loader,
        loader,
        settings,
        Hardware(device, precision),
        Duration(2),
        0,
        lambda _: None,
    )
    half = torch.bfloat16 if precision == "bf16" else torch.float16
    assert [set(seen) for seen in types.values()] == [{torch.float32}] * len(stem) + [{half}]

    for _ in range(2):  # as the export runs it
        assert network.eval()(torch.zeros(2, 3, 16, 16, device=device)).dtype == torch.float32
    assert types[next_layer][-2:] == [torch.float32] * 2


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_no_activation_reads_a_value_back_from_a_device(name):
    network = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU())
    replace_activations(network, 8, pool=[name], seed=0)
    # These tensors claim to be on a GPU and have no values, so any attempt to read one fails.
    with FakeTensorMode(), torch.no_grad():
        layer, x = network[1], torch.empty(2, 6, 4, 4, device="cuda")
        own = {key: torch.empty(p.shape, device="cuda") for key, p in layer.named_parameters()}
        assert torch.func.functional_call(layer, own, x).shape == x.shape
