"""A request on a server that hung or reset gets a second pass in its own pool. The test plays Envoy's part."""

import pytest

from epp.dataplane.extproc import headers as names
from routing.model.load import STALE_AFTER_S
from tests.support import extproc
from tests.support.exchange import Desk
from tests.support.routing import address

STREAM = extproc.chat_body(stream=True)
TOKEN = extproc.response_body(b"data: {}\n\n")
RESET = extproc.response_headers(503, details="upstream_reset_before_response_started{connection_termination}")
BY_USER = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Header", "headers": [{"name": "x-user"}]}}


def post(desk, body=STREAM, **options):
    """Every request has one first choice."""
    return desk.post(body, headers={"x-user": "one"}, **{"own_envoy": True} | options)


def with_a_full_backlog(**options):
    desk = Desk(4, traffic=BY_USER, **options)
    answered = post(desk)
    desk.fleet.advance(0.05)
    answered.say(extproc.response_headers(), TOKEN)
    return desk, [post(desk) for _ in range(3)]


def first_choice(call):
    return call.replies[0].destination.split(",")[0]


def second_pass(desk, call):
    """None if the picker has not asked for one."""
    if not (token := call.replies[-1].metadata.get(names.RETRIES_NAMESPACE, {}).get(names.SECOND_PASS)):
        return None
    call.exchange.close()
    return desk.post(b"-", path=names.SECOND_PASS_PATH, headers={names.SECOND_PASS: token}, own_envoy=True)


@pytest.mark.parametrize("has_headers", [False, True])
def test_all_but_three_of_the_requests_on_a_hung_server_go_to_another(has_headers):
    desk, first = with_a_full_backlog()
    later = [post(desk) for _ in range(4)]
    if has_headers:
        assert [len(call.say(extproc.response_headers())) for call in first + later] == [1] * 3 + [0] * 4
    desk.fleet.advance(1.2)
    assert not any(second_pass(desk, call) for call in first)
    for call in later:
        again = second_pass(desk, call)
        assert first_choice(call) not in again.replies[0].destination
        assert "reset" in again.replies[0].headers[names.RETRY_ON]  # It has crashed no server.
        assert extproc.body_of(again.replies, "request_body") == STREAM
    assert (desk.fleet.pool.bookings.count, desk.second_passes.kept_bytes) == (8, 0)


def test_it_is_still_three_when_clients_have_given_up_and_an_older_reply_goes_on():
    desk, first = with_a_full_backlog()
    hung = desk.fleet.pool.endpoints[first_choice(first[0])]
    for call in first:
        call.exchange.close()
    for tokens in 1, 2:
        desk.fleet.scrape(
            list(desk.fleet.pool.endpoints.values()).index(hung), running=1, generated_tokens_total=tokens
        )
    fourth = post(desk, extproc.chat_body("Another", stream=True))
    desk.fleet.advance(1.2)
    assert second_pass(desk, fourth)


def test_held_headers_go_on_with_the_first_token():
    desk, _ = with_a_full_backlog()
    replies = post(desk).say(extproc.response_headers(), TOKEN)
    assert [reply.kind for reply in replies] == ["response_headers", "response_body"]
    assert desk.second_passes.kept_bytes == 0


def test_a_request_in_an_engines_queue_stays_while_the_engine_works_and_goes_once_it_has_stalled():
    desk, first = with_a_full_backlog()
    queued = post(desk)
    number = list(desk.fleet.pool.endpoints).index(first_choice(queued))
    for tokens in [*range(10), *[9] * 6]:
        assert tokens == 9 or not second_pass(desk, queued)
        desk.fleet.scrape(number, queued=5, generated_tokens_total=tokens)
        peer = desk.post(STREAM, subset=address((number + 1) % 4))
        desk.fleet.advance(0.05)
        peer.say(extproc.response_headers(), TOKEN)
        desk.fleet.advance(0.45)
    assert second_pass(desk, queued)
    assert not any(second_pass(desk, call) for call in first)


def test_a_request_that_envoy_may_have_retried_elsewhere_stays():
    desk, first = with_a_full_backlog()
    later = [post(desk) for _ in range(2)]
    refusing, next_choice = first[0].replies[0].destination.split(",")
    first[0].say(extproc.response_headers(served=next_choice))
    desk.fleet.advance(5)
    assert {first_choice(call) for call in later} == {refusing}
    assert not any(second_pass(desk, call) for call in later)


def test_a_request_stays_in_a_queue_that_moves():
    desk, first = with_a_full_backlog()
    fourth = post(desk)
    for call in first:
        desk.fleet.advance(0.9)
        call.say(extproc.response_headers(), TOKEN)
    assert not second_pass(desk, fourth)


def test_a_server_has_time_to_take_in_a_large_body():
    desk, _ = with_a_full_backlog()
    large = post(desk, extproc.chat_body(stream=True, image="x" * 900_000))
    desk.fleet.advance(1.5)
    assert not second_pass(desk, large)
    desk.fleet.advance(1)
    assert second_pass(desk, large)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"fallbacks": 0}, {}),
        ({}, {"own_envoy": False}),
        ({}, {"path": "/v1/responses", "body": b'{"input": "It may be stored.", "stream": true}'}),
    ],
)
def test_what_may_not_be_resent_stays(config, options):
    desk, _ = with_a_full_backlog(config=config)
    fourth = post(desk, **options)
    desk.fleet.advance(5)
    assert fourth.replies[-1].kind == "request_body"


def test_a_picker_that_is_stopping_asks_for_no_second_pass():
    desk, _ = with_a_full_backlog()
    fourth = post(desk)
    desk.fleet.router.drain()
    desk.fleet.advance(5)
    assert not second_pass(desk, fourth)


@pytest.mark.parametrize(("news", "status"), [("scraped", None), ("port closed", 503), ("none", 503)])
def test_in_a_pool_of_two_a_request_goes_on_after_a_reset_only_if_its_server_survived(news, status):
    desk = Desk(2)
    desk.fleet.scrape(0)
    desk.fleet.scrape(1)
    call = post(desk)
    number = [address(0), address(1)].index(first_choice(call))
    call.say(RESET)
    again = second_pass(desk, call)
    desk.fleet.scrape(number)  # It was already on its way.
    desk.fleet.advance(0.5)
    assert not again.replies
    if news == "scraped":
        desk.fleet.scrape(number)
    elif news == "port closed":
        desk.fleet.pool.reached(desk.fleet.endpoint(number), False)
    desk.fleet.advance(STALE_AFTER_S if news == "none" else 0.1)
    assert (again.replies[0].status, again.replies[0].destination) == (status, None if status else address(1 - number))
