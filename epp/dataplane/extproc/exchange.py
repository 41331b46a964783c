"""One ext-proc stream, from the request's headers to the response's end: message bytes in, message bytes out.

It decides once and finishes once. However the stream ends, `close` cancels the wait or releases the reservation.
"""

import logging
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from google.protobuf.message import DecodeError

from epp.dataplane.auth.keys import INVALID_KEY, ApiKey, Authenticator
from epp.dataplane.bodies.apis import Api, api_of
from epp.dataplane.bodies.forms import form_with_model, is_form
from epp.dataplane.bodies.model_name import with_model
from epp.dataplane.bodies.reader import BodyReader
from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc import replies
from epp.dataplane.extproc.chunks import (
    REQUEST_BODY_REPLY,
    RESPONSE_BODY_REPLY,
    Bytes,
    cut_out_request_body,
    plain_response_chunk,
    streamed_replies,
)
from epp.dataplane.extproc.destination import destination_of
from epp.dataplane.extproc.events import Events
from epp.dataplane.extproc.ext_proc_pb2 import BUFFERED, BUFFERED_PARTIAL, FULL_DUPLEX_STREAMED, NONE, ProcessingRequest
from epp.dataplane.extproc.relay import Relay
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.extproc.upload import BodyBudget, Upload
from epp.dataplane.local_replies import LocalReply, error, refused
from epp.dataplane.stream import ProtocolError, Stream
from routing.model.request import Outcome, Refusal, Request
from routing.model.reservation import Reservation, Ticket
from routing.router import Router

_UNSUPPORTED_MODE = error(
    500,
    "unsupported_body_mode",
    "Set the ext-proc filter's processing_mode.request_body_mode to FULL_DUPLEX_STREAMED, BUFFERED or NONE.",
)
_NO_WEBSOCKETS = error(
    501, "unsupported_upgrade", "A WebSocket's body never ends. Set request_body_mode to NONE on the route for it."
)
_OWN_FAULT = error(500, "picker_fault", "A fault in the picker; see its log.")

