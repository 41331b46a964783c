"""A routed request on its way back to the proxy: the edits to its body, and the replies that carry it."""

from msgspec import Struct

from epp.dataplane.bodies.edits import Edit, edited
from epp.dataplane.bodies.forms import form_with_model, is_form
from epp.dataplane.bodies.history import History
from epp.dataplane.bodies.model_name import with_model
from epp.dataplane.extproc import replies
from epp.dataplane.extproc.chunks import MAX_CHUNK_BYTES, REQUEST_BODY_REPLY, Bytes, streamed_replies
from epp.dataplane.extproc.destination import Destination
from epp.dataplane.stream import Stream
from routing.model.request import Request


class BodyChange(Struct, frozen=True, gc=False):
    """How the body that a pool gets differs from the client's."""

    request: Request
    model: str
    edits: list[Edit]
    history: slice | None

    @property
    def parses(self) -> bool:
        """Otherwise it only appends, and is quick whatever the body's size."""
        return self.model != self.request.model or any(edit.replaces for edit in self.edits)

    def applied_to(self, body: bytes) -> list[Bytes]:
        if not (self.history and self.parses):
            return self._edited(body)
        history = History(body, self.history.start, self.history.stop)
        return history.put_back(b"".join(self._edited(history.body_with_stand_in())))

    def _edited(self, body: bytes) -> list[Bytes]:
        if self.model != self.request.model:
            headers = self.request.headers
            if is_form(headers):
                return [form_with_model(headers["content-type"], body, self.model)]
            body = with_model(body, self.model)
        return edited(body, self.edits)


class PossibleEdits(Struct, frozen=True, gc=False):
    """Worked out as the body is read. Which of them are made depends on the pool that takes the request."""

    salt: Edit | None = None
    usage_option: Edit | None = None
    history: slice | None = None  # Of the body. No edit needs to search it.

    def change(self, request: Request, model: str, salts_cache: bool, wants_usage: bool) -> BodyChange | None:
        edits = [self.salt] if self.salt and salts_cache else []
        if self.usage_option and wants_usage:
            edits.append(self.usage_option)
        return BodyChange(request, model, edits, self.history) if edits or model != request.model else None


NO_EDITS = PossibleEdits()


def forward_in_duplex(stream: Stream, destination: Destination, pieces: list[Bytes], ended_by: str) -> None:
    """The proxy kept no copy of the body. `ended_by` is the kind of message that ended the request."""
    stream.send(_routed("request_headers", destination))
    if len(pieces) > 1 and sum(map(len, pieces)) <= MAX_CHUNK_BYTES:  # A small copy costs less than another message.
        pieces = [b"".join(pieces)]
    for piece in pieces:
        for reply in streamed_replies(REQUEST_BODY_REPLY, piece, piece is pieces[-1] and ended_by == "request_body"):
            stream.send(reply)
    if ended_by == "request_trailers":
        stream.send(replies.UNCHANGED[ended_by])


def forward_buffered(stream: Stream, destination: Destination, pieces: list[Bytes] | None, ended_by: str) -> None:
    """The proxy has the body, and `pieces` replace it. Only a reply to the last message can name the destination."""
    if ended_by == "request_trailers":
        stream.send(replies.UNCHANGED[ended_by])
    else:
        body = b"".join(pieces) if pieces and ended_by == "request_body" else None
        stream.send(_routed(ended_by, destination, body))


def _routed(phase: str, to: Destination, body: bytes | None = None) -> bytes:
    return replies.routed(phase, to.addresses, to.headers, to.remove, to.servers, body)
