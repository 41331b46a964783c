"""Tells a reservation how its response goes, without changing, delaying or failing it.

A token costs an append. The two ends of the response are kept, and read once.
"""

import re

from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.usage import (
    anthropic_usage,
    counts_in_ending,
    counts_in_events,
    counts_in_reply,
    openai_usage,
)
from routing.model.health import Verdict, verdict_of_status
from routing.model.outcome import Outcome, Usage
from routing.scheduling.reservation import Reservation

KEPT_BYTES = 4096  # Of each end.
MAX_JSON_BYTES = 2**20  # A reply, or a stream's last event, is kept whole up to this size.
_EVENT_END = re.compile(rb"\n\r?\n")
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,200})"')
# Responses and Messages streams open with events of their own, and put each event on three lines. Only the line that
# names an event can end like this: the data may repeat any text of the client's, but never a line end.
_FIRST_TOKEN = {Api.RESPONSES: re.compile(rb"\.delta[\r\n]"), Api.MESSAGES: re.compile(rb"_delta[\r\n]")}
_ANY_DATA = re.compile(rb"data:")
_MARK_BYTES = len(".delta")  # So much of a match may lie in earlier chunks.
# The 503s of Envoy and agentgateway when they cannot reach the endpoint, and of another gateway that has none.
_NOBODY_THERE = re.compile(rb'^upstream (connect error|call failed)|^no healthy upstream|"code":"no_endpoints"')
# A stream has its 200 before the engine has done anything, so a failure comes as an event. The data of
# `response.failed` is left out of the match: it has no status, and repeats the client's own JSON.
_ERROR_EVENT = re.compile(rb'(?:^|\n)(?:data: ?\{"error".*|event: ?error\r?\n.*|event: ?response\.failed\r?\n)')
_ERROR_STATUS = re.compile(rb'"code": ?"?([45]\d\d)\b')
# vLLM's and SGLang's words for a rank that they do not have.
_NO_SUCH_RANK = re.compile(rb'"message": ?"(?:data_parallel_rank |routed_dp_rank=)(\d{1,9}) (?:is )?out of range')
_LAST_EVENT = re.compile(
    rb"(?:^|\n)(?:data: ?\[DONE\]|event: ?(?:message_stop|response\.(?:completed|incomplete))\r?\n.*)\r?\n\r?\n"
)
_NOT_TEXT = Api.EMBEDDINGS, Api.OTHER


