import gzip
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from epp.dataplane.bodies.reader import BodyReader
from epp.dataplane.stream import ProtocolError
from routing.model.endpoint import EndpointSpec
from tests.support.exchange import Desk
from tests.support.extproc import (
    DESTINATION,
    DUPLEX,
    Mode,
    body_of,
    chat_body,
    cut,
    request_body,
    request_headers,
    request_trailers,
    response_body,
    response_headers,
    response_trailers,
)
from tests.support.routing import OK, AlwaysHolds, address

TO_V2 = [{"targets": [{"modelRewrite": "llama-v2"}]}]


def kinds(replies):
    return [reply.kind for reply in replies]


@pytest.mark.parametrize("mode", [DUPLEX, None], ids=["declared", "older Envoy"])
def test_full_duplex_holds_the_headers_reply_until_the_pick_and_then_returns_the_body(mode):
    body = chat_body("x" * 200_000)
    call = Desk(1).open(
        request_headers(mode=mode, headers={"content-length": str(len(body))}), request_body(body[:9], False)
    )
    assert call.replies == []
    headers, *chunks = call.say(request_body(body[9:]))
    assert headers.headers == {DESTINATION: address(0), "content-length": str(len(body))}
    assert headers.metadata == {"envoy.lb": {DESTINATION: address(0)}}
    assert headers.message.request_headers.response.clear_route_cache
    assert body_of(chunks, "request_body") == body
    assert [(len(chunk.body) < 64_000, chunk.end) for chunk in chunks] == [(True, False)] * 3 + [(True, True)]


@pytest.mark.parametrize("seed", range(20))
def test_chunk_boundaries_never_matter(seed):
    rng, desk = random.Random(seed), Desk(4)
    request, response = chat_body("é" * rng.randrange(30_000)), rng.randbytes(rng.choice([1, 200, 20_000, 150_000]))
    desk.post(request)
    expected = desk.reservations[0].ticket.blocks
    call = desk.open(request_headers(), *[request_body(piece, False) for piece in cut(request, rng)], request_body(b""))
    assert desk.reservations[1].ticket.blocks == expected
    call.say(
        response_headers(),
        *[response_body(piece, served=rng.choice([None, "x" * 200])) for piece in cut(response, rng)],
    )
    call.say(response_body(b"", end=True))
    assert body_of(call.replies, "request_body") == request
    assert body_of(call.replies, "response_body") == response
    assert [reply.kind for reply in call.replies if reply.end] == ["request_body", "response_body"]
    assert desk.reservations[1].record.outcome.response_bytes == len(response)


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_messages_ends_in_replies_or_a_protocol_error_and_leaks_nothing(seed):
    rng = random.Random(seed)
    desk = Desk(1, limits={"maxConcurrentRequests": 2, "maxQueueSize": 1}, modelRewrites=TO_V2 * (seed % 2))
    later = [request_body(chat_body()), request_body(b"{", False), request_trailers(), response_headers()]
    later += [
        response_headers(503, end=True),
        response_body(b"a"),
        response_body(b"", True),
        response_trailers(),
        b"\xff",
    ]
    calls = []
    for _ in range(30):
        calls.append(desk.open())
        first = request_headers(mode=Mode(rng.choice([0, 1, 2, 3, 4, 4, 4])), end=rng.random() < 0.2)
        with suppress(ProtocolError):
            calls[-1].say(*[first] * rng.choice([0, 1, 1, 1, 1, 2]), *rng.choices(later, k=rng.randrange(6)))
        rng.choice(calls).exchange.close()
        desk.fleet.advance(0.1)
    for call in calls:
        call.exchange.close()
    assert desk.reservations
    assert (desk.fleet.pool.bookings.count, len(desk.fleet.pool.queue)) == (0, 0)
    assert (desk.budget.buffered_bytes, desk.events.open_streams) == (0, 0)


