"""A request that waits in the gateway, as its client and its operator see it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from epp.dataplane.extproc.headers import request_from
from loadtest.model_server.server import DEFAULT_MODEL
from tests.support.processes import EPP, until
from tests.support.stack import chat_body, gateway, model_servers, pool_of


@pytest.fixture(scope="module")
def server():
    with model_servers(1) as [server]:
        yield server


@pytest.fixture(scope="module")
def front(server):
    with gateway(pool_of([server], limits={"maxConcurrentRequests": 1, "maxQueueSize": 5})) as front:
        yield front


def test_explain_gives_its_place_and_what_it_waits_for(front, server):
    server.fail("stall", marker="long")
    with ThreadPoolExecutor() as threads:
        with front.client.stream("POST", "/v1/chat/completions", json=chat_body("long", stream=True)):
            waiting = threads.submit(front.chat, headers={"x-request-id": "second"})
            until(lambda: front.admin("status")["pools"][0]["waiting"] == 1)
            command = [*EPP, "explain", "second", "--admin-port", str(front.admin_port)]
            said = " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
            server.fail(None)
        assert waiting.result().status_code == 200
    assert "In line number 1 of 1, now waiting for an endpoint below maxConcurrentRequests" in said
    assert "Expected not known yet" in said


def test_the_official_sdks_tell_us_when_they_will_give_up(front, server):
    asked = {"model": DEFAULT_MODEL, "messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}
    openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", timeout=45).chat.completions.create(**asked)
    assert request_from(dict(server.received.pop().headers)).timeout_s == 45
    anthropic.Anthropic(base_url=front.url, api_key="none", timeout=55).messages.create(**asked)
    assert request_from(dict(server.received.pop().headers)).timeout_s == 55
