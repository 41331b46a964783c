"""The reading and editing of requests and replies, against the standard library's JSON parser."""

import json
from random import Random
from typing import Any, cast

from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.edits import edited
from epp.dataplane.bodies.model_name import NameRestorer, with_model
from epp.dataplane.bodies.reader import BodyReader
from epp.dataplane.bodies.request_reader import read_body
from epp.dataplane.bodies.response_watch import ResponseWatch
from epp.dataplane.bodies.stream_usage import UsageRemover, ask_for_usage
from loadtest.fuzz.inputs import Members, cut, damaged, json_object, json_value, text, written
from routing.model.outcome import Outcome, Usage
from routing.model.request import Request, Ticket
from routing.scheduling.reservation import Reservation

Json = dict[str, Any]


def _read(body: bytes, api: Api = Api.CHAT) -> Request:
    return read_body(Request(), api, body, ["system"])


def requests(rng: Random) -> None:
    body = written(json_object(rng), rng).encode()
    api = rng.choice(list(Api))
    request = _read(body, api)
    parsed = json.loads(body)
    assert request.model == (parsed["model"] if isinstance(parsed.get("model"), str) else ""), body
    assert request.streamed == (parsed.get("stream") is True), body
    _read(damaged(body, rng), api)
    _read(b'{"messages":' + b'[{"content":' * rng.choice([10, 400, 5000]), api)

    turns = [{"role": ("user", "assistant")[n % 2], "content": text(rng)} for n in range(rng.choice([3, 5]))]
    first, second = (_read(json.dumps({"messages": said}).encode()).prompt for said in (turns[:-2], turns))
    assert second.previous_turn_key == first.turn_key
    assert second.blocks[: len(first.blocks) - 1] == first.blocks[:-1]


def rewrite(rng: Random) -> None:
    members = json_object(rng)
    name = text(rng)
    members.insert(rng.randint(0, len(members)), ("model", text(rng)))
    pieces = [(key, written(key, rng), value, written(value, rng)) for key, value in members]
    body = ("{" + ",".join(f"{key}:{value}" for _, key, _, value in pieces) + "}").encode()
    new = json.dumps(name, ensure_ascii=False)
    expected = ",".join(
        f"{raw_key}:{raw.replace(raw.strip(), new) if key == 'model' and isinstance(value, str) else raw}"
        for key, raw_key, value, raw in pieces
    )
    assert with_model(body, name) == f"{{{expected}}}".encode(), body

    broken = damaged(body, rng)
    changed = with_model(broken, name)
    try:
        before = json.loads(broken, object_pairs_hook=Members)
    except ValueError:
        return
    if changed != broken:
        renamed = [(key, name if key == "model" and isinstance(value, str) else value) for key, value in before]
        assert json.loads(changed, object_pairs_hook=Members) == renamed, broken


class _Reservation:
    """Notes what a watch reports."""

    ticket = Ticket.unread(Request(), 0)

    def __init__(self) -> None:
        self.response_id: str | None = None
        self.first_tokens = 0
        self.outcome = Outcome()

    def answered(self, _verdict: object) -> None:
        pass

    def first_token(self) -> None:
        self.first_tokens += 1

    def issued(self, response_id: str) -> None:
        self.response_id = response_id

    def release(self, outcome: Outcome) -> None:
        self.outcome = outcome


def _watched(pieces: list[bytes], api: Api, streamed: bool) -> _Reservation:
    reservation = _Reservation()
    watch = ResponseWatch(cast(Reservation, reservation), api, 200, streamed)
    for piece in pieces:
        watch.feed(piece)
    watch.finish(complete=True)
    return reservation


def _events(api: Api, tokens: list[str], usage: Usage, model: str, echoed: tuple[Json, Json]) -> list[Json]:
    """A response repeats some of the client's own fields: `echoed` has those before its usage, and those after."""
    before, after = echoed
    sent = usage.input_tokens or 0
    made = usage.output_tokens
    cached = usage.cached_tokens or 0
    if api is Api.MESSAGES:
        opening = {"model": model, "usage": {"input_tokens": sent - cached, "cache_read_input_tokens": cached}}
        deltas = [{"type": "content_block_delta", "delta": {"text": token}} for token in tokens]
        return [{"type": "message_start", "message": opening}, *deltas, {"usage": {"output_tokens": made}}]
    if api is Api.RESPONSES:
        counts = {"input_tokens": sent, "output_tokens": made, "input_tokens_details": {"cached_tokens": cached}}
        deltas = [{"type": "response.output_text.delta", "delta": token} for token in tokens]
        whole = {"id": "resp_1", "model": model, "output": "".join(tokens), **before, "usage": counts, **after}
        return [{"response": {"id": "resp_1", "model": model, "usage": None}}, *deltas, {"response": whole}]
    counts = {"prompt_tokens": sent, "completion_tokens": made, "prompt_tokens_details": {"cached_tokens": cached}}
    running = [{"model": model, "text": token, "usage": {"completion_tokens": n}} for n, token in enumerate(tokens)]
    return [*running, {"model": model, "usage": counts}]


