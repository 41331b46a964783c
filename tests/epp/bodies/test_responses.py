import json
import random
import re
from itertools import permutations

import pytest

from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.model_name import NameRestorer, with_model
from epp.dataplane.bodies.response_watch import MAX_JSON_BYTES, ResponseWatch
from routing.model.outcome import Usage
from tests.support.exchange import CAPTURES
from tests.support.extproc import cut
from tests.support.routing import Fleet, chat

SERVED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def watch(pieces, api=Api.CHAT, status=200, stream=True, fleet=None, complete=True):
    reservation = (fleet or Fleet(1)).reservation()
    watcher = ResponseWatch(reservation, api, status, stream)
    for piece in pieces:
        watcher.feed(piece)
    watcher.finish(complete)
    return reservation


@pytest.mark.parametrize(
    ("name", "api", "usage"),
    [
        ("vllm/chat-cached.json", Api.CHAT, Usage(110, 8, 96)),
        ("vllm/chat-stream.sse", Api.CHAT, Usage()),
        ("vllm/chat-stream-usage.sse", Api.CHAT, Usage(110, 8, 96)),
        ("vllm/completions-stream-usage.sse", Api.COMPLETIONS, Usage(4, 8, 0)),
        ("vllm/responses-stream.sse", Api.RESPONSES, Usage(110, 16, 96)),
        ("vllm/messages-stream.sse", Api.MESSAGES, Usage(110, 8, 96)),
        ("llama-cpp/chat-stream-usage.sse", Api.CHAT, Usage(34, 5, 33)),
    ],
)
def test_usage_is_the_same_wherever_the_bytes_are_cut(name, api, usage):
    body, rng = (CAPTURES / name).read_bytes(), random.Random(name)
    cuts = [[body], [bytes([byte]) for byte in body], *(cut(body, rng) for _ in range(10))]
    outcomes = [watch(pieces, api, stream=name.endswith(".sse")).record.outcome for pieces in cuts]
    assert outcomes[0].usage == usage
    assert all(outcome == outcomes[0] for outcome in outcomes)


@pytest.mark.parametrize("stream", [False, True])
def test_sglangs_generate_gives_its_usage_in_meta_info(stream):
    def reply(tokens):
        counts = {"prompt_tokens": 110, "completion_tokens": tokens, "cached_tokens": 96, "finish_reason": None}
        return json.dumps({"text": "a" * tokens, "meta_info": counts}).encode()

    pieces = [b"data: %b\n\n" % event for event in (reply(1), reply(8), b"[DONE]")] if stream else [reply(8)]
    assert watch(pieces, Api.GENERATE, stream=stream).record.outcome.usage == Usage(110, 8, 96)


def test_running_totals_are_not_summed_and_generated_text_is_not_usage():
    events = [b'data: {"usage": {"prompt_tokens": 5, "completion_tokens": %d}}\n\n' % count for count in (1, 2, 3)]
    text = b'data: {"content": "\\"usage\\": {\\"completion_tokens\\": 99}", "usage": null}\n\n'
    assert watch([*events, text]).record.outcome.usage == Usage(5, 3)


@pytest.mark.parametrize("padding", [5000, 50_000])
def test_usage_is_found_ahead_of_the_tools_and_instructions_that_sglang_repeats_after_it(padding):
    usage = b'"usage":{"input_tokens":7,"output_tokens":3}'
    tools = b'"tools":[{"parameters":{"properties":{"usage":{"type":"string"}}}}]'
    body = b'{"id":"resp_1","output":"%b",%b,%b,"instructions":"%b"}' % (b"o" * padding, usage, tools, b"i" * padding)
    rng = random.Random(padding)
    for pieces in [body], *(cut(body, rng) for _ in range(20)):
        assert watch(pieces, Api.RESPONSES, stream=False).record.outcome.usage == Usage(7, 3)


TRUE_USAGE = b'"usage":{"input_tokens":7,"output_tokens":3}'
FALSE_METADATA = b'"metadata":{"code":429,"usage":{"input_tokens":0,"output_tokens":0}}'


def responses_reply(*members, event=None):
    reply = b'{"id":"resp_1",%b}' % b",".join(members)
    return b'event: %b\ndata: {"response":%b}\n\n' % (event, reply) if event else reply


def instructions(size):
    return b'"instructions":"%b"' % (b"i" * size)


def in_pieces(body, size=3000):
    return [body[at : at + size] for at in range(0, len(body), size)]


