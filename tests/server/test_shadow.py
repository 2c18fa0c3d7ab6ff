from concurrent.futures import ThreadPoolExecutor

from tests.support.models import (
    GREEN,
    RED,
    bundle_of,
    colour_bundle,
    colour_model,
    picture,
    slow_bundle,
)
from tests.support.server import serving, wait_for


def report(server, name="colours"):
    return server.http.get(f"/ensembles/{name}/shadow").json()


def test_a_candidate_answers_unseen_and_its_disagreements_are_reported(registry, home, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    registry.add_version(bundle_of("colours", [colour_model(tmp_path / "m", order=(0, 2, 1))]))
    with serving(home, "--shadow-share", 1) as server:
        assert "--alias shadow" in report(server)["error"]["message"]
        registry.move_alias("colours", "shadow", 2)
        assert report(server)["agreement"] is None
        for ignored in ({"track": False}, {"ensemble": "colours@2"}, {"fusion": "majority"}):
            server.predict(picture(GREEN), **ignored)
        reply = server.predict(picture(RED), b"", picture(GREEN), headers={"X-Request-ID": "it"})
        assert (reply.json()["version"], reply.json()["predictions"][2]["label"]) == (1, "green")

        wait_for(lambda: report(server)["images"] == 2)
        found, different = report(server), {"live": "green", "shadow": "blue"}
        assert (found["agreement"], found["disagreements"]) == (0.5, [different | {"images": 1}])
        assert found["examples"] == [different | {"request_id": "it", "position": 2}]
        assert server.metric("polyvote_predictions_total") == 5
        assert server.http.get("/ensembles/colours/drift?version=2").json()["images"] == 1
        server.admin("PUT", "/ensembles/colours/aliases/live", json={"version": 2})
        assert "error" in report(server)


def test_it_waits_while_a_request_is_in_progress(registry, home, tmp_path):
    for bundle in (colour_bundle(tmp_path), colour_bundle(tmp_path), slow_bundle(tmp_path)):
        registry.add_version(bundle)
    registry.move_alias("colours", "shadow", 2)
    with serving(home, "--shadow-share", 1) as server, ThreadPoolExecutor(1) as other:
        for version in (1, 2):
            server.admin("POST", "/ensembles/colours/load", params={"version": version})
        long = other.submit(server.predict, *[picture(RED)] * 60, ensemble="slow")
        wait_for(lambda: server.metric("polyvote_queue_depth", ensemble="slow"))
        server.predict(picture(RED), ensemble="colours")
        while True:
            answered = report(server)["images"]
            if not server.metric("polyvote_queue_depth", ensemble="slow"):
                break
            assert not answered
        long.result().raise_for_status()
        wait_for(lambda: report(server)["images"] == 1)


def test_it_never_takes_the_live_versions_memory(registry, home, tmp_path):
    for gain in (1, 2):
        registry.add_version(colour_bundle(tmp_path, gains=[gain, 3, 4]))
    registry.move_alias("colours", "shadow", 2)
    with serving(home, "--shadow-share", 1, "--memory-budget-mb", 20) as server:
        server.predict(picture(RED))
        assert "does not fit" in wait_for(lambda: report(server)["problem"])
        assert (server.states("colours"), report(server)["skipped"]) == (["loaded", "unloaded"], 1)
