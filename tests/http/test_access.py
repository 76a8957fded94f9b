"""Keys, TLS, CORS, the root path and Unix sockets."""

import http.client
import json
import os
import socket
import ssl
import subprocess

import openai
import pytest

from greenroom.config import ServerConfig
from greenroom.http.app import make_app
from greenroom.http.gate import OPEN_PATHS
from tests.http.sdks import sdk_clients
from tools.live_server import LiveServer, wait_for

A, B = {"Authorization": "Bearer key-of-a"}, {"x-api-key": "key-of-b"}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = (
        "--api-key",
        "key-of-a",
        "key-of-b",
        "--admin-key",
        "key-of-admin",
        "--root-path",
        "/llm",
        "--log-level",
        "debug",
    )
    with LiveServer(tiny_model, *flags, "--allowed-origins", '["https://app.invalid"]') as server:
        yield server
        assert not any(secret in server.log for secret in ("key-of", "private words", "Traceback"))
        assert not any("key-of" in " ".join(process.cmdline()) for process in server.tree())


def test_every_route_but_the_probes_needs_a_key(server):
    routes = make_app(ServerConfig(model="m", admin_key="k")).routes
    assert {"/health", "/ready", "/ping", "/version", "/metrics", "/ui", "/ui/"} == OPEN_PATHS and len(routes) > 20
    for route in routes:
        path, body = route.path_format.format(id="x", name="x"), {} if "GET" not in route.methods else None
        for prefix, headers in (("", {}), ("/llm", {"x-api-key": "wrong"}), ("", {"Authorization": "Bearer "})):
            with server.open(prefix + path, body, headers) as reply:
                assert reply.status == (200 if path in OPEN_PATHS else 401), path
    assert server.call("/admin/restart", {}, A)[0] == server.call("/llm/admin/restart", {}, B)[0] == 401
    assert (
        server.call("/llm/v1/models", None, A)[0]
        == server.call("/status", None, {"x-api-key": "key-of-admin"})[0]
        == 200
    )


def test_a_wrong_key_is_told_from_a_missing_one(server):
    def message(path, body, headers):
        return server.call(path, body, headers)[1]["error"]["message"]

    assert "needs an API key, as `Authorization: Bearer" in message("/status", None, {"Authorization": "key-of-a"})
    assert "The API key is wrong" in message("/status", None, {"x-api-key": "key-of-c"})
    assert "The admin key is wrong" in message("/admin/restart", {}, A)


def test_the_clients_send_their_keys(server):
    chat = {"model": server.model, "messages": [{"role": "user", "content": "private words"}], "max_tokens": 1}
    first, second = sdk_clients(server, "key-of-a")
    assert first.chat.completions.create(**chat).choices and second.messages.create(**chat).content
    assert first.models.retrieve(server.model).id == server.model
    with pytest.raises(openai.AuthenticationError):
        sdk_clients(server, "wrong")[0].chat.completions.create(**chat)


def test_keys_share_neither_cached_prefixes_nor_stored_responses(server):
    request = {"prompt": "private words " * 20, "max_tokens": 1}
    replies = [server.call("/v1/completions", request, key)[1] for key in (A, A, B)]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32, 0]
    path = "/v1/responses/" + server.call("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, A)[1]["id"]
    assert (server.call(path, None, A)[0], server.call(path, None, B)[0]) == (200, 404)


@pytest.mark.parametrize(("origin", "allowed"), [("https://app.invalid", True), ("https://other.invalid", False)])
def test_cors_admits_only_the_listed_origins(server, origin, allowed):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    asked = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    connection.request("OPTIONS", "/v1/chat/completions", headers=asked)
    assert connection.getresponse().headers["Access-Control-Allow-Origin"] == (origin if allowed else None)
    connection.close()


def test_tls_with_client_certificates_and_a_key_from_the_environment(tiny_model, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = "--ssl-keyfile", key, "--ssl-certfile", certificate, "--ssl-ca-certs", certificate, "--ssl-cert-reqs", "2"

    def status(headers):
        connection = http.client.HTTPSConnection(server.url.removeprefix("https://"), context=context)
        connection.request("POST", "/v1/completions", b'{"prompt": "Hi"}', headers)
        return connection.getresponse().status

    with LiveServer(tiny_model, *flags, env=os.environ | {"VLLM_API_KEY": "key-of-a"}) as server:
        context = ssl.create_default_context(cafile=certificate)
        with pytest.raises(OSError):
            status(A)
        context.load_cert_chain(certificate, key)
        assert (status(A), status(B)) == (200, 401)


def test_a_unix_socket_replaces_a_dead_one_and_drops_a_client_that_stops_reading(tiny_model, tmp_path_factory):
    def send(body):
        connection = http.client.HTTPConnection("server")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(path))
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "Hi", "ignore_eos": True} | body))
        return connection.getresponse()

    path = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    flags = "--uds", str(path), "--max-num-queued-reqs", "1", "--stalled-client-timeout", "4"
    with LiveServer(tiny_model, *flags) as server:
        stalled = send({"max_tokens": 30000, "stream": True, "logprobs": 20})
        assert (stalled.status, send({}).status) == (200, 503)
        wait_for(lambda: send({}).status == 200)
        stalled.close()
        assert "Traceback" not in server.log
    assert not path.exists()
