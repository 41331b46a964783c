"""gRPC messages out of a stream's bytes, however they are cut. Each is a flag, a length and that many bytes."""

import struct
import zlib
from collections.abc import Iterator
from io import BytesIO

from epp.dataplane.transport.calls import MAX_MESSAGE_BYTES, CallError, Held, Status

PREFIX = struct.Struct(">BI")
MAX_PARTIAL_BYTES = 512 * 2**20  # On one port.
# Never refused for want of room, so that large uploads cannot cut the answers being streamed beside them.
SMALL_MESSAGE_BYTES = 64 * 2**10
MAX_INFLATED_BYTES = 16 * 2**20  # Inflating blocks the loop. The Go EPP stops at 4 MiB.


class MessageReader:
    __slots__ = ("_body", "_compressed", "_encoding", "_held", "_prefix", "missing", "partway")

    def __init__(self, held: Held, encoding: str) -> None:
        self._held = held
        self._encoding = encoding
        self._prefix = b""
        self._compressed = self.missing = 0
        self._body: BytesIO | None = None  # It gives up its bytes without copying them.
        self.partway = False

    def feed(self, data: memoryview) -> Iterator[bytes]:
        while data:
            self.partway = True
            if not self.missing:
                wanted = PREFIX.size - len(self._prefix)
                self._prefix, data = self._prefix + data[:wanted], data[wanted:]
                if len(self._prefix) < PREFIX.size:
                    return
                self._begin_message()
            piece, data = data[: self.missing], data[self.missing :]
            if len(piece) < self.missing or self._body:
                self.keep(piece)
            else:
                self.missing = 0
            if not self.missing:
                message = self.take() or bytes(piece)
                self.partway = False
                yield self._inflate(message) if self._compressed else message

    def keep(self, piece: memoryview) -> None:
        """Takes more of the message under way: no more than is `missing`."""
        self.missing -= len(piece)
        self._body = self._body or BytesIO()
        self._held.partial_bytes += self._body.write(piece)
        if self._held.partial_bytes > MAX_PARTIAL_BYTES and self._body.tell() > SMALL_MESSAGE_BYTES:
            raise CallError(
                Status.RESOURCE_EXHAUSTED, f"the picker holds {MAX_PARTIAL_BYTES} bytes of unfinished messages"
            )

    def take(self) -> bytes:
        """Gives up what has been kept."""
        kept, self._body = self._body.getvalue() if self._body else b"", None
        self._held.partial_bytes -= len(kept)
        return kept

    def _begin_message(self) -> None:
        (self._compressed, self.missing), self._prefix = PREFIX.unpack(self._prefix), b""
        if self._compressed > 1:
            raise CallError(Status.INTERNAL, "the stream does not hold gRPC messages")
        if self.missing > MAX_MESSAGE_BYTES:
            raise CallError(Status.RESOURCE_EXHAUSTED, f"a message is larger than {MAX_MESSAGE_BYTES} bytes")

    def _inflate(self, message: bytes) -> bytes:
        if self._encoding != "gzip":
            raise CallError(Status.UNIMPLEMENTED, "a compressed message needs grpc-encoding: gzip")
        inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        try:
            inflated = inflater.decompress(message, MAX_INFLATED_BYTES + 1)
        except zlib.error:
            inflated = b""
        if len(inflated) > MAX_INFLATED_BYTES:
            raise CallError(Status.RESOURCE_EXHAUSTED, f"a message inflates to over {MAX_INFLATED_BYTES} bytes")
        if not inflater.eof or inflater.unused_data:
            raise CallError(Status.INTERNAL, "a compressed message is not valid gzip")
        return inflated
