"""A request's body while the picker holds it. Each is within limits.maxBodyBytes, and all within maxBufferedBytes."""

from collections.abc import Callable

from epp.dataplane.extproc.chunks import Bytes
from epp.dataplane.extproc.context import Context
from epp.dataplane.extproc.local_replies import LocalReply, error

SLOW_UPLOAD_S = 5.0  # A body that has been arriving for this long gives up its room when another needs it.
_TINY_PIECE_BYTES = 1024
_OUT_OF_BUFFER = error(
    503, "buffer_full", "The picker holds limits.maxBufferedBytes of request bodies. Try again.", ("retry-after", "1")
)


def too_large(limit_bytes: int) -> LocalReply:
    return error(413, "request_too_large", f"The request body is larger than limits.maxBodyBytes, {limit_bytes} bytes.")


class Upload:
    __slots__ = ("_context", "_pieces", "size_bytes")

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pieces: list[Bytes] = []
        self.size_bytes = 0

    def add(self, piece: Bytes) -> LocalReply | None:
        """Gives a refusal if the body no longer fits."""
        context, pieces = self._context, self._pieces
        # Kept apart, tiny pieces would take many times the bytes that are counted.
        if pieces and len(pieces[-1]) + len(piece) < _TINY_PIECE_BYTES:
            pieces[-1] = b"".join((pieces[-1], piece))
        elif piece:
            pieces.append(piece)
        self.size_bytes += len(piece)
        context.buffered_bytes += len(piece)
        if self.size_bytes > context.config.limits.max_body_bytes:
            return too_large(context.config.limits.max_body_bytes)
        return None if self._make_room() else _OUT_OF_BUFFER

    def expect_more(self, refuse: Callable[[LocalReply], None]) -> None:
        """`refuse` must drop this upload. It is called if the rest is slow to come and another needs the room."""
        self._context.arriving.setdefault(self, (self._context.router.clock(), refuse))

    def expect_no_more(self) -> None:
        self._context.arriving.pop(self, None)

    def body(self) -> bytes:
        """The pieces are joined once, on whichever thread asks first."""
        pieces = self._pieces
        pieces[:] = [body := b"".join(pieces)]
        return body

    def drop(self) -> None:
        self.expect_no_more()
        self._context.buffered_bytes -= self.size_bytes
        self._pieces, self.size_bytes = [], 0

    def _make_room(self) -> bool:
        """Otherwise a few stalled uploads would have every other request refused."""
        context = self._context
        while context.buffered_bytes + context.unsent_bytes() > context.config.limits.max_buffered_bytes:
            if (oldest := next(iter(context.arriving), self)) is self:
                return False
            began_s, refuse = context.arriving[oldest]
            if context.router.clock() - began_s < SLOW_UPLOAD_S:
                return False
            refuse(_OUT_OF_BUFFER)
        return True
