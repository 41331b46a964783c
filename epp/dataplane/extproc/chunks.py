"""Body chunks in protobuf's wire format, by hand: every streamed token passes through here, in both directions."""

import re
from collections.abc import Iterable
from functools import lru_cache

from epp.dataplane.extproc.wire import before, number_in, tag, varint

Bytes = bytes | memoryview

# Under the 64 KB that Envoy recommends and some proxies enforce.
MAX_CHUNK_BYTES = 62_000
LARGE_MESSAGE_BYTES = 2**14
# Tags of length-delimited fields: the field number, shifted, and wire type 2.
REQUEST_BODY_REPLY = 0x1A
RESPONSE_BODY_REPLY = 0x22
_REQUEST_BODY = 0x22
_RESPONSE_BODY = 0x2A
_METADATA_CONTEXT = 0x42
_FIELD_1 = 0x0A
_END_OF_STREAM = b"\x10\x01"
# Envoy ends each HTTP/1.1 body with an empty message of its own. The request's usually has empty metadata.
END_OF_REQUEST = b"%c\x02%b%c\x00" % (_REQUEST_BODY, _END_OF_STREAM, _METADATA_CONTEXT)
_END_OF_RESPONSE = b"%c\x02%b" % (_RESPONSE_BODY, _END_OF_STREAM)
_LONG = rb"([\x80-\xff]{2,3}[\x01-\x7f])"  # A varint of 16 KiB or more.
_SHORT = rb"([\x80-\xff]?[\x00-\x7f])"  # A smaller one.
_LARGE_REQUEST_BODY = re.compile(b"%c%b%c%b" % (_REQUEST_BODY, _LONG, _FIELD_1, _LONG))
_SMALL_RESPONSE_BODY = re.compile(b"[%c]%b%c%b" % (_RESPONSE_BODY, _SHORT, _FIELD_1, _SHORT))
_SMALL_METADATA = re.compile(b"%c%b" % (_METADATA_CONTEXT, _SHORT))


def plain_response_chunk(message: bytes) -> bytes | None:
    """The bytes of a `response_body` that is not the last and is under 16 KB. For all else, None: use the decoder.

    The layout is `tag, outer length, (tag, size, bytes)`, and perhaps `tag, length, metadata` after it. Tokens come in
    few sizes, so what the tags and lengths say is remembered.
    """
    if span := _span_of_chunk(message[:6]):
        start, end = span
        if len(message) - end == _size_of_metadata(message[end : end + 3]):
            return message[start:end]
    return None


def is_end_of_response(message: bytes) -> bool:
    """An empty `response_body` that is the last. If not, it may still be one: use the decoder."""
    return message[:4] == _END_OF_RESPONSE and len(message) - 4 == _size_of_metadata(message[4:7])


@lru_cache(maxsize=4096)
def _span_of_chunk(head: bytes) -> tuple[int, int] | None:
    if not (lengths := _SMALL_RESPONSE_BODY.match(head)):
        return None
    end = lengths.end() + number_in(lengths[2])
    return (lengths.end(), end) if end == lengths.end(1) + number_in(lengths[1]) else None


@lru_cache(maxsize=256)
def _size_of_metadata(head: bytes) -> int | None:
    """With its tag and length. None if something else begins there."""
    if length := _SMALL_METADATA.match(head):
        return length.end() + number_in(length[1])
    return None if head else 0


def cut_out_request_body(message: bytes) -> tuple[bytes, Bytes]:
    """Splits a large `request_body` into the rest and a view of its bytes, which the decoder would copy twice."""
    if lengths := _LARGE_REQUEST_BODY.match(message):
        start = lengths.end()
        end = start + number_in(lengths[2])
        outer_end = lengths.end(1) + number_in(lengths[1])
        # The view keeps the whole message in memory, so little else may be in it.
        if end <= outer_end <= len(message) < end + 1024:
            return bytes([_REQUEST_BODY]) + varint(outer_end - end) + message[end:], memoryview(message)[start:end]
    return message, b""


@lru_cache(maxsize=4096)
def opening(reply_tag: int, size: int, last: bool = False) -> bytes:
    """What precedes `size` bytes in `{reply: {response: {body_mutation: {streamed_response: {body: ...}}}}}`."""
    end = _END_OF_STREAM if last else b""
    return before((bytes([reply_tag]), tag(1), tag(3), tag(3), end + tag(1)), size)


def streamed_replies(reply_tag: int, body: Bytes, last: bool) -> Iterable[bytes]:
    """An empty body still gets one reply if it has the end to carry."""
    size = len(body)
    if size <= MAX_CHUNK_BYTES:
        return [opening(reply_tag, size, last) + body] if size or last else []
    view = memoryview(body)
    pieces = ((view[at : at + MAX_CHUNK_BYTES], at + MAX_CHUNK_BYTES >= size) for at in range(0, size, MAX_CHUNK_BYTES))
    return (opening(reply_tag, len(piece), last and is_final) + piece for piece, is_final in pieces)
