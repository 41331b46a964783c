"""What clients and the picker see through `epp gateway` when model servers fail, come and go."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.processes import in_a_loop, until
from tests.support.stack import H2C, chat_body, gateway, model_servers, nobody, pool_of

# With no scrapes, only what Envoy reports can tell the picker of a failure.
UNSCRAPED = {"metrics": {"enabled": False}, "traffic": {"algorithm": "RoundRobin"}}


@pytest.fixture(scope="module")
def front_for():
    """Gives the one gateway a fresh pool."""
    with gateway({"name": "none", "endpoints": []}) as front:
        yield front.configure_afresh


def explained(front, response):
    def ended():
        decision = front.admin("explain", id=response.headers["x-request-id"])
        return decision["state"] != "running" and decision

    return until(ended)


def left_out(front):
    return dict(explained(front, front.chat())["facts"]).get("Left out", "")


def steady_traffic(front):
    return in_a_loop(lambda: front.chat(stream=True, max_tokens=30), threads=3, pause_s=0)


@pytest.mark.parametrize("protocol", ["http", H2C])
def test_a_dead_first_choice_costs_no_request_and_is_set_aside(front_for, protocol):
    with model_servers() as [live]:
        dead = nobody()
        front = front_for({"endpoints": [dead, live.address], "appProtocol": protocol, **UNSCRAPED})
        first = front.chat(padding="x" * 9_000_000)
        assert (first.status_code, len(live.received[0].body) > 9_000_000) == (200, True)
        facts = dict(explained(front, first)["facts"])
        assert facts["Chosen"].startswith(dead)
        assert facts["Served by"].startswith(live.address)
        assert [front.chat().status_code for _ in range(6)] == [200] * 6
        until(lambda: left_out(front) == f"set aside for failing: {dead}")


def test_when_every_endpoint_is_dead_the_client_gets_503_and_the_reservation_ends(front_for):
    front = front_for({"endpoints": [nobody(), nobody()], **UNSCRAPED})
    response = front.chat()
    assert response.status_code == explained(front, response)["status"] == 503


def test_a_server_that_answers_with_errors_is_set_aside_but_never_asked_twice(front_for):
    with model_servers(2) as (broken, working):
        front = front_for(pool_of([broken, working], **UNSCRAPED))
        broken.fail("error")
        statuses = [front.chat().status_code for _ in range(6)]
        assert (statuses, len(broken.received), len(working.received)) == ([500, 200] * 3, 3, 3)
        until(lambda: broken.address in left_out(front))
        broken.fail(None)
        until(lambda: front.chat().headers.get("x-served-by") == broken.address)


@pytest.mark.parametrize("protocol", ["http", H2C])
def test_killing_a_server_fails_only_the_requests_on_it(front_for, protocol):
    with model_servers(2) as (doomed, survivor), ThreadPoolExecutor(4) as threads:
        front = front_for(pool_of([doomed, survivor], appProtocol=protocol, traffic={"algorithm": "RoundRobin"}))
        for server in doomed, survivor:
            server.fail("hang")
        held = [threads.submit(front.chat) for _ in range(4)]
        until(lambda: len(doomed.received) == len(survivor.received) == 2)
        doomed.kill()
        survivor.fail(None)
        assert sorted(request.result().status_code for request in held) == [200, 200, 503, 503]
        assert [front.chat().status_code for _ in range(10)] == [200] * 10
        assert len(survivor.received) == 12  # Resent to the last server, a request that crashes them would crash all.


def test_a_stream_that_breaks_off_does_not_look_whole(front_for):
    with model_servers() as [server]:
        front = front_for(pool_of([server]))
        server.fail("stall")
        with front.client.stream("POST", "/v1/chat/completions", json=chat_body(stream=True)) as response:
            server.kill()
            with pytest.raises(httpx.TransportError):
                response.read()
        assert explained(front, response)["state"] == "cut short"


def test_an_answer_that_is_garbage_reaches_the_client_as_it_is(front_for):
    with model_servers() as [server]:
        server.fail("garbage")
        direct = httpx.post(f"http://{server.address}/v1/chat/completions", json=chat_body())
        assert front_for(pool_of([server])).chat().content == direct.content


def test_a_client_that_leaves_frees_the_server(front_for):
    with model_servers() as [server]:
        front = front_for(pool_of([server]))
        server.fail("stall")
        with front.client.stream("POST", "/v1/chat/completions", json=chat_body(stream=True)) as response:
            next(response.iter_lines())
        until(lambda: server.open_requests == 0)
        assert explained(front, response)["state"] == "cut short"


def test_a_body_limit_that_is_raised_counts_at_once_and_for_retries_too():
    with model_servers() as [server]:
        pool = {"name": "main", "endpoints": [nobody(), server.address], **UNSCRAPED}
        with gateway(pool, limits={"maxBodyBytes": "1k"}) as front:
            assert front.chat(padding="x" * 2000).status_code == 413
            front.configure(pool)
            until(lambda: front.chat(padding="x" * 2000).status_code == 200)
            assert [front.chat(padding="x" * 9_000_000).status_code for _ in range(2)] == [200, 200]


def test_a_pool_changes_its_protocol_and_its_endpoints_under_load():
    with model_servers(2) as (old, new), gateway(pool_of([old])) as front, steady_traffic(front) as responses:
        for server, protocol, version in (old, "http", "1.1"), (old, H2C, "2"), (new, "http", "1.1"):
            front.configure(pool_of([server], appProtocol=protocol))
            until(lambda: server.received and server.received[-1].http_version == version)  # noqa: B023
    assert {(response.status_code, response.text[-8:]) for response in responses} == {(200, "[DONE]\n\n")}


def test_a_stream_outlives_changes_to_its_pools_endpoints():
    with model_servers(2) as (old, new), gateway(pool_of([old])) as front:
        old.fail("stall")
        with front.client.stream("POST", "/v1/chat/completions", json=chat_body(stream=True)) as response:
            front.configure(pool_of([new]))
            until(lambda: front.chat().headers["x-served-by"] == new.address)
            old.fail(None)
            assert response.read().endswith(b"[DONE]\n\n")


def split_over(weights, **addresses):
    endpoints = [{"address": address, "labels": {"cluster": name}} for name, address in addresses.items()]
    traffic = {"split": {"label": "cluster", "weights": weights}}
    return {"models": ["demo"], "endpoints": endpoints, "metrics": {"enabled": False}, "traffic": traffic}


def test_a_retry_never_goes_to_a_side_with_no_weight(front_for):
    with model_servers() as [drained]:
        front = front_for(split_over({"east": 1, "west": 0}, east=nobody(), west=drained.address))
        assert [front.chat().status_code for _ in range(5)] == [503] * 5
        assert not drained.received


def test_no_request_fails_or_strays_while_a_pools_endpoint_protocol_and_name_change():
    def pool(server, name, protocol):
        sides = split_over({"east": 1, "west": 0}, east=server.address, west=drained.address)
        return sides | {"name": name, "appProtocol": protocol}

    with (
        model_servers(3) as (one, other, drained),
        gateway(pool(one, "a", "http")) as front,
        in_a_loop(front.chat, threads=8, pause_s=0) as responses,
    ):
        for name, protocol in ("a", "http"), ("a", "http"), ("a", H2C), ("a", "http"), ("b", "http"), ("c", H2C):
            one, other = other, one
            front.configure(pool(one, name, protocol))
            until(lambda: {r.headers.get("x-served-by") for r in responses[-20:]} == {one.address})  # noqa: B023
    assert ({response.status_code for response in responses}, len(drained.received)) == ({200}, 0)


def test_a_model_is_spread_over_other_clusters_gateways_with_failover(front_for):
    def served(count):
        responses = [front.chat(headers={"x-session-id": str(n)}) for n in range(count)]
        return [response.headers.get("x-served-by", response.status_code) for response in responses]

    with model_servers(2) as (east, west), gateway(pool_of([east])) as in_east, gateway(pool_of([west])) as in_west:
        addresses = {"east": f"127.0.0.1:{in_east.port}", "west": f"127.0.0.1:{in_west.port}"}
        front = front_for(split_over({"east": 3, "west": 1}, **addresses))
        spread = served(100)
        assert 60 < spread.count(east.address) == 100 - spread.count(west.address) < 90

        in_west.configure(pool_of([]))  # The gateway answers, but has no servers left.
        until(lambda: in_west.chat().status_code == 503)
        assert served(100) == [east.address] * 100
        in_west.configure(pool_of([west]))
        until(lambda: west.address in served(20))

        in_east.picker.kill()
        until(lambda: not in_east.is_listening())
        assert served(30) == [west.address] * 30
