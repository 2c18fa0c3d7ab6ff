import json
import socket
import subprocess
import time
from pathlib import Path

import pytest
import safetensors.torch
import timm

from polyvote.common.records import Reference
from tests.support.server import POLYVOTE, wait_for
from tests.support.services import kill_family
from tests.training.conftest import TINY, write_tinted


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """As each node has. Threads that wait for each other slow tiny networks down."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def data(tmp_path):
    return write_tinted(tmp_path / "data")


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*POLYVOTE, *map(str, arguments), "--json"], **pipes)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert (process.returncode, out[:1]) == (0, "{"), out[:500] + err
    return json.loads(out), err


def test_a_run_that_is_stopped_on_ray_resumes_without_it(cluster, cli, data, home):
    train = (
        "train",
        data,
        "--name",
        "t",
        *TINY,
        "--time-limit",
        600,
        "--members",
        3,
        "--epochs",
        3,
        "--no-int8",
    )
    with start(*train, "--ray", cluster.address) as process:
        wait_for(lambda: list(home.glob("runs/*/*.json")), 120)
        process.kill()
    printed = cli(*train, "--json")
    assert "Resuming: m" in printed.err
    assert [member["name"] for member in printed.json()["members"]] == ["m1", "m2", "m3"]


def test_a_lost_machine_costs_no_member(cluster, data, registry, tmp_path):
    weights = tmp_path / "start.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), weights)
    flags = "--members", 2, "--epochs", 40, "--perturbation", "pepa", "--copies", 1, "--no-int8"
    command = "train", data, "--name", "t", *TINY, "--weights", weights, *flags
    doomed = cluster.nodes[1]
    wait_for(lambda: not cluster.processes("ray::train m"))  # of a command that was killed
    with start(*command, "--ray", cluster.address) as process:
        wait_for(lambda: cluster.processes("ray::train m", [doomed]), 120)
        wait_for(lambda: list(Path(doomed.cwd()).glob("polyvote-*/start.safetensors")), 120)
        time.sleep(1.5)  # it has told of its start by now, and is far from done
        kill_family(doomed)
        manifest, notes = finish(process)
    assert "lost its worker" in notes, notes
    parents = {member["name"]: member["details"].get("parent") for member in manifest["members"]}
    assert parents == {"m1": None, "m1-pepa1": "m1", "m2": None, "m2-pepa1": "m2"}
    assert manifest["metrics"]["check"]["accuracy"] == 1
    registry.resolve(Reference("t")).bundle.verify()


def test_a_local_cluster_whose_gpu_fails_gives_what_one_process_does(
    cli, data, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    flags = "--recipe", "pep", "--members", 1, "--copies", 2, "--epochs", 3, "--fold", 1
    compared, notes = finish(start("compare", data, *TINY, *flags, "--ray", "local"))
    assert "Using the CPU: PyTorch finds no working GPU" in notes
    [on_ray] = compared["results"]
    [here] = cli("compare", data, *TINY, *flags, "--home", tmp_path, "--json").json()["results"]
    assert on_ray["networks"] == here["networks"] == 2
    assert on_ray["rules"]["mean"]["accuracy"] == here["rules"]["mean"]["accuracy"]
    assert on_ray["rules"]["mean"]["euc"] == pytest.approx(here["rules"]["mean"]["euc"], abs=0.5)


@pytest.mark.parametrize("address", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "http://127.0.0.1:{}"])
def test_a_wrong_address_is_refused_at_once(cli, data, address):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.format(deaf.getsockname()[1])
        printed = cli("train", data, "--name", "t", *TINY, "--ray", address, fails=True)
    assert f"cannot reach a Ray cluster at {address}" in printed.err
