import asyncio
import time

import pytest

from polyvote.registry import Registry, Sharing
from tests.support.models import RED, colour_bundle, picture
from tests.support.scenarios import Traffic
from tests.support.server import serving, wait_for

GAINS = {1: (1.0, 2.0), 2: (3.0,)}
CLIENTS = 6
REPLICA = "ray::ServeReplica"


@pytest.fixture(scope="module")
def node_environment(s3):
    return s3.environment


@pytest.fixture(scope="module")
def server(cluster, postgres, s3, tmp_path_factory):
    folder, sharing = (
        tmp_path_factory.mktemp("ray"),
        Sharing(postgres.new_database(), s3.new_store()),
    )
    registry = Registry(folder / "laptop", sharing)
    for gains in GAINS.values():
        registry.add_version(colour_bundle(folder, gains=gains))
    flags = "--ray", cluster.address, "--replicas", 2, "--ensemble", "colours", "--max-body-mb", 1
    flags += "--database-url", sharing.database_url, "--store-url", sharing.store_url
    with serving(folder / "driver", *flags) as running:
        running.registry, running.flags = registry, flags
        yield running


def under_load(server, action):
    traffic = Traffic(server.url, GAINS)

    def act():
        wait_for(lambda: traffic.statuses[200] > 50)
        action(traffic)

    async def run():
        acting = asyncio.create_task(asyncio.to_thread(act))
        await asyncio.gather(acting, traffic.closed_loop(CLIENTS, acting.done))

    asyncio.run(run())
    assert traffic.wrong_answers == 0
    return traffic


def replica_names(server, wanted=2):
    """Each scrape reaches any one replica, whose name is on its series."""
    names = set()

    def listen():
        names.update(sample.labels["replica"] for sample in server.samples())
        return len(names) >= wanted

    wait_for(listen)
    return names


def test_replicas_on_two_nodes_are_the_same_application(server, cluster):
    assert [len(cluster.processes(REPLICA, [node])) for node in cluster.nodes] == [1, 1]
    reply = server.predict(picture(RED), b"", headers={"X-Request-ID": "mine"})
    assert reply.headers["x-request-id"] == "mine"
    good, bad = reply.json()["predictions"]
    assert (good["label"], bad["error"]["code"]) == ("red", "empty")
    assert server.http.post("/ensembles/colours/rollback").json()["error"]["code"] == "unauthorized"
    assert server.predict(bytes(2 << 20)).json()["error"]["code"] == "too_large"
    for path in ("/", "/docs", "/ready", "/v2/models/colours"):
        assert server.http.get(path).status_code == 200


@pytest.mark.parametrize(("version", "mover"), [(2, "a replica"), (1, "another machine")])
def test_an_alias_move_reaches_every_replica_with_no_failed_request(server, version, mover):
    def move(traffic):
        if mover == "a replica":
            server.admin("PUT", "/ensembles/colours/aliases/live", json={"version": version})
        else:
            server.registry.move_alias("colours", "live", version)

        def only_the_new_one_answers():
            before = traffic.versions.copy()
            wait_for(lambda: traffic.versions.total() > before.total() + 100)
            return set(traffic.versions - before) == {version}

        wait_for(only_the_new_one_answers, 20)

    traffic = under_load(server, move)
    assert (set(traffic.statuses), set(traffic.versions)) == ({200}, {1, 2})


def test_a_killed_replica_loses_only_what_it_held_and_is_replaced(server, cluster):
    before = replica_names(server)

    def kill(traffic):
        cluster.processes(REPLICA)[0].kill()
        time.sleep(3)  # longer than Ray takes to notice
        served = traffic.statuses[200]
        wait_for(lambda: traffic.statuses[200] > served + 100)

    statuses = under_load(server, kill).statuses
    assert statuses.total() - statuses[200] <= CLIENTS
    assert len(replica_names(server) - before) == 1


def test_a_second_server_cannot_move_the_address_or_share_the_port(server, cli):
    flags = *server.flags, "--host", "localhost"
    refused = pytest.raises(AssertionError, match="Ray Serve already listens on")
    with refused, serving(server.registry.home, *flags):
        pass
    port = server.url.rpartition(":")[2]
    assert "in use" in cli("serve", "--ray", "local", "--port", port, fails=True).err
    assert server.predict(picture(RED)).status_code == 200


def test_a_new_command_takes_the_replicas_over_and_its_stop_takes_them_down(server, cluster):
    with serving(server.registry.home, *server.flags, "--replicas", "1-2") as second:
        assert server.process.wait(60) == 0
        assert second.predict(picture(RED)).status_code == 200
        second.process.terminate()
        assert second.process.wait(120) == 0
    wait_for(lambda: not cluster.processes(REPLICA))


@pytest.mark.parametrize(
    ("flags", "says"),
    [(("--ray", "auto"), "need a shared registry"), (("--replicas", 2), "needs --ray")],
)
def test_replicas_that_could_not_work_are_refused(cli, flags, says):
    assert says in cli("serve", *flags, fails=True).err