def test_buffered_mode_lets_the_headers_go_and_picks_on_the_body_reply():
    call = Desk(1).open(request_headers(mode=Mode.BUFFERED))
    assert [(reply.kind, reply.destination) for reply in call.replies] == [("request_headers", None)]
    [picked] = call.say(request_body(chat_body("x" * 5_000_000)))
    assert (picked.kind, picked.destination, picked.body) == ("request_body", address(0), None)
    assert [reply.body for reply in call.say(response_headers(), response_body(b"data: 1\n\n", True))] == [None, None]


@pytest.mark.parametrize("headers", [request_headers(mode=Mode.NONE), request_headers("/v1/models", end=True)])
def test_a_request_with_no_body_for_us_is_decided_on_its_headers(headers):
    assert [(reply.kind, reply.destination) for reply in Desk(1).open(headers).replies] == [
        ("request_headers", address(0))
    ]


def test_an_unsupported_mode_names_the_setting():
    [reply] = Desk().open(request_headers(mode=Mode.STREAMED)).replies
    assert reply.status == 500
    assert "request_body_mode" in reply.error["message"]


def test_trailers_end_a_body_and_get_their_own_reply():
    desk = Desk()
    call = desk.open(request_headers(), request_body(chat_body(), False), request_trailers())
    call.say(response_headers(), response_body(b"abc"), response_trailers())
    sides = [f"{side}_{part}" for side in ("request", "response") for part in ("headers", "body", "trailers")]
    assert kinds(call.replies) == sides
    assert not any(reply.end for reply in call.replies)
    assert desk.reservations[0].record.outcome.succeeded


def test_pieces_after_the_end_are_ignored():
    desk = Desk()
    call = desk.post()
    assert call.say(request_body(b"again")) == []
    call.say(response_headers(), response_body(b"abc", True))
    assert call.say(response_body(b"more"), response_body(b"again", True)) == []
    assert len(desk.reservations) == 1


def test_a_clients_control_headers_are_overwritten_or_removed_and_no_others_are_touched():
    sent = {
        DESTINATION: "192.0.2.1:80",
        "x-prefiller-host-port": "192.0.2.1:80",
        "x-slo-ttft-ms": "9" * 99,
        "cookie": "a=b",
    }
    call = Desk(1).post(headers=sent)
    reply = call.replies[0]
    assert (reply.headers, reply.appended) == ({DESTINATION: address(0)}, [])
    assert reply.removed == ["x-prefiller-host-port", "x-slo-ttft-ms"]
    [response] = call.say(response_headers(headers={"set-cookie": "a=b"}))
    assert (response.headers, response.removed) == ({}, [])


def test_control_headers_are_read_in_both_spellings_and_the_current_one_wins():
    desk = Desk(objectives={"old": 1, "new": 2})
    older = {
        "x-gateway-inference-objective": "old",
        "x-gateway-inference-fairness-id": "a",
        "x-gateway-model-name-rewrite": "m1",
    }
    desk.post(headers=older)
    desk.post(
        headers={
            **older,
            "x-llm-d-inference-objective": "new",
            "x-llm-d-inference-fairness-id": "b",
            "x-llm-d-model-name-rewrite": "m2",
        }
    )
    seen = [
        (reservation.ticket.priority, reservation.ticket.request.tenant, reservation.ticket.model)
        for reservation in desk.reservations
    ]
    assert seen == [(1, "a", "m1"), (2, "b", "m2")]


def test_an_issued_cookie_is_added_beside_the_servers_own():
    hashing = {"type": "Cookie", "cookie": {"name": "s", "ttlSeconds": 5}}
    call = Desk(traffic={"algorithm": "ConsistentHash", "consistentHash": hashing}).post()
    assert call.say(response_headers())[0].appended == ["set-cookie"]


@pytest.mark.parametrize("hint", [["[FD00:0::2]:8000"], "192.0.2.1:1, [fd00::2]:8000", ["192.0.2.1,fd00::2"]])
@pytest.mark.parametrize("sent_with", ["headers", "body"])
def test_the_subset_hint_is_a_list_or_a_string_on_any_request_message(hint, sent_with):
    desk = Desk([EndpointSpec(f"[fd00::{number}]:8000") for number in range(1, 9)])
    on_headers, on_body = (hint, None) if sent_with == "headers" else (None, hint)
    for _ in range(5):
        call = desk.open(request_headers(subset=on_headers), request_body(chat_body(), subset=on_body))
        assert call.replies[0].destination == "[fd00::2]:8000"


