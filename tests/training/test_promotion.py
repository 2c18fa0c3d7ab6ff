import pytest

from polyvote.training import pipeline
from tests.training.conftest import TINY, write_tinted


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


def test_a_version_that_beats_guessing_does_not_replace_a_clearly_better_one(
    cli, train, registry, tmp_path
):
    data = tmp_path / "split"
    write_tinted(data / "train", 16)
    val = write_tinted(data / "val", 48, seed=1)
    train(data, "--no-int8")
    # So that the next version gets only two thirds of them right.
    for old, new in [("10", "2"), ("2", "é"), ("é", "10")]:
        for path in sorted(val.glob(f"{old}/1-*"))[:16]:
            path.rename(val / new / f"moved-{path.name}")
    command = "train", data, "--name", "tints", *TINY, "--members", 1, "--epochs", 3, "--promote"
    assert "tints@2 is registered, but it is clearly worse" in cli(*command, fails=True).err
    assert registry.describe("tints").aliases == {"live": 1}
