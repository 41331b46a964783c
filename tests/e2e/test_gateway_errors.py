"""The errors that Envoy makes itself, and offers of an upgrade, as the official clients and raw ones meet them."""

import http.client
import json
import socket
from contextlib import closing, contextmanager

import anthropic
import openai
import pytest

from loadtest.harness.ports import free_port
from tests.support.processes import until
from tests.support.stack import chat_body, envoy, gateway, model_servers, pool_of, stack

QUESTION = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
WEBSOCKET = {
    "connection": "Upgrade",
    "upgrade": "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@pytest.fixture(scope="module")
def server():
    with model_servers() as [server]:
        yield server


@pytest.fixture(scope="module")
def front(server):
    dead = {"name": "dead", "models": ["dead"], "endpoints": [f"127.0.0.1:{free_port()}"]}
    with gateway(dead | {"metrics": {"enabled": False}}, pool_of([server])) as front:
        yield front


def both_clients_get(port, status, code, model="demo", prefix="", **options):
    """Gives the headers of each client's error."""
    url, unretried = f"http://127.0.0.1:{port}{prefix}", {"api_key": "none", "max_retries": 0}
    with openai.OpenAI(base_url=f"{url}/v1", **unretried) as client, pytest.raises(openai.APIStatusError) as one:
        client.chat.completions.create(model=model, **QUESTION, **options)
    assert (one.value.status_code, one.value.code) == (status, code)

    with anthropic.Anthropic(base_url=url, **unretried) as client, pytest.raises(anthropic.APIStatusError) as other:
        client.messages.create(model=model, **QUESTION, **options)
    body, headers = other.value.body, other.value.response.headers
    kind = {404: "not_found_error", 504: "timeout_error", 431: "invalid_request_error"}.get(status, "api_error")
    assert (other.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert body["error"]["message"] == one.value.body["message"]
    assert other.value.request_id == body["request_id"] == headers.get("x-request-id")
    assert headers["content-type"] == one.value.response.headers["content-type"] == "application/json"
    return one.value.response.headers, headers


@contextmanager
def asked(front, method, path, headers, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", front.port, timeout=20)) as connection:
        connection.request(method, path, body, headers)
        yield connection.getresponse()


def test_when_every_server_is_down(front):
    for headers in both_clients_get(front.port, 503, "no_endpoints", model="dead"):
        assert (headers["retry-after"], "x-request-id" in headers) == ("1", True)


def test_when_the_picker_is_down():
    with envoy(free_port(), port := free_port()):
        for headers in both_clients_get(port, 503, "picker_unavailable"):
            assert headers["retry-after"] == "1"


def test_when_no_answer_comes_in_time():
    with model_servers(2) as servers, stack(pool_of(servers), listener={"idle_timeout_s": 1}) as front:
        for server in servers:
            server.fail("hang")
        both_clients_get(front.port, 504, "timeout")


def test_a_path_that_is_not_forwarded(front):
    for headers in both_clients_get(front.port, 404, "path_not_forwarded", prefix="/wrong"):
        assert "retry-after" not in headers


def test_headers_that_are_too_large(front):
    both_clients_get(front.port, 431, "headers_too_large", extra_headers={"x-large": "a" * 62_000})


def test_a_body_that_envoy_cannot_buffer(server):
    with stack(pool_of([server]), body_mode="BUFFERED", limits={"maxBodyBytes": "1k"}) as front:
        response = front.client.post("/v1/messages", content=iter([b" " * 100_000, b"{}"]))
        assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "sent",
    [
        b"\x00\x01 nonsense\r\n\r\n",
        b"GET /v1/models HTTP/1.1\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: many\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ntransfer-encoding: gzip\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n",
        b"OPTIONS * HTTP/1.1\r\nhost: a\r\n\r\n",
    ],
)
def test_a_request_that_is_not_valid_http(front, sent):
    with socket.create_connection(("127.0.0.1", front.port), timeout=20) as connection:
        connection.sendall(sent)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert (response.status >= 400, response.headers["content-type"]) == (True, "application/json")
        assert json.load(response)["error"]["message"]


def test_openais_paths_get_openais_shape_alone(front):
    body = front.chat(model="dead").json()
    assert (body.keys(), body["error"].keys()) == ({"error"}, {"message", "type", "param", "code"})


def test_a_clients_request_id_stays_text_in_an_error(front):
    request_id = '"}, %REQ(x)% \\'
    response = front.client.get("/v1/messages/wrong", headers={"x-request-id": request_id})
    assert response.json()["request_id"] == response.headers["request-id"] == request_id


def test_a_servers_own_error_is_left_as_it_is(front):
    response = front.chat(max_tokens=-1)
    assert response.json()["error"]["type"] == "BadRequestError"
    until(lambda: front.admin("explain", id=response.headers["x-request-id"])["status"] == 400)


def test_a_websocket_on_responses_gets_426(front):
    with asked(front, "GET", "/v1/responses", WEBSOCKET) as response:
        assert (response.status, json.load(response)["error"]["code"]) == (426, "unsupported_protocol")


@pytest.mark.parametrize(
    "offer",
    [
        WEBSOCKET,
        {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQAAP__"},
        {"connection": "Upgrade", "upgrade": "TLS/1.2"},
        {"connection": "keep-alive, upgrade", "upgrade": "h2c, something/1"},
        {"connection": "upgrade", "upgrade": ""},
        {"connection": "upgrade", "upgrade": "é"},
        {"connection": "upgrade"},
        {"upgrade": "websocket"},
    ],
    ids=lambda offer: ascii(offer.get("upgrade")),
)
def test_an_offer_of_an_upgrade_changes_nothing(front, server, offer):
    with asked(front, "GET", "/v1/models", offer) as response:
        assert response.status == 200
    body = json.dumps(chat_body(input="Hello")).encode()
    for path in "/v1/chat/completions", "/v1/responses":
        with asked(front, "POST", path, offer, body) as response:
            assert (response.status, server.received[-1].body) == (200, body)
            assert "upgrade" not in server.received[-1].headers


def test_no_x_envoy_header_of_a_clients_is_obeyed_or_passed_on(front, server):
    claims = ["upstream-rq-timeout-ms", "upstream-stream-duration-ms", "attempt-count", "original-path", "anything"]
    response = front.chat(max_tokens=400, headers={f"x-envoy-{name}": "1" for name in claims})
    assert response.status_code == 200
    assert not [name for name in server.received[-1].headers if name.startswith("x-envoy")]