def test_the_fallback_list_has_the_configured_length():
    assert "," not in Desk(4).post().replies[0].destination
    reply = Desk(4, {"fallbacks": 2}).post().replies[0]
    assert len(set(reply.destination.split(","))) == 3
    assert reply.metadata["envoy.lb"][DESTINATION] == reply.destination


def test_the_reservation_follows_the_served_endpoint():
    desk = Desk(2, {"fallbacks": 1})
    call = desk.post()
    second = call.replies[0].destination.split(",")[1]
    call.say(response_headers(served=second))
    assert desk.reservations[0].endpoint.address == second


def test_refusals_have_the_protocols_status_a_reason_and_a_body_that_sdks_parse():
    full = Desk(1, limits={"maxConcurrentRequests": 1})
    full.post()
    for call, status, code, reason in [
        (Desk(0).post(), 503, "no_endpoints", "rejected-no-endpoints"),
        (Desk(1).post(subset=[]), 503, "no_endpoints", "rejected-no-endpoints"),
        (full.post(), 429, "saturated", "rejected-saturated"),
    ]:
        [reply] = call.replies
        assert (reply.status, reply.error["code"], reply.headers["x-llm-d-request-dropped-reason"]) == (
            status,
            code,
            reason,
        )
        assert int(reply.headers["retry-after"]) >= 1
        assert call.finished


def test_an_unknown_model_is_echoed_as_text():
    [reply] = Desk(models=["llama"]).post(chat_body(model="a\r\nset-cookie: é")).replies
    assert (reply.status, reply.error["code"]) == (404, "model_not_found")
    assert reply.headers["x-kaito-requested-model"] == "a%0D%0Aset-cookie:%20%C3%A9"


def test_a_pick_may_finish_with_no_message_arriving():
    desk = Desk(1, limits={"maxConcurrentRequests": 1, "maxQueueSize": 1})
    desk.post()
    held = desk.post()
    assert held.replies == []
    desk.reservations[0].release(OK)
    desk.fleet.advance(0.1)
    assert kinds(held.replies) == ["request_headers", "request_body"]


def test_a_body_past_the_limit_is_refused_whether_declared_or_not():
    desk = Desk(1, {"limits": {"maxBodyBytes": 1000}})
    declared = desk.open(request_headers(headers={"content-length": "9" * 5000}))
    streamed = desk.open(request_headers(), *[request_body(b"x" * 600, False)] * 3)
    assert [[reply.status for reply in call.replies] for call in (declared, streamed)] == [[413], [413]]
    assert desk.post(b"x" * 1000).replies[0].destination


def test_buffered_bytes_are_capped_in_total_and_freed_once_forwarded():
    desk = Desk(1, {"limits": {"maxBufferedBytes": 1000}})
    first, second = (desk.open(request_headers(), request_body(b"x" * 600, False)) for _ in range(2))
    assert (second.replies[0].status, second.replies[0].error["code"]) == (503, "buffer_full")
    assert body_of(first.say(request_body(b"")), "request_body") == b"x" * 600
    assert desk.budget.buffered_bytes == 0


def test_large_headers_count_in_the_buffer_until_their_request_ends_and_keep_no_usual_request_out():
    desk = Desk(1, {"limits": {"maxBufferedBytes": "1Mi"}})
    calls = [desk.post(headers={"cookie": "x" * 58 * 2**10}) for _ in range(7)]
    assert all(call.replies[0].destination for call in [*calls[:5], desk.post()])
    assert [call.replies[0].error["code"] for call in calls[5:]] == ["buffer_full"] * 2
    for call in calls:
        call.exchange.close()
    assert desk.budget.buffered_bytes == 0


