"""One server of four goes wrong, under default settings, and clients should hardly notice."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx
import pytest
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from tests.support.processes import in_a_loop, until
from tests.support.stack import chat_body, gateway, model_servers, pool_of, stack

SYSTEM_PROMPT = "Answer as the lighthouse keeper would. " * 630  # 24 KB.
QUESTIONS = count()


@pytest.fixture(scope="module")
def running_gateway():
    with gateway({"name": "none", "endpoints": []}) as front:
        yield front


@pytest.fixture
def fleet(running_gateway):
    """Gives the one gateway a fresh pool, and gives that pool's servers."""

    @contextmanager
    def configured(size=4, server_options=None, **settings):
        with model_servers(size, **server_options or {}) as servers:
            running_gateway.configure_afresh(pool_of(servers, **settings))
            until(lambda: set(health(running_gateway).values()) == {"healthy"})
            yield running_gateway, servers

    return configured


def health(front):
    return {endpoint["address"]: endpoint["health"] for endpoint in front.admin("status")["pools"][0]["endpoints"]}


def ask(front, question=None, timeout_s=60, **fields):
    """The response, or None if it did not come whole."""
    messages = [
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": question or f"{next(QUESTIONS)}?"},
    ]
    try:
        return front.client.post("/v1/chat/completions", json=chat_body(messages=messages, **fields), timeout=timeout_s)
    except httpx.TransportError:
        return None


def holder_of_the_prompt(front, servers):
    address = ask(front).headers["x-served-by"]
    return next(server for server in servers if server.address == address)


def statuses(responses):
    return [response and response.status_code for response in responses]


@pytest.mark.parametrize(
    ("fault", "metrics", "stream"),
    [
        ("hang", "live", False),
        ("hang", "silent", False),
        ("hang", "frozen", True),
        ("hang_after_headers", "live", True),
        ("hang_after_headers", "frozen", False),
    ],
)
def test_a_server_that_never_answers_loses_at_most_three_requests(fleet, fault, metrics, stream):
    with fleet() as (front, servers):
        hung = holder_of_the_prompt(front, servers)
        hung.fail(fault, metrics=metrics)
        hung.received.clear()
        for number in range(24):
            lost = len(hung.received)
            if not ask(front, f"question {number}", timeout_s=2, stream=stream) and len(hung.received) > lost:
                assert ask(front, f"question {number}", stream=stream).headers["x-served-by"] != hung.address
        assert 1 <= len(hung.received) <= 3
        while (
            health(front)[hung.address] != "stalled"
        ):  # One lost request may have moved the prompt, and proved nothing.
            ask(front, timeout_s=2, stream=stream, tools=[next(QUESTIONS)])
            assert len(hung.received) <= 3


@pytest.mark.parametrize(
    "slow_request",
    [{"question": "a long document " * 20_000, "stream": True}, {"max_tokens": 500}],
    ids=["long prefill", "long unstreamed reply"],
)
def test_a_slow_request_ejects_nobody(fleet, slow_request):
    with fleet(server_options={"speed": 1}) as (front, _), in_a_loop(lambda: front.chat(f"{next(QUESTIONS)}")):
        with in_a_loop(lambda: set(health(front).values()), pause_s=0.1) as seen:
            response = ask(front, **slow_request)
        assert (response.status_code, response.elapsed.total_seconds() > 2) == (200, True)
        assert set.union(*seen) <= {"healthy", "no metrics"}


@pytest.mark.parametrize("fault", ["unauthorized", "forbidden", "rate_limited", "bad_gateway", "busy", "reset"])
def test_a_server_that_refuses_or_resets_costs_no_request(fleet, fault):
    with fleet() as (front, servers), ThreadPoolExecutor(3) as clients:
        broken = holder_of_the_prompt(front, servers)
        broken.fail(fault)
        responses = list(clients.map(lambda _: ask(front, stream=True), range(105)))
        assert statuses(responses) == [200] * 105
        assert 1 < len(broken.received) < 20


def test_in_a_pool_of_two_a_server_that_resets_costs_no_request(fleet):
    with fleet(2, traffic={"algorithm": "RoundRobin"}) as (front, [broken, _]):
        broken.fail("reset")
        assert statuses(ask(front) for _ in range(12)) == [200] * 12
        assert broken.received


BY_USER = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Body", "bodyField": "user"}}


