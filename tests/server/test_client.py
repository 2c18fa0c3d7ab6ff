import dataclasses
import inspect
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polyvote
from polyvote.common.options import PredictOptions
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.images import Reading
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.manifest import Bundle, Manifest
from polyvote.registry import Registry
from tests.support.models import BLUE, GREEN, LABELS, RED, SIDE, colour_bundle, picture, slow_bundle
from tests.support.server import REFERENCE, serving, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    registry = Registry(folder / "home")
    for bundle in (colour_bundle(folder), colour_bundle(folder, gains=[3]), slow_bundle(folder)):
        registry.add_version(bundle)
    flags = "--ensemble", "colours", "--api-key", "key", "--max-files", 20, "--max-queue", 2
    with serving(folder / "home", *flags) as server:
        server.http.headers["Authorization"] = "Bearer key"
        server.registry = registry
        yield server


@pytest.fixture
def client(server):
    with polyvote.Client(server.url, api_key="key") as client:
        yield client


def test_a_large_job_keeps_its_order_its_failures_and_one_version(client, server, tmp_path):
    (tmp_path / "g.png").write_bytes(picture(GREEN))

    def job():
        yield from [b"junk"] * 20 + [tmp_path / "gone.png", tmp_path / "g.png"]
        yield from [picture(RED), np.full((9, 9, 3), BLUE, np.uint8)] * 30
        server.admin("PUT", "/ensembles/colours/aliases/live", json={"version": 2})
        yield picture(RED)

    answers = client.predict(job(), top_k=1)
    found = [each.error.code if hasattr(each, "error") else each.label for each in answers]
    assert found == ["not_an_image"] * 20 + ["unreadable", "green"] + ["red", "blue"] * 30 + ["red"]
    assert answers[21].filename == str(tmp_path / "g.png")
    assert (len(answers[-1].votes), len(client.predict(picture(RED))[0].votes)) == (2, 1)


@pytest.mark.parametrize(
    ("name", "reading", "wanted"),
    [
        ("plain", Reading(), "red"),
        ("stacks", Reading(stack="max"), "red"),
        ("deep", Reading(intensity_range=(0, 4095), accepts_8bit=False), "intensity_mismatch"),
        ("mixed", Reading(intensity_range=(0, 4095)), "intensity_mismatch"),
        ("channels", Reading(channels=(2, 1, 0)), "intensity_mismatch"),
    ],
)
def test_an_array_has_the_same_wanted_as_with_no_server(
    client, server, tmp_path, name, reading, wanted
):
    bundle = colour_bundle(tmp_path, name, [1])
    way = Preprocessing(height=SIDE, width=SIDE, reading=reading)
    members = [bundle.manifest.members[0].model_copy(update={"preprocessing": way})]
    bundle = Bundle(Manifest.of(name, members), bundle.files)
    server.registry.add_version(bundle)
    arrays = [np.full((9, 30, 3), RED, np.uint8), np.zeros((9, 9, 3), np.uint16)]

    def summarise(answers):
        return [a.error.code if hasattr(a, "error") else (a.label, a.confidence) for a in answers]

    with polyvote.Ensemble(bundle, REFERENCE_OPTIONS) as ensemble:
        for chosen in ({}, {"intensity_range": (0, 2000)}):
            here = summarise(ensemble.predict(arrays, **chosen))
            assert summarise(client.predict(arrays, ensemble=name, **chosen)) == here
            assert (wanted in here[0], here[1]) == (True, "unsupported")


def test_a_busy_server_is_asked_again_when_it_says(client, server):
    client.predict(picture(RED), ensemble="slow")
    with ThreadPoolExecutor(2) as others:
        for _ in range(2):
            others.submit(server.predict, *[picture(RED)] * 20, ensemble="slow")
        wait_for(lambda: server.metric("polyvote_queue_depth", ensemble="slow") == 2)
        with (
            polyvote.Client(server.url, api_key="key", patience_s=0) as impatient,
            pytest.raises(polyvote.ServerError, match="gave up waiting; overloaded"),
        ):
            impatient.predict(b"x", ensemble="slow")
        started = time.monotonic()
        assert client.predict(picture(BLUE), ensemble="slow")[0].label == "blue"
    refusals = server.metric("polyvote_refusals_total", code="overloaded")
    assert 1 <= refusals - 1 <= time.monotonic() - started


def test_what_is_not_an_images_fault_raises(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for code, url, key in [
            ("unreachable", f"http://127.0.0.1:{closed.getsockname()[1]}", None),
            ("unauthorized", server.url, None),
            ("not_found", server.url, "key"),
        ]:
            with (
                polyvote.Client(url, api_key=key) as client,
                pytest.raises(polyvote.ServerError) as raised,
            ):
                client.predict(picture(RED), ensemble="missing")
            assert raised.value.code == code


def test_every_interface_offers_every_option(server, cli):
    query = server.http.get("/openapi.json").json()["paths"]["/predict"]["post"]["parameters"]
    flags = re.findall(r"^  --([a-z-]+)", cli("predict", "--help").out, re.MULTILINE)
    for offered in (
        [parameter["name"] for parameter in query],
        [flag.replace("-", "_") for flag in flags],
        inspect.signature(polyvote.Ensemble.predict).parameters,
        inspect.signature(polyvote.Client.predict).parameters,
    ):
        assert set(offered) >= {field.name for field in dataclasses.fields(PredictOptions)}


def test_the_consoles_csv_needs_the_api_key_and_is_the_one_that_the_cli_prints(
    server, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=a.png").write_bytes(picture(RED))
    (tmp_path / "b.png").write_bytes(b"junk")
    command = "predict", "colours@1", "=a.png", "b.png", "--home", server.registry.home, *REFERENCE
    results = cli(*command, "--json").json()["predictions"]
    body = {"ensemble": "colours@1", "labels": LABELS, "predictions": results, "header": True}
    body["precision"] = "fp32"

    def post(key="key", **changes):
        headers = {"Authorization": f"Bearer {key}"}
        return server.http.post("/console/predictions.csv", json=body | changes, headers=headers)

    assert post().text == (printed := cli(*command, "--csv").out)
    assert printed.count('"colours@1","fp32"') == 2
    assert "API key" in post("wrong").json()["error"]["message"]
    assert post(predictions=results * 51).status_code == 422


def test_the_admin_token_lists_promotes_and_rolls_back(client, server, tmp_path):
    for gain in (1, 2):
        server.registry.add_version(colour_bundle(tmp_path, "moved", [gain]))

    def live():
        return {each["name"]: each["aliases"]["live"] for each in client.ensembles()}["moved"]

    with pytest.raises(polyvote.ServerError, match="admin token"):
        client.promote("moved", 2)
    with polyvote.Client(server.url, api_key="secret") as admin:
        admin.promote("moved", 2)
        assert (live(), admin.rollback("moved"), live()) == (2, 1, 1)


def test_batches_that_overlap_count_once_in_the_timing(home, tmp_path):
    Registry(home).add_version(slow_bundle(tmp_path))
    with serving(home) as server:
        timing = server.predict(*[picture(RED)] * 40).json()["timing_ms"]
    assert 0 < timing["inference"] <= timing["total"]
