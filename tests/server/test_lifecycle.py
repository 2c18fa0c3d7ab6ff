import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from polyvote.common.records import Reference
from polyvote.registry import Registry
from tests.support.models import RED, bundle_of, colour_bundle, colour_model, expected, picture
from tests.support.scenarios import swap_under_load
from tests.support.server import POLYVOTE, serving, wait_for


@pytest.fixture
def name(server, tmp_path):
    """An ensemble of this test's own, with two versions whose files no other has."""
    name = f"own{len(server.registry.names())}-{tmp_path.name[-8:].strip('_')}"
    for version in (1, 2):
        gain = version + hash(tmp_path) % 9973 / 1e4
        server.registry.add_version(colour_bundle(tmp_path, name, [gain]))
    return name


def served_version(server, name):
    return server.predict(picture(RED), ensemble=name).json().get("version")


def damage(registry, name, number):
    for path in registry.resolve(Reference(name, number)).bundle.files.values():
        path.write_bytes(b"rot")


def upload(server, path, **form):
    return server.admin(
        "POST", "/members", files={"file": (path.name, path.read_bytes())}, data=form
    )


def test_uploaded_members_become_a_served_ensemble(server, tmp_path):
    uploads = [
        upload(
            server,
            colour_model(tmp_path / "a.onnx", 0.5),
            labels="red, green, blue",
            size="",
            mean="",
        ),
        upload(server, colour_model(tmp_path / "b.onnx", 0.7, (2, 1, 0)), labels="blue,green,red"),
    ]
    ids = [reply.json()["id"] for reply in uploads]
    assert set(ids) <= {entry["id"] for entry in server.http.get("/members").json()["members"]}
    made = server.admin("POST", "/ensembles", json={"name": "uploaded", "members": ids})
    assert (made.status_code, made.json()["aliases"], made.json()["metrics"]) == (201, ["live"], {})
    [answer] = server.predict(picture(RED), ensemble="uploaded").json()["predictions"]
    assert answer["probabilities"] == pytest.approx(expected(RED, (0.5, 0.7)), abs=1e-5)

    smaller = {"name": "uploaded", "members": ids[:1], "fusion": "majority", "promote": True}
    server.admin("POST", "/ensembles", json=smaller)
    assert server.predict(picture(RED), ensemble="uploaded").json()["fusion"] == "majority"
    assert server.admin("DELETE", f"/members/{ids[1]}").status_code == 409
    assert server.admin("DELETE", "/ensembles/uploaded/versions/1").status_code == 204
    assert server.admin("DELETE", f"/members/{ids[1]}").status_code == 204


def test_a_bad_upload_is_refused_and_harms_nothing(server, tmp_path):
    before = server.http.get("/members").json()
    refused = upload(server, colour_model(tmp_path / "a.onnx"), labels="one,two")
    assert (refused.status_code, refused.json()["error"]["code"]) == (422, "invalid_model")
    too_large = upload(server, colour_model(tmp_path / "b.onnx", layers=12), labels="a,b,c")
    assert too_large.status_code == 413
    assert server.http.get("/members").json() == before
    assert served_version(server, "colours") == 1


def test_promotion_and_rollback_over_http(server, name):
    assert served_version(server, name) == 1
    moved = server.admin("PUT", f"/ensembles/{name}/aliases/live", json={"version": 2}).json()
    assert (moved["version"], moved["load"]["state"]) == (2, "loaded")
    assert (served_version(server, name), server.states(name)) == (2, ["unloaded", "loaded"])
    assert server.admin("POST", f"/ensembles/{name}/rollback").json()["version"] == 1
    assert served_version(server, name) == 1
    assert server.admin("POST", f"/ensembles/{name}/rollback").status_code == 409
    history = server.http.get(f"/ensembles/{name}").json()["history"]
    assert [move["version"] for move in history] == [1, 2, 1]


def test_a_move_is_refused_if_the_alias_is_not_where_it_was_expected(server, name, cli):
    def status(method, path, **body):
        return server.admin(method, f"/ensembles/{name}/{path}", json=body).status_code

    assert status("PUT", "aliases/live", version=2, expected_version=2) == 409
    assert [status("PUT", "aliases/new", version=2, expected_version=0) for _ in "12"] == [200, 409]
    assert status("PUT", "aliases/live", version=2, expected_version=1) == 200
    assert status("POST", "rollback", expected_version=1) == 409
    flags = "--home", server.registry.home, "--expected-version"
    for command in (("rollback", name), ("promote", f"{name}@1")):
        assert (
            "is version 2, not version 1" in cli("ensembles", *command, *flags, 1, fails=True).err
        )
    assert served_version(server, name) == 2
    assert status("POST", "rollback", expected_version=2) == 200
    cli("ensembles", "promote", name, *flags, 1)


