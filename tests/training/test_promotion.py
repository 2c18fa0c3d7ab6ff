import pytest

from polyvote.training import pipeline
from tests.training.conftest import TINY


def int8_raises(monkeypatch, error):
    def attach_int8(*arguments):
        raise error

    monkeypatch.setattr(pipeline, "attach_int8", attach_int8)


def test_a_version_that_guesses_never_goes_live_by_itself(
    cli, train, data, misleading, registry, monkeypatch
):
    guess = "train", misleading, "--name", "tints", *TINY, "--members", 1, "--epochs", 3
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
