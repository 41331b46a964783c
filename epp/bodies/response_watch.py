"""Tells a lease how its response goes, without changing, delaying or failing it.

A token costs an append and a count. The two ends of the response are kept, and read once.
"""

import json
import re
from typing import Any

from epp.bodies.apis import Api
from routing.health import Verdict
from routing.lease import Lease
from routing.request import Outcome, Usage

KEPT_BYTES = 4096
_USAGE = re.compile(rb'"usage"\s*:\s*(?=\{)')
_EVENT_END = re.compile(rb"\n\r?\n")
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,200})"')
# Responses and Messages streams open with events of their own, and put each event on three lines.
_FIRST_TOKEN = {Api.RESPONSES: b'.delta"', Api.MESSAGES: b'_delta"'}
# The 503s of Envoy and agentgateway when they cannot reach the endpoint, and of another gateway that has none.
_NOBODY_THERE = re.compile(rb'^upstream (connect error|call failed)|^no healthy upstream|"code":"no_endpoints"')
# A stream has its 200 before the engine has done anything, so a failure comes as an event.
_ERROR_EVENT = re.compile(rb'(?:^|\n)(?:data: ?\{"error"|event: ?(?:error|response\.failed)\r?\n)[^\n]*')
_ERROR_STATUS = re.compile(rb'"code": ?([45]\d\d)\b')
_NOT_TEXT = Api.EMBEDDINGS, Api.OTHER
_decode_json_prefix = json.JSONDecoder().raw_decode


class ResponseWatch:
    __slots__ = (
        "_api",
        "_awaited",
        "_event_stream",
        "_head",
        "_lease",
        "_lines",
        "_size",
        "_status",
        "_tail",
        "_trimmed_usage",
    )

    def __init__(self, lease: Lease, api: Api, status: int, event_stream: bool) -> None:
        self._lease = lease
        self._api = api
        self._status = status
        self._event_stream = event_stream
        self._head = b""
        self._tail = bytearray()
        self._trimmed_usage: dict[str, Any] = {}
        self._size = self._lines = 0
        self._awaited = _FIRST_TOKEN.get(api, b"data:") if event_stream and status < 400 else None

    def feed(self, chunk: bytes) -> None:
        tail = self._tail
        tail += chunk
        if self._size < KEPT_BYTES or self._awaited:
            self._read_opening(chunk)
        self._size += len(chunk)
        self._lines += chunk.count(b"\n")
        if len(tail) > 2 * KEPT_BYTES:
            # After the usage, SGLang repeats a request's tools and instructions, and vLLM may list the prompt's tokens.
            if self._api is Api.RESPONSES or not self._event_stream:
                self._trimmed_usage = _last_usage(tail) or self._trimmed_usage
            del tail[:-KEPT_BYTES]

    def finish(self, complete: bool) -> None:
        status, events, tail = self._status, 0, bytes(self._tail[-KEPT_BYTES:])
        if self._event_stream:
            events = self._lines // (3 if self._api in _FIRST_TOKEN else 2)
            complete = complete or tail.endswith(b"[DONE]\n\n")  # Clients need not wait for what follows.
            status = _streamed_error(tail) or status
        if verdict := self._verdict(status, complete):
            self._lease.answered(verdict)
        # A stored response that is fetched again repeats its usage.
        usage = Usage() if self._lease.ticket.request.bodyless else self._usage()
        self._lease.release(Outcome(status, complete, usage, events, self._size, self._api not in _NOT_TEXT))

    def _verdict(self, status: int, complete: bool) -> Verdict | None:
        if status < 400:
            return Verdict.SERVED if complete else Verdict.CUT
        if status == 429 or (status == 503 and not _NOBODY_THERE.search(self._head)):
            return Verdict.BUSY
        if status in (404, 501):
            return Verdict.NOT_FOUND
        return Verdict.FAILED if status >= 500 else None

    def _read_opening(self, chunk: bytes) -> None:
        self._head += chunk[: KEPT_BYTES - len(self._head)]
        if self._awaited and self._awaited in self._tail:
            self._awaited = None
            if not _streamed_error(self._head):
                self._lease.first_token()
        may_name_itself = self._api is Api.RESPONSES and self._status < 400 and self._lease.response_id is None
        if may_name_itself and (found := _RESPONSE_ID.search(self._head)):
            self._lease.issued(found[1].decode(errors="replace"))

    def _usage(self) -> Usage:
        usage = _last_usage(self._tail) or self._trimmed_usage
        if self._api is not Api.MESSAGES:
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            return Usage(
                _count(usage, "prompt_tokens", "input_tokens"),
                _count(usage, "completion_tokens", "output_tokens"),
                _count(details, "cached_tokens") if isinstance(details, dict) else None,
            )
        # Anthropic may count the input only in the opening event, and leaves the cached part out of that count.
        inputs = usage if "input_tokens" in usage else _last_usage(_EVENT_END.split(self._head, 1)[0])
        fresh, cached = _count(inputs, "input_tokens"), _count(inputs, "cache_read_input_tokens")
        total = None if fresh is None else fresh + (cached or 0) + (_count(inputs, "cache_creation_input_tokens") or 0)
        return Usage(total, _count(usage, "output_tokens"), cached)


def _streamed_error(events: bytes) -> int | None:
    # The plain searches are many times quicker than the pattern, and nearly always enough.
    if (b"error" not in events and b".failed" not in events) or not (event := _ERROR_EVENT.search(events)):
        return None
    status = _ERROR_STATUS.search(event[0])
    return int(status[1]) if status else 500


def _last_usage(text: bytes | bytearray) -> dict[str, Any]:
    """The last one, since some servers put running totals in every event."""
    end = len(text)
    while (end := text.rfind(b'"usage"', 0, end)) >= 0:
        if found := _USAGE.match(text, end):
            try:
                usage: dict[str, Any] = _decode_json_prefix(text[found.end() : end + KEPT_BYTES].decode("latin-1"))[0]
            except (ValueError, RecursionError):
                break
            if any(name.endswith("_tokens") for name in usage):  # Else it is a tool's parameter of that name.
                return usage
    return {}


def _count(counts: dict[str, Any], *names: str) -> int | None:
    for name in names:
        if type(count := counts.get(name)) is int and 0 <= count < 2**31:
            return count
    return None
