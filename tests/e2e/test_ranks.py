"""Data-parallel ranks behind one port, through real Envoy."""

import pytest

from tests.support.processes import until
from tests.support.stack import gateway, model_servers, pool_of, stack

RANK = "x-data-parallel-rank"


def listed(front):
    [pool] = front.admin("status")["pools"]
    return {endpoint["name"]: endpoint for endpoint in pool["endpoints"]}


def served(response):
    return "{x-served-by}#{x-served-by-rank}".format_map(response.raise_for_status().headers)


def test_a_conversation_keeps_to_its_rank_and_a_rank_that_is_scaled_away_costs_one_request():
    with model_servers(ranks=range(4, 8)) as [server], gateway(pool_of([server]), revealEndpoint=True) as front:
        until(lambda: len(listed(front)) == 4)
        for number in range(8):
            opening = f"{number} The tide comes in and goes out. " * 600
            first, second = front.chat(opening), front.chat(opening + "Why?")
            assert served(first) == served(second) == second.headers["x-epp-endpoint"]
            assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 4000
        name = served(second)
        assert listed(front)[name]["rank"] == int(name[-1])
        assert front.metric("epp_endpoint_in_flight_requests", model_server_endpoint=name) is not None

        front.configure(pool_of([server], traffic={"algorithm": "RoundRobin"}))
        until(lambda: front.admin("status")["pools"][0]["algorithm"] == "RoundRobin")
        server.live_ranks = 3
        until(lambda: front.chat().status_code == 400)
        until(lambda: listed(front)[f"{server.address}#7"]["health"] == "no such rank")
        assert {served(front.chat())[-1] for _ in range(8)} == {"4", "5", "6"}


@pytest.mark.parametrize("proxy", [gateway, stack])
def test_each_attempt_names_a_rank_that_its_own_server_has(proxy):
    in_turn = {"algorithm": "RoundRobin"}
    with (
        model_servers(ranks=range(4)) as [wide],
        model_servers(ranks=range(2)) as [narrow],
        model_servers() as [whole],
        proxy(pool_of([wide, narrow, whole], traffic=in_turn), revealEndpoint=True) as front,
    ):
        until(lambda: len(listed(front)) == 7)
        for failing, working in ([wide, whole], narrow), ([wide, narrow], whole):
            working.fail(None)
            for server in failing:
                server.fail("rate_limited")
            until(lambda: all(endpoint["health"] == "healthy" for endpoint in listed(front).values()))
            for server in wide, narrow, whole:
                server.received.clear()
            for _ in range(7):
                # It is never resent after a crash, so it is offered all three servers.
                response = front.client.post("/v1/responses", json={"model": "demo", "input": "Hello"})
                assert served(response).removesuffix("#0" * (working is whole)) == response.headers["x-epp-endpoint"]
            assert wide.received
            assert all(RANK in request.headers for request in (*wide.received, *narrow.received))
            assert not any(RANK in request.headers for request in whole.received)


def test_a_request_that_falls_back_to_another_pool_leaves_its_rank_behind():
    with model_servers(ranks=range(2)) as [first], model_servers() as [spare]:
        pools = (
            pool_of([first], models=["demo"], fallbackTo=[{"pool": "spare"}]),
            pool_of([spare], "spare", models=["demo"]),
        )
        with gateway(*pools) as front:
            until(lambda: front.admin("status")["pools"][0]["endpoint_count"] == 2)
            first.fail("busy")
            assert front.chat().raise_for_status().headers["x-served-by"] == spare.address
            assert RANK in first.received[-1].headers
            assert RANK not in spare.received[-1].headers
