"""The response half of an exchange: hands each piece back at once, and shows it to whoever is watching."""

import re
from functools import partial

from msgspec.structs import replace

from epp.dataplane.auth.key_mask import KeyMask
from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.model_name import NameRestorer
from epp.dataplane.bodies.response_watch import ResponseWatch
from epp.dataplane.bodies.stream_usage import UsageRemover
from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc import replies
from epp.dataplane.extproc.chunks import MAX_CHUNK_BYTES, RESPONSE_BODY_REPLY, opening, streamed_replies
from epp.dataplane.extproc.events import Tap
from epp.dataplane.extproc.ext_proc_pb2 import (
    BUFFERED,
    BUFFERED_PARTIAL,
    FULL_DUPLEX_STREAMED,
    NONE,
    STREAMED,
    ProcessingRequest,
)
from epp.dataplane.extproc.second_pass import FirstPass
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.extproc.upstreams import KEY_REFUSED, WORDS_WITHHELD
from epp.dataplane.local_replies import header_safe, refused
from epp.dataplane.rate_limits import rate_limit_headers
from epp.dataplane.stream import Stream
from routing.model.outcome import Outcome, Reason, Refusal
from routing.scheduling.reservation import LastFailure, Reservation

_ONE_PIECE = BUFFERED, BUFFERED_PARTIAL  # No more of the body comes after its first message.
_NOT_CONNECTED = re.compile("connection_failure|connection_timeout|overflow|refused_stream")  # Envoy's reset reasons.
_NO_ANSWER = ("upstream_reset", "upstream_per_try_timeout", "no_healthy_upstream")  # How Envoy's details begin.
# A client sees it only if the server answers at that very moment.
_HUNG = Refusal(Reason.NO_ENDPOINTS, "The model server showed no sign of the request.", retry_after_s=1)


