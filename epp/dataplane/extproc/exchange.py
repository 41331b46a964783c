"""One ext-proc stream, from the request's headers to the response's end: message bytes in, message bytes out.

It decides once and finishes once. However the stream ends, `close` cancels the wait or releases the reservation.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, TypeVar

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from epp.dataplane.auth import origins
from epp.dataplane.auth.caller import Caller
from epp.dataplane.auth.keys import INVALID_KEY, ApiKey, Authenticator
from epp.dataplane.bodies.apis import Api, api_of
from epp.dataplane.bodies.reader import BodyReader
from epp.dataplane.bodies.request_reader import Reading
from epp.dataplane.bodies.stream_usage import ask_for_usage
from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc import replies
from epp.dataplane.extproc.chunks import (
    END_OF_REQUEST,
    LARGE_MESSAGE_BYTES,
    RESPONSE_BODY_REPLY,
    Bytes,
    cut_out_request_body,
    is_end_of_response,
    plain_response_chunk,
    streamed_replies,
)
from epp.dataplane.extproc.destination import destination_of
from epp.dataplane.extproc.events import Events
from epp.dataplane.extproc.ext_proc_pb2 import (
    BUFFERED,
    BUFFERED_PARTIAL,
    FULL_DUPLEX_STREAMED,
    NONE,
    STREAMED,
    ProcessingRequest,
)
from epp.dataplane.extproc.forwarding import NO_EDITS, PossibleEdits, forward_buffered, forward_in_duplex
from epp.dataplane.extproc.relay import Relay
from epp.dataplane.extproc.second_pass import NOT_KEPT, SecondPasses, over_first_pass
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.extproc.upload import USUAL_HEADER_BYTES, BodyBudget, Upload
from epp.dataplane.local_replies import LocalReply, refused
from epp.dataplane.stream import ProtocolError, Stream
from routing.model.endpoint import rank_from
from routing.model.outcome import Outcome, Reason, Refusal
from routing.model.request import Request
from routing.router import Router
from routing.scheduling.pool import Pending
from routing.scheduling.reservation import Reservation

_UNSUPPORTED_MODE = Refusal(
    Reason.UNSUPPORTED_BODY_MODE,
    "Set the ext-proc filter's processing_mode.request_body_mode to FULL_DUPLEX_STREAMED, BUFFERED or NONE.",
)
_BODY_UNSEEN = Refusal(
    Reason.UNSUPPORTED_BODY_MODE,
    "With request_body_mode NONE the picker cannot check a body, so the API key must be one made with --steer.",
)
_NO_WEBSOCKETS = Refusal(Reason.UNSUPPORTED_UPGRADE, "WebSockets are not served here. Send the request over HTTP.")
_COMPRESSED = Refusal(Reason.UNSUPPORTED_ENCODING, "Send the body uncompressed, with no Content-Encoding.")
_PARSER_BEHIND = Refusal(
    Reason.SATURATED, "This tenant's bodies come faster than its share of the parser reads them.", retry_after_s=1
)
_OWN_FAULT = Refusal(Reason.PICKER_FAULT, "A fault in the picker; see its log.")
_NO_REQUEST = Request()
_WHOLE_RESPONSE = FULL_DUPLEX_STREAMED, STREAMED, BUFFERED  # The modes in which every byte can be read and changed.

# Given the request and the caller's key. None leaves the answer to a model server.
ListModels = Callable[[Request, ApiKey | None], LocalReply | Refusal | None]
T = TypeVar("T")
log = logging.getLogger(__name__)


# When it is overtaken, the proxy is answering by itself, say on a timeout. An Enum's members are slow to look up.
_State = Literal["new", "reading", "waiting", "routed", "overtaken", "done"]


class Exchange:
    def __init__(
        self,
        router: Router,
        authenticator: Authenticator,
        budget: BodyBudget,
        second_passes: SecondPasses,
        reader: BodyReader,
        events: Events,
        settings: ExchangeSettings,
        list_models: ListModels | None,
        stream: Stream,
    ) -> None:
        self._router = router
        self._authenticator = authenticator
        self._budget = budget
        self._second_passes = second_passes
        self._reader = reader
        self._events = events
        self._settings = settings
        self._list_models = list_models
        self._stream = stream
        self._state: _State = "new"
        # An older Envoy does not say which mode it uses; this is the one that the Go EPP needs.
        self._request_mode = self._response_mode = FULL_DUPLEX_STREAMED
        self._request = _NO_REQUEST
        self._api = Api.OTHER
        self._caller: Caller | None = None
        self._edits = NO_EDITS
        self._cors_headers: replies.Headers = ()  # For whatever answers a page that is allowed.
        self._upload = Upload(budget)
        self._extra_header_bytes = 0
        self._ended_by = ""  # The kind of message that ended the request.
        self._submission: Pending | None = None
        self._reservation: Reservation | None = None
        self._relay: Relay | None = None
        self._restarted: Request | None = None  # In a second pass, the request as the proxy now has it.
        events.opened()

    def receive(self, data: bytes) -> None:
        relay = self._relay
        if relay and relay.echoes and (chunk := plain_response_chunk(data)) is not None:
            relay.echo(chunk)
        elif relay and relay.echoes and is_end_of_response(data):
            relay.echo_end()
        elif self._state == "reading" and data == END_OF_REQUEST:
            self._route("request_body")
        elif self._state != "done":
            self._decode(data)

    def _decode(self, data: bytes) -> None:
        state = self._state
        relay = self._relay
        large_piece: Bytes = b""
        if len(data) > LARGE_MESSAGE_BYTES:
            data, large_piece = cut_out_request_body(data)
        try:
            message = ProcessingRequest.FromString(data)
        except DecodeError as cause:
            raise ProtocolError("the message is not a ProcessingRequest") from cause
        kind = message.WhichOneof("request") or "an empty message"
        if state == "new" and message.HasField("protocol_config"):
            modes = message.protocol_config
            self._request_mode = modes.request_body_mode
            self._response_mode = modes.response_body_mode
        if state == "new" and kind == "request_headers":
            self._on_headers(message, len(data))
        elif state != "new" and kind in ("request_body", "request_trailers"):
            self._on_body(message, kind, large_piece)
        elif relay and kind.startswith("response_"):
            relay.receive(message, kind)
            if relay.passed_on:  # The request belongs to its second pass now.
                self._state = "overtaken"
                self._submission = self._reservation = self._relay = None
        elif kind == "response_headers" or (state == "overtaken" and kind.startswith("response_")):
            self._hand_back(message, kind)
        else:
            raise ProtocolError(f"{kind} came out of order; processing_mode must send request and response headers")

    def close(self) -> None:
        if self._state == "done":
            return
        self._state = "done"
        self._events.closed()
        if self._extra_header_bytes:
            self._budget.give_back_headers(self._extra_header_bytes)
        self._let_go()

    def _let_go(self) -> None:
        self._upload.drop()
        if self._relay:
            self._relay.close()
        elif self._reservation:
            self._reservation.release(Outcome())
        elif self._submission:
            self._router.cancel(self._submission)
        self._submission = self._reservation = self._relay = None

    def _hand_back(self, message: ProcessingRequest, kind: str) -> None:
        """Echoes the proxy's own answer. In full-duplex mode it keeps no copy, so the stream stays open to the end."""
        self._state = "overtaken"
        self._let_go()
        if kind == "response_body":
            last = message.response_body.end_of_stream
            for reply in streamed_replies(RESPONSE_BODY_REPLY, message.response_body.body, last):
                self._stream.send(reply)
        else:
            last = kind == "response_trailers" or message.response_headers.end_of_stream
            own = self._cors_headers if kind == "response_headers" else ()
            self._stream.send(replies.proceed(kind, own) if own else replies.UNCHANGED[kind])
        if last or self._response_mode != FULL_DUPLEX_STREAMED:
            self._finish()

    def _on_headers(self, message: ProcessingRequest, size_bytes: int) -> None:
        self._state = "reading"
        request = names.request_in(message, self._settings.tenant_headers)
        if request.path == names.SECOND_PASS_PATH and names.SECOND_PASS in request.headers:
            self._begin_second_pass(request)
            return
        request, key = self._authenticator.identify(request)
        self._caller = Caller(key, self._authenticator.salt_of(key)) if key else None
        if begin_trace := self._events.begin_trace:
            request = replace(request, trace=begin_trace(request.headers))
        if names.RANK in request.headers and (not key or key.steer):
            request = replace(request, rank_index=rank_from(request.headers[names.RANK]))
        self._request = request
        self._api = api_of(request.path)
        headers = request.headers
        declared_bytes = headers.get("content-length", "")
        if "origin" in headers and (answer := self._meet_page(headers)):
            self._answer_or_turn_away(answer)
        elif size_bytes > USUAL_HEADER_BYTES and (no_room := self._keep_headers(size_bytes)):
            self._turn_away(no_room)
        elif self._authenticator.wants_key and not key:
            self._turn_away(INVALID_KEY)
        elif headers.get(":method") == "GET" and (models := self._models_if_asked_for(request, key)):
            self._answer_or_turn_away(models)
        elif self._request_mode == NONE:
            if key and not key.steer and not request.bodyless:
                self._turn_away(_BODY_UNSEEN)
            else:
                self._route("request_headers")
        elif "upgrade" in headers and names.opens_websocket(request):
            self._turn_away(_NO_WEBSOCKETS)
        elif request.bodyless:
            self._route("request_headers")
        elif names.is_compressed(headers):
            self._turn_away(_COMPRESSED)
        elif declared_bytes.isdecimal() and (too_large := self._budget.too_large(float(declared_bytes))):
            self._turn_away(too_large)
        elif declared_bytes.strip("0") and (over_quota := self._router.refusal_of_body(request)):
            self._turn_away(over_quota)
        elif self._request_mode in (BUFFERED, BUFFERED_PARTIAL):
            self._stream.send(replies.UNCHANGED["request_headers"])  # The body comes only after this.
        elif self._request_mode != FULL_DUPLEX_STREAMED:
            self._turn_away(_UNSUPPORTED_MODE)

    def _models_if_asked_for(self, request: Request, key: ApiKey | None) -> LocalReply | Refusal | None:
        is_asked = f"{request.path}/".startswith("/v1/models/")
        return self._list_models(request, key) if self._list_models and is_asked else None

    def _meet_page(self, headers: Mapping[str, str]) -> LocalReply | Refusal | None:
        """None lets the request go on."""
        origin = headers["origin"]
        if self._authenticator.wants_key or origins.is_allowed(origin, self._settings.origins):
            self._cors_headers = origins.readable_by(origin)
            return origins.preflight_answer(headers)
        return origins.refusal_of_origin(headers, proxy_may_allow=not self._request.own_envoy)

    def _keep_headers(self, size_bytes: int) -> Refusal | None:
        self._extra_header_bytes = size_bytes - USUAL_HEADER_BYTES
        return self._budget.take_headers(self._extra_header_bytes)

    def _on_body(self, message: ProcessingRequest, kind: str, large_piece: Bytes) -> None:
        duplex = self._request_mode == FULL_DUPLEX_STREAMED
        if self._state != "reading":
            if kind == "request_trailers" and not duplex:
                self._stream.send(replies.UNCHANGED[kind])
            return
        if (subset := names.subset_hint(message)) is not None:
            self._request = replace(self._request, subset=subset)
        part = message.request_body
        piece = large_piece or part.body
        # In a second pass, the client's own body stands in for the proxy's copy.
        if piece and not self._restarted and (refusal := self._add_to_body(piece)):
            self._turn_away(refusal)
        elif part.end_of_stream or kind == "request_trailers" or not duplex:
            self._route(kind)
        else:
            self._budget.expect_more(self._upload, self._turn_away)

    def _add_to_body(self, piece: Bytes) -> Refusal | None:
        over_quota = None if self._upload.size_bytes else self._router.refusal_of_body(self._request)
        return over_quota or self._upload.add(piece)

    def _route(self, ended_by: str) -> None:
        self._state = "waiting"
        self._ended_by = ended_by
        self._budget.expect_no_more(self._upload)
        # Bodies that wait for one tenant's share must not fill the buffer that all tenants need.
        if not self._budget.has_room_to_hold() and self._reader.is_behind(
            self._request.tenant, self._upload.size_bytes
        ):
            self._turn_away(_PARSER_BEHIND)
        else:
            self._stream.later(partial(self._work_on_body, self._read, self._on_read))

    def _read(self) -> tuple[Request, Refusal | None]:
        """Also gives the API key's denial, if any. The body is empty if the client left while others had the thread."""
        caller = self._caller
        if body := self._upload.body():
            salt = caller.cache_salt if caller else ""
            reading = self._reader.read(self._request, self._api, body, self._router.body_fields, salt)
        else:
            reading = Reading(self._request)
        self._edits = PossibleEdits(
            caller.salt_for(reading) if caller else None, ask_for_usage(reading), reading.history
        )
        return reading.request, caller.denial(reading, body) if caller else None

    def _on_read(self, reading: Callable[[], tuple[Request, Refusal | None]]) -> None:
        self._stream.later(partial(self._go_on, self._submit, reading()))

    def _submit(self, read: tuple[Request, Refusal | None]) -> None:
        request, denial = read
        # HTTP/2 clients may end an empty body in a message of its own.
        bodyless = request.bodyless if self._ended_by == "request_headers" else not self._upload.size_bytes
        self._request = replace(
            request,
            bodyless=bodyless,
            subset=self._subset_for(request),
            proxy_waits=self._request_mode == FULL_DUPLEX_STREAMED,
            may_be_held=not bodyless and self._budget.has_room_to_hold(),
        )
        if denial:
            self._turn_away(denial)
        elif self._submission:
            self._router.resubmit(self._submission, self._on_decided)
        else:
            self._submission = self._router.submit(self._request, self._on_decided)

    def _subset_for(self, request: Request) -> frozenset[str] | None:
        if self._settings.conformance and (selection := request.headers.get(names.TEST_SELECTION)):
            return names.addresses_in(selection)
        return None if self._settings.ignore_subset_hint else request.subset

    def _on_decided(self, decision: Reservation | Refusal) -> None:
        if isinstance(decision, Refusal):
            self._refuse(decision)
            return
        self._reservation = decision
        body = self._upload.body()
        pool = str(decision.ticket.pool)
        settings = self._settings
        wants_usage = self._response_mode in _WHOLE_RESPONSE and settings.wants_usage(pool, bool(self._caller))
        change = self._edits.change(
            self._request, decision.ticket.model, settings.salts_cache.get(pool, True), wants_usage
        )
        forward = partial(self._forward, decision, wants_usage, body)
        edit = partial(change.applied_to, body) if change else lambda: [body]
        if change and change.parses:
            self._work_on_body(edit, forward)
        else:
            self._stream.later(partial(self._go_on, forward, edit))

    def _work_on_body(self, work: Callable[[], T], then: Callable[[Callable[[], T]], None]) -> None:
        """With a large body `work` runs on another thread, perhaps after `close`, so it must not touch the router."""
        first = self._reservation is not None  # It holds a place on an endpoint meanwhile.
        self._reader.schedule(self._request.tenant, self._upload.size_bytes, work, partial(self._go_on, then), first)

    def _go_on(self, step: Callable[[T], None], given: T) -> None:
        try:
            if self._state == "waiting":
                step(given)
        except Exception:  # The caller may be the queue's timer or another stream, and neither may fail.
            log.exception("Could not handle a request")
            if self._reservation:
                self._reservation.release(Outcome(_OWN_FAULT.status))
            self._refuse(_OWN_FAULT)

    def _forward(
        self, reservation: Reservation, wants_usage: bool, original: bytes, edit: Callable[[], list[Bytes]]
    ) -> None:
        pieces = edit()
        self._state = "routed"
        self._upload.drop()
        request = self._request
        restarted = self._restarted
        duplex = self._request_mode == FULL_DUPLEX_STREAMED
        changed = pieces[0] is not original or restarted is not None
        length = sum(map(len, pieces)) if changed or (duplex and original) else None  # Full duplex removes it.
        withheld = self._caller.withheld(request.headers) if self._caller else []
        if wants_usage:  # The usage in a compressed reply could not be read.
            withheld.append("accept-encoding")
        destination = destination_of(reservation, self._settings, withheld, length, self._stream)
        first_pass = None
        if restarted:
            destination = over_first_pass(destination, request.headers, restarted.headers)
        else:
            first_pass = self._second_passes.prepare(request, original, self._caller, reservation, self._stream)
        self._relay = Relay(
            self._settings,
            self._stream,
            reservation,
            self._api,
            self._response_mode,
            self._events.open_tap(reservation, original),
            wants_usage and self._edits.usage_option is not None,
            self._cors_headers,
            first_pass,
        )
        if duplex:
            forward_in_duplex(self._stream, destination, pieces, self._ended_by)
        else:
            forward_buffered(self._stream, destination, pieces if changed else None, self._ended_by)

    def _begin_second_pass(self, restarted: Request) -> None:
        if not (claimed := self._second_passes.claim(restarted.headers[names.SECOND_PASS])):
            self._request = restarted
            self._turn_away(NOT_KEPT)
            return
        original, self._submission = claimed
        self._restarted = restarted
        self._request = original.request
        self._caller = original.caller
        self._api = api_of(original.request.path)
        if "origin" in self._request.headers:
            self._meet_page(self._request.headers)  # For the response's headers. The first pass let it in.
        if refusal := NOT_KEPT if original.body is None else self._upload.add(original.body):
            self._turn_away(refusal)
        elif self._request_mode != FULL_DUPLEX_STREAMED:
            self._stream.send(replies.UNCHANGED["request_headers"])

    def _answer_or_turn_away(self, answer: LocalReply | Refusal) -> None:
        if isinstance(answer, Refusal):
            self._turn_away(answer)
        else:
            self._answer(answer)

    def _turn_away(self, refusal: Refusal) -> None:
        """For a request that is in no pool's hands."""
        if self._submission:
            self._router.cancel(self._submission, refusal)
        else:
            self._router.turn_away(self._request, refusal)
        self._refuse(refusal)

    def _refuse(self, refusal: Refusal) -> None:
        self._answer(refused(refusal, self._request))

    def _answer(self, reply: LocalReply) -> None:
        self._stream.send(replies.immediate(reply, self._cors_headers))
        self._finish()

    def _finish(self) -> None:
        self.close()
        self._stream.finish()
