"""One registry, and several machines: each has a home of its own."""

import dataclasses
import socket
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from s3fs import S3FileSystem

from polyvote.common.errors import DamagedFileError, StorageError
from polyvote.common.records import Reference
from polyvote.models.gate import save_probes, synthetic_probes
from polyvote.registry import Registry, Sharing
from polyvote.registry.file_store import RemoteStore
from tests.support.models import RED, colour_bundle, expected, picture, write_colours
from tests.support.server import REFERENCE, serving, stored_files, wait_for

COLOURS = Reference("colours")


@pytest.fixture
def machine(sharing, tmp_path):
    def open_on(name, **changes):
        return Registry(tmp_path / name, dataclasses.replace(sharing, **changes))

    return open_on


@pytest.fixture
def with_probes(tmp_path):
    save_probes(synthetic_probes(2, 16), tmp_path / "probes")
    return dataclasses.replace(colour_bundle(tmp_path), probes=tmp_path / "probes")


def held(registry):
    return sorted(path.name for path in registry.home.glob("shared/*/*/*"))


def test_an_ensemble_moves_from_a_laptop_to_another_machine(cli, sharing, home, tmp_path):
    (laptop := Registry(home)).add_version(colour_bundle(tmp_path))
    cli("export", "colours", "-o", tmp_path / "out", "--database-url", "", "--store-url", "")
    cli("import", "colours", tmp_path / "out")
    (photo := tmp_path / "red.png").write_bytes(picture(RED))
    reply = cli("predict", "colours", photo, "--json", "--home", tmp_path / "other", *REFERENCE)
    found = reply.json()["predictions"][0]["probabilities"]
    assert found == pytest.approx(expected(RED, (1, 2)), abs=1e-5)

    cli("ensembles", "delete", "colours", "--force")
    assert stored_files(home) == []
    laptop.resolve(COLOURS).bundle.verify()  # the same files, in the same home


def test_files_are_fetched_only_to_be_used_and_a_damaged_copy_again(machine, tmp_path):
    machine("a").add_version(bundle := colour_bundle(tmp_path))
    other = machine("b")
    other.look_up(COLOURS)
    assert held(other) == []
    cached = other.resolve(COLOURS).bundle
    assert held(other) == sorted(bundle.files)
    next(iter(cached.files.values())).write_bytes(b"rot")
    other.resolve(COLOURS).bundle.verify()


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_bad_file_in_the_store_is_named_and_mended(machine, sharing, s3, tmp_path, fault):
    machine("a").add_version(bundle := colour_bundle(tmp_path))
    [path] = s3.files.glob(f"{sharing.store_url}/*/{bundle.manifest.members[1].sha256}")
    s3.files.pipe(path, b"rot") if fault == "damaged" else s3.files.rm(path)
    with pytest.raises(DamagedFileError, match=rf"member g2\.0.* is {fault}"):
        machine("b").resolve(COLOURS)
    machine("a").add_version(bundle)
    machine("b").resolve(COLOURS).bundle.verify()


def test_probes_leave_their_machine_only_when_asked(machine, with_probes, cli, home, tmp_path):
    machine("a").add_version(with_probes)
    assert stored_files(home) == sorted(with_probes.files)
    refused = cli("export", "colours", "--probes", "-o", tmp_path / "out", fails=True)
    assert "--share-probes" in refused.err

    machine("a", share_probes=True).add_version(with_probes, promote=True)
    assert not machine("b").resolve(COLOURS).bundle.probes.exists()
    probes = machine("b", share_probes=True).resolve(COLOURS).bundle.probes
    assert probes.read_bytes() == with_probes.probes.read_bytes()

    machine("c").delete("colours", force=True)
    assert stored_files(home) == held(machine("a")) == held(machine("b")) == []


def test_int8_needs_its_probes_on_a_new_kind_of_processor(cli, machine, tmp_path):
    data, maker = write_colours(tmp_path / "data", 50), machine("a")
    maker.add_version(colour_bundle(tmp_path, layers=1))
    cli("optimize", "colours", "--data", data, "--promote", "--home", maker.home)
    stored = maker.resolve(COLOURS)
    maker.attach(stored.id, stored.bundle.variants["int8"].unchecked, stored.bundle.files)
    predict = "predict", "colours", next(data.rglob("*.png")), "--json", "--home", tmp_path / "b"
    assert cli(*predict).json()["runtime"]["precision"] != "int8"
    assert "--share-probes" in cli(*predict, "--precision", "int8", fails=True).err

    machine("a", share_probes=True).add_version(maker.resolve(COLOURS).bundle, promote=True)
    reply = cli(*predict, "--precision", "int8", "--share-probes").json()
    assert reply["runtime"]["precision"] == "int8"


@pytest.mark.parametrize("store", ["none", "another"])
def test_a_machine_with_the_wrong_store_changes_nothing(machine, s3, tmp_path, store):
    machine("a").add_version(bundle := colour_bundle(tmp_path))
    misconfigured = machine("b", store_url=s3.new_store() if store == "another" else None)
    for attempt in (
        lambda: misconfigured.add_version(bundle),
        lambda: misconfigured.delete("colours", force=True),
        lambda: misconfigured.resolve(COLOURS),
    ):
        with pytest.raises(StorageError, match="POLYVOTE_STORE_URL"):
            attempt()
    assert len(machine("a").describe("colours").versions) == 1


