"""A connection's output: everything that one socket read or one turn of the loop produced goes in one write."""

import asyncio
from collections import OrderedDict, deque
from typing import Protocol

from epp.dataplane.stream import LOCAL_PEERS
from epp.dataplane.transport.http2.frames import DEFAULT_WINDOW_BYTES

# Queued bodies are written round robin, SHARE_BYTES from each and at most TURN_BYTES in one turn of the event loop,
# so that other streams' tokens are not stuck behind them.
TURN_BYTES = 512 * 2**10
SHARE_BYTES = 64 * 2**10


class Sender(Protocol):
    def take_step(self) -> None: ...

    def write_queued(self, most_bytes: int) -> None: ...


class Outlet:
    __slots__ = ("_transport", "flush_due", "is_local", "paused", "pieces", "steps", "turns", "window")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.is_local = (transport.get_extra_info("peername") or [""])[0] in LOCAL_PEERS
        transport.set_write_buffer_limits(2 * TURN_BYTES)
        self.pieces: list[bytes | memoryview] = []
        self.window = DEFAULT_WINDOW_BYTES
        self.turns: OrderedDict[Sender, None] = OrderedDict()  # Streams with queued replies and credit of their own.
        self.steps: deque[Sender] = deque()  # Streams with work to do before the next write. See `Stream.later`.
        self.flush_due = False
        self.paused = False

    def write(self, frame: bytes) -> None:
        self.pieces.append(frame)
        if not self.flush_due:
            self.flush_soon()

    def flush_soon(self) -> None:
        """For output that no read of this socket caused: a timer did, or a stream on another connection."""
        if not self.flush_due:
            self.flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        self.flush_due = True
        while self.steps:
            self.steps.popleft().take_step()
        if self.turns and not self.paused:
            floor = max(0, self.window - TURN_BYTES)
            while self.turns and self.window > floor:
                stream, _ = self.turns.popitem(last=False)
                stream.write_queued(min(SHARE_BYTES, self.window - floor))
        if self.pieces:
            data = b"".join(self.pieces)
            self.pieces = []
            if not self._transport.is_closing():
                self._transport.write(data)
        self.flush_due = False
        if self.steps or (self.turns and self.window and not self.paused):
            self.flush_soon()
