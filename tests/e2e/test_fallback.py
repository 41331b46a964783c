"""A request that its pool's servers fail goes to the next pool through real Envoy, before the failure is known."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import yaml

from epp.dataplane.auth.keys import hash_of
from epp.proxies.envoy_config import pool_cluster
from loadtest.harness.ports import free_port
from tests.support.processes import until
from tests.support.stack import H2C, chat_body, envoy_running, gateway, model_servers, nobody, pool_of, stack

CHAT = "/v1/chat/completions"
UNSCRAPED = {"metrics": {"enabled": False}}  # So that only Envoy can tell the picker of a failure.
KEYS = {"any": {}, "only-demo": {"models": ["demo"]}}


@pytest.fixture(scope="module")
def servers():
    with model_servers() as [main], model_servers(models=["small"]) as [spare]:
        yield main, spare


@pytest.fixture
def main(servers):
    servers[0].start()
    servers[0].fail(None)
    servers[0].received.clear()
    return servers[0]


@pytest.fixture
def spare(servers):
    servers[1].fail(None)
    servers[1].received.clear()
    return servers[1]


@pytest.fixture(
    scope="module",
    params=[gateway, stack, partial(stack, body_mode="BUFFERED")],
    ids=["gateway", "serve", "serve buffered"],
)
def deployment(request, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    listed = [{"name": name, "sha256": hash_of(name), **settings} for name, settings in KEYS.items()]
    keys.write_text(yaml.safe_dump({"version": 1, "keys": listed}))
    # A rendered Envoy must know from the start that pools fall back. The gateway learns it from a reload.
    first = pool_of([], "first", models=["demo"], fallbackTo=[] if request.param is gateway else [{"pool": "none"}])
    with request.param(first, pool_of([], "none"), apiKeysFile=str(keys)) as front:
        front.client.headers["authorization"] = "Bearer any"
        yield front, str(keys), request.param is gateway


@pytest.fixture
def front_for(deployment, spare):
    """Gives the one picker a fresh pool of these addresses, which falls back to a pool that takes no cache salt."""
    front, keys, follows_changes = deployment

    def configured(*addresses):
        first = {"models": ["demo"], "endpoints": addresses, "fallbackTo": [{"pool": "spare"}]}
        protocol = H2C if follows_changes else "http"
        second = pool_of([spare], "spare", models=["small"], cacheSalt=False, appProtocol=protocol)
        return front.configure_afresh(first | UNSCRAPED, second, apiKeysFile=keys)

    return configured


def test_the_next_pool_gets_the_clients_own_request_and_the_client_is_told(front_for, spare):
    dead = nobody(), nobody()
    front = front_for(*dead)
    requests_before = front.metric("llm_d_epp_request_total") or 0
    body = chat_body(padding="x" * 9_000_000)
    response = front.client.post(
        f"{CHAT}?trace=1", json=body, headers={"x-mine": "kept", "origin": "https://chat.test"}
    )
    assert (response.status_code, response.json()["model"]) == (200, "small")
    assert response.headers["x-epp-fallback-pool"] == "spare"
    assert response.headers["x-epp-fallback-reason"] == "servers_failed"
    assert response.headers["access-control-allow-origin"] == "https://chat.test"
    [received] = spare.received
    assert json.loads(received.body) == body | {"model": "small"}  # Without the first pool's salt.
    assert received.headers["x-mine"] == "kept"
    assert not [name for name in received.headers if name.startswith(("x-epp", "x-envoy", "authorization", "origin"))]

    why = until(lambda: (why := front.admin("explain", id=response.headers["x-request-id"]))["status"] and why)
    assert all(f"{address} gave no answer" in dict(why["facts"])["Fell back"] for address in dead)
    assert front.metric("epp_fallbacks_total", to_pool="spare", reason="servers_failed") == 1
    assert front.metric("llm_d_epp_request_total") == requests_before + 1

    # Once the pool is known to be failing, its endpoints are not even tried.
    until(lambda: front.chat().raise_for_status().headers["x-epp-fallback-reason"] == "no_endpoints")


def test_a_stream_that_falls_back_is_billed_once_and_exactly_for_the_model_that_served(front_for):
    def billed(count):
        rows = front.admin("usage")["rows"]
        return Counter({model: sum(row[count] for row in rows if row["model"] == model) for model in ("demo", "small")})

    front = front_for(nobody())
    until(lambda: not any(pool["in_flight"] for pool in front.admin("status")["pools"]))
    requests, output_tokens = billed("requests"), billed("output_tokens")
    assert "usage" not in front.chat(stream=True).text
    assert until(lambda: billed("output_tokens") - output_tokens) == {"small": 4}
    assert billed("requests") - requests == {"small": 1}


def test_what_falls_back_is_what_would_be_resent(front_for, main, spare):
    front = front_for(main.address)
    for fault, status in ("rate_limited", 200), ("bad_gateway", 200), ("reset", 200), ("error", 500):
        main.fail(fault)
        assert front.chat(fault, stream=True).status_code == status, fault
        main.fail(None)
        assert until(lambda: "x-epp-fallback-pool" not in front.chat().headers)

    main.fail("reset")  # The engine may have stored the response.
    assert front.client.post("/v1/responses", json={"model": "demo", "input": "hello"}).status_code == 503
    assert front.chat(headers={"authorization": "Bearer only-demo"}).status_code == 503

    spare.fail("error")
    response = front.chat()
    assert (response.status_code, response.headers["x-epp-fallback-pool"]) == (500, "spare")


def test_a_stream_that_has_no_headers_yet_when_the_last_server_dies_falls_back(front_for, main):
    front = front_for(main.address)
    main.fail("hang")
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(front.chat, stream=True)
        until(lambda: main.received)
        main.kill()
        response = pending.result()
    assert (response.headers["x-epp-fallback-pool"], response.text[-8:]) == ("spare", "[DONE]\n\n")


def test_a_client_cannot_begin_a_second_pass(deployment):
    response = deployment[0].client.get("/_second_pass", headers={"x-epp-second-pass": "1", "authorization": ""})
    assert response.status_code in (401, 404)


def test_a_server_that_asks_for_a_second_pass_does_not_have_the_request_sent_elsewhere(front_for, spare):
    class Marking(BaseHTTPRequestHandler):
        def do_POST(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nx-epp-second-pass: 1\r\ncontent-length: 0\r\n\r\n")
            self.rfile.read()

    with ThreadingHTTPServer(("127.0.0.1", 0), Marking) as server, ThreadPoolExecutor() as threads:
        threads.submit(server.serve_forever)
        try:
            response = front_for(f"127.0.0.1:{server.server_port}").chat()
        finally:
            server.shutdown()
    assert (response.status_code, len(spare.received)) == (503, 0)


def test_a_request_that_fails_before_envoy_has_any_of_its_body_falls_back_whole(spare):
    """A cluster with no members fails it on its headers, as a refused connection can."""
    first = {"name": "main", "endpoints": [nobody()], "appProtocol": H2C, **UNSCRAPED}
    second = pool_of([spare], "spare", models=["small"])
    with stack(first | {"fallbackTo": [{"pool": "spare"}]}, second) as front:
        bootstrap = json.loads(front.envoy.args[-1])
        resources = bootstrap["static_resources"]
        resources["listeners"][0]["address"]["socket_address"]["port_value"] = port = free_port()
        empty = pool_cluster("models-h2c", H2C, [])
        resources["clusters"] = [empty if each["name"] == empty["name"] else each for each in resources["clusters"]]
        with envoy_running(bootstrap, port):
            body = chat_body(padding="x" * 9_000_000)
            response = httpx.post(f"http://127.0.0.1:{port}{CHAT}", json=body, timeout=60)
    assert (response.status_code, response.headers["x-epp-fallback-reason"]) == (200, "servers_failed"), response.text
    assert json.loads(spare.received[0].body) == body | {"model": "small"}