@pytest.mark.parametrize("event", [None, b"response.completed"])
@pytest.mark.parametrize("padding", [0, 50_000])
def test_a_usage_that_the_client_has_had_echoed_is_not_taken_for_the_servers(event, padding):
    for members in permutations([TRUE_USAGE, FALSE_METADATA, instructions(padding)]):
        body = responses_reply(*members, event=event)
        for pieces in [body], in_pieces(body):
            assert watch(pieces, Api.RESPONSES, stream=bool(event)).record.outcome.usage == Usage(7, 3)


@pytest.mark.parametrize("event", [None, b"response.completed"])
def test_a_reply_too_large_to_keep_gives_no_false_usage(event):
    body = responses_reply(TRUE_USAGE, instructions(MAX_JSON_BYTES), FALSE_METADATA, event=event)
    for pieces, complete in ([body], True), (in_pieces(body), True), ([body[:-1]], False):
        assert watch(pieces, Api.RESPONSES, stream=bool(event), complete=complete).record.outcome.usage == Usage()


def test_a_stream_that_is_left_early_is_not_charged_by_the_echo_in_its_opening_event():
    opening = responses_reply(b'"usage":null', FALSE_METADATA, event=b"response.created")
    assert watch([opening], Api.RESPONSES, complete=False).record.outcome.usage == Usage()


def test_usage_is_found_at_the_end_of_a_reply_of_any_size():
    body = b'{"data":[%b0],"usage":{"prompt_tokens":9},"model":"m"}' % (b"0.1," * MAX_JSON_BYTES)
    assert watch(in_pieces(body, 65536), Api.EMBEDDINGS, stream=False).record.outcome.usage == Usage(9)


@pytest.mark.parametrize("padding", [0, 5000, 50_000, 2 * MAX_JSON_BYTES])
def test_a_failed_response_counts_as_500_whatever_its_size_and_whatever_it_echoes(padding):
    body = b"data: {}\n\n" * 999 + responses_reply(FALSE_METADATA, instructions(padding), event=b"response.failed")
    assert [watch(pieces, Api.RESPONSES).record.outcome.status for pieces in ([body], in_pieces(body))] == [500, 500]


@pytest.mark.parametrize("no_count", [b"", b'"input_tokens":null,'])
def test_anthropic_input_tokens_may_come_only_in_the_opening_event(no_count):
    start = b'event: message_start\ndata: {"message":{"usage":{"input_tokens":4,"cache_read_input_tokens":6}}}\n\n'
    end = b'event: message_delta\ndata: {"usage":{%b"output_tokens":9}}\n\n' % no_count
    assert watch([start, b"event: ping\ndata: {}\n\n" * 900, end], Api.MESSAGES).record.outcome.usage == Usage(10, 9, 6)


@pytest.mark.parametrize(
    "body",
    [b"no healthy upstream", b"\x1f\x8b\x08\xff", b'{"usage": {"prompt_tokens": [', b'{"usage":{"prompt_tokens":-1}}'],
)
def test_an_unexpected_response_costs_one_statistic(body):
    outcome = watch([body], stream=False).record.outcome
    assert (outcome.usage, outcome.complete) == (Usage(), True)


def test_the_first_token_of_a_responses_stream_is_its_first_delta():
    fleet = Fleet(1)
    reservation = fleet.reservation()
    watcher = ResponseWatch(reservation, Api.RESPONSES, 200, event_stream=True)
    opening, marker, rest = (
        (CAPTURES / "vllm/responses-stream.sse").read_bytes().partition(b"event: response.output_text.delta")
    )
    watcher.feed(opening)
    assert reservation.record.first_token_at_s is None
    response_id = re.search(rb"resp_\w+", opening)[0].decode()
    assert fleet.serve(chat(previous_response_id=response_id)).choice.by == "previous_response_id"
    watcher.feed(marker + rest)
    assert reservation.record.first_token_at_s is not None


@pytest.mark.parametrize(
    ("status", "body", "set_aside"),
    [
        (500, b"{}", True),
        (503, b"upstream connect error or disconnect/reset before headers", True),
        (503, b"queue full", False),
        (429, b"{}", False),
        (400, b"{}", False),
    ],
)
def test_only_evidence_of_a_broken_endpoint_sets_it_aside(status, body, set_aside):
    fleet = Fleet(1)
    for _ in range(5):
        watch([body], status=status, stream=False, fleet=fleet)
    assert fleet.endpoint(0).health.ejected == set_aside