def test_held_requests_leave_room_in_the_buffer_for_others():
    desk = Desk(1, {"limits": {"maxBufferedBytes": 1000}}, policy=AlwaysHolds)
    calls = [desk.post(b"x" * 200) for _ in range(9)] + [desk.open(request_headers("/v1/models", end=True))]
    assert [call.replies and call.replies[0].destination for call in calls] == [[]] * 2 + [address(0)] * 8


def test_an_open_exchange_keeps_neither_its_request_nor_its_reply():
    desk, image = Desk(modelRewrites=TO_V2), {"type": "image_url", "image_url": {"url": "A" * 3_000_000}}
    messages = [request_headers(), request_body(chat_body([image])), response_headers()]
    messages = [bytes(message) for message in messages] + [bytes(response_body(b"data: %b\n\n" % (b"x" * 9000)))] * 300
    call = desk.open()
    call.send = len
    tracemalloc.start()
    call.say(*messages)
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert desk.reservations[0].record.first_token_at_s
    assert kept_bytes < 300_000


@pytest.mark.parametrize(
    ("path", "content_type", "body"),
    [
        ("/v1/images/edits", "multipart/form-data; boundary=b", b"--b\r\n\r\n\x89PNG\xff\r\n--b--\r\n"),
        ("/v9/new", "application/json", b'{"model":"llama","new":[1]}'),
        ("/v1/chat/completions", "application/json", b'{"messages":[{"role":"critic"}],"tools":[{"function":{}}]}'),
        ("/v1/chat/completions", "application/json", gzip.compress(b"{}", mtime=0)),
    ],
)
def test_what_cannot_be_read_goes_intact_to_the_least_loaded_endpoint(path, content_type, body):
    desk = Desk(2, models=["llama"])
    desk.fleet.scrape(0, queued=9, running=9)
    desk.fleet.scrape(1)
    replies = desk.post(body, path=path, headers={"content-type": content_type}).replies
    assert (replies[0].destination, body_of(replies, "request_body")) == (address(1), body)


@pytest.mark.parametrize(
    ("status", "content_type", "headers", "body"),
    [
        (503, "text/plain", {}, b'upstream connect error {"model":"llama-v2"}'),
        (200, "application/json", {"content-encoding": "gzip"}, gzip.compress(b'{"model":"llama-v2"}', mtime=0)),
        (200, "application/json", {}, b'{"model":"llama-v2", "secret'),
    ],
)
def test_an_unexpected_response_reaches_the_client_untouched_and_no_log(status, content_type, headers, body, caplog):
    caplog.set_level(1)
    call = Desk(modelRewrites=TO_V2).post()
    replies = call.say(response_headers(status, content_type, headers=headers), response_body(body, True))
    assert (replies[0].status, replies[0].headers, body_of(replies, "response_body")) == (None, {}, body)
    assert not caplog.text


@pytest.mark.parametrize("mode", [DUPLEX, Mode.BUFFERED])
def test_a_rewrite_changes_the_model_and_the_length_and_the_client_sees_its_own_name(mode):
    body = chat_body()
    call = Desk(modelRewrites=TO_V2).post(body, mode=mode, headers={"content-length": str(len(body))})
    assert body_of(call.replies, "request_body") == chat_body(model="llama-v2")
    assert {reply.headers.get("content-length") for reply in call.replies} == {None, str(len(body) + 3)}
    replies = call.say(response_headers(200, "application/json"), response_body(b'{"model":"llama-v2"}', True))
    assert body_of(replies, "response_body") == b'{"model":"llama"}'


@pytest.mark.parametrize("mode", [DUPLEX, Mode.BUFFERED])
@pytest.mark.parametrize("cut_emoji", [b"", rb"\ud83d"])
def test_a_long_conversation_is_rewritten_around_its_history(mode, cut_emoji):
    turn = b'{"role":"user","model":"llama","content":"%b%b"},{"role":"assistant","content":"a"}'
    turns = b",".join([turn % (b"tide " * 2000, cut_emoji)] * 10)
    template = b'{"model":%%b,"messages":[%b],"mod\\u0065l" : %%b,"tools":[{"model":"llama"}]}' % turns
    desk = Desk(modelRewrites=TO_V2)
    for _ in "new", "remembered":
        call = desk.post(template % (b'"llama"', b'"llama"'), mode=mode)
        assert body_of(call.replies, "request_body") == template % (b'"llama-v2"', b'"llama-v2"')


