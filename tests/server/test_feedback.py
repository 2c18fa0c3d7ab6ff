"""Feedback and the review queue, over HTTP and on the command line."""

import contextlib
import csv
import itertools
import threading

import httpx
import numpy as np
import pytest

from polyvote import Client, ServerError, read_image
from polyvote.common.files import hash_bytes
from polyvote.registry import Registry
from polyvote.training.datasets import list_samples
from tests.support.models import GREEN, RED, colour_bundle, picture
from tests.support.server import serving, wait_for

COLLEAGUE = {"Authorization": "Bearer colleague"}
FLAGS = "--feedback-token", "colleague", "--review-queue", 3, "--max-feedback-mb", 1
GREY = 120, 115, 105


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(home := tmp_path_factory.mktemp("feedback"), *FLAGS) as running:
        running.registry = Registry(home)
        yield running


@pytest.fixture
def name(server, tmp_path):
    for gains in ([5], [-5]):
        manifest = server.registry.add_version(colour_bundle(tmp_path, tmp_path.name, gains))
    return manifest.name


def send(server, name, image, filename="a.png", headers=COLLEAGUE, **form):
    files = {"file": (filename, image)}
    return server.http.post(f"/ensembles/{name}/feedback", files=files, data=form, headers=headers)


def test_an_image_is_kept_with_its_label_its_sender_and_the_answer(server, name):
    first = send(server, name, picture(RED), label=" GREEN ", sender="Ward 4").json()
    second = send(server, name, picture(GREEN), label="red", version=2, sender="").json()
    assert (first["label"], first["sender"], first["filename"]) == ("green", "Ward 4", "a.png")
    assert (first["id"], first["answer"]["label"]) == (hash_bytes(picture(RED)), "red")
    assert (second["sender"], second["answer"]["version"]) == ("127.0.0.1", 2)
    path = f"/ensembles/{name}/feedback"
    assert server.admin("GET", path).json() == {"feedback": [first, second]}
    assert server.admin("DELETE", f"{path}/{first['id']}").status_code == 204
    assert server.admin("GET", path).json() == {"feedback": [second]}
    assert server.http.get(f"/ensembles/{name}/drift").json()["images"] == 0


def test_the_feedback_token_can_label_but_neither_list_promote_nor_delete(server, name):
    entry = send(server, name, picture(RED), label="red").json()
    assert send(server, name, picture(RED), label="red", headers={}).status_code == 401
    for method, path in [
        ("GET", "feedback"),
        ("GET", "feedback%0A"),
        ("DELETE", f"feedback/{entry['id']}"),
        ("PUT", "aliases/live"),
        ("POST", "rollback"),
        ("DELETE", "versions/2"),
    ]:
        reply = server.http.request(method, f"/ensembles/{name}/{path}", headers=COLLEAGUE)
        assert reply.status_code == 401, path
    for path in ("review", f"review/{entry['id']}"):
        assert server.http.get(f"/ensembles/{name}/{path}").status_code == 401
    labelled = server.http.get(f"/ensembles/{name}/review/{entry['id']}", headers=COLLEAGUE)
    assert labelled.status_code == 404
    roles = (server.http.get("/session", headers=h).json()["role"] for h in (COLLEAGUE, {}))
    assert list(roles) == ["feedback", None]


def test_a_new_label_needs_confirming_once(server, name):
    refusal = send(server, name, picture(RED), label="Rust")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (422, "new_label")
    assert send(server, name, picture(RED), label="Rust", new_label="true").status_code == 201
    assert send(server, name, picture(GREEN), label="rust").json()["label"] == "Rust"


@pytest.mark.parametrize(
    ("image", "form", "status", "code"),
    [
        (b"text", {"label": "red"}, 422, "not_an_image"),
        (picture(RED), {}, 422, "invalid_input"),
        (picture(RED), {"label": "  ", "new_label": True}, 422, "invalid_input"),
        (picture(RED), {"label": "a\x1b[2J", "new_label": True}, 422, "invalid_input"),
        (picture(RED), {"label": ["red", "blue"]}, 422, "invalid_input"),
        (picture(RED), {"label": "red", "lable": "blue"}, 422, "invalid_input"),
        (picture(RED), {"label": "red", "version": 9}, 404, "not_found"),
        (picture(RED, (700, 700), "BMP"), {"label": "red"}, 409, "feedback_full"),
    ],
    ids=range(8),
)
def test_what_is_refused_is_not_kept(server, name, image, form, status, code):
    reply = send(server, name, image, **form)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert server.registry.feedback.entries(name, queued=None) == []


