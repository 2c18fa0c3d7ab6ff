import numpy as np
import pytest
from PIL import Image

from tests.training.conftest import TINTS, TINY
from training import pipeline


@pytest.fixture
def noise(tmp_path):
    """Labels that have nothing to do with the images."""
    random = np.random.default_rng(0)
    for label in TINTS:
        (folder := tmp_path / "noise" / label).mkdir(parents=True)
        for number in range(20):
            pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "noise"


def int8_raises(monkeypatch, error):
    def attach_int8(*arguments):
        raise error

    monkeypatch.setattr(pipeline, "attach_int8", attach_int8)


def test_a_version_that_guesses_never_goes_live_by_itself(
    cli, train, data, noise, registry, monkeypatch
):
    guess = "train", noise, "--name", "tints", *TINY, "--members", 1, "--epochs", 1
    with monkeypatch.context() as patch:
        int8_raises(patch, AssertionError("no time is to be spent on int8"))
        failed = cli(*guess, fails=True)
    assert "tints@1 is no better than guessing" in failed.err
    assert "polyvote ensembles promote tints@1" in failed.err
    assert registry.describe("tints").aliases == {}

    assert train(data).json()["live"]
    assert not cli(*guess, "--promote", "--json", fails=True).json()["live"]
    assert registry.describe("tints").aliases == {"live": 2}
    cli("ensembles", "promote", "tints@3")
    assert registry.describe("tints").aliases == {"live": 3}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError("the disk is full")])
def test_a_run_that_ends_during_int8_promotes_nothing(
    cli, train, data, registry, monkeypatch, error
):
    command = "train", data, "--name", "tints", *TINY, "--members", 1, "--epochs", 3, "--promote"
    with monkeypatch.context() as patch:
        int8_raises(patch, error)
        assert "It is live, as the first" in cli(*command, fails=True).err
        stopped = cli(*command, fails=True)
    assert "tints@2 is registered" in stopped.err
    assert "polyvote ensembles promote tints@2" in stopped.err
    assert registry.describe("tints").aliases == {"live": 1}
    assert train(data, "--promote").json()["live"]
