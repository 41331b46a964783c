"""Past each limit that a client can reach comes a clear answer, from a picker with little memory and CPU time.

A reply is being streamed throughout each test, and must come whole.
"""

import json
import resource
import socket
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import psutil
import pytest

from epp.config.model import BodyLimits
from tests.support.processes import until
from tests.support.stack import chat_body, model_servers, pool_of, stack

MIB = 2**20
MAX_BODY_BYTES = int(BodyLimits().max_body_bytes)
MAX_BUFFERED_BYTES = 100 * MIB
SPARE_MEMORY_BYTES = 6 * MAX_BODY_BYTES
CPU_S_A_TEST = 5  # Unlike time on the clock, this does not depend on what else the machine is doing.
CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def servers():
    with model_servers(3, record=1) as started:
        yield dict(zip(("main", "bystander", "narrow"), started, strict=True))


@pytest.fixture(scope="module")
def capped(servers):
    by_user = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Body", "bodyField": "user"}}

    def pool(name, model, **settings):
        rewrite = {"matches": [{"model": {"value": model}}], "targets": [{"modelRewrite": "demo"}]}
        return pool_of([servers[name]], name, modelRewrites=[rewrite], **settings)

    pools = (
        pool("main", "alias", models=["demo"], traffic=by_user),
        pool("bystander", "bystander", models=["bystander"]),
        pool("narrow", "narrow", models=["narrow"], limits={"maxConcurrentRequests": 1, "maxQueueSize": 1}),
    )
    with stack(*pools, limits={"maxBufferedBytes": MAX_BUFFERED_BYTES}) as front:
        assert front.chat().status_code == 200
        picker = psutil.Process(front.picker.pid)
        # Unlike the address space, this leaves out what each new thread merely reserves.
        picker.rlimit(resource.RLIMIT_DATA, (picker.memory_info().data + SPARE_MEMORY_BYTES,) * 2)
        yield front


@pytest.fixture
def front(capped, servers):
    picker = psutil.Process(capped.picker.pid)
    picker.rlimit(resource.RLIMIT_CPU, (int(sum(picker.cpu_times()[:2])) + CPU_S_A_TEST, resource.RLIM_INFINITY))
    servers["bystander"].fail("stall")
    with capped.client.stream("POST", CHAT, json=chat_body(model="bystander", stream=True)) as bystander:
        yield capped
        servers["bystander"].fail(None)
        assert bystander.read().endswith(b"data: [DONE]\n\n")
    until(lambda: capped.metric("epp_open_streams") == capped.metric("epp_buffered_bytes") == 0)
    assert "MemoryError" not in capped.picker.output


@contextmanager
def posting(front, header, sent=b""):
    """A request that may be left unfinished, as no HTTP library would."""
    with socket.create_connection(("127.0.0.1", front.port), timeout=60) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: test\r\n{header}\r\n\r\n".encode() + sent)
        yield connection


def answer_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def refusal_on(connection):
    status, body = answer_on(connection)
    return status, json.loads(body)["error"]["code"]


