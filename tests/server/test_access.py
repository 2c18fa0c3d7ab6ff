import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.models import RED, colour_bundle, picture
from tests.support.server import ADMIN, serving, with_own_mounts

PROXIED = {"Host": "lab.example", "Origin": "https://lab.example", "X-Forwarded-For": "192.0.2.1"}


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def test_every_route_that_changes_something_needs_a_token(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    others = {
        path: ways for path, ways in paths.items() if not path.endswith(("/predict", "/infer"))
    }
    changes = [
        (method, path) for path, ways in others.items() for method in ways if method != "get"
    ]
    assert len(changes) == 12
    for method, path in changes:
        for headers in ({}, bearer("wrong"), {"Authorization": "Basic secret"}):
            reply = server.http.request(method, re.sub("{.*?}", "1", path), headers=headers)
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize(("token", "status"), [("wrong", b"401"), ("secret", b"413")])
def test_credentials_and_length_are_checked_before_any_body_arrives(server, token, status):
    head = f"POST /members HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
    url = server.http.base_url
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(f"{head}Content-Length: {10**12}\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == status


def test_the_server_listens_on_loopback_only(server):
    connections = psutil.Process(server.process.pid).net_connections()
    assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("header", "local", "foreign"),
    [
        ("Host", "LocalHost:8000", "localhost.example"),
        ("Host", "[::1]:8000", "127.0.0.1.example:8000"),
        ("Origin", "http://127.0.0.1:3000", "https://lab.example"),
        ("Origin", "http://app.localhost", "null"),
        ("X-Forwarded-Host", "localhost", "localhost, lab.example"),
        ("X-Forwarded-For", "::1", "192.0.2.1"),
        ("X-Real-IP", "::ffff:127.0.0.1", "2001:db8::1"),
        ("Forwarded", 'for="[::1]:80";proto=http', "for=127.0.0.1;Host=lab.example"),
    ],
)
def test_with_no_key_only_local_names_are_answered(server, header, local, foreign):
    assert server.predict(picture(RED), headers={header: local}).status_code == 200
    refusal = server.predict(picture(RED), headers={header: foreign})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "forbidden")
    paths = ("/", "/ensembles", "/health")
    assert [server.http.get(p, headers={header: foreign}).status_code for p in paths] == [
        403,
        403,
        200,
    ]


def test_a_final_slash_makes_no_difference_to_a_prediction(server):
    reply = server.http.post("/predict/", content=picture(RED) + bytes(3 << 19))
    assert reply.json()["predictions"][0]["label"] == "red"


@pytest.mark.parametrize("has_token", [True, False])
def test_a_read_only_home_is_served(registry, home, tmp_path, cli, has_token):
    registry.add_version(colour_bundle(tmp_path))
    token = cli("token", "--json").json()["admin_token"] if has_token else "unknown"
    read_only = with_own_mounts(f'mount --bind -o ro {home} {home}; exec "$@"')
    with serving(home, token="", wrapper=read_only) as server:
        assert server.predict(picture(RED)).status_code == 200
        refusal = server.http.delete("/ensembles/colours", headers=bearer(token))
        assert refusal.status_code == (507 if has_token else 401)


def test_another_address_turns_generated_credentials_on(registry, tmp_path, cli):
    registry.add_version(colour_bundle(tmp_path))
    with serving(registry.home, "--host", "0.0.0.0", token="") as server:
        secrets = cli("token", "--json").json()
        key, admin = bearer(secrets["api_key"]), bearer(secrets["admin_token"])
        for path in ("/ensembles", "/members", "/metrics"):
            statuses = [
                server.http.get(path, headers=each | PROXIED).status_code
                for each in ({}, key, admin)
            ]
            assert statuses == [401, 200, 200]
        assert [server.predict(picture(RED), headers=h).status_code for h in ({}, key)] == [
            401,
            200,
        ]
        unloads = [server.http.post("/ensembles/colours/unload", headers=h) for h in (key, admin)]
        assert [reply.status_code for reply in unloads] == [401, 200]
        assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
        assert not any(secret in str(server.log()) for secret in secrets.values())
    modes = [file.stat().st_mode & 0o777 for file in (registry.home / "credentials").iterdir()]
    assert modes == [0o600] * 3


def test_public_opens_reads_but_not_changes(home):
    with serving(home, "--host", "0.0.0.0", "--public") as server:
        assert server.http.get("/ensembles", headers=PROXIED).json() == {"ensembles": []}
        assert server.http.delete("/ensembles/any").status_code == 401


def test_the_docs_page_loads_nothing_from_outside(server):
    page = server.http.get("/docs").text
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(assets) == 3
    assert all(asset.startswith("/docs/") for asset in assets)
    assert all(server.http.get(asset).status_code == 200 for asset in assets)


def test_schemathesis_finds_no_server_error(registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path, "0"))  # the simplest name, which it will hit
    with serving(registry.home) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--header", f"Authorization: {ADMIN['Authorization']}", "--seed", "0"]
        command += ["--checks", "not_a_server_error,response_schema_conformance"]
        command += ["--max-examples", "15", "--phases", "coverage,fuzzing"]
        run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
        assert run.returncode == 0, run.stdout
        assert server.metric("polyvote_requests_total") > 200