def test_readiness_and_answers_follow_a_home_that_is_restored(registry, home, tmp_path):
    def state():
        paths = ("/ready", "/v2/health/ready")
        return [server.http.get(path).status_code for path in paths]

    def restore(name, gain):
        """Its one version has the same row id as that of every other such home."""
        other = Registry(tmp_path / f"home-{name}{gain}")
        other.add_version(colour_bundle(tmp_path, name, [gain]))
        shutil.copytree(other.home / "store", home / "store", dirs_exist_ok=True)
        (other.home / "registry.db").replace(home / "registry.db")

    def answered_with(name, gain):
        reply = server.predict(picture(RED), ensemble=name).json()
        found = reply["ensemble"], reply["predictions"][0]["probabilities"]
        return found == (name, pytest.approx(expected(RED, [gain]), abs=1e-5))

    restore("cats", 1)
    with serving(home, "--ensemble", "cats") as server:
        restore("dogs", 0.5)
        assert answered_with("dogs", 0.5)
        wait_for(lambda: state() == [503, 503])
        restore("cats", 0.25)
        wait_for(lambda: state() == [200, 200])
        assert server.states("cats") == ["loaded"]
        restore("cats", 0.75)
        wait_for(lambda: answered_with("cats", 0.75))


def test_an_explanation_takes_its_memory_from_the_budget(registry, tmp_path):
    """A version of one tiny member is reckoned at 4 to 8 MB, and an explanation at over 4."""
    for name in ("one", "two", "three", "four"):
        registry.add_version(colour_bundle(tmp_path, name, [1]))
    with serving(registry.home, "--memory-budget-mb", 13) as server:
        for name in registry.names():
            server.predict(picture(RED), ensemble=name)
        assert server.predict(picture(RED), ensemble="two", explain=True).status_code == 200
        assert sum(server.states(name) == ["loaded"] for name in registry.names()) <= 2
    with serving(registry.home, "--memory-budget-mb", 8) as server:
        refusal = server.predict(picture(RED), ensemble="two", explain=True)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "memory_budget")
        assert server.predict(picture(RED), ensemble="two").status_code == 200


def test_the_server_follows_another_process(server, name, cli):
    assert served_version(server, name) == 1
    cli("ensembles", "promote", f"{name}@2", "--home", server.registry.home)
    seen = set()
    wait_for(lambda: seen.add(served_version(server, name)) or 2 in seen)
    assert seen <= {1, 2}
    cli("ensembles", "delete", name, "--force", "--home", server.registry.home)
    wait_for(lambda: server.predict(picture(RED), ensemble=name).status_code == 404)


def test_a_name_made_again_is_not_answered_by_its_namesake(server, name, tmp_path):
    assert served_version(server, f"{name}@1") == 1
    server.registry.delete(name, force=True)
    server.registry.add_version(colour_bundle(tmp_path, name, [7, 8, 9]))

    def voters():
        reply = server.predict(picture(RED), ensemble=f"{name}@1").json()
        return len(reply["predictions"][0]["votes"])

    assert wait_for(lambda: voters() == 3)


def test_the_old_version_goes_on_serving_when_the_new_one_cannot_load(server, name):
    assert served_version(server, name) == 1
    damage(server.registry, name, 2)
    server.registry.move_alias(name, "live", 2)
    wait_for(lambda: server.states(name) == ["loaded", "failed"])
    assert served_version(server, name) == 1
    direct = server.predict(picture(RED), ensemble=f"{name}@2")
    assert (direct.status_code, direct.json()["error"]["code"]) == (503, "damaged_file")
    refused = server.admin("PUT", f"/ensembles/{name}/aliases/next", json={"version": 2})
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "damaged_file")
    assert "next" not in server.http.get(f"/ensembles/{name}").json()["aliases"]


def test_load_unload_and_delete(server, name):
    server.admin("POST", f"/ensembles/{name}/load", params={"version": 2})
    assert server.states(name) == ["unloaded", "loaded"]
    server.admin("POST", f"/ensembles/{name}/unload")
    assert server.states(name) == ["unloaded", "unloaded"]
    assert served_version(server, name) == 1
    assert server.admin("DELETE", f"/ensembles/{name}/versions/1").status_code == 409
    assert server.admin("DELETE", f"/ensembles/{name}", params={"force": True}).status_code == 204
    assert server.predict(picture(RED), ensemble=name).status_code == 404


