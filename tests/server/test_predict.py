import urllib.error
import urllib.request

import pytest

from tests.support.models import BLUE, GREEN, RED, expected, picture
from tests.support.server import wait_for


def error_of(reply):
    assert set(reply.json()) == {"error"}
    assert set(reply.json()["error"]) == {"code", "message"}
    return reply.status_code, reply.json()["error"]["code"]


def test_the_reply_has_the_documented_form(server):
    reply = server.predict(picture(RED)).json()
    timing, [answer] = reply.pop("timing_ms"), reply.pop("predictions")
    runtime = {"engine": "onnxruntime", "device": "cpu", "precision": "fp32"}
    assert (reply.pop("mode"), reply.pop("calibration")["calibrated"]) == ("full", False)
    assert list(answer.pop("uncertainty")) == ["entropy", "disagreement"]
    assert reply == {"ensemble": "colours", "version": 1, "fusion": "mean", "runtime": runtime}
    assert answer == {
        "filename": "0.png",
        "label": "red",
        "confidence": pytest.approx(expected(RED, (1, 2))["red"]),
        "agreement": 1.0,
        "probabilities": pytest.approx(expected(RED, (1, 2)), abs=1e-5),
        "votes": [
            {
                "member": f"g{g}",
                "label": "red",
                "confidence": pytest.approx(expected(RED, [g])["red"]),
            }
            for g in (1.0, 2.0)
        ],
        "stopped_early": False,
        "prediction_set": None,
        "unfamiliar": None,
        "needs_review": False,
        "review_reasons": [],
    }
    assert list(timing.pop("members")) == ["g1.0", "g2.0"]
    assert timing.pop("shared") == 0
    assert list(timing) == ["decode", "queue", "inference", "fusion", "total"]
    assert all(0 < spent <= timing["total"] for spent in timing.values())


@pytest.mark.parametrize(
    "body",
    [
        {"files": {"file": picture(GREEN)}},
        {"content": picture(GREEN), "headers": {"Content-Type": "image/png"}},
        {
            "content": picture(GREEN),
            "headers": {"Content-Type": "application/x-www-form-urlencoded"},
        },
        {"content": picture(GREEN, format="JPEG")},
    ],
)
def test_an_image_may_come_as_a_file_or_as_the_body(server, body):
    assert server.http.post("/predict", **body).json()["predictions"][0]["label"] == "green"


def test_answers_keep_the_order_of_the_upload_around_bad_images(server):
    files = [picture(RED), b"", picture(BLUE), b"text", picture(RED, (2000, 2000))] * 30
    answers = server.predict(*files).json()["predictions"]
    told = [answer.get("label") or answer["error"]["code"] for answer in answers]
    assert told == ["red", "empty", "blue", "not_an_image", "too_large"] * 30
    assert [answer["filename"] for answer in answers] == [f"{n}.png" for n in range(150)]


def test_version_fusion_and_top_k_are_chosen_per_request(server):
    reply = server.predict(picture(BLUE), ensemble="colours@2", fusion="majority", top_k=1).json()
    assert (reply["version"], reply["fusion"]) == (2, "majority")
    assert reply["predictions"][0]["probabilities"] == {
        "blue": pytest.approx(expected(BLUE, [3])["blue"])
    }


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ({"ensemble": "absent"}, (404, "not_found")),
        ({"ensemble": "colours@9"}, (404, "not_found")),
        ({"ensemble": "../etc"}, (422, "invalid_input")),
        ({"ensembel": "slow"}, (422, "invalid_input")),
        ({"fusion": "median"}, (422, "invalid_input")),
        ({"top_k": 0}, (422, "invalid_input")),
        ({"timeout_s": 0.1}, (422, "invalid_input")),
        ({"intensity_range": "9"}, (422, "invalid_input")),
        ({"intensity_range": "9,1"}, (422, "invalid_input")),
    ],
)
def test_a_bad_option_is_refused(server, query, error):
    assert error_of(server.predict(picture(RED), **query)) == error


def test_a_request_can_lower_the_limit_on_pixels_but_not_raise_it(server):
    for size, max_pixels in [((24, 20), 479), ((1001, 1000), 10**7)]:
        reply = server.predict(picture(RED, size), max_pixels=max_pixels)
        assert error_of(reply) == (413, "too_large")


UNFINISHED = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\nabc'


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({}, (422, "empty")),
        ({"files": [("files", b"text"), ("files", b"")]}, (422, "not_an_image")),
        ({"files": {"photo": picture(RED)}}, (422, "invalid_input")),
        ({"files": {"files": picture(RED)}, "data": {"ensemble": "slow"}}, (422, "invalid_input")),
        (
            {"content": UNFINISHED, "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            (422, "invalid_input"),
        ),
        ({"files": [("files", b"x")] * 201}, (413, "too_large")),
        ({"content": bytes(3 << 20)}, (413, "too_large")),
        ({"content": iter([bytes(1 << 20)] * 3)}, (413, "too_large")),
        ({"content": picture(RED, (2000, 2000))}, (413, "too_large")),
    ],
)
def test_a_body_with_no_good_image_is_refused(server, body, error):
    assert error_of(server.http.post("/predict", **body)) == error


def test_a_client_that_sends_all_before_reading_still_gets_the_refusal(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413") as refusal:
        opener.open(f"{server.url}/predict", bytes(30 << 20))
    with refusal.value as reply:
        assert b"2 MB" in reply.read()


def test_unknown_routes_and_methods_get_the_same_form_of_error(server):
    assert error_of(server.http.get("/nowhere")) == (404, "not_found")
    assert error_of(server.http.get("/predict")) == (405, "method_not_allowed")


def test_the_log_carries_the_request_id(server):
    given = server.predict(b"", headers={"X-Request-ID": "trace-1"})
    assert given.headers["X-Request-ID"] == "trace-1"
    [entry] = wait_for(lambda: [e for e in server.log() if e.get("request_id") == "trace-1"])
    assert (entry["path"], entry["status"], entry["error"]) == ("/predict", 422, "empty")
    replaced = server.predict(b"", headers={"X-Request-ID": 'a" b'})
    assert replaced.headers["X-Request-ID"].isalnum()


@pytest.mark.parametrize(
    ("name", "labels", "added"),
    [
        ("polyvote_predictions_total", {"ensemble": "colours", "label": "blue"}, 2),
        ("polyvote_bad_images_total", {"code": "empty"}, 1),
        ("polyvote_batch_size_sum", {"ensemble": "colours"}, 2),
        ("polyvote_member_disagreement_bucket", {"le": "0.0"}, 2),
        ("polyvote_stage_seconds_count", {"stage": "inference"}, 1),
        ("polyvote_refusals_total", {"code": "not_found"}, 1),
    ],
)
def test_metrics_count_what_happened(server, name, labels, added):
    before = server.metric(name, **labels)
    server.predict(picture(BLUE), b"", picture(BLUE))
    server.predict(picture(BLUE), ensemble="absent")
    assert server.metric(name, **labels) - before == added
