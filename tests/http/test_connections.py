"""What reaches a server without a key: upgrade offers, Host headers and texts that were cut in an emoji."""

import http.client
import json
import random
import re
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from greenroom.config import ServerConfig
from greenroom.errors import parse_object
from greenroom.http.gate import Gate
from tools.live_server import LiveServer, wait_for

BODY = json.dumps({"prompt": "Hi", "max_tokens": 2, "ignore_eos": True})
OFFER = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
INNER = "GET /inner HTTP/1.1\r\nHost: localhost\r\n\r\n"
JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;
import java.net.http.HttpRequest.BodyPublishers;

class Client {
    public static void main(String[] words) throws Exception {
        var client = HttpClient.newHttpClient();
        var sized = BodyPublishers.ofString(words[1]);
        for (var body : java.util.List.of(sized, BodyPublishers.fromPublisher(sized), sized)) {
            var request = HttpRequest.newBuilder(URI.create(words[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


@pytest.fixture(scope="module")
def server(tiny_model):
    with LiveServer(tiny_model) as server:
        yield server
        assert "Traceback" not in server.log and "upgrade" not in server.log


def output_of(program, *words, home):
    if not (path := shutil.which(program)):
        pytest.skip(f"{program} is not installed")
    return subprocess.run([path, *words], env={"HOME": str(home)}, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("headers", [[], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]])
def test_curl_offers_http2_and_keeps_its_connection(server, tmp_path, headers):
    url = f"{server.url}/v1/completions"
    flags = "-q", "-s", "--http2", "-w", "\n%{http_code} %{num_connects}\n", "-d", BODY
    lines = output_of("curl", *flags, *headers, url, url, home=tmp_path).splitlines()
    assert lines[1::2] == ["200 1", "200 0"]


def test_javas_client_is_served(server, tmp_path):
    (source := tmp_path / "Client.java").write_text(JAVA_CLIENT)
    words = f"-Duser.home={tmp_path}", "-XX:TieredStopAtLevel=1", source, f"{server.url}/v1/completions", BODY
    replies = output_of("java", *words, home=tmp_path).splitlines()
    assert [json.loads(reply)["usage"]["completion_tokens"] for reply in replies] == [2, 2, 2]


@pytest.mark.parametrize("piece", [1, 7, 10_000])
def test_offers_in_a_pipeline_are_served_however_they_are_cut(server, piece):
    sized = f"Content-Length: {len(BODY)}\r\n\r\n{BODY}"
    chunked = f"Transfer-Encoding: chunked\r\n\r\n{len(BODY):x}\r\n{BODY}\r\n0\r\n\r\n"
    endings = ("Upgrade", sized), ("Upgrade", chunked), ("Upgrade, close", sized)
    data = "".join(f"{OFFER}Connection: {tokens}\r\n{rest}" for tokens, rest in endings).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), piece):
            connection.sendall(data[start : start + piece])
        with connection.makefile("rb") as replies:
            assert replies.read().count(b'"completion_tokens":2') == 3


@pytest.mark.parametrize(
    ("framing", "statuses"),
    [
        (f"Content-Length: {len(INNER)}", [b"400", b"200"]),  # its body is no JSON, and never a request
        (f"Content-Length: {len(INNER)}\r\nContent-Length: 0", [b"400"]),
        ("Content-Length: 0\r\nTransfer-Encoding: chunked", [b"400"]),
        ("Transfer-Encoding: identity", [b"400"]),
        (f"X-Folded: a\r\n Content-Length: {len(INNER)}", [b"400"]),
    ],
)
def test_an_offer_cannot_hide_a_request_in_its_body(server, framing, statuses):
    last = "GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60) as connection:
        connection.sendall(f"{OFFER}Connection: Upgrade\r\n{framing}\r\n\r\n{INNER}{last}".encode())
        with connection.makefile("rb") as replies:
            assert re.findall(rb"HTTP/1.1 (\d+)", replies.read()) == statuses


def test_leaving_ends_a_request_that_has_another_behind_it(server):
    body = json.dumps({"prompt": [[5]] * 16, "n": 128, "max_tokens": 200, "ignore_eos": True})
    before = server.metric("vllm:generation_tokens_total")
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(f"{OFFER}Content-Length: {len(body)}\r\n\r\n{body}{INNER}".encode())
        wait_for(lambda: server.metric("vllm:num_requests_running"))
    wait_for(lambda: not server.metric("vllm:num_requests_waiting") + server.metric("vllm:num_requests_running"))
    assert server.metric("vllm:generation_tokens_total") - before < 16 * 128 * 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("other.example:PORT", 403),
        ("OTHER.example.:PORT", 403),
        ("127.0.0.1.other.example:PORT", 403),
        ("localhost.other.example:PORT", 403),
        ("localhost:PORT", 200),
        ("[::1]:PORT", 200),
        ("greenroom:PORT", 200),
        ("host.docker.internal:PORT", 200),
        ("greenroom.default.svc.cluster.local:PORT", 200),
        ("proxy.example", 200),
        ("proxy.example:1", 200),
    ],
)
def test_a_page_that_points_its_name_at_the_server_is_refused(server, host, status):
    address = urlsplit(server.url)
    host = host.replace("PORT", str(address.port))
    headers = {"Host": host, "X-Forwarded-For": "127.0.0.1", "X-Forwarded-Host": "localhost"}
    for request in (
        ("GET", "/status", None, headers),
        ("POST", "/v1/completions", BODY, headers | {"Origin": f"http://{host}"}),
    ):
        connection = http.client.HTTPConnection(address.netloc)
        connection.request(*request)
        assert connection.getresponse().status == status
        connection.close()


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({"allowed_hosts": ["LLM.example"]}, {}, 200),
        ({"host": "0.0.0.0"}, {}, 200),
        ({"host": "0.0.0.0", "allowed_hosts": ["greenroom"]}, {}, 403),
        ({"api_key": ["key"]}, {"x-api-key": "key"}, 200),
        ({"admin_key": "key"}, {}, 403),
        ({"host": "::", "allowed_origins": ["*"], "allowed_methods": ["GET"]}, {"Origin": "https://a.invalid"}, 403),
    ],
)
def test_settings_decide_who_may_use_a_public_name(settings, headers, status):
    client = TestClient(Gate(Response(), ServerConfig(model="m", **settings)), "http://127.0.0.1:8000")
    assert client.post("/v1/completions", headers={"Host": "llm.example:8000"} | headers).status_code == status


def test_a_message_that_was_cut_in_an_emoji_is_served(server):
    def tokens(text):
        return server.call("/tokenize", {"messages": [{"role": "user", "content": text}]})[1]["tokens"]

    assert tokens("A fox: \ud83e") == tokens("A fox: \ufffd") != tokens("A fox: ")
    assert server.complete(prompt="\udd8a and the rest")["choices"]


def test_only_lone_surrogates_are_replaced():
    rng = random.Random(0)
    pieces = r"\ud83e", r"\uDD8A", r"\uDBFF", r"\udc00", r"\ud7ff", r"\\", r"\"", "ud83e", "é", "🦊"
    for _ in range(2000):
        text = '{"a": "' + "".join(rng.choices(pieces, k=6)) + '"}'
        expected = json.loads(text)["a"].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_object(text, "It") == {"a": expected}