def test_a_long_line_that_was_held_for_its_name_goes_back_in_pieces_that_a_proxy_takes():
    call = Desk(modelRewrites=TO_V2).post()
    call.say(response_headers())
    pieces = [b'data: {"model":"llama-v2","text":"', *[b"x" * 10_000] * 20, b'"}\n\n']
    replies = call.say(*map(response_body, pieces))
    assert body_of(replies, "response_body") == b"".join(pieces).replace(b"llama-v2", b"llama")
    assert max(len(body_of([reply], "response_body")) for reply in replies) < 64_000


@pytest.mark.parametrize("mode", [Mode.BUFFERED, Mode.BUFFERED_PARTIAL])
def test_restoring_a_name_holds_nothing_back_where_no_more_of_the_reply_will_come(mode):
    call = Desk(modelRewrites=TO_V2).post(mode=Mode.BUFFERED, response_mode=mode)
    replies = call.say(response_headers(200, "application/json"), response_body(b'{"model":"llama-v2","text":"cu'))
    assert replies[-1].body is None


@pytest.mark.parametrize(("mode", "length"), [(Mode.BUFFERED, "25"), (Mode.BUFFERED_PARTIAL, None)])
def test_a_reply_is_given_a_new_length_only_where_all_of_it_is_seen(mode, length):
    call = Desk(modelRewrites=TO_V2).post(mode=Mode.BUFFERED, response_mode=mode)
    call.say(response_headers(headers={"content-length": "28"}))
    [reply] = call.say(response_body(b'data: {"model":"llama-v2"}\n\n'))
    assert (len(reply.body), reply.headers.get("content-length")) == (25, length)


def test_a_stored_response_that_is_fetched_again_is_not_counted_again():
    desk = Desk()
    call = desk.open(request_headers("/v1/responses/resp_1", end=True))
    call.say(response_headers(200, "application/json"), response_body(b'{"usage":{"output_tokens":9}}', True))
    assert (desk.reservations[0].record.outcome.succeeded, desk.reservations[0].record.outcome.output_tokens) == (
        True,
        0,
    )


def test_a_fault_in_forwarding_a_request_that_waited_fails_only_that_one():
    desk = Desk(1, limits={"maxConcurrentRequests": 1, "maxQueueSize": 2})
    _, unlucky, behind = (desk.post() for _ in range(3))
    desk.events.capture_with(lambda reservation, body: 1 / 0 if len(desk.reservations) == 2 else None)
    desk.reservations[0].release(OK)
    desk.fleet.advance(0.2)
    assert (unlucky.replies[0].status, unlucky.finished) == (500, True)
    assert behind.replies[0].destination
    assert desk.fleet.pool.bookings.count == 1


def test_the_conformance_headers_are_off_by_default():
    def answer(desk):
        call = desk.post(headers={"test-epp-endpoint-selection": f"192.0.2.1,{address(5)}"})
        return call.replies[0].destination, call.say(response_headers(served=address(5)))[0].headers

    settings = {"traffic": {"algorithm": "RoundRobin"}}
    assert answer(Desk(8, **settings)) == (address(0), {})
    assert answer(Desk(8, {"conformance": True}, **settings)) == (
        address(5),
        {"x-conformance-test-served-endpoint": address(5)},
    )


def keyed_desk():
    desk = Desk(objectives={"top": 100})
    keys = [ApiKey("all", hash_of("k-all"), priority=3), ApiKey("few", hash_of("k-few"), "team", models=("llama",))]
    desk.authenticator.use(Keyring(keys))
    return desk


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}, {"authorization": "Basic k-all"}])
def test_a_missing_key_is_refused_before_the_body_is_read(headers):
    assert [reply.status for reply in keyed_desk().open(request_headers(headers=headers)).replies] == [401]


