"""`epp serve` behind real Envoy with 64 KiB windows: each transport in each body mode."""

import json

import pytest

from tests.support.processes import until
from tests.support.stack import H2C, chat_body, model_servers, pool_of, stack

MODES = ["FULL_DUPLEX_STREAMED", "BUFFERED"]
TRANSPORTS = ["h2", "grpcio"]


@pytest.fixture(scope="module")
def servers():
    """By the HTTP version of their pool, which is also their model's name."""
    with model_servers(models=["1.1"]) as [http1], model_servers(models=["2"]) as [http2]:
        yield {"1.1": http1, "2": http2}


@pytest.fixture(scope="module", params=[(t, mode) for t in TRANSPORTS for mode in MODES], ids="-".join)
def front(request, servers):
    transport, mode = request.param
    rewrite = {"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "1.1"}]}
    http1 = pool_of([servers["1.1"]], "http1", models=["1.1"], modelRewrites=[rewrite])
    http2 = pool_of([servers["2"]], "http2", models=["2"], appProtocol=H2C)
    with stack(http1, http2, flags=["--transport", transport], body_mode=mode) as front:
        yield front


def body_of(size, model):
    """Spaced and ordered as no encoder would write it. The bulk is an image, as in real bodies of megabytes."""
    start = f'{{"stream":true , "model":"{model}","messages":[{{"role":"user","content":"é","image_url":"'.encode()
    return start.ljust(size - 4, b"A") + b'"}]}'


@pytest.mark.parametrize("version", ["1.1", "2"])
@pytest.mark.parametrize("size", [100, 65_536, 400_000, 9_000_000])
def test_a_body_arrives_unchanged_over_its_pools_protocol(front, servers, size, version):
    body = body_of(size, version)
    response = front.client.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.text.count("data: ")) == (200, 18)
    assert response.text.endswith("data: [DONE]\n\n")
    received = servers[version].received.pop()
    assert (received.http_version, len(received.body), received.body == body) == (version, size, True)


def test_a_body_of_unknown_length_arrives_unchanged(front, servers):
    body = body_of(200_000, "1.1")
    pieces = (body[at : at + 7001] for at in range(0, len(body), 7001))
    assert front.client.post("/v1/chat/completions", content=pieces).status_code == 200
    assert servers["1.1"].received.pop().body == body


def test_a_long_reply_arrives_whole(front):
    reply = front.chat(model="2", max_tokens=20_000).json()
    assert len(reply["choices"][0]["message"]["content"]) == 80_000


def test_a_token_is_not_held_back_for_the_next(front, servers):
    server = servers["1.1"]
    server.fail("stall")
    with front.client.stream("POST", "/v1/chat/completions", json=chat_body(model="1.1", stream=True)) as response:
        assert next(response.iter_lines()).startswith("data: ")
    until(lambda: server.open_requests == 0)
    server.fail(None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_rewritten_model_keeps_its_public_name(front, servers, stream):
    response = front.chat(model="alias", stream=stream)
    assert json.loads(servers["1.1"].received.pop().body)["model"] == "1.1"
    assert '"model":"alias"' in response.text
    assert '"model":"1.1"' not in response.text


def test_an_unknown_model_is_refused(front):
    response = front.chat(model="other")
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")


def test_a_client_cannot_choose_its_destination(front, servers):
    response = front.chat(model="1.1", headers={"x-gateway-destination-endpoint": servers["2"].address})
    assert response.headers["x-served-by"] == servers["1.1"].address


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_with_headers_alone_the_picker_still_spreads_requests(transport):
    body = body_of(400_000, "demo")
    with model_servers(2) as servers:
        pool = pool_of(servers, traffic={"algorithm": "RoundRobin"})
        with stack(pool, flags=["--transport", transport], body_mode="NONE") as front:
            for _ in range(4):
                assert front.client.post("/v1/chat/completions", content=body).text.endswith("[DONE]\n\n")
        assert [[request.body == body for request in server.received] for server in servers] == [[True, True]] * 2