class ResponseWatch:
    __slots__ = (
        "_api",
        "_awaited",
        "_awaits_id",
        "_event_stream",
        "_head",
        "_lines",
        "_read_above",
        "_read_bytes",
        "_reservation",
        "_size",
        "_status",
        "_tail",
        "_trim_above",
    )

    def __init__(self, reservation: Reservation, api: Api, status: int, event_stream: bool) -> None:
        self._reservation = reservation
        self._api = api
        self._status = status
        self._event_stream = event_stream
        self._awaits_id = api is Api.RESPONSES and status < 400
        self._head = b""
        self._tail = bytearray()
        self._read_bytes = 0  # Of the tail.
        self._read_above = 0
        self._trim_above = 2 * KEPT_BYTES
        self._size = self._lines = 0
        self._awaited = _FIRST_TOKEN.get(api, _ANY_DATA) if event_stream and status < 400 else None

    def feed(self, chunk: bytes) -> None:
        tail = self._tail
        tail += chunk
        if len(tail) > self._read_above:
            self._read()

    def finish(self, complete: bool) -> None:
        if len(self._tail) > self._read_bytes:
            self._read()
        if self._size > KEPT_BYTES:
            self._trim()  # So that what is read does not depend on how the bytes were cut.
        status, events, tail = self._status, 0, bytes(self._tail)
        if self._event_stream:
            events = self._lines // (3 if self._api in _FIRST_TOKEN else 2)
            complete = complete or bool(_LAST_EVENT.search(tail))  # Clients need not wait for what follows.
            status = _streamed_error(tail) or status
        if verdict := self._verdict(status, complete):
            self._reservation.answered(verdict)
        # A stored response that is fetched again repeats its usage.
        usage = Usage() if self._reservation.ticket.request.bodyless else self._usage(tail, complete)
        self._reservation.release(Outcome(status, complete, usage, events, self._size, self._api not in _NOT_TEXT))

    def _read(self) -> None:
        """Takes in the bytes that have come since the last time."""
        tail = self._tail
        start = self._read_bytes
        if self._size < KEPT_BYTES:
            self._head += tail[start : start + KEPT_BYTES - self._size]
        if self._awaited or self._awaits_id:
            self._read_opening(start)
        self._size += len(tail) - start
        if self._event_stream:
            self._lines += tail.count(b"\n", start)
        if len(tail) > self._trim_above:
            self._trim()
        self._read_bytes = len(tail)
        # Only the first token and a stored response's id must be told at once.
        is_awaiting = self._awaited or (self._awaits_id and self._size < KEPT_BYTES)
        self._read_above = 0 if is_awaiting else self._trim_above

    def _read_opening(self, start: int) -> None:
        if self._awaited and self._awaited.search(self._tail, start - _MARK_BYTES):
            self._awaited = None
            if not _streamed_error(self._head):
                self._reservation.first_token()
        if self._awaits_id and (found := _RESPONSE_ID.search(self._head)):
            self._awaits_id = False
            self._reservation.issued(found[1].decode(errors="replace"))

    def _trim(self) -> None:
        tail = self._tail
        if self._event_stream:
            # Back to the start of a line, and of the one before it, which may name its event.
            line_start = max(0, tail.rfind(b"\n", 0, -KEPT_BYTES))
            del tail[: tail.rfind(b"\n", 0, line_start) + 1]
            if len(tail) > MAX_JSON_BYTES:
                self._status = _streamed_error(tail) or self._status
                del tail[:-KEPT_BYTES]
        elif self._size > MAX_JSON_BYTES or not self._head.lstrip().startswith(b"{"):
            del tail[:-KEPT_BYTES]
        self._trim_above = min(2 * max(len(tail), KEPT_BYTES), MAX_JSON_BYTES)

    def _verdict(self, status: int, complete: bool) -> Verdict | None:
        if status < 400:
            return Verdict.SERVED if complete else Verdict.ABORTED
        if self._reservation.endpoint.rank_index and self._denies_rank():
            return Verdict.NO_SUCH_RANK
        return Verdict.FAILED if status == 503 and _NOBODY_THERE.search(self._head) else verdict_of_status(status)

    def _denies_rank(self) -> bool:
        """Only the error's own message counts, since the rest of a reply may repeat the client's JSON."""
        error = self._head
        if self._event_stream:
            error = event[0] if (event := _ERROR_EVENT.search(error)) else b""
        denied = _NO_SUCH_RANK.match(error, error.find(b'"message"'))
        return denied is not None and int(denied[1]) == self._reservation.endpoint.rank_index

    def _usage(self, tail: bytes, complete: bool) -> Usage:
        if self._event_stream:
            counts = counts_in_events(tail)
        elif not complete:
            return Usage()
        else:
            counts = counts_in_reply(tail) if len(tail) == self._size else counts_in_ending(tail)
        if self._api is Api.MESSAGES:
            return anthropic_usage(counts_in_events(_EVENT_END.split(self._head, 1)[0], opening=True), counts)
        return openai_usage(counts)


def _streamed_error(events: bytes | bytearray) -> int | None:
    # The plain searches are many times quicker than the pattern, and nearly always enough.
    if (b"error" not in events and b".failed" not in events) or not (event := _ERROR_EVENT.search(events)):
        return None
    if status := _ERROR_STATUS.search(event[0]):
        return int(status[1])
    return 400 if b'"invalid_request_error"' in event[0] else 500