@pytest.mark.parametrize("header", [{"authorization": "bearer k-all"}, {"x-api-key": "k-all"}])
def test_a_key_decides_tenant_and_priority_and_does_not_travel_on(header):
    claims = {
        "x-llm-d-inference-objective": "top",
        "x-llm-d-inference-fairness-id": "boss",
        "x-llm-d-model-name-rewrite": "big",
    }
    desk = keyed_desk()
    reply = desk.post(headers={**header, **claims}).replies[0]
    ticket = desk.reservations[0].ticket
    assert (ticket.request.tenant, ticket.priority, ticket.model) == ("all", 3, "llama")
    assert set(reply.removed) == {*header, *claims}


def form(*parts):
    return b"".join(b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts) + b"--b--\r\n"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"model":"llama","tools":[{"model":"x"}]}', None),
        (form((b'name="model"', b"llama"), (b'name="file"; filename="a"', b"data")), None),
        (b'{"model":"big"}', 403),
        (b'{"messages":[]}', 400),
        (b'\xef\xbb\xbf{"model":"big"}', 403),
        (b'{"model":"big","model":"llama"}', 400),
        (b'{"\\u006dodel":"big","model":"llama"}', 400),
        (b'{"Model":"big","model":"llama"}', 400),
        (form((b'name="model"', b"llama"), (b'name="model"', b"big")), 400),
        (form((b'name="model"', b"llama"), (b"name=model", b"big")), 400),
        (form((b'name="prompt"', b'; name="model"\r\n\r\nllama'), (b"NAME = model", b"big")), 403),
    ],
)
def test_a_limited_key_needs_its_model_named_exactly_once(body, status):
    content_type = "multipart/form-data; boundary=b" if body.startswith(b"--") else "application/json"
    call = keyed_desk().post(body, headers={"x-api-key": "k-few", "content-type": content_type})
    assert call.replies[0].status == status


def test_a_json_body_cannot_pass_for_a_form():
    body = b'{"model":"big"}' + form((b'name="model"', b"llama"))
    call = keyed_desk().post(body, headers={"x-api-key": "k-few", "content-type": "multipart/form-data; boundary=b"})
    assert call.replies[0].status == 400


def test_a_websocket_is_refused_at_once_since_its_body_would_never_end():
    [reply] = Desk().open(request_headers(headers={"upgrade": "WebSocket", "connection": "upgrade"})).replies
    assert reply.status == 426


@pytest.mark.parametrize(("path", "status"), [("/v1/responses", 426), ("/v1/models", None)])
def test_a_bodyless_websocket_handshake_is_refused_only_where_a_client_turns_to_http(path, status):
    call = Desk().open(request_headers(path=path, headers={"upgrade": "websocket"}, end=True))
    assert call.replies[0].status == status


def test_the_index_tells_tenants_prompts_apart():
    desk = keyed_desk()
    for key in "k-all", "k-few", "k-all":
        desk.post(chat_body("x" * 5000), headers={"x-api-key": key})
    first, other, again = (set(reservation.ticket.blocks) for reservation in desk.reservations)
    assert (first == again, first & other) == (True, set())


def test_a_request_that_holds_a_place_is_rewritten_before_its_tenants_next_body_is_read():
    run_next = with_a_thread(desk := Desk(1, modelRewrites=[{"targets": [{"modelRewrite": "new"}]}]))
    calls = [desk.post(chat_body("x" * 2_000_000)) for _ in range(2)]
    run_next()
    run_next()
    assert (bool(calls[0].replies), desk.fleet.pool.bookings.count) == (True, 1)


def with_a_thread(desk, reader_type=BodyReader):
    """Gives a function that runs the next job put aside, as the other thread and then the event loop would."""
    jobs = []
    desk.reader = reader_type(lambda work, then: jobs.append((work, then)))

    def run_next():
        work, then = jobs.pop(0)
        with ThreadPoolExecutor(1) as thread:
            then(thread.submit(work).result)

    return run_next


