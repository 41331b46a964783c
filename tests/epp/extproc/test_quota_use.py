"""What a tenant's requests cost, as its client sees it."""

import json

import pytest

from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from tests.support import extproc
from tests.support.exchange import Desk

SHOP = {"authorization": "Bearer shop"}


def desk_with(nominal, algorithm="RoundRobin"):
    names = "shop", "other"
    desk = Desk(4, tenants=[{"name": name, "nominal": nominal} for name in names], traffic={"algorithm": algorithm})
    desk.authenticator.use(Keyring(ApiKey(name, hash_of(name)) for name in names))
    return desk


def answer(call, **reply):
    content = json.dumps(reply).encode()
    call.say(extproc.response_headers(200, "application/json"), extproc.response_body(content, end=True))


def admitted(calls):
    return sum(bool(call.replies[0].destination) for call in calls)


def balance(desk):
    return desk.fleet.router.quotas.balances()["shop"]


def in_background(desk, number=0, **fields):
    content = json.dumps({"model": "llama", "input": "Hello", "background": True, **fields}).encode()
    call = desk.post(content, path="/v1/responses", headers=SHOP)
    if call.replies[0].destination:
        answer(call, id=f"resp_{number}", status="queued", usage=None)
    return call


@pytest.mark.parametrize(
    "content",
    [extproc.chat_body("word" * 2000, max_tokens=1), extproc.chat_body(max_tokens=2000), extproc.chat_body()],
    ids=["long prompt", "long reply", "no limit"],
)
def test_a_burst_cannot_outrun_a_small_quota(content):
    desk = desk_with(1000)
    assert admitted(desk.post(content, headers=SHOP) for _ in range(200)) in (1, 2)


def test_short_replies_do_not_buy_a_burst_of_long_ones():
    desk = desk_with(1000)
    for _ in range(300):
        answer(desk.post(extproc.chat_body(max_tokens=2000), headers=SHOP), usage={"completion_tokens": 1})
        desk.fleet.advance(1)
    assert admitted(desk.post(extproc.chat_body(max_tokens=2000), headers=SHOP) for _ in range(200)) in (1, 2)


def test_a_tenant_whose_replies_are_long_has_more_set_aside():
    desk = desk_with(40_000)
    for _ in range(300):
        answer(desk.post(headers=SHOP), usage={"completion_tokens": 10_000})
        desk.fleet.advance(60)
    assert admitted(desk.post(headers=SHOP) for _ in range(50)) == 5


def test_a_large_quota_runs_many_at_once_whatever_they_ask_for():
    desk = desk_with(300_000)
    assert admitted(desk.post(extproc.chat_body(max_tokens=32_768), headers=SHOP) for _ in range(200)) == 200


def test_nothing_is_set_aside_for_a_reply_of_vectors():
    desk = desk_with(1000)
    content = b'{"model": "llama", "input": "Hello"}'
    assert admitted(desk.post(content, path="/v1/embeddings", headers=SHOP) for _ in range(50)) == 50


def test_what_a_reply_did_not_use_comes_back():
    desk = desk_with(1000)
    answer(desk.post(extproc.chat_body(max_tokens=2000), headers=SHOP), usage={"prompt_tokens": 9, "output_tokens": 1})
    assert balance(desk) == pytest.approx(990)


@pytest.mark.parametrize(
    "fields",
    [{"max_output_tokens": 2000}, {"input": "word" * 2000}, {}, {"background": "true"}],
    ids=["long reply", "long prompt", "no limit", "loosely typed"],
)
def test_background_responses_cannot_outrun_a_small_quota(fields):
    desk = desk_with(1000)
    assert admitted(in_background(desk, number, **fields) for number in range(20)) in (1, 2)


def test_a_background_response_pays_for_all_that_it_may_write():
    desk = desk_with(600_000)
    assert admitted(in_background(desk, number, max_output_tokens=32_768) for number in range(30)) == 19


def cost_after_dense_text(teacher, algorithm):
    """Of 40,000 bytes that report no usage, once `teacher` has sent much text of two bytes a token."""
    desk = desk_with(10**8, algorithm)
    for number in range(50):
        call = desk.post(extproc.chat_body(f"{number:04}" * 10_000), headers={"x-api-key": teacher})
        answer(call, usage={"prompt_tokens": 20_000, "completion_tokens": 1})
    before = balance(desk)
    answer(desk.post(extproc.chat_body("word" * 10_000), headers=SHOP))
    return before - balance(desk)


@pytest.mark.parametrize("algorithm", ["Auto", "Scored", "RoundRobin"])
def test_a_price_follows_the_tenants_own_text_alone_under_every_algorithm(algorithm):
    assert cost_after_dense_text("shop", algorithm) == pytest.approx(20_000, rel=0.01)
    assert cost_after_dense_text("other", algorithm) == pytest.approx(10_000, rel=0.01)


@pytest.fixture
def spent():
    desk = desk_with(1000)
    call = desk.post(b'{"model": "llama", "input": "Hello"}', path="/v1/responses", headers=SHOP)
    answer(call, id="resp_1", usage={"input_tokens": 2000, "output_tokens": 0})
    return desk


def test_a_key_over_its_quota_is_refused_on_its_headers(spent):
    [reply] = spent.open(extproc.request_headers(headers={**SHOP, "content-length": "9000000"})).replies
    assert (reply.status, reply.error["code"], reply.headers["retry-after"]) == (429, "quota_exceeded", "60")


def test_a_body_of_no_declared_length_is_refused_at_its_first_piece(spent):
    [reply] = spent.open(extproc.request_headers(headers=SHOP), extproc.request_body(b"{", end=False)).replies
    assert reply.status == 429


def test_a_key_over_its_quota_may_still_fetch_and_cancel(spent):
    fetch = spent.open(extproc.request_headers("/v1/responses/resp_1", SHOP, end=True))
    cancel = spent.open(extproc.request_headers("/v1/responses/resp_1/cancel", SHOP), extproc.request_body(b""))
    assert admitted([fetch, cancel]) == 2
