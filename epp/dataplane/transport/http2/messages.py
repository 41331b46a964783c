"""gRPC messages out of a stream's bytes, however they are split. Each is a flag, a length and that many bytes."""

import struct
import zlib
from collections.abc import Iterator
from io import BytesIO

from epp.dataplane.transport.calls import MAX_MESSAGE_BYTES, CallError, PortUsage, Status

PREFIX = struct.Struct(">BI")
# Exempt from `max_partial_bytes`, so that large uploads cannot abort the responses streaming beside them.
SMALL_MESSAGE_BYTES = 64 * 2**10
MAX_INFLATED_BYTES = 16 * 2**20  # Inflating blocks the loop. The Go EPP stops at 4 MiB.


class MessageReader:
    __slots__ = ("_body", "_compressed", "_encoding", "_prefix", "_usage", "missing", "partway")

    def __init__(self, usage: PortUsage, encoding: str) -> None:
        self._usage = usage
        self._encoding = encoding
        self._prefix = b""
        self._compressed = 0
        self.missing = 0  # Bytes of the current message that are still to come.
        self._body: BytesIO | None = None  # Its `getvalue` does not copy.
        self.partway = False

    def feed(self, data: memoryview) -> Iterator[bytes]:
        while data:
            self.partway = True
            if not self.missing:
                wanted = PREFIX.size - len(self._prefix)
                self._prefix = self._prefix + data[:wanted]
                data = data[wanted:]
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
        """Buffers more of the current message. `piece` must be no longer than `missing`."""
        self.missing -= len(piece)
        self._body = self._body or BytesIO()
        self._usage.partial_bytes += self._body.write(piece)
        limit = self._usage.limits.max_partial_bytes
        if self._usage.partial_bytes > limit and self._body.tell() > SMALL_MESSAGE_BYTES:
            raise CallError(Status.RESOURCE_EXHAUSTED, f"the picker holds {limit} bytes of unfinished messages")

    def take(self) -> bytes:
        """Returns the buffered bytes, and empties the buffer."""
        kept = self._body.getvalue() if self._body else b""
        self._body = None
        self._usage.partial_bytes -= len(kept)
        return kept

    def _begin_message(self) -> None:
        self._compressed, self.missing = PREFIX.unpack(self._prefix)
        self._prefix = b""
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
