"""Servers are drained, stopped and killed under load, behind real Envoy."""

import sys
import time
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import httpx
import pytest

from loadtest.harness.ports import free_port
from tests.support.drains import command, epp
from tests.support.processes import in_a_loop, listens, running, until
from tests.support.stack import chat_body, gateway, model_servers, pool_of, stack
from tests.support.valkey import valkey

CHAT = "/v1/chat/completions"


class Result(NamedTuple):
    sent_at_s: float
    served_by: str | None
    fell_back_for: str | None
    failure: str | None = None


def chat(front, number):
    sent_at_s = time.monotonic()
    try:
        response = front.chat(f"Question {number}", stream=bool(number % 2), max_tokens=20)
    except httpx.TransportError:
        return Result(sent_at_s, None, None, "cut")
    is_whole = response.status_code == 200 and response.text.endswith("[DONE]\n\n" if number % 2 else "}")
    # Envoy answers so if the server dies between its first token and that token's way through the picker.
    failure = "cut" if "after_response_started" in response.text else None if is_whole else response.text
    return Result(
        sent_at_s, response.headers.get("x-served-by"), response.headers.get("x-epp-fallback-reason"), failure
    )


def server_process(started, *ports):
    process = started.enter_context(running([sys.executable, "-m", "loadtest.model_server", *ports]))
    process.until(lambda: all(map(listens, ports)))
    return process


def states(front):
    endpoints = [endpoint for pool in front.admin("status")["pools"] for endpoint in pool["endpoints"]]
    return {
        each["address"]: (each["out_of_service"], each["in_flight"]) for each in endpoints if each["out_of_service"]
    }


@pytest.mark.parametrize(("deployment", "servers", "scraped"), [(gateway, 3, False), (stack, 5, True)])
def test_a_server_is_drained_and_stopped_and_then_its_pool_is_killed_and_only_open_streams_fail(
    deployment, servers, scraped
):
    """With no scrapes, only the requests that meet the kill tell of it. In the larger pool some meet it twice."""
    ports = [free_port() for _ in range(servers)]
    addresses = [f"127.0.0.1:{port}" for port in ports]
    main = {"name": "main", "models": ["demo"], "endpoints": addresses, "metrics": {"enabled": scraped}}
    main |= {"traffic": {"algorithm": "RoundRobin"}, "fallbackTo": [{"pool": "spare", "model": "small"}]}
    with ExitStack() as started:
        first = server_process(started, ports[0])
        rest = server_process(started, *ports[1:])
        spare = started.enter_context(model_servers(models=["small"]))
        front = started.enter_context(deployment(main, pool_of(spare, "spare", models=["small"])))
        numbers = count()
        with in_a_loop(lambda: chat(front, next(numbers)), threads=12, pause_s=0) as results:
            until(lambda: {result.served_by for result in results} >= set(addresses))
            assert "safe to stop" in epp("drain", addresses[0], front).stdout
            first.kill()
            first.wait()
            stopped_at_s = time.monotonic()
            until(lambda: sum(result.sent_at_s > stopped_at_s for result in results) > 24)
            assert not [result for result in results if result.failure or result.fell_back_for]
            assert front.metric("epp_served_elsewhere_total") == 0

            rest.kill()
            rest.wait()
            killed_at_s = time.monotonic()
            until(lambda: sum(result.fell_back_for == "no_endpoints" for result in results) > 24)
    failed = [result for result in results if result.failure]
    assert all(result.failure == "cut" and result.sent_at_s < killed_at_s for result in failed), failed
    assert {result.served_by for result in results if result.sent_at_s > killed_at_s} == {spare[0].address}
    assert "servers_failed" in {result.fell_back_for for result in results}


def test_the_command_shows_what_is_left_and_a_removed_endpoint_is_seen_until_its_stream_ends():
    with model_servers(2) as (old, new), gateway(pool_of([old])) as front:
        old.fail("stall")
        with front.client.stream("POST", CHAT, json=chat_body(stream=True)) as response:
            gave_up = epp("drain", old.address, front, "--timeout", "0s", status=1)
            assert "1 request in flight" in gave_up.stdout
            assert "Pool main has no endpoint left" in gave_up.stderr
            assert states(front) == {old.address: ("draining", 1)}
            assert front.metric("epp_endpoint_drained") == 1

            front.configure(pool_of([new]))
            until(lambda: states(front) == {old.address: ("removed", 1)})
            assert front.metric("epp_endpoint_in_flight_requests", model_server_endpoint=old.address) == 1
            front.configure(pool_of([new], "renamed"))
            until(lambda: [pool["removed"] for pool in front.admin("status")["pools"]] == [False, True])
            assert states(front) == {old.address: ("removed", 1)}
            with running(command("drain", old.address, front)) as waiting:
                waiting.until(lambda: "Waiting for 1 request in flight" in waiting.output)
                old.fail(None)
                assert response.read().endswith(b"[DONE]\n\n")
                assert waiting.wait(60) == 0
        assert states(front) == {}
        assert old.address in front.admin("status")["pools"][0]["notes"]["drained"]


def test_a_drain_outlives_a_kill_of_the_gateway():
    def served():
        return {front.chat().headers["x-served-by"] for _ in range(4)}

    with (
        model_servers(2) as (drained, other),
        gateway(pool_of([drained, other], traffic={"algorithm": "RoundRobin"}, warmUp=0)) as front,
    ):
        epp("drain", drained.address, front, "--no-wait")
        front.picker.kill()
        until(lambda: not front.is_listening() and not listens(front.admin_port))
        with running(front.picker.args) as restarted:
            restarted.until(lambda: "Listening on" in restarted.output)
            assert served() == {other.address}
            epp("undrain", drained.address, front)
            assert served() == {drained.address, other.address}


def test_a_drain_reaches_every_replica_and_waits_for_their_streams():
    port = free_port()
    with valkey(port), model_servers() as [server], ExitStack() as started:
        store = {"url": f"redis://127.0.0.1:{port}", "group": "test"}
        pool = pool_of([server], metrics={"enabled": False})
        first, second = (started.enter_context(stack(pool, store=store)) for _ in range(2))
        until(lambda: first.metric("epp_store_peers") == 1)
        server.fail("stall")
        with (
            second.client.stream("POST", CHAT, json=chat_body(stream=True)) as response,
            running(command("drain", server.address, first)) as waiting,
        ):
            waiting.until(lambda: states(second) and "1 request in flight, 1 other replica" in waiting.output)
            assert second.chat().status_code == 503
            server.fail(None)
            assert response.read().endswith(b"[DONE]\n\n")
            assert waiting.wait(60) == 0
        epp("undrain", server.address, second)
        until(lambda: first.chat().status_code == 200)