def test_the_queue_keeps_the_latest_images_that_need_review(server, name):
    unsure = [picture(np.add(GREY, n)) for n in range(5)]
    server.predict(unsure[0], ensemble=name, track=False)
    for image in unsure[1:]:
        server.predict(picture(RED), image, b"broken", ensemble=name)

    def queued():
        entries = server.http.get(f"/ensembles/{name}/review", headers=COLLEAGUE).json()
        return [entry["id"] for entry in entries["feedback"]]

    wait_for(lambda: queued() == list(map(hash_bytes, unsure[2:])))
    image = server.http.get(f"/ensembles/{name}/review/{queued()[0]}", headers=COLLEAGUE).content
    assert image == unsure[2]
    send(server, name, image, label="blue")
    assert queued() == list(map(hash_bytes, unsure[3:]))


def test_the_console_gets_a_large_picture_in_the_files_own_shape(server, name):
    def picture_of(content):
        return server.http.post("/console/picture.png", params={"ensemble": name}, content=content)

    assert read_image(picture_of(picture(RED, (2560, 400), "TIFF")).content).shape == (200, 1280, 3)
    assert picture_of(b"text").json()["error"]["code"] == "not_an_image"


def test_the_client_sends_feedback(server, name):
    with Client(server.url, api_key="colleague") as client:
        key = client.feedback(name, np.full((9, 9, 3), RED, np.uint8), "blue", sender="me")
        with pytest.raises(ServerError, match="new_label=true"):
            client.feedback(name, picture(RED), "bleu")
    assert server.registry.feedback.find(name, key).label == "blue"


def test_commands_list_export_and_delete_it(server, name, cli, tmp_path):
    def feedback(*arguments, **options):
        return cli("feedback", *arguments, "--home", server.registry.home, **options)

    send(server, name, picture(RED), "../../up.png", label="=1+1", new_label=True, sender="@x")
    second = send(server, name, picture(GREEN), label="blue").json()
    assert second["id"][:12] in feedback("list", name).out
    feedback("export", name, "-o", folder := tmp_path / "out")
    samples = list_samples(folder / "labels.csv").samples
    assert {s.label: s.path.read_bytes() for s in samples} == {
        "=1+1": picture(RED),
        "blue": picture(GREEN),
    }
    assert {sample.path.parent for sample in samples} == {folder / "images"}
    with (folder / "labels.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1][1:3] == ["'=1+1", "'@x"]
    assert "not empty" in feedback("export", name, "-o", folder, fails=True).err

    assert "say what to delete" in feedback("delete", name, fails=True).err
    feedback("delete", name, second["id"][:12])
    assert len(feedback("list", name, "--json").json()["feedback"]) == 1
    assert "Deleted 1 " in feedback("delete", name, "--all").out
    assert "no ensemble named" in feedback("list", "slip", fails=True).err


def test_by_default_only_feedback_is_kept_and_it_survives_a_kill(registry, home, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    acknowledged = []
    with serving(home, *FLAGS[:2]) as server:
        assert server.predict(picture(GREY)).json()["predictions"][0]["needs_review"]

        def keep_sending():
            with contextlib.suppress(httpx.TransportError):
                for number in itertools.count():
                    image = picture((number % 256, number // 256, 0))
                    send(server, "colours", image, label="red").raise_for_status()
                    acknowledged.append(image)

        (sender := threading.Thread(target=keep_sending)).start()
        wait_for(lambda: len(acknowledged) > 4)
        server.process.kill()
        sender.join()
    entries = registry.feedback.entries("colours", queued=None)
    files = [registry.feedback.file(entry).read_bytes() for entry in entries]
    assert files[: len(acknowledged)] == acknowledged
    registry.feedback.delete("colours", [entry.id for entry in entries])
    assert not list(home.glob("probes/*"))
