import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from polyvote.training import ridge_member

# A small real network from timm, from scratch, so that nothing is downloaded.
TINY = "--architecture", "test_resnet", "--weights", "none", "--size", 32, "--batch-size", 8
TINTS = {"10": (170, 60, 60), "2": (60, 170, 60), "é": (60, 60, 170)}


class Branches(torch.nn.ModuleList):
    """Joins networks' outputs along the channels, so that one export serves for them all."""

    def forward(self, x):
        return torch.cat([branch(x) for branch in self], dim=1)


def write_tinted(folder, per_class=20, seed=0):
    random = np.random.default_rng(seed)
    for label, tint in TINTS.items():
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = (tint + random.integers(-60, 60, (40, 48, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / label / f"{seed}-{number}.png")
    return folder


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Beside other tests, threads that wait for each other make tiny networks ten times as slow."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def data(tmp_path):
    return write_tinted(tmp_path / "data")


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


@pytest.fixture
def misleading(tmp_path):
    """What is learned from `train` is wrong for every image in `val`."""
    write_tinted(tmp_path / "misleading" / "train", per_class=16)
    val = write_tinted(tmp_path / "misleading" / "val", per_class=4, seed=1)
    for old, new in [("10", "spare"), ("2", "10"), ("é", "2"), ("spare", "é")]:
        (val / old).rename(val / new)
    return tmp_path / "misleading"


@pytest.fixture
def train(cli):
    def run(data, *flags, name="tints", members=1, epochs=3):
        counts = "--members", members, "--epochs", epochs
        return cli("train", data, "--name", name, *TINY, *counts, *flags, "--json")

    return run


@pytest.fixture
def mixed(cli, tmp_path, weights):
    """Trains `default` with tiny networks in place of its own."""
    (recipe := tmp_path / "tiny.toml").write_text(f"""
        extends = "default"
        size = 32
        mix = ["frozen", "tuned"]
        [kinds.frozen]
        architecture = "test_resnet"
        weights = '{weights("test_resnet")}'
        head = "ridge"
        frozen_stride = 32
        [kinds.tuned]
        architecture = "test_resnet"
        weights = '{weights("test_resnet")}'
        head = "ridge"
        epochs = 1
    """)

    def run(data, *flags, **options):
        return cli("train", data, "--name", "t", "--recipe", recipe, "--json", *flags, **options)

    return run


@pytest.fixture
def pooled(monkeypatch):
    """How many images have passed through a network for its head."""
    counted, run = [], ridge_member.FeaturePool._run
    monkeypatch.setattr(
        ridge_member.FeaturePool, "_run", lambda pool, x: counted.extend(x) or run(pool, x)
    )
    return counted
