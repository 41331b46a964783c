"""One ext-proc stream, from the request's headers to the response's end: message bytes in, message bytes out.

It decides once and finishes once. However the stream ends, `close` cancels the wait or releases the reservation.
"""

import logging
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from epp.dataplane.auth import origins
from epp.dataplane.auth.caller import Caller
from epp.dataplane.auth.keys import INVALID_KEY, ApiKey, Authenticator
from epp.dataplane.bodies.apis import Api, api_of
from epp.dataplane.bodies.edits import Edit, edited
from epp.dataplane.bodies.forms import form_with_model, is_form
from epp.dataplane.bodies.model_name import with_model
from epp.dataplane.bodies.reader import BodyReader
from epp.dataplane.bodies.request_reader import Reading
from epp.dataplane.bodies.stream_usage import ask_for_usage
from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc import replies
from epp.dataplane.extproc.chunks import (
    MAX_CHUNK_BYTES,
    REQUEST_BODY_REPLY,
    RESPONSE_BODY_REPLY,
    Bytes,
    cut_out_request_body,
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
from epp.dataplane.extproc.relay import Relay
from epp.dataplane.extproc.second_pass import NOT_KEPT, Original, SecondPasses, over_first_pass
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.extproc.upload import USUAL_HEADER_BYTES, BodyBudget, Upload
from epp.dataplane.local_replies import LocalReply, refused
from epp.dataplane.stream import ProtocolError, Stream
from routing.model.endpoint import rank_from
from routing.model.outcome import Outcome, Reason, Refusal
from routing.model.request import Request
from routing.router import Router
from routing.scheduling.pool import Pending
from routing.scheduling.reservation import LastFailure, Reservation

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


class _State(Enum):
    NEW = auto()
    READING = auto()
    WAITING = auto()
    ROUTED = auto()
    OVERTAKEN = auto()  # The proxy is answering by itself, say on a timeout.
    DONE = auto()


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
        self._state = _State.NEW
        # An older Envoy does not say which mode it uses; this is the one that the Go EPP needs.
        self._request_mode = self._response_mode = FULL_DUPLEX_STREAMED
        self._request = _NO_REQUEST
        self._api = Api.OTHER
        self._caller: Caller | None = None
        self._salt: Edit | None = None
        self._usage_option: Edit | None = None
        self._wants_usage = False
        self._cors_headers: replies.Headers = ()  # For whatever answers a page that is allowed.
        self._upload = Upload(budget)
        self._extra_header_bytes = 0
        self._ended_by = ""  # The kind of message that ended the request.
        self._submission: Pending | None = None
        self._reservation: Reservation | None = None
        self._relay: Relay | None = None
        self._original: Original | None = None  # Kept until the response, if it may need a second pass.
        self._restarted: Request | None = None  # In a second pass, the request as the proxy now has it.
        events.opened()

    def receive(self, data: bytes) -> None:
        relay = self._relay
        if relay and relay.echoes and (chunk := plain_response_chunk(data)) is not None:
            relay.echo(chunk)
            return
        if self._state is _State.DONE:
            return
        data, large_piece = cut_out_request_body(data)
        try:
            message = ProcessingRequest.FromString(data)
        except DecodeError as cause:
            raise ProtocolError("the message is not a ProcessingRequest") from cause
        kind = message.WhichOneof("request") or "an empty message"
        if self._state is _State.NEW and message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._response_mode = message.protocol_config.response_body_mode
        if kind == "request_headers" and self._state is _State.NEW:
            self._on_headers(message, len(data))
        elif kind in ("request_body", "request_trailers") and self._state is not _State.NEW:
            self._on_body(message, kind, message.request_body.body or large_piece)
        elif kind.startswith("response_") and relay:
            relay.receive(message, kind)
            self._drop_original()
        elif kind == "response_headers" or (kind.startswith("response_") and self._state is _State.OVERTAKEN):
            self._hand_back(message, kind)
        else:
            raise ProtocolError(f"{kind} came out of order; processing_mode must send request and response headers")

    def close(self) -> None:
        if self._state is _State.DONE:
            return
        self._state = _State.DONE
        self._events.closed()
        if self._extra_header_bytes:
            self._budget.give_back_headers(self._extra_header_bytes)
        self._let_go()

    def _let_go(self) -> None:
        self._upload.drop()
        self._drop_original()
        if self._relay:
            self._relay.close()
        elif self._reservation:
            self._reservation.release(Outcome())
        elif self._submission:
            self._router.cancel(self._submission)
        self._submission = self._reservation = self._relay = None

    def _hand_back(self, message: ProcessingRequest, kind: str) -> None:
        """Echoes the proxy's own answer. In full-duplex mode it keeps no copy, so the stream stays open to the end."""
        self._state = _State.OVERTAKEN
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
        self._state = _State.READING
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
        elif self._list_models and _asks_for_models(request) and (models := self._list_models(request, key)):
            self._answer_or_turn_away(models)
        elif self._request_mode == NONE:
            if key and not key.steer and not request.bodyless:
                self._turn_away(_BODY_UNSEEN)
            else:
                self._route("request_headers")
        elif names.opens_websocket(request):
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

    def _meet_page(self, headers: Mapping[str, str]) -> LocalReply | Refusal | None:
        """None lets the request go on."""
        origin = headers["origin"]
        if self._authenticator.wants_key or origins.is_allowed(origin, self._settings.origins):
            self._cors_headers = origins.readable_by(origin)
            return origins.preflight_answer(headers)
        return origins.refusal_of_origin(headers, proxy_may_allow=names.OWN_ENVOY not in headers)

    def _keep_headers(self, size_bytes: int) -> Refusal | None:
        self._extra_header_bytes = size_bytes - USUAL_HEADER_BYTES
        return self._budget.take_headers(self._extra_header_bytes)

    def _on_body(self, message: ProcessingRequest, kind: str, piece: Bytes) -> None:
        duplex = self._request_mode == FULL_DUPLEX_STREAMED
        if self._state is not _State.READING:
            if kind == "request_trailers" and not duplex:
                self._stream.send(replies.UNCHANGED[kind])
            return
        if (subset := names.subset_hint(message)) is not None:
            self._request = replace(self._request, subset=subset)
        if self._restarted:
            piece = b""  # The client's own body stands in for the proxy's copy.
        is_first_piece = piece and not self._upload.size_bytes
        if refusal := (is_first_piece and self._router.refusal_of_body(self._request)) or self._upload.add(piece):
            self._turn_away(refusal)
        elif message.request_body.end_of_stream or kind == "request_trailers" or not duplex:
            self._route(kind)
        else:
            self._budget.expect_more(self._upload, self._turn_away)

    def _route(self, ended_by: str) -> None:
        self._state = _State.WAITING
        self._ended_by = ended_by
        self._budget.expect_no_more(self._upload)
        # Bodies that wait for one tenant's share must not fill the buffer that all tenants need.
        if not self._budget.has_room_to_hold() and self._reader.is_behind(
            self._request.tenant, self._upload.size_bytes
        ):
            self._turn_away(_PARSER_BEHIND)
        else:
            self._work_on_body(self._read, self._submit)

    def _read(self) -> tuple[Request, Refusal | None]:
        """Also gives the API key's denial, if any. The body is empty if the client left while others had the thread."""
        caller = self._caller
        if body := self._upload.body():
            salt = caller.cache_salt if caller else ""
            reading = self._reader.read(self._request, self._api, body, self._router.body_fields, salt)
        else:
            reading = Reading(self._request)
        self._usage_option = ask_for_usage(reading)
        if not caller:
            return reading.request, None
        self._salt = caller.salt_for(reading)
        return reading.request, caller.denial(reading, body)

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
        model = decision.ticket.model
        pool = str(decision.ticket.pool)
        self._wants_usage = self._response_mode in _WHOLE_RESPONSE and self._settings.wants_usage(
            pool, bool(self._caller)
        )
        edits = [self._salt] if self._salt and self._settings.salts_cache.get(pool, True) else []
        if self._wants_usage and self._usage_option:
            edits.append(self._usage_option)
        forward = partial(self._forward, decision, body)
        if model != self._request.model or (edits and any(edit.replaces for edit in edits)):
            self._work_on_body(partial(_rewritten, self._request, body, model, edits), forward)
        else:
            self._go_on(forward, lambda: edited(body, edits) if edits else [body])

    def _work_on_body(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """With a large body `work` runs on another thread, perhaps after `close`, so it must not touch the router."""
        first = self._reservation is not None  # It holds a place on an endpoint meanwhile.
        self._reader.schedule(self._request.tenant, self._upload.size_bytes, work, partial(self._go_on, then), first)

    def _go_on(self, then: Callable[[T], None], result: Callable[[], T]) -> None:
        try:
            if self._state is _State.WAITING:
                then(result())
        except Exception:  # The caller may be the queue's timer or another stream, and neither may fail.
            log.exception("Could not handle a request")
            if self._reservation:
                self._reservation.release(Outcome(_OWN_FAULT.status))
            self._refuse(_OWN_FAULT)

    def _forward(self, reservation: Reservation, original: bytes, pieces: list[Bytes]) -> None:
        self._state = _State.ROUTED
        self._upload.drop()
        tap = self._events.open_tap(reservation, original)
        asked_for_usage = self._wants_usage and self._usage_option is not None
        self._relay = Relay(
            self._settings, self._stream, reservation, self._api, self._response_mode, tap, asked_for_usage
        )
        self._relay.added_headers = self._cors_headers
        send = self._stream.send
        ended_by = self._ended_by
        duplex = self._request_mode == FULL_DUPLEX_STREAMED
        changed = pieces[0] is not original or self._restarted is not None
        size_bytes = sum(map(len, pieces))
        if changed and (not duplex or size_bytes <= MAX_CHUNK_BYTES):  # A small copy costs less than another message.
            pieces = [b"".join(pieces)]
        length = size_bytes if changed or (duplex and original) else None  # In full-duplex mode the proxy removed it.
        withheld = self._caller.withheld(self._request.headers) if self._caller else []
        if self._wants_usage:  # The usage in a compressed reply could not be read.
            withheld.append("accept-encoding")
        destination = destination_of(reservation, self._settings, withheld, length, self._stream)
        if self._restarted:
            destination = over_first_pass(destination, self._request.headers, self._restarted.headers)
        self._prepare_second_pass(self._relay, reservation, original)
        if not duplex and ended_by == "request_body":
            send(replies.routed(ended_by, *destination, bytes(pieces[0]) if changed else None))
        elif duplex or ended_by == "request_headers":
            send(replies.routed("request_headers", *destination))
            for piece in pieces:
                for reply in streamed_replies(
                    REQUEST_BODY_REPLY, piece, piece is pieces[-1] and ended_by == "request_body"
                ):
                    send(reply)
        if ended_by == "request_trailers":
            send(replies.UNCHANGED[ended_by])

    def _prepare_second_pass(self, relay: Relay, reservation: Reservation, body: bytes) -> None:
        """Envoy starts a request again only once."""
        can_restart = body and self._request.headers.get(names.OWN_ENVOY) == names.CAN_RESTART and not self._restarted
        if not (can_restart and self._router.may_fall_back(reservation.ticket)):
            return
        self._original = Original(self._request, body, self._caller)
        self._second_passes.keep(self._original)
        relay.on_failure = partial(self._ask_for_second_pass, reservation, self._original)

    def _ask_for_second_pass(self, reservation: Reservation, original: Original, failure: LastFailure) -> bool:
        if original.body is None or not (submission := self._router.fallbacks.take_back(reservation, failure)):
            return False
        self._state = _State.OVERTAKEN
        self._original = self._submission = self._reservation = self._relay = None
        self._stream.send(replies.second_pass(self._second_passes.expect(original, submission)))
        return True

    def _begin_second_pass(self, restarted: Request) -> None:
        if not (expected := self._second_passes.claim(restarted.headers[names.SECOND_PASS])):
            self._request = restarted
            self._turn_away(NOT_KEPT)
            return
        original = expected.original
        self._restarted = restarted
        self._submission = expected.submission
        self._request = original.request
        self._caller = original.caller
        self._api = api_of(original.request.path)
        if "origin" in self._request.headers:
            self._meet_page(self._request.headers)  # For the response's headers. The first pass let it in.
        body = original.body
        self._second_passes.drop(original)
        if refusal := NOT_KEPT if body is None else self._upload.add(body):
            self._turn_away(refusal)
        elif self._request_mode != FULL_DUPLEX_STREAMED:
            self._stream.send(replies.UNCHANGED["request_headers"])

    def _drop_original(self) -> None:
        if self._original:
            self._second_passes.drop(self._original)
            self._original = None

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


def _rewritten(request: Request, body: bytes, model: str, edits: list[Edit]) -> list[Bytes]:
    if is_form(request.headers):
        return [form_with_model(request.headers["content-type"], body, model)]
    if model != request.model:
        body = with_model(body, model)
    return edited(body, edits)


def _asks_for_models(request: Request) -> bool:
    return f"{request.path}/".startswith("/v1/models/") and request.headers.get(":method") == "GET"