# Given the path and the caller's key. None leaves the answer to a model server.
ListModels = Callable[[str, ApiKey | None], LocalReply | None]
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
        reader: BodyReader,
        events: Events,
        settings: ExchangeSettings,
        list_models: ListModels | None,
        stream: Stream,
    ) -> None:
        self._router = router
        self._authenticator = authenticator
        self._budget = budget
        self._reader = reader
        self._events = events
        self._settings = settings
        self._list_models = list_models
        self._stream = stream
        self._state = _State.NEW
        # An older Envoy does not say which mode it uses; this is the one that the Go EPP needs.
        self._request_mode = self._response_mode = FULL_DUPLEX_STREAMED
        self._request = Request()
        self._api = Api.OTHER
        self._key: ApiKey | None = None
        self._upload = Upload(budget)
        self._ended_by = ""  # The kind of message that ended the request.
        self._ticket: Ticket | None = None
        self._reservation: Reservation | None = None
        self._relay: Relay | None = None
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
            self._on_headers(message)
        elif kind in ("request_body", "request_trailers") and self._state is not _State.NEW:
            self._on_body(message, kind, message.request_body.body or large_piece)
        elif kind.startswith("response_") and relay:
            relay.receive(message, kind)
        elif kind == "response_headers" or (kind.startswith("response_") and self._state is _State.OVERTAKEN):
            self._hand_back(message, kind)
        else:
            raise ProtocolError(f"{kind} came out of order; processing_mode must send request and response headers")

    def close(self) -> None:
        if self._state is _State.DONE:
            return
        self._state = _State.DONE
        self._events.closed()
        self._let_go()

    def _let_go(self) -> None:
        self._upload.drop()
        if self._relay:
            self._relay.close()
        elif self._reservation:
            self._reservation.release(Outcome())
        elif self._ticket:
            self._ticket.cancel()
        self._ticket = self._reservation = self._relay = None

    def _hand_back(self, message: ProcessingRequest, kind: str) -> None:
        """In full-duplex mode the proxy keeps no copy even of its own answer, so the stream must outlast that."""
        self._state = _State.OVERTAKEN
        self._let_go()
        if kind == "response_body":
            last = message.response_body.end_of_stream
            for reply in streamed_replies(RESPONSE_BODY_REPLY, message.response_body.body, last):
                self._stream.send(reply)
        else:
            last = kind == "response_trailers" or message.response_headers.end_of_stream
            self._stream.send(replies.UNCHANGED[kind])
        if last or self._response_mode != FULL_DUPLEX_STREAMED:
            self._finish()

    def _on_headers(self, message: ProcessingRequest) -> None:
        self._state = _State.READING
        headers = names.read_headers(message.request_headers)
        request = self._request = names.request_from(headers)
        request.bodyless = message.request_headers.end_of_stream
        request.subset = names.subset_hint(message)
        request.source_address = names.reported_source(message) or request.source_address
        self._api = api_of(request.path)
        self._key = self._authenticator.identify(request)
        declared_bytes = headers.get("content-length", "")
        if self._authenticator.wants_key and not self._key:
            self._answer(INVALID_KEY)
        elif self._list_models and _asks_for_models(request) and (models := self._list_models(request.path, self._key)):
            self._answer(models)
        elif request.bodyless or self._request_mode == NONE:
            self._route("request_headers")
        elif headers.get("upgrade", "").lower() == "websocket":
            self._answer(_NO_WEBSOCKETS)
        elif declared_bytes.isdecimal() and (too_large := self._budget.too_large(float(declared_bytes))):
            self._answer(too_large)
        elif self._request_mode in (BUFFERED, BUFFERED_PARTIAL):
            self._stream.send(replies.UNCHANGED["request_headers"])  # The body comes only after this.
        elif self._request_mode != FULL_DUPLEX_STREAMED:
            self._answer(_UNSUPPORTED_MODE)

    def _on_body(self, message: ProcessingRequest, kind: str, piece: Bytes) -> None:
        duplex = self._request_mode == FULL_DUPLEX_STREAMED
        if self._state is not _State.READING:
            if kind == "request_trailers" and not duplex:
                self._stream.send(replies.UNCHANGED[kind])
            return
        if (subset := names.subset_hint(message)) is not None:
            self._request.subset = subset
        if refusal := self._upload.add(piece):
            self._answer(refusal)
        elif message.request_body.end_of_stream or kind == "request_trailers" or not duplex:
            self._request.bodyless = not self._upload.size_bytes  # HTTP/2 clients may end an empty body by itself.
            self._route(kind)
        else:
            self._budget.expect_more(self._upload, self._answer)

    def _route(self, ended_by: str) -> None:
        self._state = _State.WAITING
        self._ended_by = ended_by
        self._budget.expect_no_more(self._upload)
        self._work_on_body(self._read, self._submit)

    def _read(self) -> LocalReply | None:
        """Gives the API key's denial, if any. The body is empty if the client left while others had the thread."""
        if body := self._upload.body():
            self._reader.read(self._request, self._api, body, self._router.body_fields)
        return self._key.denial(self._request, body) if self._key else None

    def _submit(self, denial: LocalReply | None) -> None:
        if denial:
            self._answer(denial)
            return
        request = self._request
        request.proxy_waits = self._request_mode == FULL_DUPLEX_STREAMED
        request.may_be_held = not request.bodyless and self._budget.has_room_to_hold()
        if self._settings.ignore_subset_hint:
            request.subset = None
        if self._settings.conformance and (selection := request.headers.get(names.TEST_SELECTION)):
            request.subset = names.addresses_in(selection)
        self._ticket = self._router.submit(request, self._on_decided)

    def _on_decided(self, decision: Reservation | Refusal) -> None:
        if isinstance(decision, Refusal):
            self._stream.send(replies.immediate(refused(decision, self._request.model)))
            self._finish()
            return
        self._reservation = decision
        body, model = self._upload.body(), decision.ticket.model
        forward = partial(self._forward, decision, body)
        if model == self._request.model:
            self._go_on(forward, lambda: body)
        elif is_form(headers := self._request.headers):
            self._work_on_body(partial(form_with_model, headers["content-type"], body, model), forward)
        else:
            self._work_on_body(partial(with_model, body, model), forward)

    def _work_on_body(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """With a large body `work` runs on another thread, perhaps after `close`, so it must not touch the router."""
        self._reader.schedule(self._upload.size_bytes, work, partial(self._go_on, then))

    def _go_on(self, then: Callable[[T], None], result: Callable[[], T]) -> None:
        try:
            if self._state is _State.WAITING:
                then(result())
        except Exception:  # The caller may be the queue's timer or another stream, and neither may fail.
            log.exception("Could not handle a request")
            if self._reservation:
                self._reservation.release(Outcome(_OWN_FAULT.status))
            self._stream.send(replies.immediate(_OWN_FAULT))
            self._finish()

    def _forward(self, reservation: Reservation, original: bytes, body: bytes) -> None:
        self._state = _State.ROUTED
        self._upload.drop()
        tap = self._events.open_tap(reservation, original)
        self._relay = Relay(self._settings, self._stream, reservation, self._api, self._response_mode, tap)
        send = self._stream.send
        ended_by = self._ended_by
        changed = body is not original
        duplex = self._request_mode == FULL_DUPLEX_STREAMED
        length = len(body) if changed or (duplex and body) else None  # In full-duplex mode the proxy has removed it.
        destination = destination_of(reservation, self._settings, bool(self._key), length)
        if not duplex and ended_by == "request_body":
            send(replies.routed(ended_by, *destination, body if changed else None))
        elif duplex or ended_by == "request_headers":
            send(replies.routed("request_headers", *destination))
            for reply in streamed_replies(REQUEST_BODY_REPLY, body, last=ended_by == "request_body"):
                send(reply)
        if ended_by == "request_trailers":
            send(replies.UNCHANGED[ended_by])

    def _answer(self, reply: LocalReply) -> None:
        if reply.status >= 400:
            self._events.turned_away(self._request, reply)
        self._stream.send(replies.immediate(reply))
        self._finish()

    def _finish(self) -> None:
        self.close()
        self._stream.finish()


def _asks_for_models(request: Request) -> bool:
    return f"{request.path}/".startswith("/v1/models/") and request.headers.get(":method") == "GET"
