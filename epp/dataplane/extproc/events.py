"""What exchanges report to telemetry. The router reports the rest, to its own observers."""

from collections.abc import Callable, Mapping
from typing import Protocol

from routing.model.request import Trace
from routing.scheduling.reservation import Reservation


class Tap(Protocol):
    """Records one response, for a request whose capture was asked for."""

    def feed(self, chunk: bytes) -> None: ...

    def close(self, content_type: str) -> None: ...

    def discard(self) -> None:
        """In place of `close`: the client will get another response."""


OpenTap = Callable[[Reservation, bytes], Tap | None]  # Given the request's body. None: this one is not captured.


class Events:
    def __init__(self) -> None:
        self.open_streams = 0
        self.begin_trace: Callable[[Mapping[str, str]], Trace] | None = None  # Given the request's headers.
        self._open_tap: OpenTap | None = None

    def capture_with(self, open_tap: OpenTap | None) -> None:
        self._open_tap = open_tap

    def opened(self) -> None:
        self.open_streams += 1

    def closed(self) -> None:
        self.open_streams -= 1

    def open_tap(self, reservation: Reservation, request_body: bytes) -> Tap | None:
        return self._open_tap(reservation, request_body) if self._open_tap else None