@pytest.mark.parametrize(("fault", "stream"), [("hang", False), ("hang_after_headers", True)])
def test_of_a_burst_on_a_hung_server_all_but_three_are_served_by_another(fleet, fault, stream):
    with fleet(traffic=BY_USER) as (front, servers), ThreadPoolExecutor(8) as clients:
        home = front.chat(user="one").headers["x-served-by"]
        [hung] = [server for server in servers if server.address == home]
        hung.fail(fault)
        try:
            burst = [clients.submit(front.chat, f"{number}", user="one", stream=stream) for number in range(8)]
            until(lambda: sum(each.done() for each in burst) == 5)
            moved = [each.result() for each in burst if each.done()]
        finally:
            hung.fail(None)
        assert statuses(each.result() for each in burst) == [200] * 8
        facts = [dict(front.admin("explain", id=each.headers["x-request-id"])["facts"]) for each in moved]
    # On a slow machine some are passed over it, and never get there.
    assert sum(each.get("Failed on") == f"{home}, with no answer" for each in facts) == len(hung.received) - 4


def test_a_gateway_that_is_stopping_still_moves_requests_off_a_hung_server():
    with (
        model_servers(4) as servers,
        gateway(pool_of(servers, traffic=BY_USER), flags=["--shutdown-delay=30s"]) as front,
        ThreadPoolExecutor(8) as clients,
    ):
        home = front.chat(user="one", stream=True).headers["x-served-by"]
        [hung] = [server for server in servers if server.address == home]
        hung.fail("hang")
        front.picker.terminate()
        until(lambda: "Stopping" in front.picker.output)
        try:
            burst = [clients.submit(front.chat, f"{number}", user="one", stream=True) for number in range(8)]
            until(lambda: sum(each.done() for each in burst) == 5, timeout_s=20)
        finally:
            hung.fail(None)
        assert statuses(each.result() for each in burst) == [200] * 8


def test_the_rendered_envoy_resends_with_default_settings():
    with model_servers(4) as servers, stack(pool_of(servers)) as front:
        broken = holder_of_the_prompt(front, servers)
        broken.fail("busy")
        response = ask(front)
        facts = dict(front.admin("explain", id=response.headers["x-request-id"])["facts"])
    assert (response.status_code, facts["Failed on"]) == (200, f"{broken.address}, with 503")
    assert not any(name.startswith(("x-epp", "x-envoy")) for name in broken.received[-1].headers)


def test_a_request_that_is_resent_is_charged_once(fleet):
    with fleet() as (front, servers):
        broken = holder_of_the_prompt(front, servers)
        broken.fail("busy")
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": "Again?"}]
        usage = front.chat(messages=messages, headers={"x-llm-d-inference-fairness-id": "resent"}).json()["usage"]
        [row] = until(lambda: [row for row in front.admin("usage")["rows"] if row["tenant"] == "resent"])
    assert len(broken.received) == 2
    assert (row["requests"], row["input_tokens"], row["estimated_requests"]) == (1, usage["prompt_tokens"], 0)


def test_requests_on_a_server_that_dies_are_served_by_another(fleet):
    with fleet() as (front, servers), ThreadPoolExecutor(2) as clients:
        doomed = holder_of_the_prompt(front, servers)
        doomed.fail("hang")
        waiting = clients.submit(ask, front, stream=True)
        until(lambda: doomed.open_requests)
        doomed.kill()
        assert waiting.result().text.endswith("[DONE]\n\n")


def test_a_stream_whose_server_dies_after_its_headers_is_cut_off_or_gets_an_error_to_retry_on(fleet):
    def outcome(number):
        try:
            response = front.chat(f"{number}", user="one", stream=True)
        except httpx.RemoteProtocolError:
            return "cut off"
        return response.status_code, response.json()["error"]["code"]

    with fleet(traffic=BY_USER) as (front, servers), ThreadPoolExecutor(4) as clients:
        for server in servers:  # With no answer to compare with, none is passed over or found to have hung.
            server.fail("hang_after_headers")
        burst = [clients.submit(outcome, number) for number in range(4)]
        [doomed] = until(lambda: [server for server in servers if len(server.received) == 4])
        until(lambda: front.metric("epp_open_streams") == 4)
        doomed.kill()
        assert Counter(each.result() for each in burst) == {"cut off": 3, (502, "bad_gateway"): 1}
        assert sum(len(server.received) for server in servers) == 4


