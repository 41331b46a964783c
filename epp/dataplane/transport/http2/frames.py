"""The HTTP/2 frames that we read and write without h2 (RFC 9113, section 6)."""

import struct
from functools import lru_cache
from urllib.parse import quote

from h2.errors import ErrorCodes
from hpack import Encoder

from epp.dataplane.transport.calls import Status

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM = 0x1
END_HEADERS = 0x4
PADDED = 0x8
HAS_PRIORITY = 0x20
MAX_31_BITS = 2**31 - 1  # The largest stream id, and the largest window.
DEFAULT_WINDOW_BYTES = 65_535
MAX_FRAME_BYTES = 16_384  # The protocol's default, which every peer takes.

HEAD = struct.Struct(">IBI")  # Length and type in one word; flags; stream id.
MESSAGE_HEAD = struct.Struct(">IBIBI")  # The same, and then the prefix of a gRPC message.


class BrokenConnectionError(Exception):
    """The peer broke HTTP/2 in a way that leaves no stream on the connection usable."""

    def __init__(self, detail: str, code: int = ErrorCodes.PROTOCOL_ERROR) -> None:
        super().__init__(detail)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def window_update(stream_id: int, credit_bytes: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, credit_bytes.to_bytes(4))


def reset(stream_id: int, code: int) -> bytes:
    return frame(RST_STREAM, 0, stream_id, code.to_bytes(4))


def go_away(last_stream_id: int, code: int, detail: str) -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + code.to_bytes(4) + detail.encode()[:200])


def word(payload: bytes) -> int:
    if len(payload) != 4:
        raise BrokenConnectionError("a frame has the wrong length for its type", ErrorCodes.FRAME_SIZE_ERROR)
    return int.from_bytes(payload)


def unpadded(payload: bytes, flags: int) -> bytes:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise BrokenConnectionError("a frame's padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]


def _block(headers: dict[str, str]) -> bytes:
    """With no dynamic table, a header block is the same on every connection, so it is encoded once."""
    encoder = Encoder()
    encoder.header_table_size = 0
    return encoder.encode(headers.items(), huffman=False)


_RESPONSE = {":status": "200", "content-type": "application/grpc"}
RESPONSE_HEADERS = _block(_RESPONSE)


@lru_cache(maxsize=64)
def trailers(status: Status, detail: str) -> bytes:
    return _block(_outcome(status, detail))


def refusal(stream_id: int, status: Status, detail: str, http_status: int = 200) -> bytes:
    """A whole response, for a call that never started."""
    block = _block(_RESPONSE | {":status": str(http_status)} | _outcome(status, detail))
    return frame(HEADERS, END_HEADERS | END_STREAM, stream_id, block)


def _outcome(status: Status, detail: str) -> dict[str, str]:
    message = {"grpc-message": quote(detail[:1000], safe=" ,;:/'")} if detail else {}
    accepted = {"grpc-accept-encoding": "gzip"} if status is Status.UNIMPLEMENTED else {}
    return {"grpc-status": str(status.value), **message, **accepted}