def test_a_store_can_be_corrected_while_empty_and_added_later(machine, s3, home, tmp_path):
    bundle = colour_bundle(tmp_path)
    (misconfigured := machine("a", store_url=s3.new_store())).add_version(bundle)
    misconfigured.delete("colours", force=True)
    machine("a", store_url=None).add_version(bundle)
    other = colour_bundle(tmp_path, "other", [3])
    with pytest.raises(StorageError, match="on another machine"):
        machine("b").add_version(other)
    machine("a").add_version(other)
    machine("b").resolve(COLOURS).bundle.verify()
    with pytest.raises(StorageError, match="not in the one given"):
        misconfigured.add_version(other)


def test_a_killed_writers_late_upload_locks_nobody_out(machine, sharing, tmp_path):
    machine("a").add_version(bundle := colour_bundle(tmp_path))
    store, root = fsspec.url_to_fs(sharing.store_url, use_listings_cache=False)
    [claim] = store.glob(f"{root}/*/claim*")
    RemoteStore(sharing.store_url, Path(claim).parent.name).add_store_id("never-committed")
    assert machine("b").add_version(bundle).version == 2


def test_a_store_with_its_id_in_one_file_is_still_the_registrys(machine, sharing, tmp_path):
    machine("a").add_version(bundle := colour_bundle(tmp_path))
    store, root = fsspec.url_to_fs(sharing.store_url, use_listings_cache=False)
    [claim] = store.glob(f"{root}/*/claim*")
    store.mv(claim, str(Path(claim).with_name("claim")))
    assert machine("b").add_version(bundle).version == 2


def test_a_restored_database_costs_no_probes(machine, sharing, postgres, with_probes):
    server, _, name = sharing.database_url.rpartition("/")
    machine("a")
    postgres.execute(
        f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = '{name}'"
    )
    postgres.execute(f"CREATE DATABASE {name}b TEMPLATE {name}")
    machine("a").add_version(with_probes)
    assert machine("a", database_url=f"{server}/{name}b").names() == []
    assert machine("a").resolve(COLOURS).bundle.has_all_probes


@pytest.mark.parametrize("url", ["bucket", "s3://me:hush@bucket"])
def test_a_bad_store_url_gets_a_message_without_the_secret(cli, url):
    printed = cli("ensembles", "list", "--store-url", url, fails=True)
    assert ("s3://BUCKET" in printed.err, "hush" in printed.err) == (True, False)


def test_two_registries_in_one_store_keep_out_of_each_others_way(tmp_path):
    bundle, sharing = colour_bundle(tmp_path), Sharing(store_url=(tmp_path / "store").as_uri())
    first, second = (Registry(tmp_path / name, sharing) for name in "ab")
    for registry in (first, second):
        registry.add_version(bundle)
    first.delete("colours", force=True)
    for path in second.look_up(COLOURS).bundle.files.values():
        path.unlink()
    second.resolve(COLOURS).bundle.verify()


def test_a_server_follows_other_machines_through_an_outage(machine, sharing, postgres, tmp_path):
    admin, database = machine("admin"), sharing.database_url.rpartition("/")[2]
    admin.add_version(colour_bundle(tmp_path))
    with serving(tmp_path / "server", "--ensemble", "colours") as server:
        postgres.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
        postgres.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{database}'"
        )
        wait_for(lambda: any("cannot follow" in entry["message"] for entry in server.log()))
        assert server.predict(picture(RED)).json()["version"] == 1
        assert "hush" not in server.http.get("/ensembles").text + str(server.log())

        postgres.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")
        admin.add_version(new := colour_bundle(tmp_path, gains=[3]), promote=True)
        wait_for(lambda: server.predict(picture(RED)).json()["version"] == 2)
        admin.delete("colours", 1)
        cache = tmp_path / "server" / "shared"
        wait_for(lambda: [path.name for path in cache.glob("*/store/*")] == list(new.files))


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("mysql://me:hush@127.0.0.1/x", "postgresql://USER"),
        ("me:hush@127.0.0.1", "postgresql://USER"),
        ("postgresql://me:a@hush@127.0.0.1:{port}/x", "percent-encoded"),
        ("postgresql://me:a@localhost/hush@127.0.0.1:{port}/x", "percent-encoded"),
        ("postgres://me:hush@127.0.0.1:{port}/x", "database x on 127.0.0.1"),
    ],
)
def test_a_bad_database_url_gets_a_message_without_the_password(cli, url, says):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = url.format(port=deaf.getsockname()[1])
        printed = cli("ensembles", "list", "--database-url", url, fails=True)
    assert says in printed.err
    assert "hush" not in printed.err


def test_one_machine_imports_nothing_that_only_several_need():
    script = (
        "import sys, polyvote.app.cli, polyvote.app.server.run, polyvote.app.settings; "
        "import polyvote.training.pipeline, polyvote.training.comparison; "
        "polyvote.app.settings.Home().registry().check_store(); "
        "print({'ray', 'psycopg', 's3fs', 'botocore'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_s3_is_asked_about_nothing_outside_the_stores_folder(sharing, home, tmp_path, monkeypatch):
    """A policy may allow only that folder."""
    places, call = [], S3FileSystem._call_s3

    async def recording(self, method, *others, **named):
        removed = [each["Key"] for each in named.get("Delete", {}).get("Objects", ())]
        places.extend(removed or [named.get("Key") or named.get("Prefix") or method])
        return await call(self, method, *others, **named)

    monkeypatch.setattr(S3FileSystem, "_call_s3", recording)
    registry = Registry(home, sharing)
    registry.add_version(colour_bundle(tmp_path))
    registry.delete("colours", force=True)
    assert {place.partition("/")[0] for place in places} == {sharing.store_url.rpartition("/")[2]}