def test_a_rate_limit_of_an_envoy_before_the_server_costs_no_request(fleet):
    async def as_envoy_marks_it(request, call_next):
        response = await call_next(request)
        if response.status_code == 429:
            response.headers["x-envoy-ratelimited"] = "true"
        return response

    options = {"middleware": [Middleware(BaseHTTPMiddleware, dispatch=as_envoy_marks_it)]}
    with fleet(server_options=options) as (front, servers):
        limited = holder_of_the_prompt(front, servers)
        limited.fail("rate_limited")
        assert (ask(front).status_code, len(limited.received)) == (200, 2)


def test_a_server_that_cuts_half_of_its_replies_loses_its_share(fleet):
    with fleet() as (front, servers):
        servers[0].fail("cut", share=0.5)
        until(
            lambda: (
                [ask(front, stream=True, tools=[next(QUESTIONS)]) for _ in range(20)]
                and "failing" in health(front).values()
            )
        )
        before = len(servers[0].received)
        for _ in range(100):
            ask(front, stream=True, tools=[next(QUESTIONS)])
        assert len(servers[0].received) - before < 20


@pytest.mark.parametrize(("fault", "shown"), [("asleep", "asleep"), ("kv_cache_full", "KV cache full")])
def test_what_a_servers_metrics_say_spares_its_clients(fleet, fault, shown):
    with fleet(2) as (front, [faulty, _]):
        faulty.fail(fault)
        until(lambda: health(front)[faulty.address] == shown)
        assert [front.chat(f"{next(QUESTIONS)}").status_code for _ in range(20)] == [200] * 20
        assert not faulty.received
        faulty.fail(None)
        until(lambda: front.chat(f"{next(QUESTIONS)}").headers["x-served-by"] == faulty.address)


@pytest.mark.parametrize("start", [gateway, stack])
def test_an_adapter_goes_to_the_one_server_that_lists_it(start):
    with model_servers(4) as servers:
        servers[2].adapters.append("sql")
        with start(pool_of(servers)) as front:
            until(
                lambda: (
                    "lacks this model"
                    in str(front.admin("explain", id=front.chat(model="sql").headers["x-request-id"]))
                )
            )
            assert [front.chat(f"{number}", model="sql").status_code for number in range(12)] == [200] * 12


@pytest.mark.parametrize("tenant", ["another", "the same"])
def test_requests_that_fail_everywhere_move_nobodys_conversation(fleet, tenant):
    """The users take turns, since load could move a conversation too."""
    conversations = [[{"role": "user", "content": f"{user} " * 2000}] for user in range(8)]
    homes = [set() for _ in conversations]
    poisoner, users = ({"x-llm-d-inference-fairness-id": name} for name in (tenant, "the same"))
    with fleet() as (front, servers):
        for server in servers:
            server.fail("error", marker="poison")
        for turn in range(10):
            for messages, seen in zip(conversations, homes, strict=True):
                assert [front.chat(f"poison {next(QUESTIONS)}", poisoner).status_code for _ in range(2)] == [500] * 2
                seen.add(front.chat(messages=messages, headers=users).headers["x-served-by"])
                messages += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": f"{turn} " * 200}]
    assert [len(each) for each in homes] == [1] * 8


@pytest.mark.parametrize("fault", ["busy", "bad_gateway", "unauthorized"])
def test_resending_does_not_multiply_requests_that_every_server_refuses(fleet, fault):
    with fleet() as (front, servers):
        for server in servers:
            server.fail(fault)
        assert 200 not in [front.chat(f"{number}").status_code for number in range(100)]
        assert sum(len(server.received) for server in servers) <= 115


@pytest.mark.parametrize("size", [2, 4])
def test_a_request_that_crashes_engines_leaves_half_of_them(fleet, size):
    with fleet(size) as (front, servers):
        for server in servers:
            server.fail("crash", marker="poison")
        for _ in range(3 if size > 2 else 1):  # As an SDK retries.
            assert front.chat("poison").status_code == 503
        assert sum(server.crashed for server in servers) == size // 2
        assert front.chat().status_code == 200


@pytest.mark.parametrize(("fields", "reached"), [({}, 1), ({"store": False}, 2)])
def test_a_request_that_may_have_stored_a_response_is_not_resent(fleet, fields, reached):
    with fleet() as (front, servers):
        for server in servers:
            server.fail("reset")
        front.client.post("/v1/responses", json={"model": "demo", "input": "hello", **fields})
        assert sum(len(server.received) for server in servers) == reached


def test_a_pinned_request_is_not_resent(fleet):
    with fleet(traffic={"endpointOverride": {"type": "Header", "headers": [{"name": "x-to"}]}}) as (front, servers):
        servers[0].fail("busy")
        assert front.chat(headers={"x-to": servers[0].address}).status_code == 503
