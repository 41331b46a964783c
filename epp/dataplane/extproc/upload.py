"""Request bodies while the picker holds them. Each is within limits.maxBodyBytes, and all within maxBufferedBytes."""

from codecs import BOM_UTF8
from collections.abc import Callable

from msgspec import Struct

from epp.config.model import BodyLimits
from epp.dataplane.extproc.chunks import Bytes
from routing.model.outcome import Reason, Refusal

SLOW_UPLOAD_S = 5.0  # A body that has been arriving for this long gives up its room when another needs it.
USUAL_HEADER_BYTES = 8 * 2**10  # This much is part of what any open stream costs.
_TINY_PIECE_BYTES = 1024
_OUT_OF_BUFFER = Refusal(
    Reason.BUFFER_FULL, "The picker holds limits.maxBufferedBytes of request bodies. Try again.", retry_after_s=1
)
_OUT_OF_BUFFER_FOR_HEADERS = Refusal(
    Reason.BUFFER_FULL, "Large headers fill their share of limits.maxBufferedBytes. Try again.", retry_after_s=1
)

Refuse = Callable[[Refusal], None]


class _Arriving(Struct):
    began_at_s: float
    refuse: Refuse


class BodyBudget:
    """The memory that all uploads share."""

    def __init__(
        self, limits: BodyLimits, clock: Callable[[], float], unsent_bytes: Callable[[], int] = lambda: 0
    ) -> None:
        """`unsent_bytes` count too: a forwarded body stays in the transport until the proxy has read it."""
        self.buffered_bytes = 0
        self._header_bytes = 0  # Of those.
        self._limits = limits
        self._clock = clock
        self._unsent_bytes = unsent_bytes
        self._arriving: dict[Upload, _Arriving] = {}  # Those with more to come, oldest first.

    def configure(self, limits: BodyLimits) -> None:
        self._limits = limits

    def has_room_to_hold(self) -> bool:
        """Each pool's queue has a bound of its own. Together they must not fill the buffer, and have others refused."""
        return self.buffered_bytes <= self._limits.max_buffered_bytes / 2

    def too_large(self, size_bytes: float) -> Refusal | None:
        limit_bytes = self._limits.max_body_bytes
        if size_bytes <= limit_bytes:
            return None
        message = f"The request body is larger than limits.maxBodyBytes, {limit_bytes} bytes."
        return Refusal(Reason.TOO_LARGE, message)

    def take(self, upload: "Upload", added_bytes: int) -> Refusal | None:
        """Counts the bytes even if it refuses them, since the upload gives back its whole size."""
        self.buffered_bytes += added_bytes
        return self.too_large(upload.size_bytes) or self._make_room(upload)

    def take_headers(self, size_bytes: int) -> Refusal | None:
        """They stay until the reply ends, so they get only a quarter, which leaves room for bodies and holding."""
        self._header_bytes += size_bytes
        self.buffered_bytes += size_bytes
        return _OUT_OF_BUFFER_FOR_HEADERS if self._header_bytes > self._limits.max_buffered_bytes / 4 else None

    def give_back_headers(self, size_bytes: int) -> None:
        self._header_bytes -= size_bytes
        self.buffered_bytes -= size_bytes

    def give_back(self, upload: "Upload") -> None:
        self._arriving.pop(upload, None)
        self.buffered_bytes -= upload.size_bytes

    def expect_more(self, upload: "Upload", refuse: Refuse) -> None:
        """`refuse` must drop the upload. It is called if the rest is slow to come and another needs the room."""
        if upload not in self._arriving:
            self._arriving[upload] = _Arriving(self._clock(), refuse)

    def expect_no_more(self, upload: "Upload") -> None:
        self._arriving.pop(upload, None)

    def _make_room(self, upload: "Upload") -> Refusal | None:
        """Refuses slow uploads, oldest first. Otherwise a few that stall would have every other request refused."""
        while self.buffered_bytes + self._unsent_bytes() > self._limits.max_buffered_bytes:
            oldest = next(iter(self._arriving), upload)
            if oldest is upload or self._clock() - self._arriving[oldest].began_at_s < SLOW_UPLOAD_S:
                return _OUT_OF_BUFFER
            self._arriving[oldest].refuse(_OUT_OF_BUFFER)
        return None


class Upload:
    __slots__ = ("_budget", "_pieces", "size_bytes")

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._pieces: list[Bytes] = []
        self.size_bytes = 0

    def add(self, piece: Bytes) -> Refusal | None:
        """Gives a refusal if the body no longer fits."""
        pieces = self._pieces
        # Kept apart, tiny pieces would take many times the bytes that are counted.
        if pieces and len(pieces[-1]) + len(piece) < _TINY_PIECE_BYTES:
            pieces[-1] = b"".join((pieces[-1], piece))
        elif piece:
            pieces.append(piece)
        self.size_bytes += len(piece)
        return self._budget.take(self, len(piece))

    def body(self) -> bytes:
        """The pieces are joined once, on whichever thread asks first. A byte-order mark is left out."""
        pieces = self._pieces  # `drop` may replace the list meanwhile, and must not get the body back.
        body = b"".join(pieces).removeprefix(BOM_UTF8)
        pieces[:] = [body]
        return body

    def drop(self) -> None:
        self._budget.give_back(self)
        self._pieces = []
        self.size_bytes = 0
