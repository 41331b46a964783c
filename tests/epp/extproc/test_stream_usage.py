"""The picker asks for a stream's usage, and its client gets only what it asked for."""

import json
import random

import pytest

from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from epp.dataplane.bodies.stream_usage import MAX_USAGE_LINE_BYTES, UsageRemover
from routing.model.outcome import Cost
from tests.support.exchange import CAPTURES, Desk
from tests.support.extproc import DUPLEX, Mode, body_of, chat_body, cut, response_body, response_headers

SHOP = {"authorization": "Bearer shop", "accept-encoding": "gzip"}
ASKED = {"include_usage": True}
TOKEN = b'data: {"choices":[{"delta":{"content":"a"}}],"usage":null}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":1}}\n\n'
DONE = b"data: [DONE]\n\n"


def with_keys(**settings):
    desk = Desk(1, **settings)
    desk.authenticator.use(Keyring([ApiKey("web", hash_of("shop"), tenant="shop")]))
    return desk


def members_sent(call):
    return json.loads(body_of(call.replies, "request_body"), object_pairs_hook=list)


def options_sent(call):
    """Each `stream_options` that the server gets."""
    return [value and dict(value) for name, value in members_sent(call) if name == "stream_options"]


def shown(call, pieces, complete=True):
    """What the client gets for each piece."""
    call.say(response_headers())
    messages = [*map(response_body, pieces), *([response_body(b"", end=True)] if complete else [])]
    return [body_of(call.say(message), "response_body") for message in messages]


def removed(pieces):
    remover = UsageRemover()
    return b"".join([*map(remover.feed, pieces), remover.feed(b"", last=True)])


def cuts_of(stream):
    rng = random.Random(1)
    yield [stream[at : at + 1] for at in range(len(stream))]
    yield from ([stream[:at], stream[at:]] for at in range(max(0, len(stream) - 800), len(stream) + 1))
    yield from (cut(stream, rng, 30) for _ in range(50))


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"stream": True}, [ASKED]),
        ({"stream": 1}, [ASKED]),
        ({"stream": "yes"}, [ASKED]),
        ({"stream": True, "stream_options": None}, [ASKED]),
        ({"stream": True, "stream_options": {}}, [ASKED]),
        ({"stream": True, "stream_options": {"include_usage": False}}, [ASKED]),
        # SGLang obeys it even without `include_usage`.
        ({"stream": True, "stream_options": {"continuous_usage_stats": 1}}, [{"continuous_usage_stats": 1, **ASKED}]),
        ({"stream": True, "stream_options": {"include_usage": "no", "mine": '}"'}}, [{**ASKED, "mine": '}"'}]),
        ({"stream": True, "stream_options": {"mine": {}}}, [{"mine": []}, {**ASKED, "mine": []}]),
        ({"stream": True, "stream_options": {"include_usage": "true"}}, [{"include_usage": "true"}]),
        ({"stream": True, "stream_options": 0}, [0]),
        ({"stream": False}, []),
        ({}, []),  # vLLM answers 400 to `stream_options` with no `stream`.
    ],
)
def test_the_server_is_asked_for_usage_and_keeps_the_clients_other_options(fields, sent):
    call = with_keys().post(chat_body('"stream_options": {}', cache_salt=None, **fields), headers=SHOP)
    assert options_sent(call) == sent
    assert [len(value) for name, value in members_sent(call) if name == "cache_salt"] == [64]


def test_only_the_apis_that_have_the_option_are_asked():
    have_it = ["/v1/chat/completions", "/v1/completions", "/inference/v1/generate"]
    paths = [*have_it, "/v1/responses", "/v1/messages", "/v1/embeddings", "/generate"]
    calls = {path: with_keys().post(chat_body(stream=True), path=path, headers=SHOP) for path in paths}
    assert [path for path, call in calls.items() if options_sent(call)] == have_it


@pytest.mark.parametrize(
    ("has_keys", "tenants", "stream_usage", "asks"),
    [
        (False, [], None, False),
        (True, [], None, True),
        (False, [{"name": "other", "nominal": 1}], None, True),
        (False, [], True, True),
        (True, [], False, False),
    ],
)
def test_usage_is_asked_for_with_keys_or_tenants_unless_the_pool_says_otherwise(has_keys, tenants, stream_usage, asks):
    config = {"tenants": tenants, "pools": [{"name": "chat", "endpoints": [], "streamUsage": stream_usage}]}
    call = (with_keys(config=config) if has_keys else Desk(1, config)).post(chat_body(stream=True), headers=SHOP)
    assert options_sent(call) == [ASKED] * asks
    assert ("accept-encoding" in call.replies[0].removed) == asks


