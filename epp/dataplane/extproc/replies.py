"""The picker's side of the exchange, as serialized messages. Only headers that the picker owns are ever touched."""

from collections.abc import Sequence
from functools import lru_cache

from epp.dataplane.extproc.ext_proc_pb2 import ProcessingResponse
from epp.dataplane.extproc.headers import (
    DESTINATION,
    LB_NAMESPACE,
    RETRIES_NAMESPACE,
    SECOND_PASS,
    UPSTREAM_NAMESPACE,
)
from epp.dataplane.extproc.wire import Path, before, nested, tag
from epp.dataplane.local_replies import LocalReply

Headers = Sequence[tuple[str, str]]


def _member(name: str, kind: bytes) -> Path:
    """The path from a Struct to one of its values."""
    return tag(1), nested(_KEY, name.encode()) + tag(2), kind


# The numbers are those of proto/ and of protobuf's Struct.
_KEY = (tag(1),)  # Of a header, or of a map's entry.
_STRING_VALUE = tag(3)
_STRUCT_VALUE = tag(5)
_COMMON_RESPONSE = {
    "request_headers": (tag(1), tag(1)),
    "response_headers": (tag(2), tag(1)),
    "request_body": (tag(3), tag(1)),
    "response_body": (tag(4), tag(1)),
}
_HEADER_MUTATION = (tag(2),)
_REMOVED_HEADER = (tag(2),)
_NEW_BODY = (tag(3), tag(1))
_CLEAR_ROUTE_CACHE = b"\x28\x01"
_APPEND = b"\x12\x02\x08\x01"
_METADATA = (tag(8),)
_DESTINATION = (*_member(LB_NAMESPACE, _STRUCT_VALUE), *_member(DESTINATION, _STRING_VALUE))
_SERVERS = _member(UPSTREAM_NAMESPACE, _STRUCT_VALUE)


def proceed(phase: str, headers: Headers = (), body: bytes | None = None) -> bytes:
    """A reply to headers, or to a body outside full-duplex mode."""
    return nested(_COMMON_RESPONSE[phase], _changes(headers, (), body))


def routed(
    phase: str,
    destination: str,
    headers: Headers,
    remove: Sequence[str],
    servers: bytes = b"",
    body: bytes | None = None,
) -> bytes:
    changes = _changes([(DESTINATION, destination), *headers], remove, body)
    metadata = nested(_DESTINATION, destination.encode())
    if servers:
        metadata += nested(_SERVERS, servers)
    return nested(_COMMON_RESPONSE[phase], changes + _CLEAR_ROUTE_CACHE) + nested(_METADATA, metadata)


def second_pass(token: str, response: LocalReply | None = None) -> bytes:
    """Has our Envoy drop the response whose headers it has sent us, or else `response`, and start the request again."""
    mark = [(SECOND_PASS, "1")]
    reply = ProcessingResponse.FromString(immediate(response, mark) if response else proceed("response_headers", mark))
    reply.dynamic_metadata.update({RETRIES_NAMESPACE: {SECOND_PASS: token}})
    return reply.SerializeToString()


def immediate(local: LocalReply, added_headers: Headers = ()) -> bytes:
    reply = ProcessingResponse()
    reply.immediate_response.status.code = local.status
    reply.immediate_response.body = local.body
    reply.immediate_response.details = local.code
    headers = ("content-type", "application/json"), *local.headers, *added_headers
    reply.immediate_response.headers.MergeFromString(_header_mutation(headers, ()))
    return reply.SerializeToString()


def _changes(headers: Headers, remove: Sequence[str], body: bytes | None) -> bytes:
    changes = nested(_HEADER_MUTATION, _header_mutation(headers, remove)) if headers or remove else b""
    return changes if body is None else b"".join((changes, before(_NEW_BODY, len(body)), body))


def _header_mutation(headers: Headers, remove: Sequence[str]) -> bytes:
    pieces: list[bytes] = []
    for name, text in headers:
        value = text.encode()
        pieces += _before_value(name, len(value)), value
    for name in remove:
        pieces.append(nested(_REMOVED_HEADER, name.encode()))
    return b"".join(pieces)


@lru_cache(maxsize=1024)
def _before_value(header: str, size: int) -> bytes:
    # The model server's values of these two stay. Every other header is overwritten.
    append = _APPEND if header in ("set-cookie", "vary") else b""
    return before((tag(1), append + tag(1), nested(_KEY, header.encode()) + tag(3)), size)


UNCHANGED = {phase: proceed(phase) for phase in _COMMON_RESPONSE}
UNCHANGED["request_trailers"] = ProcessingResponse(request_trailers={}).SerializeToString()
UNCHANGED["response_trailers"] = ProcessingResponse(response_trailers={}).SerializeToString()