@pytest.mark.parametrize("client_leaves", [False, True])
def test_a_large_body_is_read_away_from_the_event_loop(client_leaves):
    run_next = with_a_thread(desk := Desk(1))
    call = desk.post(body := chat_body("x" * 2_000_000))
    assert (call.replies, desk.post().replies[0].destination) == ([], address(0))
    if client_leaves:
        call.exchange.close()
    run_next()
    assert body_of(call.replies, "request_body") == (b"" if client_leaves else body)
    assert (desk.fleet.pool.bookings.count, desk.budget.buffered_bytes) == (1 if client_leaves else 2, 0)


@pytest.mark.parametrize("client_leaves", [False, True])
def test_a_large_body_is_rewritten_away_from_the_event_loop(client_leaves):
    run_next = with_a_thread(desk := Desk(1, modelRewrites=[{"targets": [{"modelRewrite": "new"}]}]))
    call = desk.post(body := b'{"model":"old","prompt":"%s"}' % (b"x" * 2_000_000))
    run_next()
    assert (call.replies, desk.fleet.pool.bookings.count, desk.budget.buffered_bytes) == ([], 1, len(body))
    if client_leaves:
        call.exchange.close()
    run_next()
    assert body_of(call.replies, "request_body") == (b"" if client_leaves else body.replace(b"old", b"new"))
    assert (desk.fleet.pool.bookings.count, desk.budget.buffered_bytes) == (0 if client_leaves else 1, 0)


@pytest.mark.parametrize("prompt_bytes", [10, 2_000_000])
def test_a_fault_while_a_key_is_checked_lets_nothing_through(prompt_bytes):
    class Faulty(ApiKey, frozen=True):
        def denial(self, request, body):
            raise ZeroDivisionError

    run_next = with_a_thread(desk := Desk())
    desk.authenticator.use(Keyring([Faulty("few", hash_of("k-few"))]))
    call = desk.post(chat_body("x" * prompt_bytes), headers={"x-api-key": "k-few"})
    if not call.replies:
        run_next()
    assert ([reply.status for reply in call.replies], desk.reservations, desk.budget.buffered_bytes) == ([500], [], 0)


def test_a_large_body_whose_client_has_left_is_not_read():
    read = []

    class Counting(BodyReader):
        def read(self, *arguments):
            read.append(arguments)

    run_next = with_a_thread(desk := Desk(1), Counting)
    desk.post(chat_body("x" * 2_000_000)).exchange.close()
    run_next()
    assert not read


@pytest.mark.parametrize("ending", [[response_body(b"", end=True)], [response_trailers()]], ids=["flag", "trailers"])
@pytest.mark.parametrize(
    "so_far",
    [[], [request_headers(), request_body(b"{", False)], [request_headers(), request_body(chat_body())]],
    ids=["unseen", "arriving", "held"],
)
def test_the_proxys_own_answer_is_handed_back_whole_and_ends_the_request(so_far, ending):
    desk = Desk(1, policy=AlwaysHolds)
    call = desk.open(*so_far, response_headers(408, "text/plain"), response_body(b"stream timeout"))
    assert (len(desk.fleet.pool.queue), desk.budget.buffered_bytes, call.finished) == (0, 0, False)
    call.say(request_body(b"late"), *ending)
    assert body_of(call.replies, "response_body") == b"stream timeout"
    assert call.replies[-1].end or call.replies[-1].kind == "response_trailers"
    assert (call.finished, desk.reservations, desk.events.open_streams) == (True, [], 0)


def test_the_proxys_own_answer_needs_no_echo_outside_full_duplex_mode():
    first = response_headers(400)
    first.protocol_config = request_headers(mode=Mode.BUFFERED).protocol_config
    call = Desk().open(first)
    assert (kinds(call.replies), call.finished) == (["response_headers"], True)