@pytest.mark.parametrize("mode", [Mode.NONE, Mode.BUFFERED_PARTIAL])
def test_usage_is_not_asked_for_where_it_could_not_be_taken_out(mode):
    assert options_sent(with_keys().post(chat_body(stream=True), headers=SHOP, mode=DUPLEX, response_mode=mode)) == []


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    "name", ["vllm/chat-stream-usage.sse", "vllm/completions-stream-usage.sse", "llama-cpp/chat-stream-usage.sse"]
)
def test_only_the_usage_event_goes_wherever_the_bytes_are_cut(name, line_end):
    *tokens, usage, done, _ = (CAPTURES / name).read_bytes().split(b"\n\n")
    stream, wanted = ((2 * line_end).join([*events, b""]) for events in ([*tokens, usage, done], [*tokens, done]))
    assert {removed(pieces) for pieces in cuts_of(stream)} == {wanted}


@pytest.mark.parametrize(
    "event",
    [
        b'data: {"choices":[{"delta":{"content":"a"}}],"usage":{"prompt_tokens":7}}',
        b'data: {"choices":[{"delta":{"content":"prompt_tokens"}}]}',
        b'data: {"choices":[{"text":%b}]}' % json.dumps(USAGE.decode()).encode(),
        b'data: {"choices":[],"prompt_filter_results":["prompt_tokens"]}',
        b'data: {"error":{"code":500},"usage":{"prompt_tokens":7}}',
        b'data: {"usage":{"prompt_tokens"',
        b": " + USAGE.strip(),
    ],
    ids=["with a token", "as a token", "in a token", "no usage", "with an error", "broken", "a comment"],
)
def test_an_event_that_says_anything_else_stays(event):
    stream = TOKEN + event + b"\n\n" + DONE.strip()
    assert {removed(pieces) for pieces in cuts_of(stream)} == {stream}


def test_a_line_too_long_to_be_usage_is_not_held():
    remover = UsageRemover()
    passed = sum(len(remover.feed(b"x" * 1000)) for _ in range(1000))
    assert passed >= 1000_000 - MAX_USAGE_LINE_BYTES


def test_a_token_goes_on_with_the_chunk_that_completes_its_line():
    call = with_keys().post(chat_body(stream=True), headers=SHOP)
    pieces = [TOKEN, TOKEN[:9], TOKEN[9:-1], b"\n" + TOKEN + USAGE[:20], USAGE[20:-1], b"\n" + DONE]
    assert shown(call, pieces) == [TOKEN, b"", TOKEN[:-1], b"\n" + TOKEN, b"", DONE, b""]


@pytest.mark.parametrize("rewrites", [[], [{"targets": [{"modelRewrite": "llama-v2"}]}]], ids=["plain", "rewritten"])
@pytest.mark.parametrize("options", [None, ASKED])
def test_the_cost_is_exact_and_the_client_sees_usage_only_if_it_asked(options, rewrites):
    desk = with_keys(modelRewrites=rewrites)
    call = desk.post(chat_body(stream=True, stream_options=options), headers=SHOP)
    assert b"".join(shown(call, [TOKEN, USAGE, DONE])) == TOKEN + (USAGE if options else b"") + DONE
    record = desk.reservations[0].record
    assert (record.tenant, record.key_name, record.cost) == ("shop", "web", Cost(input_tokens=7, output_tokens=1))


def cost_when_left_after(pieces, path):
    desk = with_keys()
    call = desk.post(chat_body("word" * 100, stream=True), path=path, headers=SHOP)
    shown(call, pieces, complete=False)
    call.exchange.close()
    return desk.reservations[0].record.cost


def test_a_stream_that_is_left_before_its_usage_is_an_estimate():
    cost = cost_when_left_after([TOKEN] * 3, "/v1/chat/completions")
    assert (cost.input_tokens, cost.output_tokens, cost.estimated_output_tokens) == (0, 0, 3)
    assert cost.estimated_input_tokens == pytest.approx(100, abs=10)


def test_the_zero_that_opens_a_messages_stream_is_not_its_output():
    events = (CAPTURES / "vllm/messages-stream.sse").read_bytes().partition(b"event: message_delta")[0]
    cost = cost_when_left_after([events], "/v1/messages")
    assert cost == Cost(input_tokens=110, estimated_output_tokens=events.count(b"event:"))