def test_swaps_under_load_fail_no_request(registry, tmp_path):
    gains = {1: (1, 2), 2: (3, 4)}
    for each in gains.values():
        registry.add_version(colour_bundle(tmp_path, gains=each, layers=2))
    with serving(registry.home) as server:
        traffic, _ = swap_under_load(server, "colours", gains, swaps=20)
    assert (set(traffic.statuses), set(traffic.versions), traffic.wrong_answers) == (
        {200},
        {1, 2},
        0,
    )


def test_the_longest_idle_version_makes_room(registry, tmp_path):
    for name, members in {"a": 1, "b": 1, "c": 1, "vast": 5}.items():
        registry.add_version(colour_bundle(tmp_path, name, range(1, members + 1)))
    # A tiny member is reckoned at 4 to 8 MB.
    with serving(registry.home, "--memory-budget-mb", 9) as server:
        assert [served_version(server, name) for name in "abc"] == [1, 1, 1]
        assert (server.states("a"), server.states("c")) == (["unloaded"], ["loaded"])
        refused = server.predict(picture(RED), ensemble="vast")
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "memory_budget")
        assert server.states("c") == ["loaded"]


def test_versions_that_do_not_fit_together_do_not_evict_each_other_for_ever(registry, tmp_path):
    for name in "ab":
        registry.add_version(colour_bundle(tmp_path, name))
    with serving(registry.home, "--memory-budget-mb", 12) as server, ThreadPoolExecutor() as pool:
        replies = pool.map(
            lambda name: server.predict(picture(RED), ensemble=name, timeout_s=20), "ab"
        )
        assert sorted(reply.status_code for reply in replies) in ([200, 200], [200, 503])


def test_an_empty_registry_is_ready_and_serves_its_first_ensemble_unnamed(registry, tmp_path):
    with serving(registry.home, engine=()) as server:
        assert server.http.get("/health").json() == {"status": "ok"}
        assert "polyvote train" in server.http.get("/ready").json()["hint"]
        assert "polyvote train" in server.predict(picture(RED)).json()["error"]["message"]
        registry.add_version(colour_bundle(tmp_path))
        assert server.predict(picture(RED)).json()["predictions"][0]["label"] == "red"
        registry.add_version(colour_bundle(tmp_path, "other"))
        wait_for(lambda: "colours, other" in server.predict(picture(RED)).text)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--ensemble", "absent"], "no ensemble named absent"),
        (["--device", "cuda"], "cuda does not"),
    ],
)
def test_a_server_that_cannot_do_what_was_asked_does_not_start(flags, complaint, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*POLYVOTE, "serve", "--port", "0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert complaint in ended.stderr


def test_a_parameter_that_would_be_ignored_is_refused(server, name, tmp_path):
    refused = server.admin("DELETE", f"/ensembles/{name}", params={"version": 2, "force": True})
    assert (refused.status_code, len(server.states(name))) == (422, 2)
    mistyped = upload(server, colour_model(tmp_path / "a.onnx"), labels="a,b,c", stdev="1,1,1")
    assert "stdev" in mistyped.json()["error"]["message"]


def test_an_alias_can_be_removed_but_not_live(server, name):
    server.admin("PUT", f"/ensembles/{name}/aliases/stagign", json={"version": 2})
    assert served_version(server, f"{name}@stagign") == 2
    assert server.admin("DELETE", f"/ensembles/{name}/aliases/stagign").status_code == 204
    assert served_version(server, f"{name}@stagign") is None
    assert server.admin("DELETE", f"/ensembles/{name}/aliases/live").status_code == 409


def test_a_deleted_version_serves_until_its_successor_can(server, name):
    assert served_version(server, name) == 1
    damage(server.registry, name, 2)
    server.registry.move_alias(name, "live", 2)
    server.registry.delete(name, 1)
    wait_for(lambda: server.states(name) == ["failed"])
    assert served_version(server, name) == 1


def test_a_members_failure_is_not_blamed_on_the_caller(server, tmp_path):
    server.registry.add_version(
        bundle_of("root", [colour_model(tmp_path / "a.onnx", then=["Sqrt"])])
    )
    reply = server.predict(picture((0, 0, 0)), ensemble="root")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "inference_failed")
    assert any("not finite" in entry["message"] for entry in server.log())
