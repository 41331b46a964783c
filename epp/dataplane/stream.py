"""What a transport and the handler of a gRPC stream know of each other."""

from typing import Protocol


class Stream(Protocol):
    """One gRPC stream, as a transport offers it. Neither method may block, raise or call back into the handler."""

    def send(self, message: bytes) -> None: ...

    def finish(self) -> None:
        """Ends the stream with OK, after all that was sent."""


class ProtocolError(Exception):
    """The proxy sent what the protocol does not allow. The transport ends this stream, and only this one."""
