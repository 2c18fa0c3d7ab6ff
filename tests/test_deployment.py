"""What can be known about the wheel, the image and the compose files without a Docker engine."""

import dataclasses
import http.server
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from polyvote.app.settings import Home, Limits, Monitoring, ServerSettings
from polyvote.common.options import EngineOptions

ROOT = Path(__file__).parent.parent
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = "app", "registry", "training"
RESET = object()


class ComposeLoader(yaml.SafeLoader):
    pass


ComposeLoader.add_constructor("!reset", lambda loader, node: RESET)
GPU, CPU = (
    yaml.load((ROOT / name).read_text(), ComposeLoader)["services"]
    for name in ("docker-compose.yml", "docker-compose.cpu.yml")
)
SERVER, TRAIN = GPU["server"], GPU["train"]


def instructions(target):
    """A stage's instructions, after those of the stages that it is built on."""
    stage = re.search(rf"^FROM (\S+) AS {target}\n(.*?)(?=^FROM |\Z)", DOCKERFILE, re.M | re.S)
    assert stage, f"there is no stage {target}"
    parent, body = stage.groups()
    return ("" if ":" in parent else instructions(parent)) + body


@pytest.fixture(scope="module", params=["links", "no links"])
def unpacked_wheel(request, tmp_path_factory):
    """Built from only what .dockerignore lets through, as it is in the image."""
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    source.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, source / name)
    for name in FOLDERS if request.param == "no links" else ():
        (source / "polyvote" / name).unlink()
        (source / "polyvote" / name).write_text(f"../{name}")  # as git checks one out on Windows
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=source, check=True, timeout=300)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_installs_one_name_with_every_file(unpacked_wheel):
    def files(package):
        walked = os.walk(package, followlinks=True)
        found = (Path(folder, name) for folder, _, names in walked for name in names)
        return {path.relative_to(package) for path in found if path.suffix != ".pyc"}

    assert [p.name for p in unpacked_wheel.iterdir() if p.suffix != ".dist-info"] == ["polyvote"]
    assert Path("registry/migrations/env.py") in files(unpacked_wheel / "polyvote")
    assert files(unpacked_wheel / "polyvote") == files(ROOT / "polyvote")


def test_the_wheel_works_beside_a_users_own_app(unpacked_wheel, tmp_path):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(unpacked_wheel)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    for name in FOLDERS:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ours')")
    found = run("-c", "import polyvote.app; print(polyvote.app.__file__)")
    assert found == str(unpacked_wheel / "polyvote" / "app" / "__init__.py")
    assert json.loads(run("-m", "polyvote", "ensembles", "list", "--json")) == {"ensembles": []}


def test_a_checkouts_install_has_one_name_too():
    script = f"import importlib.util as u; print([n for n in {FOLDERS} if u.find_spec(n)])"
    assert subprocess.check_output([sys.executable, "-I", "-c", script]).strip() == b"[]"


def test_the_version_is_the_newest_in_the_changelog(cli):
    newest = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert cli("--version").out == f"polyvote {newest}\n"


@pytest.mark.parametrize("extra", ["cpu", "gpu", "train", "ray", "postgres", "s3"])
def test_the_image_installs_pinned_versions_of_what_the_project_declares(extra, tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    script = re.search(r"<<'PYTHON'\n(.*?)^PYTHON$", DOCKERFILE, re.M | re.S)[1]
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    listed = (tmp_path / f"{extra}.txt").read_text().splitlines()
    project = PYPROJECT["project"]
    assert listed == project["dependencies"] + project["optional-dependencies"][extra]

    pins = re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)
    pinned = {canonicalize_name(name): version for name, version in pins}
    for requirement in map(Requirement, listed):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["server", "train"])
