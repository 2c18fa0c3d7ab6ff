import asyncio
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.models import BLUE, RED, picture, slow_bundle
from tests.support.scenarios import Traffic
from tests.support.server import serving, wait_for

MANY = [picture(RED)] * 200


def images_run(server):
    return server.metric("polyvote_batch_size_sum", ensemble="slow")


def queue_depth(server):
    return server.metric("polyvote_queue_depth", ensemble="slow")


def test_images_of_different_requests_share_batches(server):
    batches, images = (
        server.metric("polyvote_batch_size_count", ensemble="slow"),
        images_run(server),
    )
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda _: server.predict(picture(RED), ensemble="slow"), range(36)))
    assert {reply.status_code for reply in replies} == {200}
    assert images_run(server) - images == 36
    assert server.metric("polyvote_batch_size_count", ensemble="slow") - batches < 18


def test_a_small_request_overtakes_a_large_one(server):
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.predict, *MANY[:100], ensemble="slow")
        wait_for(lambda: queue_depth(server))
        small = server.predict(picture(BLUE), ensemble="slow")
        assert not large.done()
    assert small.json()["predictions"][0]["label"] == "blue"
    assert len(large.result().json()["predictions"]) == 100


def test_work_for_a_caller_who_left_is_dropped(server):
    before = images_run(server)
    files = [("files", image) for image in MANY]
    request = server.http.build_request("POST", "/predict?ensemble=slow", files=files)
    headers = b"".join(b"%s: %s\r\n" % header for header in request.headers.raw)
    with socket.create_connection((request.url.host, request.url.port)) as connection:
        connection.sendall(b"POST /predict?ensemble=slow HTTP/1.1\r\n%s\r\n" % headers)
        connection.sendall(request.read())
        wait_for(lambda: queue_depth(server))
    wait_for(lambda: not queue_depth(server))
    assert server.predict(picture(RED), ensemble="slow").status_code == 200
    assert images_run(server) - before < 150


def test_work_past_its_deadline_is_dropped(server):
    before = images_run(server)
    reply = server.predict(*MANY, ensemble="slow", timeout_s=0.5)
    assert (reply.status_code, reply.json()["error"]["code"]) == (504, "deadline_exceeded")
    assert queue_depth(server) == 0
    assert server.predict(picture(RED), ensemble="slow").status_code == 200
    assert images_run(server) - before < 150


@pytest.mark.parametrize("limit", [("--max-queue", 2), ("--max-wait-s", 0.001)])
def test_a_full_queue_refuses_and_says_when_to_come_back(registry, tmp_path, limit):
    registry.add_version(slow_bundle(tmp_path))
    with serving(registry.home, *limit) as server, ThreadPoolExecutor() as pool:
        long = [pool.submit(server.predict, *MANY[:40]) for _ in range(2)]
        wait_for(lambda: queue_depth(server) == 2)
        refused = server.predict(picture(RED))
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "overloaded")
        assert int(refused.headers["Retry-After"]) >= 1
        assert [reply.result().status_code for reply in long] == [200, 200]
        assert server.predict(picture(RED)).status_code == 200


def test_uploads_held_at_once_are_bounded(registry, tmp_path):
    registry.add_version(slow_bundle(tmp_path))
    with serving(registry.home, "--max-uploads-mb", 1) as server, ThreadPoolExecutor() as pool:
        padded = picture(RED) + bytes(20_000)
        holder = pool.submit(server.predict, *[padded] * 60)
        wait_for(lambda: queue_depth(server))
        assert server.predict(padded).status_code == 429
        assert holder.result().status_code == 200
        assert server.predict(padded).status_code == 200


def test_overload_with_bad_files_and_disconnects_gives_no_500_and_no_wrong_answer(
    registry, tmp_path
):
    registry.add_version(slow_bundle(tmp_path))
    with serving(registry.home, "--max-queue", 16) as server:
        traffic = Traffic(server.url, {1: (1, 2)})
        asyncio.run(traffic.open_loop(per_second=500, seconds=3))
        wait_for(lambda: not queue_depth(server))
        assert not server.metric("polyvote_requests_total", status="500")
    assert {200, "left"} <= set(traffic.statuses) <= {200, 429, "left"}
    assert traffic.wrong_answers == 0


def test_sigterm_lets_requests_finish(registry, tmp_path):
    registry.add_version(slow_bundle(tmp_path))
    with serving(registry.home) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(server.predict, *MANY[:50])
        wait_for(lambda: queue_depth(server))
        server.process.send_signal(signal.SIGTERM)
        assert len(running.result().json()["predictions"]) == 50
        assert server.process.wait(60) == 0
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")
