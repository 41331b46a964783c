"""The simulated server keeps to what real vLLM was recorded doing."""

import json
import sys
from itertools import groupby
from pathlib import Path

import httpx
import pytest

from epp.engines.metrics import read_load
from loadtest.engine.model import Profile
from loadtest.workloads.model import follow_up
from loadtest.workloads.prompts import Transcript
from tests.support.observed import Page
from tests.support.processes import listens, running, until
from tests.support.stack import chat_body, model_servers

CAPTURES = Path(__file__).parents[1] / "captures" / "vllm"
CHAT = "/v1/chat/completions"


@pytest.fixture
def server():
    with model_servers() as [server]:
        yield server


@pytest.fixture
def client(server):
    with httpx.Client(base_url=f"http://{server.address}", timeout=30) as client:
        yield client


def events(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in key_paths(item, f"{path}.{key}")}
    return {path}


@pytest.mark.parametrize(
    ("path", "capture"),
    [(CHAT, "chat-stream-usage"), ("/v1/completions", "completions-stream-usage")]
    + [(f"/v1/{api}", f"{api}-stream") for api in ("messages", "responses")],
)
def test_a_stream_has_vllms_events_and_no_fields_of_its_own(client, path, capture):
    def kinds(stream):
        return [kind for kind, _ in groupby(event.get("type") or event["object"] for event in events(stream))]

    real = (CAPTURES / f"{capture}.sse").read_text()
    simulated = client.post(path, json=chat_body(stream=True, stream_options={"include_usage": True})).text
    assert kinds(simulated) == kinds(real)
    assert ("[DONE]" in simulated) == ("[DONE]" in real)
    assert key_paths(events(simulated)) <= key_paths(events(real))


def test_a_second_turn_finds_the_first_in_the_cache_and_the_metrics_agree(client):
    client.post(CHAT, json=chat_body("abcd" * 1000))
    usage = client.post(CHAT, json=chat_body("abcd" * 1000 + "more" * 100)).json()["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (1100, 992)
    load = read_load(client.get("/metrics").content, ())
    assert (load.cache_queried_tokens_total, load.cache_hit_tokens_total, load.kv_cache_tokens) == (2100, 992, 466_944)


def test_a_reply_that_a_workload_sends_back_is_the_servers_own_and_is_cached(client):
    first = Transcript().then("question", 100)
    reply = client.post(CHAT, json=chat_body(messages=first.messages(salt=7), max_tokens=200)).json()
    messages = follow_up(first, "next", reply_tokens=200, total_tokens=400).messages(salt=7)
    assert messages[1]["content"] == reply["choices"][0]["message"]["content"]
    usage = client.post(CHAT, json=chat_body(messages=messages)).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 288


def test_offload_hits_are_in_the_usage_and_in_a_counter_of_their_own():
    profile = Profile(kv_cache_tokens=1000, offload_tokens=1000)
    with model_servers(profile=profile) as [server], httpx.Client(base_url=f"http://{server.address}") as client:
        for word in "abcd", "efgh", "abcd":
            usage = client.post(CHAT, json=chat_body(word * 600, max_tokens=1)).json()["usage"]
        samples = dict(line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines())
    assert usage["prompt_tokens_details"]["cached_tokens"] == 592
    assert samples['vllm:prefix_cache_hits_total{engine="0",model_name="demo"}'] == "384.0"
    assert samples['vllm:external_prefix_cache_hits_total{engine="0",model_name="demo"}'] == "208.0"
    assert samples['vllm:external_prefix_cache_queries_total{engine="0",model_name="demo"}'] == "1416.0"


@pytest.mark.parametrize(("told", "tokens", "reason"), [(7, 7, "stop"), (70, 50, "length"), (None, 50, "length")])
def test_the_reply_ends_where_min_tokens_says(client, told, tokens, reason):
    reply = client.post(CHAT, json=chat_body(min_tokens=told, max_tokens=50)).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (tokens, reason)


def test_rendered_tokens_share_a_prefix_as_the_prompts_do(client):
    short, long = (client.post(f"{CHAT}/render", json=chat_body(text)).json() for text in ("one two ", "one two six."))
    assert (len(long["token_ids"]), long["token_ids"][:2]) == (3, short["token_ids"])


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"model": "other"}, 404), ({"max_tokens": 10**6}, 400), ({"max_tokens": "many"}, 400), ({"max_tokens": -1}, 400)],
)
def test_a_bad_request_gets_vllms_error(client, fields, status):
    response = client.post(CHAT, json=chat_body(**fields))
    assert response.status_code == response.json()["error"]["code"] == status


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_engine(server, client, stream):
    server.engine.slowdown = 10**6
    with pytest.raises(httpx.ReadTimeout):
        client.post(CHAT, json=chat_body(stream=stream), timeout=0.3)
    until(lambda: server.received and server.open_requests == server.engine.running_requests == 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "error", "has_headers", "has_body"),
    [
        ("reset", httpx.RemoteProtocolError, False, False),
        ("reset_after_headers", httpx.RemoteProtocolError, True, False),
        ("cut", httpx.RemoteProtocolError, True, True),
        ("hang", httpx.ReadTimeout, False, False),
        ("hang_after_headers", httpx.ReadTimeout, True, False),
    ],
)
def test_a_fault_ends_the_reply_where_it_says(server, client, stream, fault, error, has_headers, has_body):
    statuses, chunks = [], []
    patience_s = 2 if error is httpx.ReadTimeout else 60

    def read():
        with client.stream("POST", CHAT, json=chat_body(stream=stream), timeout=patience_s) as response:
            statuses.append(response.status_code)
            chunks.extend(response.iter_raw())

    server.fail(fault)
    with pytest.raises(error):
        read()
    assert (statuses == [200], bool(chunks)) == (has_headers, has_body)
    until(lambda: server.open_requests == 0)


