"""What web pages and proxies send: images as text, other origins, and a prefix to the paths."""

import base64

import pytest

from polyvote.registry import Registry
from tests.support.models import GREEN, RED, colour_bundle, picture
from tests.support.server import serving

SITE, TEXT = "https://app.example", base64.b64encode(picture(RED)).decode()
FORMS = {
    "plain": TEXT,
    "data URL": f"data:image/png;base64,{TEXT}",
    "wrapped": base64.encodebytes(picture(RED)).decode(),
    "URL-safe": base64.urlsafe_b64encode(picture(RED)).decode().rstrip("="),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    Registry(folder / "home").add_version(colour_bundle(folder))
    flags = "--cors-origin", f"{SITE}/", "--root-path", "/tools/vote/", "--max-files", 2
    with serving(folder / "home", *flags) as server:
        yield server


@pytest.mark.parametrize("form", FORMS)
def test_an_image_in_json_gets_the_files_own_answer(server, form):
    [wanted] = server.predict(picture(RED)).json()["predictions"]
    [found] = server.http.post("/predict", json={"image": FORMS[form]}).json()["predictions"]
    assert found == wanted | {"filename": "image"}
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [FORMS[form]]}
    outputs = server.http.post("/v2/models/colours/infer", json={"inputs": [tensor]}).json()[
        "outputs"
    ]
    assert ["red"] in [output["data"] for output in outputs]


def test_several_images_keep_their_order_and_a_bare_data_url_works(server):
    green = {"filename": "g.png", "data": base64.b64encode(picture(GREEN)).decode()}
    found = server.http.post("/predict", json={"images": [green, TEXT]}).json()["predictions"]
    found += server.http.post("/predict", content=FORMS["data URL"]).json()["predictions"]
    assert [each["label"] for each in found] == ["green", "red", "red"]
    assert found[0]["filename"] == "g.png"


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        ({"image": "https://app.example/a.png"}, 422, "never fetches"),
        ({"image": "é!"}, 422, "base64"),
        ({"image": TEXT, "top_k": 1}, 422, "options go in the query"),
        ({"images": []}, 422, "no image"),
        ({"images": [TEXT] * 3}, 413, "may hold 2 files"),
    ],
)
def test_other_json_is_refused_with_the_reason(server, body, status, complaint):
    reply = server.http.post("/predict", json=body)
    assert (reply.status_code, complaint in reply.json()["error"]["message"]) == (status, True)


def test_only_the_named_sites_pages_may_call_and_they_cannot_change_anything(server):
    asking = {"Origin": SITE, "Access-Control-Request-Method": "POST"}
    replies = [
        server.http.options("/predict", headers=asking),
        server.predict(picture(RED), headers={"Origin": SITE}),
        server.http.delete("/ensembles/colours", headers={"Origin": SITE}),
        server.predict(picture(RED), headers={"Origin": f"{SITE}.other"}),
    ]
    found = [(r.status_code, r.headers.get("access-control-allow-origin")) for r in replies]
    assert found == [(200, SITE), (200, SITE), (401, SITE), (403, None)]


def test_the_docs_point_below_the_root_path_and_the_assets_are_found(server):
    page = server.http.get("/docs").text
    assert "'/tools/vote/openapi.json'" in page
    assert '"/tools/vote/docs/assets/' in page
    assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/tools/vote"}]
    for path in ("/", "/console/main.js", "/docs/assets/swagger-ui.css"):
        assert server.http.get(path).status_code == 200


@pytest.mark.parametrize("path", ["/", "/console/main.js"])
def test_a_browser_checks_the_consoles_files_each_time(server, path):
    assert server.http.get(path).headers["Cache-Control"] == "no-cache"