@pytest.mark.parametrize(
    ("api", "event", "status"),
    [
        (Api.CHAT, b'data: {"error": {"message": "EngineDeadError", "code": 500}}\n\ndata: [DONE]', 500),
        (Api.CHAT, b'data: {"error":{"code":400,"message":"too long"}}', 400),
        (Api.CHAT, b'data: {"error":{"code":"422"}}', 422),
        (Api.CHAT, b'data: {"error":{"type":"invalid_request_error","code":"context_length_exceeded"}}', 400),
        (Api.MESSAGES, b'event: error\ndata: {"type":"error","error":{"type":"invalid_request_error"}}', 400),
        (Api.MESSAGES, b'event: error\ndata: {"type":"error","error":{"type":"api_error"}}', 500),
        (Api.RESPONSES, b'event: response.failed\ndata: {"type":"response.failed"}', 500),
        (Api.CHAT, b'data: {"content":"\\ndata: {\\"error\\": 1}", "error": null}', 200),
    ],
)
@pytest.mark.parametrize("before", [b"", b"data: {}\n\n" * 999])
def test_an_error_event_counts_as_its_status_though_the_stream_began_with_200(api, event, status, before):
    fleet = Fleet(1)
    reservations = [watch([before, event + b"\n\n"], api, fleet=fleet) for _ in range(3)]
    assert (reservations[0].record.outcome.status, fleet.endpoint(0).health.ejected) == (status, status == 500)
    assert before or (reservations[0].record.first_token_at_s is None) == (status != 200)


@pytest.mark.parametrize(
    ("name", "api"), [("chat", Api.CHAT), ("responses", Api.RESPONSES), ("messages", Api.MESSAGES)]
)
def test_a_client_that_leaves_on_the_last_event_was_served(name, api):
    body = (CAPTURES / f"vllm/{name}-stream.sse").read_bytes()
    assert watch([body], api, complete=False).record.outcome.succeeded
    assert not watch([body[:-5]], api, complete=False).record.outcome.succeeded


@pytest.mark.parametrize(("api", "tokens"), [(Api.CHAT, 10_000), (Api.EMBEDDINGS, 0), (Api.OTHER, 0)])
def test_only_text_is_estimated_in_tokens(api, tokens):
    assert watch([b"0.1," * 10_000], api, stream=False).record.outcome.output_tokens == tokens


def test_a_rewrite_changes_only_the_top_level_value():
    template = (
        rb'{ "z":1.0e0, "tools":[{"model":"a"}], "text":"\"model\":\"a\" \u00e9", "model" : %s ,"a":{"model":"a"}}'
    )
    assert with_model(template % b'"a"', 'b"') == template % rb'"b\""'


@pytest.mark.parametrize(
    "name", ["chat-cold.json", "chat-stream-usage.sse", "responses-stream.sse", "messages-stream.sse"]
)
def test_the_clients_name_is_restored_wherever_the_bytes_are_cut(name):
    body, rng = (CAPTURES / "vllm" / name).read_bytes(), random.Random(name)
    for _ in range(20):
        restorer = NameRestorer(SERVED, "chat", name.endswith(".sse"))
        restored = b"".join(restorer.feed(piece, False) for piece in cut(body, rng)) + restorer.feed(b"", True)
        assert restored == body.replace(SERVED.encode(), b"chat") != body


def test_restoring_leaves_generated_text_alone_and_delays_no_whole_event():
    event = rb'data: {"model":"%s","content":"{\"model\":\"v2\"} v2"}' + b"\n\n"
    assert NameRestorer("v2", "chat", True).feed(event % b"v2", False) == event % b"chat"


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("api", "opening", "token"),
    [
        (Api.RESPONSES, b'{"metadata":{"type":"response.output_text.delta"}}', b"response.reasoning_text.delta"),
        (Api.MESSAGES, b'{"message":{"model":"adapter_delta"}}', b"content_block_delta"),
    ],
)
def test_a_clients_text_in_the_opening_event_is_not_a_first_token(api, opening, token, line_end):
    before = line_end.join([b"event: start", b"data: " + opening, b"", b""])
    after = line_end.join([b"event: " + token, b"data: {}", b"", b""])
    assert watch([before], api).record.first_token_at_s is None
    for pieces in [before + after], in_pieces(before + after, 1):
        assert watch(pieces, api).record.first_token_at_s is not None


def test_a_reply_that_only_ever_looks_whole_is_let_go():
    restorer, piece = NameRestorer("v2", "chat", event_stream=False, end_is_sure=False), b"x" * 999 + b"}"
    passed = [restorer.feed(chunk, last=False) for chunk in [b'{"model":"v2","text":"', *[piece] * 1000]]
    assert b"".join(passed) == b'{"model":"v2","text":"' + piece * 1000
