"""Usage from the official clients, through real Envoy, to `epp usage`. Then stops, kills and a full disk."""

import json
import resource
import subprocess
from contextlib import ExitStack

import anthropic
import openai
import psutil
import pytest

from epp.dataplane.auth.keys import hash_of
from epp.usage.ledger_file import LedgerFile
from epp.usage.tally import Counts, Group
from loadtest.harness.ports import free_port
from loadtest.model_server.server import DEFAULT_MODEL
from tests.support.processes import EPP, until
from tests.support.stack import chat_body, gateway, model_servers, pool_of, stack
from tests.support.valkey import valkey

WEB = {"x-api-key": "web"}
QUESTION = {"model": DEFAULT_MODEL, "messages": [{"role": "user", "content": "word " * 400}], "max_tokens": 6}
# A month, so that only one midnight in thirty could renew it under a test.
SHOP = {"name": "shop", "budget": {"tokens": "1M", "per": "month"}}


@pytest.fixture(scope="module")
def server():
    with model_servers() as [server]:
        yield server


@pytest.fixture
def settings(tmp_path):
    keys = [{"name": name, "sha256": hash_of(name), "tenant": "shop"} for name in ("web", "app")]
    (tmp_path / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    return {"apiKeysFile": str(tmp_path / "keys.yaml"), "tenants": [SHOP]}


def command(front, *arguments):
    done = subprocess.run([*EPP, *arguments, f"--admin-port={front.admin_port}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def requests_in(front):
    return sum(row["requests"] for row in front.admin("usage")["rows"])


def saved_in(folder):
    total = Counts()
    for path in folder.rglob("usage-*.sqlite3"):
        for counts in LedgerFile(path).sums(Group("", "", "", ""), "9999", 100).values():
            total.add(counts)
    return total


def buffered(*pools, **settings):
    return stack(*pools, body_mode="BUFFERED", **settings)


@pytest.mark.parametrize("started", [gateway, stack, buffered])
def test_streams_with_sdk_defaults_are_counted_exactly_and_look_as_they_did(server, settings, started):
    with started(pool_of([server]), **settings) as front:
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="web")
        whole = client.chat.completions.with_raw_response.create(**QUESTION)
        assert whole.headers["x-ratelimit-limit-tokens"] == "1000000"
        prompt_tokens = whole.parse().usage.prompt_tokens
        plain = list(client.chat.completions.create(**QUESTION, stream=True))
        assert [(len(chunk.choices), chunk.usage) for chunk in plain] == [(1, None)] * 7
        *_, last = client.chat.completions.create(**QUESTION, stream=True, stream_options={"include_usage": True})
        with anthropic.Anthropic(base_url=front.url, api_key="app").messages.stream(**QUESTION) as stream:
            message = stream.get_final_message().usage
        until(lambda: requests_in(front) == 4)
        app, web = json.loads(command(front, "usage", "--json", "--since=yesterday", "--by=tenant,key,model"))["rows"]
    cached_tokens = last.usage.prompt_tokens_details.cached_tokens
    assert cached_tokens
    assert list(web.values())[:5] == ["shop", "web", DEFAULT_MODEL, 3, 3 * prompt_tokens]
    assert web["cached_tokens"] == 2 * cached_tokens + whole.parse().usage.prompt_tokens_details.cached_tokens
    assert (web["output_tokens"], web["estimated_requests"]) == (18, 0)
    assert app["input_tokens"] == message.input_tokens + message.cache_read_input_tokens
    assert (app["cached_tokens"], app["output_tokens"]) == (message.cache_read_input_tokens, 6)


def test_a_clean_stop_loses_nothing_not_even_a_stream_that_it_cuts(settings, state_home):
    with (
        model_servers(speed=1) as slow,
        gateway(pool_of(slow), flags=["--shutdown-timeout=0.1"], **settings) as front,
        front.client.stream(
            "POST", "/v1/chat/completions", json=chat_body(stream=True, max_tokens=9000), headers=WEB
        ) as open_stream,
    ):
        lines = open_stream.iter_lines()
        next(lines)
        assert [front.chat(headers=WEB).status_code for _ in range(5)] == [200] * 5
        front.picker.terminate()
        front.picker.wait(60)
    saved = saved_in(state_home)
    assert (saved.requests, saved.output_tokens, saved.estimated_requests) == (6, 20, 1)
    assert saved.estimated_output_tokens


def test_a_full_disk_fails_no_request_and_a_kill_keeps_what_was_saved(server, settings, state_home):
    with stack(pool_of([server]), **settings) as front:
        assert front.chat(headers=WEB).status_code == 200
        until(lambda: saved_in(state_home).requests == 1)
        picker = psutil.Process(front.picker.pid)
        _, most = picker.rlimit(resource.RLIMIT_FSIZE)
        picker.rlimit(resource.RLIMIT_FSIZE, (1000, most))
        assert front.chat(headers=WEB).status_code == 200
        until(lambda: front.admin("usage")["notes"])
        assert [front.chat(headers=WEB, stream=True).status_code for _ in range(10)] == [200] * 10
        until(lambda: front.metric("epp_usage_unsaved_requests") == 11)
        assert (requests_in(front), saved_in(state_home).requests, front.metric("epp_usage_saving")) == (12, 1, 0)
        picker.rlimit(resource.RLIMIT_FSIZE, (most, most))
        until(lambda: front.metric("epp_usage_unsaved_requests") == 0)
        front.picker.kill()
        front.picker.wait()
    saved = saved_in(state_home)
    assert (saved.requests, saved.output_tokens, saved.estimated_requests) == (12, 48, 0)


def test_replicas_share_a_budget_and_the_usage_of_one_that_was_killed(server, settings):
    store = {"url": f"redis://127.0.0.1:{(port := free_port())}", "group": "test"}
    settings |= {
        "store": store,
        "tenants": [{"name": "shop", "nominal": "1M", "budget": {"tokens": 900, "per": "month"}}],
    }
    with ExitStack() as started:
        started.enter_context(valkey(port))
        first, second = (started.enter_context(gateway(pool_of([server]), **settings)) for _ in range(2))
        tokens = [front.chat("word " * 400, WEB).json()["usage"]["total_tokens"] for front in (first, second)]
        until(lambda: requests_in(first) == requests_in(second) == 2)
        first.picker.kill()
        third = started.enter_context(gateway(pool_of([server]), **settings))
        for front in second, third:
            until(lambda front=front: front.admin("status")["tenants"][0]["budget"]["spent_tokens"] >= sum(tokens))
            with pytest.raises(openai.RateLimitError) as refused:
                openai.OpenAI(base_url=f"{front.url}/v1", api_key="app").chat.completions.create(**QUESTION)
            assert (refused.value.code, front.metric("epp_refusals_total")) == ("budget_exceeded", 1)
        assert "0 of 900 a month" in command(third, "status")
        assert (
            command(third, "usage", "--csv", "--since=yesterday", "--by=tenant").splitlines()[1].startswith("shop,2,")
        )