def filled(opening, unit, closing, size=MAX_BODY_BYTES):
    return opening + unit * ((size - len(opening) - len(closing)) // len(unit)) + closing


def test_a_body_of_the_largest_size_arrives_whole(front, servers):
    body = filled(b'{"model":"demo","messages":[{"content":[{"type":"image_url","image_url":"', b"A", b'"}]}]}')
    assert front.client.post(CHAT, content=body, headers=JSON).status_code == 200
    assert servers["main"].received[-1].body == body


def test_a_larger_body_is_refused_before_any_of_it_is_sent(front):
    with posting(front, f"content-length: {MAX_BODY_BYTES + 1}") as connection:
        assert refusal_on(connection) == (413, "request_too_large")


def test_a_body_of_undeclared_length_is_refused_at_the_first_byte_too_many(front):
    endless = b"%x\r\n" % (2 * MAX_BODY_BYTES) + bytes(MAX_BODY_BYTES + 1)
    with posting(front, "transfer-encoding: chunked", endless) as connection:
        assert refusal_on(connection) == (413, "request_too_large")


def test_a_full_buffer_refuses_a_body_but_stalled_uploads_cannot_keep_it_full(front):
    half = MAX_BUFFERED_BYTES // 2
    with ExitStack() as opened:
        stalled = []
        for count in 1, 2:
            stalled.append(opened.enter_context(posting(front, f"content-length: {half + 1}", bytes(half))))
            until(lambda held=count * half: front.metric("epp_buffered_bytes") == held)
        until(lambda: front.chat().status_code == 200)
        assert refusal_on(stalled[0]) == (503, "buffer_full")
        assert front.metric("epp_buffered_bytes") == half


ODD_SHAPES = {
    "many messages": (b'"messages":[', b"{},", b"{}]}"),
    "many parts": (b'"messages":[{"content":[', b"{},", b"{}]}]}"),
    "many bare strings": (b'"messages":[{"content":[', b'"ab",', b"{}]}]}"),
    "many model keys": (b"", b'"model":"alias",', b'"n":1}'),
    "a user that is a huge list": (b'"user":[', b"[],", b"[]]}"),
    "an endless billing line": (b'"system":"x-anthropic-billing-header:', b"a", b'"}'),
    "content within content": (b'"messages":' + b'[{"content":' * 250 + b'"', b"\\n", b'"' + b"}]" * 250 + b"}"),
}


@pytest.mark.parametrize("shape", ODD_SHAPES)
def test_an_odd_body_of_the_largest_size_is_left_to_the_model_server_to_judge(front, servers, shape):
    opening, unit, closing = ODD_SHAPES[shape]
    body = filled(b'{"model":"alias",' + opening, unit, closing)
    # The server has no such path, so it does not parse the body itself.
    response = front.client.post(f"/elsewhere{CHAT}", content=body, headers=JSON)
    assert response.json() == {"detail": "Not Found"}
    assert servers["main"].received[-1].body.endswith(body[len(b'{"model":"alias"') :])


@pytest.mark.parametrize(
    ("opening", "unit", "closing"),
    [(b'{"model":"demo","deep":', b"[", b""), (b'{"model":"', b"a", b'"}')],
    ids=["nested without end", "a huge model name"],
)
def test_a_body_whose_model_cannot_be_read_is_refused_when_no_pool_takes_any_model(front, opening, unit, closing):
    response = front.client.post(CHAT, content=filled(opening, unit, closing, 8 * MIB), headers=JSON)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request_body")


def test_a_body_sent_a_byte_at_a_time_arrives_whole(front, servers):
    body = json.dumps(chat_body("a" * 10_000)).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with posting(front, "transfer-encoding: chunked", chunks) as connection:
        assert answer_on(connection)[0] == 200
    assert servers["main"].received[-1].body == body


@pytest.mark.parametrize(
    "headers", [f"x-large: {'a' * 61 * 1024}", "\r\n".join(f"x-{n}: a" for n in range(500))], ids=["size", "count"]
)
def test_too_much_in_headers_is_refused(front, headers):
    with posting(front, headers) as connection:
        assert answer_on(connection)[0] == 431


def test_the_longest_names_that_envoy_takes_are_served_and_not_kept(front):
    names = dict.fromkeys(["x-request-id", "x-llm-d-inference-fairness-id", "x-session-id"], "n" * 19_000)
    assert front.chat(headers=names, user="n" * MIB).status_code == 200
    for kept in front.metrics(), json.dumps(front.admin("status")), front.picker.output:
        assert "n" * 300 not in kept


def test_ever_new_tenants_stop_adding_series(front):
    for number in range(220):
        assert front.chat(headers={"x-llm-d-inference-fairness-id": f"t{number}"}, max_tokens=1).status_code == 200
    page = front.metrics()
    assert [f'fairness_id="{name}"' in page for name in ("t0", "t219", "other")] == [True, False, True]


def test_a_full_queue_refuses_the_next_request_and_serves_those_in_it(front, servers):
    def waiting_and_running():
        pool = next(pool for pool in front.admin("status")["pools"] if pool["name"] == "narrow")
        return pool["waiting"], pool["in_flight"]

    body = json.dumps(chat_body(model="narrow")).encode()
    servers["narrow"].fail("hang")
    with ExitStack() as opened:
        admitted = [opened.enter_context(posting(front, f"content-length: {len(body)}", body)) for _ in range(2)]
        until(lambda: waiting_and_running() == (1, 1))
        refused = front.chat(model="narrow")
        servers["narrow"].fail(None)
        assert [answer_on(connection)[0] for connection in admitted] == [200, 200]
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "saturated")
    assert refused.headers["retry-after"] == "1"
