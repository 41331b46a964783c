"""Our clients beside the real SDKs, before one scripted server."""

import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import anthropic
import httpx2
import openai
import pytest

from loadtest.load.chat_client import ChatClient, refused
from loadtest.load.plan import Plan
from loadtest.report.scoring import Record
from loadtest.workloads.model import Turn
from loadtest.workloads.prompts import Transcript
from loadtest.workloads.sdk import Failure, Sdk

TIMEOUT_S = 1.0
SOON = {"retry-after-ms": "1"}
TOLD = ("x-stainless-retry-count", "x-stainless-read-timeout", "x-stainless-timeout")


@contextmanager
def answering(status, headers):
    """Yields its URL, and what each attempt told it. It is silent after a 200, and with no status from the start."""
    attempts = []
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            attempts.append({name: self.headers[name] for name in TOLD})
            if status:
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
            if status in (None, 200):
                over.wait(30)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", attempts
        finally:
            over.set()
            server.shutdown()


def ask_with_the_sdk(name, url):
    options = {"base_url": url, "api_key": "none", "max_retries": 1}
    request = {"model": "m", "messages": [], "max_tokens": 1, "stream": True, "timeout": TIMEOUT_S}
    with suppress(openai.APIError, anthropic.APIError, httpx2.TimeoutException):
        if name == "openai":
            list(openai.OpenAI(**options).chat.completions.create(**request))
        else:
            list(anthropic.Anthropic(**options).messages.create(**request))


def ask_as_the_sdk(name, url):
    plan = Plan(model="m", sdk=name, sdk_timeout=TIMEOUT_S, sdk_retries=1)
    client = ChatClient(url, plan, 0, None)
    record = Record(0, 0, 1)
    while True:
        failure = client.send(Turn(Transcript().then("a", 9), 1), record, time.monotonic)
        if plan.traffic().client.retry_delay_s(failure, record.retries, Random(0)) is None:
            return
        record.begin_retry()


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("status", "headers", "attempts"),
    [
        *((status, SOON, 2) for status in (408, 409, 429, 500, 503)),
        (400, SOON, 1),
        (400, SOON | {"x-should-retry": "true"}, 2),
        (503, SOON | {"x-should-retry": "false"}, 1),
        (None, {}, 2),
        (200, {"content-type": "text/event-stream"}, 1),
    ],
    ids=str,
)
def test_our_client_makes_the_attempts_that_the_sdk_does_with_the_same_headers(name, status, headers, attempts):
    with answering(status, headers) as (url, theirs):
        ask_with_the_sdk(name, url)
    with answering(status, headers) as (url, ours):
        ask_as_the_sdk(name, url)
    assert ours == theirs
    assert len(ours) == attempts


def test_openais_sdk_gives_up_when_asked_to_wait_over_two_minutes():
    for ask in ask_with_the_sdk, ask_as_the_sdk:
        with answering(429, {"retry-after": "121"}) as (url, attempts):
            ask("openai", url)
        assert len(attempts) == 1
    assert Sdk("openai").retry_delay_s(Failure("", 429, 120), 0, Random(0)) == 120
    assert Sdk("anthropic").retry_delay_s(Failure("", 429, 121), 0, Random(0)) == 121


def test_without_advice_the_wait_doubles_from_half_a_second_to_eight_less_jitter():
    delays = [Sdk(retries=9999).retry_delay_s(Failure(""), taken, Random(taken)) for taken in (0, 1, 2, 4, 5, 5000)]
    assert all(0.75 * most <= delay < most for delay, most in zip(delays, (0.5, 1, 2, 8, 8, 8), strict=True))


def test_retry_after_is_read_in_milliseconds_seconds_or_as_a_date():
    def wait_s(headers):
        return refused(429, headers, b"").retry_after_s

    assert wait_s({"retry-after-ms": "1500", "retry-after": "9"}) == 1.5
    assert wait_s({"retry-after-ms": "soon", "retry-after": "9"}) == 9
    assert wait_s({"retry-after": formatdate(time.time() + 100, usegmt=True)}) == pytest.approx(100, abs=10)
    assert wait_s({"retry-after": "soon"}) is wait_s({"retry-after": "inf"}) is wait_s({}) is None
