"""What a transport and the handler of a gRPC stream know of each other."""

from collections.abc import Callable
from typing import Protocol

# Not all of 127.0.0.0/8: Istio's sidecar passes other pods' connections on from 127.0.0.6.
LOCAL_PEERS = ("127.0.0.1", "::1", "::ffff:127.0.0.1")


class Stream(Protocol):
    """One gRPC stream, as a transport offers it. No method may block, and only `later` may call the handler."""

    def send(self, message: bytes) -> None: ...

    def finish(self) -> None:
        """Ends the stream with OK, after all that was sent."""

    def later(self, step: Callable[[], None]) -> None:
        """Runs `step` before the handler's next message or its close, and perhaps at once.

        A transport that reads many streams together can then take them all through one step before the next. The
        processor runs the same code several times in a row much faster than it runs the whole path each time.
        """

    def is_local(self) -> bool:
        """Whether the proxy called from one of LOCAL_PEERS."""


class ProtocolError(Exception):
    """The proxy sent what the protocol does not allow. The transport ends this stream, and only this one."""