def test_a_sleeping_server_says_so_reports_no_load_and_serves_its_parked_requests_on_waking(server, client):
    server.fail("asleep")
    with client.stream("POST", CHAT, json=chat_body(stream=True)) as response:
        page = Page(client.get("/metrics").text)
        assert page("vllm:engine_sleep_state", sleep_state="awake") == 0
        assert page("vllm:num_requests_running") == page("vllm:num_requests_waiting") == 0
        server.fail(None)
        assert response.read().endswith(b"[DONE]\n\n")
    assert Page(client.get("/metrics").text)("vllm:engine_sleep_state", sleep_state="awake") == 1


def test_the_metrics_page_can_be_frozen_silent_or_wrong(server, client):
    server.fail(None, metrics="frozen")
    before = client.get("/metrics").text
    client.post(CHAT, json=chat_body())
    assert client.get("/metrics").text == before
    server.fail("hang", metrics="silent")
    with pytest.raises(httpx.ReadTimeout):
        client.get("/metrics", timeout=0.3)
    server.fail("kv_cache_full")
    assert Page(client.get("/metrics").text)("vllm:kv_cache_usage_perc") == 0.99


def test_a_server_that_wants_a_key_leaves_only_its_metrics_open(server, client):
    server.fail("unauthorized")
    answers = client.post(CHAT, json=chat_body()), client.get("/v1/models"), client.get("/metrics")
    assert [answer.status_code for answer in answers] == [401, 401, 200]


def test_only_requests_with_the_marker_meet_the_fault(server, client):
    server.fail("error", marker="poison")
    assert [client.post(CHAT, json=chat_body(text)).status_code for text in ("fine", "a poison pill")] == [200, 500]
    server.fail("crash", marker="poison")
    with pytest.raises(httpx.TransportError):
        client.post(CHAT, json=chat_body("a poison pill"))
    assert server.crashed
    assert not listens(server.port)
    server.start()
    assert client.post(CHAT, json=chat_body("fine")).status_code == 200


def test_an_adapter_is_listed_and_served_only_where_it_is_loaded(server, client):
    assert client.post(CHAT, json=chat_body(model="sql")).status_code == 404
    server.adapters.append("sql")
    assert {card["id"]: card["parent"] for card in client.get("/v1/models").json()["data"]}["sql"] == "demo"
    assert client.post(CHAT, json=chat_body(model="sql")).status_code == 200


def test_a_restart_keeps_the_port_and_loses_the_cache(server, client):
    client.post(CHAT, json=chat_body("abcd" * 100))
    server.kill()
    server.start()
    assert (
        client.post(CHAT, json=chat_body("abcd" * 100)).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    )


def test_several_run_as_one_process():
    with running([sys.executable, "-m", "loadtest.model_server", 0, 0, "--model", "m", "--flush-ms", 50]) as process:
        process.until(lambda: process.output.count("\n") == 2)
        for address in process.output.split():
            response = httpx.post(f"http://{address}{CHAT}", json=chat_body(model="m", stream=True))
            assert (response.headers["x-served-by"], len(events(response.text))) == (address, 5)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("{busy}", "already in use"), ("70000", "<= 65535"), ("--engine=none", "8b-h100"), ("--speed=0", "above zero")],
)
def test_the_command_says_why_it_cannot_start(server, arguments, complaint):
    with running([sys.executable, "-m", "loadtest.model_server", arguments.format(busy=server.port)]) as process:
        assert process.wait(30) != 0
        assert complaint in process.output
        assert "Traceback" not in process.output