def test_a_request_whose_body_turns_out_empty_is_kept_out_by_no_limit():
    """As `POST /v1/responses/ID/cancel` comes from an HTTP/2 client."""
    desk = Desk(1, limits={"maxConcurrentRequests": 1})
    desk.post()
    picked, end = desk.open(request_headers("/v1/responses/resp_1/cancel"), request_body(b"")).replies
    assert (picked.destination, end.body, end.end) == (address(0), b"", True)


@pytest.mark.parametrize(
    ("ending", "named"), [("resp_1/cancel", "resp_1"), ("compact", "resp_2"), ("input_tokens", "resp_2")]
)
def test_an_operation_on_responses_is_not_taken_for_the_id_of_one(ending, named):
    desk = Desk()
    desk.post(b'{"previous_response_id":"resp_2"}', path=f"/v1/responses/{ending}")
    assert desk.reservations[0].ticket.request.previous_response_id == named


@pytest.mark.parametrize("mode", [DUPLEX, Mode.BUFFERED])
def test_a_forms_model_is_rewritten_and_its_files_are_not(mode):
    def upload(model):
        return form((b'name="file"; filename="llama"', b"llama\r\n--"), (b'name="model"', model), (b"name=a", b"llama"))

    headers = {"content-type": "multipart/form-data; boundary=b", "content-length": str(len(upload(b"llama")))}
    call = Desk(modelRewrites=TO_V2).post(upload(b"llama"), path="/v1/audio/transcriptions", headers=headers, mode=mode)
    assert body_of(call.replies, "request_body") == upload(b"llama-v2")
    assert {reply.headers.get("content-length") for reply in call.replies} == {None, str(len(upload(b"llama-v2")))}


def test_a_limited_key_is_not_judged_by_the_start_of_a_form():
    body = form((b'name="model"', b"llama"), (b'name="file"', b"x" * 999), (b'name="model"', b"big"))
    headers = {"x-api-key": "k-few", "content-type": "multipart/form-data; boundary=b"}
    call = keyed_desk().open(request_headers(headers=headers, mode=Mode.BUFFERED_PARTIAL))
    assert call.say(request_body(body[:500], end=False))[0].status == 400


def test_a_streamed_reply_that_ends_in_trailers_is_not_lost_while_its_name_is_restored():
    """In this mode only a body's reply can carry bytes, and the proxy may not even tell of the trailers."""
    call = Desk(modelRewrites=TO_V2).post(mode=Mode.BUFFERED, response_mode=Mode.STREAMED)
    pieces = b'{"usage":{}', b',"model":"llama-v2"}\n'
    replies = call.say(response_headers(200, "application/json"), *map(response_body, pieces))
    assert body_of(replies, "response_body") == b'{"usage":{},"model":"llama"}\n'


def test_a_limited_key_cannot_fetch_a_stored_response_by_naming_its_own_model_in_a_body():
    assert keyed_desk().post(path="/v1/responses/resp_1", headers={"x-api-key": "k-few"}).replies[0].status == 400


@pytest.mark.parametrize(
    ("path", "status"), [("/v1/chat/completions/batch", 429), ("/v2/embed", 429), ("/rerank", 429), ("/tokenize", None)]
)
def test_a_burst_of_text_in_another_shape_uses_up_a_quota_too(path, status):
    desk, body = Desk(tenants=[{"name": "*", "nominal": 1000}]), chat_body("word " * 8000)
    assert [desk.post(body, path=path).replies[0].status for _ in range(2)] == [None, status]


@pytest.mark.parametrize("document", ["word " * 8000, "data:image/png;base64," + "A" * 40_000], ids=["text", "image"])
def test_a_reranker_is_charged_what_it_reports_and_an_image_is_not_taken_for_text(document):
    desk = Desk(tenants=[{"name": "*", "nominal": 1000}])
    call, quotas = desk.post(chat_body(document), path="/rerank"), desk.fleet.router.quotas
    assert (quotas.balances()["*"] > 0) == document.startswith("data:")
    call.say(response_headers(content_type="application/json"), response_body(b'{"usage":{"total_tokens":300}}', True))
    assert quotas.balances()["*"] == pytest.approx(700)
