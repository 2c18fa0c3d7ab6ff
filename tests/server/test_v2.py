import base64

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from polyvote.registry import Registry
from tests.support.models import BLUE, LABELS, RED, colour_bundle, expected, picture
from tests.support.server import serving

KEY = {"Authorization": "Bearer key"}  # `infer` adds to the headers that it is given


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v2")
    for gains in ((1.0, 2.0), (3.0,)):
        Registry(folder / "home").add_version(colour_bundle(folder, gains=gains))
    with serving(folder / "home", "--api-key", "key", "--max-files", 5) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def images(*files):
    tensor = triton.InferInput("image", [len(files)], "BYTES")
    tensor.set_data_from_numpy(np.array(files, dtype=object))
    return [tensor]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()  # noqa: PT018
    assert client.is_model_ready("colours", "2", headers=KEY)
    assert not client.is_model_ready("colours", "3", headers=KEY)
    described = client.get_model_metadata("colours", headers=KEY)
    assert (described["versions"], described["parameters"]["labels"]) == (["1", "2"], [*LABELS])
    assert [output["shape"] for output in described["outputs"]] == [[-1, 3], [-1], [-1, 2], [-1]]


@pytest.mark.parametrize("binary", [None, True, False])
def test_the_real_client_gets_its_tensors(client, binary):
    names = ("votes", "probabilities", "label", "needs_review") if binary is not None else ()
    outputs = [triton.InferRequestedOutput(name, binary) for name in names]
    sent = images(picture(RED), picture(BLUE))
    result = client.infer("colours", sent, outputs=outputs, request_id="r", headers=dict(KEY))
    wanted = [list(expected(colour, (1, 2)).values()) for colour in (RED, BLUE)]
    assert result.as_numpy("probabilities") == pytest.approx(np.array(wanted), abs=1e-5)
    assert result.as_numpy("label").astype(str).tolist() == ["red", "blue"]
    assert result.as_numpy("votes").astype(str).tolist() == [["red"] * 2, ["blue"] * 2]
    assert result.as_numpy("needs_review").tolist() == [False, False]
    assert result.get_response()["id"] == "r"
    assert client.infer("colours", sent, "2", headers=dict(KEY)).as_numpy("votes").shape == (2, 1)


@pytest.mark.parametrize(
    ("files", "chosen", "status", "complaint"),
    [
        ([picture(RED)], {"headers": None}, "401", "API key"),
        ([picture(RED), b"junk"], {}, "400", "not_an_image: image 1"),
        ([picture(RED)] * 6, {}, "413", "--max-files"),
        ([picture(RED)], {"model_version": "9"}, "404", "no version 9"),
        ([picture(RED)], {"parameters": {"fusion": "best"}}, "400", "no fusion rule"),
        ([picture(RED)], {"request_compression_algorithm": "gzip"}, "415", "as it is"),
    ],
)
def test_refusals_reach_the_client_in_words(client, files, chosen, status, complaint):
    with pytest.raises(InferenceServerException, match=complaint) as refusal:
        client.infer("colours", images(*files), **{"headers": dict(KEY)} | chosen)
    assert refusal.value.status() == status


def test_plain_json_takes_base64_and_a_torn_tensor_is_refused(server):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
    tensor["data"] = [base64.b64encode(picture(RED)).decode()]
    reply = server.http.post("/v2/models/colours/infer", json={"inputs": [tensor]}, headers=KEY)
    assert reply.json()["outputs"][1]["data"] == ["red"]
    body, length = triton.InferenceServerClient.generate_request_body(images(picture(RED)))
    headers = KEY | {"Inference-Header-Content-Length": str(length)}
    for torn in (body[:-1], body + b"x"):
        reply = server.http.post("/v2/models/colours/infer", content=torn, headers=headers)
        assert (reply.status_code, "not the 1 file" in reply.json()["error"]) == (400, True)


@pytest.mark.parametrize(
    ("parameters", "status"),
    [
        ({"content_type": "base64", "classification": 0}, 200),
        ({"classification": 2}, 400),
        ({"shared_memory_region": "r", "shared_memory_byte_size": 9}, 400),
    ],
)
def test_unknown_tensor_parameters_are_ignored_unless_they_change_the_meaning(
    server, parameters, status
):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
    tensor["data"] = [base64.b64encode(picture(RED)).decode()]
    for body in (
        {"inputs": [tensor | {"parameters": parameters}]},
        {"inputs": [tensor], "outputs": [{"name": "label", "parameters": parameters}]},
    ):
        reply = server.http.post("/v2/models/colours/infer", json=body, headers=KEY)
        assert (reply.status_code, "does not support" in reply.text) == (status, status == 400)
