"""What a fitted version adds over HTTP."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from polyvote import read_image
from polyvote.ensembling.calibration import Calibration
from polyvote.ensembling.early_exit import EarlyExit
from polyvote.models.manifest import Bundle
from polyvote.registry import Registry
from tests.support.models import RED, SIDE, colour_bundle, expected, picture
from tests.support.server import serving

ORANGE = 200, 150, 30


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    bundle, truths = colour_bundle(folder, layers=1), np.linspace(0.05, 1, 19).tolist()
    fitted = {
        "early_exit": EarlyExit(order=(1, 0), leads=(0.9,)),
        "calibration": Calibration(rule="mean", mode="full", temperature=2, truths=truths),
    }
    Registry(folder / "home").add_version(
        Bundle(bundle.manifest.model_copy(update=fitted), bundle.files)
    )
    with serving(folder / "home") as server:
        yield server


def test_calibration_and_coverage_follow_the_query(server):
    raw = np.array(list(expected(ORANGE, (1, 2)).values()))
    for query, wanted, labels in [
        ({}, raw**0.5 / (raw**0.5).sum(), ["red", "green", "blue"]),
        ({"coverage": 0.8}, raw**0.5 / (raw**0.5).sum(), ["red", "green"]),
        ({"calibrate": False}, raw, None),
    ]:
        [answer] = server.predict(picture(ORANGE), **query).json()["predictions"]
        assert list(answer["probabilities"].values()) == pytest.approx(wanted, abs=1e-5)
        assert answer["prediction_set"] == labels
    assert server.predict(picture(RED), coverage=95).status_code == 422


def test_callers_of_both_modes_at_once_each_get_their_own(server):
    def voters(mode):
        reply = server.predict(picture(RED), picture(ORANGE), mode=mode).json()
        return reply["mode"], [len(answer["votes"]) for answer in reply["predictions"]]

    with ThreadPoolExecutor(8) as callers:
        found = list(callers.map(voters, ["adaptive", "full"] * 20))
    assert found == [("adaptive", [1, 2]), ("full", [2, 2])] * 20
    data = [base64.b64encode(picture(RED)).decode()]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": data}
    body = {"inputs": [tensor], "parameters": {"mode": "adaptive"}, "outputs": [{"name": "votes"}]}
    reply = server.http.post("/v2/models/colours/infer", json=body).json()
    assert reply["outputs"][0]["data"] == ["", "red"]


def test_a_preview_is_the_members_input_and_requests_for_one_are_small(server):
    [answer] = server.predict(picture(RED), preview=True, explain=True).json()["predictions"]
    pixels = read_image(base64.b64decode(answer["preview"].partition(",")[2]))
    assert pixels.tolist() == [[list(RED)] * SIDE] * SIDE
    assert answer["explanation"]["members"] == ["g2.0", "g1.0"]
    assert server.predict(*[picture(RED)] * 65, explain=True).status_code == 413
