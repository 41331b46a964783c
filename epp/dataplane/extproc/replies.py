"""The picker's side of the exchange, as serialized messages. Only headers that the picker owns are ever touched."""

from collections.abc import Sequence
from functools import lru_cache

from epp.dataplane.extproc.ext_proc_pb2 import HeaderMutation, ProcessingResponse
from epp.dataplane.extproc.headers import (
    DESTINATION,
    LB_NAMESPACE,
    RETRIES_NAMESPACE,
    SECOND_PASS,
    UPSTREAM_NAMESPACE,
)
from epp.dataplane.local_replies import LocalReply

Headers = Sequence[tuple[str, str]]


def proceed(phase: str, headers: Headers = (), body: bytes | None = None) -> bytes:
    """A reply to headers, or to a body outside full-duplex mode."""
    return _with(ProcessingResponse(), phase, headers, (), body)


def routed(
    phase: str,
    destination: str,
    headers: Headers,
    remove: Sequence[str],
    servers: bytes = b"",
    body: bytes | None = None,
) -> bytes:
    # Parsing the part that many requests share is several times quicker than building it.
    reply = ProcessingResponse.FromString(_destination(phase, destination))
    if servers:
        reply.dynamic_metadata.fields[UPSTREAM_NAMESPACE].struct_value.MergeFromString(servers)
    return _with(reply, phase, headers, remove, body)


def second_pass(token: str) -> bytes:
    """A reply to the response's headers, which has our Envoy start the request again."""
    reply = ProcessingResponse()
    reply.dynamic_metadata.update({RETRIES_NAMESPACE: {SECOND_PASS: token}})
    return _with(reply, "response_headers", [(SECOND_PASS, "1")], (), None)


def immediate(local: LocalReply, added_headers: Headers = ()) -> bytes:
    reply = ProcessingResponse()
    reply.immediate_response.status.code = local.status
    reply.immediate_response.body = local.body
    reply.immediate_response.details = local.code
    _mutate(
        reply.immediate_response.headers, (("content-type", "application/json"), *local.headers, *added_headers), ()
    )
    return reply.SerializeToString()


@lru_cache(maxsize=4096)
def _destination(phase: str, destination: str) -> bytes:
    reply = ProcessingResponse()
    getattr(reply, phase).response.clear_route_cache = True
    reply.dynamic_metadata.update({LB_NAMESPACE: {DESTINATION: destination}})
    return _with(reply, phase, [(DESTINATION, destination)], (), None)


def _with(reply: ProcessingResponse, phase: str, headers: Headers, remove: Sequence[str], body: bytes | None) -> bytes:
    response = getattr(reply, phase).response
    response.SetInParent()
    if headers or remove:
        _mutate(response.header_mutation, headers, remove)
    if body is not None:
        response.body_mutation.body = body
    return reply.SerializeToString()


def _mutate(mutation: HeaderMutation, headers: Headers, remove: Sequence[str]) -> None:
    for name, value in headers:
        option = mutation.set_headers.add()
        option.header.key = name
        option.header.raw_value = value.encode()
        if name in ("set-cookie", "vary"):  # The model server's values stay. Every other header is overwritten.
            option.append.value = True
    if remove:
        mutation.remove_headers.extend(remove)


UNCHANGED = {
    phase: proceed(phase) for phase in ("request_headers", "request_body", "response_headers", "response_body")
}
UNCHANGED["request_trailers"] = ProcessingResponse(request_trailers={}).SerializeToString()
UNCHANGED["response_trailers"] = ProcessingResponse(response_trailers={}).SerializeToString()
