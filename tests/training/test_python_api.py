import inspect

import pytest

from polyvote.app.api.training import TrainResult, train
from polyvote.common.errors import InvalidInputError, TrainingError
from polyvote.registry import Registry

TINY = {"architecture": "test_resnet", "weights": "none", "size": 32, "batch_size": 8}
BRIEF = TINY | {"members": 1, "epochs": 3, "int8": False}


def test_python_trains_what_the_command_trains(cli, data, tmp_path, capsys):
    result = train(str(data), name="tints", **BRIEF, home=str(tmp_path / "other"))
    printed = capsys.readouterr()
    assert (printed.out, "Member m1 is trained" in printed.err) == ("", True)
    assert (result.name, result.version, result.live) == ("tints", 1, True)
    assert Registry(tmp_path / "other").names() == ["tints"]

    flags = "--members", 1, "--epochs", 3, "--no-int8", "--json"
    tiny = (f"--{name.replace('_', '-')}={value}" for name, value in TINY.items())
    command = cli("train", data, "--name", "tints", *tiny, *flags).json()
    assert command["version"] == 1
    assert command["members"][0]["sha256"] == result.manifest.members[0].sha256

    assert repr(result).startswith("tints@1 (live): 1 member, 3 classes\nThe check split: accuracy")
    marked = result.manifest.model_copy(update={"name": "<b>"})
    assert "<h3>&lt;b&gt;@1" in TrainResult(marked, live=False)._repr_html_()


def test_a_version_that_guesses_raises_and_is_not_live(misleading, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYVOTE_HOME", str(tmp_path / "chosen"))
    with pytest.raises(TrainingError, match="tints@1 is no better than guessing"):
        train(misleading, "tints", **BRIEF, promote=True)
    assert Registry(tmp_path / "chosen").describe("tints").aliases == {}


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"epoch": 3}, TypeError, "unexpected keyword argument 'epoch'"),
        ({"device": "gpu"}, InvalidInputError, "device: Input should be 'auto', 'cpu' or 'cuda'"),
        ({"time_limit": 0}, InvalidInputError, "time_limit must be at least 1"),
        ({"activations": "relu,nope"}, InvalidInputError, "there is no 'nope'"),
        ({"steps": [5, 0]}, InvalidInputError, "steps"),
        ({"intensity_range": (1, 2, 3)}, InvalidInputError, "intensity_range"),
    ],
)
def test_keywords_are_checked_as_flags_are(data, registry, options, error, complaint):
    with pytest.raises(error, match=complaint):
        train(data, "tints", **TINY, **options)
    assert registry.names() == []


def test_help_lists_every_flag_of_the_command_as_a_keyword(cli):
    lines = cli("train", "--help").out.splitlines()
    flags = {line.split()[0][2:].replace("-", "_") for line in lines if line.startswith("  --")}
    assert flags - {"json", "help"} == inspect.signature(train).parameters.keys() - {"data"}
