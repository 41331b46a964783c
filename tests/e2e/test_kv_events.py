"""KV events and peer pull through real Envoy."""

import asyncio
import subprocess
from contextlib import AsyncExitStack
from random import Random

import httpx
import pytest

from loadtest.kv_events import accuracy
from tests.support.processes import EPP
from tests.support.stack import gateway, model_servers, pool_of

PEER = "x-kv-cache-source-host-port"
SESSION = "x-session-id"


@pytest.fixture(scope="module")
def fleet():
    with model_servers(2, kv_events=True) as servers:
        traffic = {"endpointOverride": {"type": "Header", "headers": [{"name": "x-on"}]}}
        with gateway(pool_of(servers, traffic=traffic, kvOffload={"peerPull": {}})) as front:
            front.picker.until(lambda: all(server.publishers[0].subscriptions for server in servers))
            yield servers, front


def sent_to(server, front, text, headers=None, **fields):
    """The headers that the server got, and the picker's explanation."""
    response = front.chat(text, {"x-on": server.address, **(headers or {})}, **fields).raise_for_status()
    assert SESSION not in response.headers
    return server.received[-1].headers, front.admin("explain", id=response.headers["x-request-id"])


def test_a_request_is_stamped_unless_its_client_has_a_session_id(fleet):
    (server, _), front = fleet

    def session(headers=None, **fields):
        return sent_to(server, front, "hello", headers, **fields)[0].get(SESSION)

    assert session().startswith("epp-")
    assert session() != session({"x-llm-d-inference-fairness-id": "another"})
    assert session({SESSION: "mine"}) == "mine"
    assert session(session_id="mine") is None
    assert session(vllm_xargs={"session_id": "mine"}) is None


def test_status_and_explain_say_that_a_hit_is_known(fleet):
    (server, _), front = fleet
    text = "known " * 2000

    def is_known_hit():
        _, why = sent_to(server, front, text)
        return why["expected_cached_is_known"] and why["expected_cached"] > 0.9 and why

    why = front.picker.until(is_known_hit)
    assert "(known from KV events)" in dict(why["facts"])["Cache hit"]
    status = subprocess.run([*EPP, "status", f"--admin-port={front.admin_port}"], capture_output=True, text=True)
    assert any(server.address in line and "known, offloads" in line for line in status.stdout.splitlines())


def test_the_peer_that_holds_a_prefix_is_named_and_a_client_cannot_name_one(fleet):
    (first, second), front = fleet
    text = "pulled " * 2000
    headers, _ = sent_to(first, front, text, {PEER: second.address})
    assert PEER not in headers
    headers, why = sent_to(second, front, text)
    assert headers[PEER] == first.address
    assert f"from {first.address}" in dict(why["facts"])["Loaded"]


def test_the_accuracy_measure_sees_a_reset_mislead_only_the_estimate():
    async def worst_errors(front, server):
        urls = front.url, f"http://127.0.0.1:{front.admin_port}", f"http://{server.address}"
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(httpx.AsyncClient(base_url=url, timeout=60)) for url in urls]
            errors = await accuracy.errors(accuracy.Clients(*clients), accuracy.TROUBLES[-1], 70, 1, Random(1))
        return sum(error > 0.3 for error in errors)

    misled = {}
    for events in True, False:
        with model_servers(kv_events=events, speed=1000) as [server], gateway(pool_of([server])) as front:
            front.picker.until(lambda: all(publisher.subscriptions for publisher in server.publishers))
            misled[events] = asyncio.run(worst_errors(front, server))
    assert misled[True] <= 1 < misled[False]  # The reset may reach the picker after the next request.
