import os
import subprocess
import sys

import pytest
import torch

from polyvote.common.machine import usable_cores
from polyvote.training import trainer
from tests.training.conftest import TINY

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
_NOTE_SETTING_AS_TORCH_LOADS = """
import os, sys

def note(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
        os._exit(0)

sys.addaudithook(note)
"""


@pytest.mark.parametrize(
    ("module", "own", "spins"),
    [
        ("polyvote.app.cli, torch", {}, "10000"),
        ("polyvote.training.hardware", {}, "10000"),
        ("polyvote.training.scheduling.ray_executor", {}, "10000"),
        ("polyvote.training.hardware", {"GOMP_SPINCOUNT": "5"}, "5"),
        ("polyvote.training.hardware", {"OMP_WAIT_POLICY": "ACTIVE"}, "None"),
    ],
)
def test_spinning_is_limited_before_torch_loads_unless_the_user_has_chosen(module, own, spins):
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", f"{_NOTE_SETTING_AS_TORCH_LOADS}import {module}"]
    assert subprocess.check_output(command, env=plain | own, text=True).strip() == spins


@pytest.mark.parametrize(
    ("command", "variable", "wanted"),
    [
        (["train", "--name", "t"], "1", 1),
        (["train", "--name", "t", "--cores", 2], "1", 2),
        (["compare", "--recipe", "re", "--fold", 1, "--cores", 1], "2", 1),
    ],
)
def test_training_keeps_to_the_cores_given(cli, data, monkeypatch, command, variable, wanted):
    def fit(*arguments):
        raise OSError(f"{torch.get_num_threads()} threads")

    before = usable_cores()
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(trainer, "fit", fit)
    stopped = cli(*command, data, *TINY, "--members", 1, "--epochs", 1, fails=True)
    assert f"{min(wanted, before)} threads" in stopped.err
    assert usable_cores() == before


@without_gpu
@pytest.mark.skipif(not torch.version.cuda, reason="this build of PyTorch cannot try a GPU")
def test_a_gpu_that_runs_no_kernel_is_not_trusted(cli, train, data, monkeypatch):
    answers = iter([True])  # to Polyvote's question; PyTorch's own later ones get the truth
    monkeypatch.setattr(torch.cuda, "is_available", lambda: next(answers, False))
    printed = train(data)
    assert f"Using the CPU: PyTorch {torch.__version__} cannot run on this GPU" in printed.err
    assert printed.json()["training"]["device"] == "cpu"

    answers = iter([True])
    refused = cli("train", data, "--name", "t", *TINY, "--device", "cuda", fails=True)
    assert "cannot run on this GPU" in refused.err