def _echoed(rng: Random) -> tuple[Json, Json]:
    before: Json = {}
    after: Json = {"instructions": "Be brief. " * rng.choice([0, 500, 5000])}
    rng.choice([before, after, {}])["metadata"] = {"usage": {"input_tokens": 7, "output_tokens": 7}}
    return before, after


def responses(rng: Random) -> None:
    api = rng.choice([Api.CHAT, Api.RESPONSES, Api.MESSAGES])
    tokens = [text(rng) for _ in range(rng.randint(1, 30))]
    usage = Usage(rng.randint(50, 10**6), len(tokens), rng.randrange(50))
    streamed = api is Api.MESSAGES or rng.random() < 0.7
    echoed = _echoed(rng)
    separators = rng.choice([(",", ":"), (", ", ": ")])
    line_end = rng.choice(["\n", "\r\n"])

    def reply(model: str) -> bytes:
        events = _events(api, tokens, usage, model, echoed)
        if not streamed:
            whole = events[-1]["response"] if api is Api.RESPONSES else {"choices": tokens, **events[-1]}
            return json.dumps(whole, separators=separators).encode()
        lines = [f"data: {json.dumps(event, separators=separators)}{line_end * 2}" for event in events]
        if api is not Api.CHAT:
            names = [f"event: {event.get('type', 'other')}{line_end}" for event in events]
            lines = [name + line for name, line in zip(names, lines, strict=True)]
        return "".join(lines).encode()

    data = reply("served")
    seen = _watched(cut(data, rng), api, streamed)
    assert (seen.outcome.usage, seen.first_tokens) == (usage, streamed), (seen.outcome.usage, usage, data)
    assert seen.response_id == ("resp_1" if api is Api.RESPONSES else None)
    restorer = NameRestorer("served", "asked", streamed)
    restored = b"".join(restorer.feed(piece, last=False) for piece in cut(data, rng)) + restorer.feed(b"", last=True)
    assert restored == reply("asked")
    broken = damaged(data, rng)
    assert vars(_watched([broken], api, streamed)) == vars(_watched(cut(broken, rng), api, streamed))


def usage_options(rng: Random) -> None:
    """Asking for a stream's usage changes nothing else that an engine reads."""
    options = Members((key, json_value(rng, 1)) for key in rng.sample(["include_usage", "continuous_usage_stats"], 1))
    members = json_object(rng)
    members += [("stream_options", rng.choice([None, options, json_value(rng)])) for _ in range(rng.randrange(3))]
    rng.shuffle(members)
    body = written(Members([*members, ("stream", True)]), rng).encode()
    reading = BodyReader().read(Request(path="/v1/chat/completions"), Api.CHAT, body, ())
    before = json.loads(body)
    given = before.get("stream_options")
    if edit := ask_for_usage(reading):
        expected = before | {"stream_options": (given or {}) | {"include_usage": True}}
        assert json.loads(b"".join(edited(body, [edit]))) == expected, body
    else:
        assert given is not None, body


def usage_events(rng: Random) -> None:
    """However a stream is cut, its usage event goes and every other byte stays."""
    line_end = rng.choice(["\n", "\r\n", "\r"])
    separators = rng.choice([(",", ":"), (", ", ": ")])

    def event(**fields: object) -> bytes:
        return f"data: {json.dumps(fields, separators=separators, ensure_ascii=False)}{line_end * 2}".encode()

    counts = {"prompt_tokens": 7}
    texts = [text(rng) * rng.choice([1, 1, 30]) for _ in range(rng.randrange(5))]
    tokens = b"".join(event(choices=[{"text": each}], usage=rng.choice([None, counts])) for each in texts)
    ending = rng.choice([b"", f"data: [DONE]{line_end * 2}".encode()])
    stream = tokens + event(choices=[], usage=counts) + ending

    def shown(data: bytes) -> bytes:
        remover = UsageRemover()
        return b"".join(map(remover.feed, cut(data, rng))) + remover.feed(b"", last=True)

    assert shown(stream) == tokens + ending, stream
    broken = damaged(stream, rng)
    assert len(shown(broken)) <= len(broken)