def test_each_service_runs_its_own_extras_and_not_as_root(device, name):
    service = {"cpu": CPU, "gpu": GPU}[device][name]
    target = service["build"]["target"]
    built = instructions(target)
    extras = re.findall(r"^RUN .*install-extras (.+)", built, re.M)[-1].split()
    extras += re.search(r"^pip install \$\(printf .*' (.+) \"\$@\"\)$", built, re.M)[1].split()
    assert set(extras) == {device, "postgres", "s3"} | ({"train"} & {name})
    assert re.findall(r"^USER (.+)", built, re.M)[-1] == "1000:1000"
    assert service["image"] == f"polyvote:{target}"


def test_ports_are_published_only_on_loopback():
    for service in (SERVER, GPU["postgres"], GPU["s3"]):
        assert [port.split(":")[0] for port in service["ports"]] == ["127.0.0.1"]
    for service in (TRAIN, *CPU.values()):
        assert "ports" not in service
    for service in (*GPU.values(), *CPU.values()):
        assert not {"network_mode", "privileged", "user"} & service.keys()


def test_the_gpu_is_required_unless_the_override_removes_it():
    assert SERVER["command"] == ["serve", "--device", "cuda"]
    assert CPU["server"]["command"] == ["serve", "--device", "cpu"]
    for name in ("server", "train"):
        (device,) = GPU[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device["capabilities"] == ["gpu"]
        assert CPU[name]["deploy"] is RESET


def test_every_setting_is_passed_through_and_given_no_value():
    groups = Home, ServerSettings, EngineOptions, Limits, Monitoring
    passed = {field.name for group in groups for field in dataclasses.fields(group)}
    wanted = {f"POLYVOTE_{name.upper()}" for name in passed - {"home", "host", "port", "device"}}
    assert {name for name in SERVER["environment"] if not name.startswith("AWS_")} == wanted


def test_temporary_aws_credentials_are_passed_on_whole():
    for service in (SERVER, TRAIN):
        names = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
        assert names <= set(service["environment"])


def test_the_s3_server_does_not_start_without_keys():
    command = [part.replace("$$", "$") for part in GPU["s3"]["entrypoint"]]
    ended = subprocess.run(["/bin/sh", *command[1:]], env={"PATH": ""}, capture_output=True)
    assert (ended.returncode > 0, b"AWS_ACCESS_KEY_ID" in ended.stderr) == (True, True)


def test_a_stop_outlasts_the_slowest_request():
    assert int(SERVER["stop_grace_period"].removesuffix("s")) > Limits().timeout_s + 1


def test_training_is_asked_for_reads_its_data_and_writes_to_the_servers_volume():
    home = re.search(r"POLYVOTE_HOME=(\S+)", DOCKERFILE)[1]
    volume, data = TRAIN["volumes"]
    assert TRAIN["profiles"] == ["train"]
    assert SERVER["volumes"] == [volume] == [f"home:{home}"]
    assert Path(re.search(r"HF_HOME=(\S+)", DOCKERFILE)[1]).is_relative_to(home)
    assert data["read_only"] is True


@pytest.mark.parametrize(("status", "exit_code"), [(200, 0), (503, 1)])
def test_the_health_check_passes_only_when_the_server_is_ready(status, exit_code):
    command = json.loads(re.search(r"^HEALTHCHECK .*\n\s+CMD (.+)", DOCKERFILE, re.M)[1])
    assert SERVER["healthcheck"]["test"] == ["CMD", *command]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/ready" else 404)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        environment = {**os.environ, "POLYVOTE_PORT": str(server.server_port)}
        check = subprocess.run(
            [sys.executable, *command[1:]], env=environment, capture_output=True, timeout=30
        )
    assert (check.returncode, check.stderr) == (exit_code, b"")


def test_every_benchmark_still_imports():
    """The peers' own modules need the `bench` extra."""
    paths = [*ROOT.glob("benchmarks/[!_]*.py"), *ROOT.glob("benchmarks/gpu/*.py")]
    assert paths
    for path in paths:
        importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