class Relay:
    def __init__(
        self,
        settings: ExchangeSettings,
        stream: Stream,
        reservation: Reservation,
        api: Api,
        mode: int,
        tap: Tap | None,
        asked_for_usage: bool,
        added_headers: replies.Headers,
        first_pass: FirstPass | None,
    ) -> None:
        """`asked_for_usage` says that we did and the client did not."""
        self._settings = settings
        self._stream = stream
        self._reservation = reservation
        self._api = api
        self._mode = mode
        self._tap = tap
        self._asked_for_usage = asked_for_usage
        self._added_headers = added_headers
        self._first_pass = first_pass
        self._remover: UsageRemover | None = None
        self._watch: ResponseWatch | None = None
        self._restorer: NameRestorer | None = None
        self._mask: KeyMask | None = None
        self._held_headers: bytes | None = None  # Our reply to them. Until it is sent, the request can be taken back.
        self._content_type = ""
        self._declares_length = False
        self._ended = False
        # Whether chunks can take the fast path, `echo`. Those of a stream that is captured or masked cannot.
        self.echoes = False
        self.passed_on = False  # To a second pass. The relay is then done.
        if first_pass and first_pass.may_hang:
            first_pass.watch(self._on_hung)

    def echo(self, chunk: bytes) -> None:
        shown = self._remover.feed(chunk) if self._remover else chunk
        if self._restorer:
            shown = self._restorer.feed(shown, False)
            if len(shown) > MAX_CHUNK_BYTES:  # It had held back a long line.
                for reply in streamed_replies(RESPONSE_BODY_REPLY, shown, False):
                    self._stream.send(reply)
                shown = b""
        if shown:
            self._stream.send(opening(RESPONSE_BODY_REPLY, len(shown)) + shown)
        if self._watch:
            self._watch.feed(chunk)

    def echo_end(self) -> None:
        self._on_body(b"", last=True, carries_end=True)

    def receive(self, message: ProcessingRequest, kind: str) -> None:
        if self.passed_on or (self._ended and self._mode == FULL_DUPLEX_STREAMED):
            return
        if kind == "response_headers":
            self._on_headers(message)
            return
        if self._held_headers:
            self._begin()
        if kind == "response_body":
            piece = message.response_body
            last = piece.end_of_stream or self._mode in _ONE_PIECE
            self._on_body(piece.body, last, carries_end=last)
        else:
            if self._mode == FULL_DUPLEX_STREAMED:
                self._on_body(b"", last=True, carries_end=False)
            self._stream.send(replies.UNCHANGED[kind])
            self._end(complete=True)

    def close(self) -> None:
        # A proxy that sends no response body says nothing more after the headers.
        self._end(complete=self._mode == NONE)

    def _on_headers(self, message: ProcessingRequest) -> None:
        reservation = self._reservation
        ticket = reservation.ticket
        headers = names.read_headers(message.response_headers)
        served = names.served_endpoint(message)
        names_only_the_host = self._settings.primary_ports.get(str(ticket.pool))
        if served and served != reservation.endpoint.address and not names_only_the_host:
            self._report_attempts(message, served)
        written = headers.get(":status", "")
        status = int(written[:3]) if written.isdecimal() else 200
        refuses_our_key = self._settings.upstreams.refuses_our_key(reservation, status, self._stream)
        failure = _last_failure(message, status, refuses_our_key) if self._first_pass else None
        if failure and self._first_pass and (token := self._first_pass.after_failure(failure)):
            self._pass_on(replies.second_pass(token))
            return
        if refusal := KEY_REFUSED if refuses_our_key else status >= 400 and self._hide_key(status, headers):
            self._answer_instead(refusal)
            return
        self._content_type = headers.get("content-type", "")
        self._declares_length = "content-length" in headers
        event_stream = self._content_type.startswith("text/event-stream")
        self._watch = ResponseWatch(reservation, self._api, status, event_stream)
        readable = (event_stream or "json" in self._content_type) and "content-encoding" not in headers
        if self._asked_for_usage and event_stream and readable:
            self._remover = UsageRemover()
        if ticket.model != ticket.request.model and readable:
            # In STREAMED mode a reply that ends in trailers has no last chunk, so bytes held back for it would be lost.
            end_is_sure = self._mode != STREAMED
            self._restorer = NameRestorer(ticket.model, ticket.request.model, event_stream, end_is_sure)
        own = self._own_headers(served)
        if self._mask:
            own += self._mask.in_headers(headers)
        self._held_headers = replies.proceed("response_headers", own) if own else replies.UNCHANGED["response_headers"]
        if message.response_headers.end_of_stream:
            self._begin()
            self._end(complete=True)
        # vLLM sends a stream's headers before its engine has the request. Only in this mode does the body come anyway.
        elif not (self._first_pass and self._first_pass.may_hang and self._mode == FULL_DUPLEX_STREAMED):
            self._begin()

    def _begin(self) -> None:
        """Gives up on a second pass, and lets the response's headers go to the client if they have come."""
        if self._first_pass:
            self._first_pass.end()
            self._first_pass = None
        if self._held_headers:
            self._stream.send(self._held_headers)
            self._held_headers = None
            self.echoes = self._mode == FULL_DUPLEX_STREAMED and not (self._tap or self._mask)

    def _on_hung(self) -> None:
        if self._first_pass and (token := self._first_pass.after_hang()):
            response = None if self._held_headers else refused(_HUNG, self._reservation.ticket.request)
            self._pass_on(replies.second_pass(token, response))
        else:
            self._begin()

    def _pass_on(self, reply: bytes) -> None:
        self.passed_on = self._ended = True
        self._stream.send(reply)
        if self._tap:
            self._tap.discard()

    def _hide_key(self, status: int, headers: dict[str, str]) -> Refusal | None:
        """For an error. Gives what must take its place, if its text cannot be masked and is likely to quote a key."""
        server = self._settings.upstreams.server_of(self._reservation.endpoint)
        if not (server and server.credentials.api_key):
            return None
        self._mask = KeyMask(server.credentials.api_key)
        is_unseen = self._mode in (NONE, BUFFERED_PARTIAL) or "content-encoding" in headers
        return replace(WORDS_WITHHELD, configured_status=status) if is_unseen and status in (401, 403) else None

    def _answer_instead(self, refusal: Refusal) -> None:
        """The server's own words would blame the client's key, and may repeat ours."""
        self._watch = ResponseWatch(self._reservation, self._api, refusal.status, event_stream=False)
        self._stream.send(replies.immediate(refused(refusal, self._reservation.ticket.request), self._added_headers))
        self._end(complete=True)

    def _report_attempts(self, message: ProcessingRequest, served: str) -> None:
        if self._first_pass:
            self._first_pass.stop_watching()
        failures = names.error_statuses(message)
        details = names.response_code_details(message)
        if details not in ("", "via_upstream"):  # The response is the proxy's own, so the last endpoint gave none.
            failures[served] = None
        was_reset = details.startswith("upstream_reset") and not _NOT_CONNECTED.search(details)
        self._reservation.served_by(served, failures, was_reset)

    def _own_headers(self, served: str | None) -> list[tuple[str, str]]:
        own = self._reservation.response_headers()
        own += self._added_headers
        if allowance := self._reservation.allowance():
            own += rate_limit_headers(allowance)
        if self._settings.reveal_endpoint:
            own.append(("x-epp-endpoint", self._reservation.endpoint.id))
            if (side := self._reservation.record.side) is not None:
                own.append(("x-epp-side", header_safe(side)))
        if self._settings.conformance:
            own.append((names.TEST_SERVED, served or "fail: the proxy reported no served endpoint"))
        return own

    def _on_body(self, chunk: bytes, last: bool, carries_end: bool) -> None:
        if self._watch and chunk:
            self._watch.feed(chunk)
        shown = self._remover.feed(chunk, last) if self._remover else chunk
        shown = self._mask.feed(shown, last) if self._mask else shown
        restored = self._restorer.feed(shown, last) if self._restorer else shown
        if self._tap:
            self._tap.feed(restored)
        if self._mode == FULL_DUPLEX_STREAMED:
            for reply in streamed_replies(RESPONSE_BODY_REPLY, restored, carries_end):
                self._stream.send(reply)
        elif restored != chunk:
            resized = self._mode == BUFFERED and self._declares_length  # In the other modes the proxy removes it.
            length = [("content-length", str(len(restored)))] if resized else []
            self._stream.send(replies.proceed("response_body", length, body=restored))
        else:
            self._stream.send(replies.UNCHANGED["response_body"])
        if last:
            self._end(complete=True)

    def _end(self, complete: bool) -> None:
        if self._ended:
            return
        self._ended = True
        self.echoes = False
        if self._first_pass:
            self._first_pass.end()
        self._stream.later(partial(self._report, complete))

    def _report(self, complete: bool) -> None:
        if self._watch:
            self._watch.finish(complete)
        else:
            self._reservation.release(Outcome())
        if self._tap:
            self._tap.close(self._content_type)


def _last_failure(message: ProcessingRequest, status: int, refuses_our_key: bool) -> LastFailure | None:
    if status < 400:
        return None
    details = names.response_code_details(message)
    if details == "via_upstream":
        return LastFailure(status, refuses_our_key=refuses_our_key)
    never_connected = details == "no_healthy_upstream" or bool(_NOT_CONNECTED.search(details))
    return LastFailure(None, never_connected) if details.startswith(_NO_ANSWER) else None
