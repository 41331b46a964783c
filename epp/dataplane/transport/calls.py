"""What both transports share: a gRPC call's handler, its limits and its errors."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from epp.dataplane.stream import ProtocolError, Stream

MAX_HEADER_BYTES = 128 * 2**10  # Twice what Envoy takes from a client, whose trace headers it may pass on.
MAX_MESSAGE_BYTES = 256 * 2**20  # A proxy in buffered mode sends a whole body as one message.
# What a proxy may send on a stream whose replies it is not reading. A 400 KB request fits, so it needs no round trip.
STREAM_WINDOW_BYTES = 512 * 2**10

log = logging.getLogger(__name__)


class Handler(Protocol):
    """One call. The transport closes it when the stream ends, unless the handler itself finished the stream."""

    def receive(self, message: bytes, /) -> None: ...

    def close(self) -> None: ...


Methods = Mapping[str, Callable[[Stream], Handler]]  # By path: /package.Service/Method.


class Status(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


class CallError(Exception):
    """Ends one call with a gRPC status."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass(frozen=True, slots=True)
class PortLimits:
    max_streams: int = 100_000  # Over all of the port's connections.
    # A connection silent for this long is pinged, and dropped after as long again: its streams hold reservations.
    keepalive_s: float = 60
    # Only the h2 transport has the rest.
    max_partial_bytes: int = 512 * 2**20
    # Against rapid resets. Envoy ends every stream with a reset, so only streams that never carried a byte count.
    max_unused_resets_per_s: int = 10_000
    linger_s: float = 1.0  # How long a peer gets to answer a GOAWAY before we go on without it.


@dataclass(slots=True)
class PortUsage:
    """The streams and memory that one port's connections use, together."""

    limits: PortLimits = field(default=PortLimits(), compare=False)
    streams: int = 0
    partial_bytes: int = 0  # Of messages that have not all arrived.
    unsent_bytes: int = 0  # Of replies that wait for the peer to read.

    def check_room_for_stream(self) -> None:
        if self.streams >= self.limits.max_streams:
            raise CallError(Status.RESOURCE_EXHAUSTED, f"the picker already has {self.streams} streams open")


def report(cause: Exception) -> tuple[Status, str]:
    """Logs why a call failed, and gives what to tell the peer."""
    if isinstance(cause, CallError | ProtocolError):
        log.warning("Ended a gRPC stream: %s", cause)
        status = cause.status if isinstance(cause, CallError) else Status.INVALID_ARGUMENT
        return status, str(cause)
    log.error("Ended a gRPC stream on a fault in the picker", exc_info=cause)
    return Status.INTERNAL, "a fault in the picker; see its log"


def close_handler(handler: Handler) -> None:
    try:
        handler.close()
    except Exception as cause:
        report(cause)
