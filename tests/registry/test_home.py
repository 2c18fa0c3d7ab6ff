"""The home as users leave it: made by hand, full, read-only, or with the remains of killed work."""

import os
import shlex
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from polyvote.common.errors import ConflictError, NotFoundError
from polyvote.exchange.exports import write_export
from polyvote.registry import Registry
from tests.support.models import colour_bundle
from tests.support.server import POLYVOTE, with_own_mounts


@pytest.fixture
def registry(home):
    return Registry(home)


def test_a_home_made_by_hand_becomes_private_unless_it_holds_other_things(tmp_path):
    for name in ("empty", "project"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
    (tmp_path / "project" / "notes.txt").touch()
    for name in ("empty", "project"):
        Registry(tmp_path / name)
    paths = ("empty", "project", "project/registry.db")
    assert [(tmp_path / path).stat().st_mode & 0o777 for path in paths] == [0o700, 0o755, 0o600]


def test_delete_frees_a_disk_that_is_completely_full(home, tmp_path):
    write_export(colour_bundle(tmp_path, layers=2), tmp_path / "export")
    polyvote = shlex.join(POLYVOTE)
    script = f"""
        mount -t tmpfs -o size=2m disk {home}
        {polyvote} import colours {tmp_path / "export"}
        cat /dev/zero > {home}/filler || true
        {polyvote} ensembles delete colours --force
        ls {home}/store | wc -l
    """
    ended = subprocess.run(with_own_mounts(script), capture_output=True, text=True)
    assert "No space left" in ended.stderr
    assert ended.stdout.splitlines()[-2:] == [
        "Deleted colours, with all its versions and feedback.",
        "0",
    ]


def test_scratch_of_a_killed_process_is_removed_and_that_of_a_living_one_kept(registry, home):
    script = (
        "import os, pathlib, registry\n"
        f"with registry.Registry(pathlib.Path({str(home)!r})).scratch() as folder:\n"
        "    (folder / 'model').touch()\n"
        "    os._exit(0)"
    )
    with registry.scratch() as ours:
        subprocess.run([sys.executable, "-c", script], check=True)
        assert len(list(home.glob("scratch/*/model"))) == 1
        Registry(home)
        assert list(home.glob("scratch/*/")) == [ours]
    assert not list(home.glob("scratch/*"))


def test_an_earlier_releases_scratch_goes_once_it_is_clearly_abandoned(home):
    kinds = {
        "tmp_old_int": ("a" * 64, 2),
        "tmp_new_int": ("check", 0),
        "tmp_foreign": ("mine.onnx", 2),
    }
    for name, (content, days) in kinds.items():
        (home / name).mkdir()
        (home / name / content).touch()
        for path in (home / name, home / name / content):
            os.utime(path, (time.time() - days * 86400,) * 2)
    Registry(home)
    assert {path.name for path in home.glob("tmp*")} == {"tmp_new_int", "tmp_foreign"}


def test_abandoned_runs_are_listed_and_deleted_with_their_name(registry, home, tmp_path, cli):
    registry.add_version(colour_bundle(tmp_path))
    names = [f"colours-{'a' * 12}", f"colours-{'b' * 12}", f"colours-2-{'c' * 12}"]
    abandoned, running, other = folders = [home / "runs" / name for name in names]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "member.onnx").write_bytes(bytes(2**20))
    with FileLock(f"{running}.lock"):
        listed = cli("ensembles", "list", "--json")
        assert {run["folder"] for run in listed.json()["abandoned_runs"]} == {
            str(abandoned),
            str(other),
        }
        assert f"colours keeps 1.0 MB in {abandoned}" in listed.err
        with pytest.raises(ConflictError):
            registry.delete("colours")
        assert abandoned.exists()
        cli("ensembles", "delete", "colours", "--force")
        assert [folder.exists() for folder in folders] == [False, True, True]
    cli("ensembles", "delete", "colours-2")
    assert not other.exists()
    with pytest.raises(NotFoundError):
        registry.delete("colours-2")
