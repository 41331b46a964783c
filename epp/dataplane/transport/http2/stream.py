"""One gRPC call on the h2 transport. Backpressure: the peer's window is replenished only while it reads our replies."""

from collections import deque
from collections.abc import Callable

from h2.errors import ErrorCodes

from epp.dataplane.stream import Stream
from epp.dataplane.transport.calls import (
    STREAM_WINDOW_BYTES,
    CallError,
    Handler,
    PortUsage,
    Status,
    close_handler,
    report,
)
from epp.dataplane.transport.http2 import frames
from epp.dataplane.transport.http2.frames import END_HEADERS, END_STREAM, HEADERS, MAX_31_BITS, MAX_FRAME_BYTES
from epp.dataplane.transport.http2.messages import PREFIX, MessageReader
from epp.dataplane.transport.http2.outlet import Outlet

_CREDIT_STEP_BYTES = STREAM_WINDOW_BYTES // 2
_read_prefix = PREFIX.unpack_from
_message_head = frames.MESSAGE_HEAD.pack
_frame_head = frames.HEAD.pack


class H2Stream:
    __slots__ = (
        "_encoding",
        "_forget",
        "_handler",
        "_id",
        "_outlet",
        "_peer_ended",
        "_queue",
        "_reader",
        "_step",
        "_trailers",
        "_uncredited",
        "_usage",
        "_window",
    )

    def __init__(
        self,
        stream_id: int,
        outlet: Outlet,
        window: int,
        usage: PortUsage,
        encoding: str,
        forget: Callable[[int], None],
    ) -> None:
        self._id = stream_id
        self._outlet = outlet
        self._window = window
        self._usage = usage
        self._forget = forget
        self._encoding = encoding
        self._reader: MessageReader | None = None  # Only while a message is partway.
        self._handler: Handler | None = None  # None once the call is over, though replies may still be queued.
        self._queue: deque[bytes | memoryview] | None = None
        self._step: Callable[[], None] | None = None
        self._trailers = b""
        self._uncredited = 0  # Bytes received and not yet returned in a WINDOW_UPDATE.
        self._peer_ended = False

    @property
    def unused(self) -> bool:
        return not self._uncredited

    def start(self, open_handler: Callable[[Stream], Handler]) -> None:
        self._outlet.write(frames.frame(HEADERS, END_HEADERS, self._id, frames.RESPONSE_HEADERS))
        try:
            self._handler = open_handler(self)
        except Exception as cause:
            self._end(*report(cause))

    def send(self, message: bytes) -> None:
        if not self._handler:
            return
        outlet = self._outlet
        size = len(message) + 5
        if size <= self._window and size <= outlet.window and size <= MAX_FRAME_BYTES and not self._queue:
            self._window -= size
            outlet.window -= size
            outlet.pieces += _message_head(size << 8, 0, self._id, 0, size - 5), message
        else:
            self._queue = self._queue or deque()
            prefix = PREFIX.pack(0, len(message))
            self._queue += (prefix, memoryview(message)) if size > MAX_FRAME_BYTES else (prefix + message,)
            self._usage.unsent_bytes += size
            self._ask_for_turn()
        if not outlet.flush_due:
            outlet.flush_soon()

    def later(self, step: Callable[[], None]) -> None:
        if self._step:
            self._catch_up()
        self._step = step
        if not self._handler:
            self.take_step()
            return
        outlet = self._outlet
        outlet.steps.append(self)
        if not outlet.flush_due:
            outlet.flush_soon()

    def take_step(self) -> None:
        if step := self._step:
            self._step = None
            try:
                step()
            except Exception as cause:
                self._end(*report(cause))

    def is_local(self) -> bool:
        return self._outlet.is_local

    def finish(self) -> None:
        if self._handler:
            self._handler = None
            self._end(Status.OK, "")

    def on_data(self, data: memoryview, start: int, end: int) -> None:
        """Takes the payload of a DATA frame, in place. Nearly always it is exactly one message."""
        if self._step:
            self._catch_up()
        size = end - start
        self._uncredited += size
        try:
            if reader := self._reader:
                if reader.missing > size:
                    reader.keep(data[start:end])
                else:
                    self._receive_through(reader, data[start:end])
            elif handler := self._handler:
                if size >= 5 and _read_prefix(data, start) == (0, size - 5):
                    handler.receive(data[start + 5 : end].tobytes())
                else:
                    self._receive_through(MessageReader(self._usage, self._encoding), data[start:end])
        except Exception as cause:
            self._end(*report(cause))
        if self._uncredited >= _CREDIT_STEP_BYTES:
            self._give_credit()

    def on_flagged_data(self, data: bytes, padding_bytes: int, last: bool) -> None:
        if self._peer_ended:
            self.reset(ErrorCodes.STREAM_CLOSED)
            return
        self._peer_ended = last
        if data or padding_bytes:
            self._uncredited += padding_bytes
            self.on_data(memoryview(data), 0, len(data))
        if last:
            self._catch_up()
        if last and self._handler:  # A half-close: the proxy has no more use for this stream.
            if self._reader:
                self._end(*report(CallError(Status.INTERNAL, "the stream ended in the middle of a message")))
            else:
                self._end(Status.OK, "")

    def on_credit(self, change_bytes: int) -> None:
        self._window += change_bytes
        if self._window > MAX_31_BITS:
            self.reset(ErrorCodes.FLOW_CONTROL_ERROR)
        else:
            self._ask_for_turn()

    def write_queued(self, most_bytes: int) -> None:
        queue = self._queue
        pieces = self._outlet.pieces
        allowed = max(0, min(most_bytes, self._window))
        left = allowed
        while queue and left:
            piece = queue.popleft()
            if len(piece) > left:
                queue.appendleft(piece[left:])
                piece = piece[:left]
            left -= len(piece)
            for at in range(0, len(piece), MAX_FRAME_BYTES):
                payload = piece[at : at + MAX_FRAME_BYTES]
                pieces += _frame_head(len(payload) << 8, 0, self._id), payload
        written = allowed - left
        self._window -= written
        self._outlet.window -= written
        self._usage.unsent_bytes -= written
        if queue:
            self._ask_for_turn()
        elif self._trailers:
            self._write_trailers()
        elif self._uncredited >= _CREDIT_STEP_BYTES:
            self._give_credit()

    def reset(self, code: int) -> None:
        self._outlet.write(frames.reset(self._id, code))
        self.drop()

    def drop(self) -> None:
        """The stream is over, and nothing more is sent on it."""
        if self._queue:
            self._usage.unsent_bytes -= sum(map(len, self._queue))
            self._outlet.turns.pop(self, None)
        self._queue = None
        self._forget(self._id)
        self._close_handler()

    def _receive_through(self, reader: MessageReader, data: memoryview) -> None:
        self._reader = reader
        for message in reader.feed(data):
            self._catch_up()
            if self._handler:
                self._handler.receive(message)
            if not self._handler:
                return
        if not reader.partway:
            self._reader = None

    def _catch_up(self) -> None:
        while self._step:
            self.take_step()

    def _give_credit(self) -> None:
        if self._uncredited > STREAM_WINDOW_BYTES:
            self.reset(ErrorCodes.FLOW_CONTROL_ERROR)
        elif self._handler and not self._queue:
            # One byte stays uncredited, so that `unused` stays false.
            self._outlet.write(frames.window_update(self._id, self._uncredited - 1))
            self._uncredited = 1

    def _ask_for_turn(self) -> None:
        if self._queue and self._window > 0:
            self._outlet.turns[self] = None

    def _end(self, status: Status, detail: str) -> None:
        self._close_handler()
        if not self._trailers:
            self._trailers = frames.trailers(status, detail)
            if not self._queue:
                self._write_trailers()

    def _write_trailers(self) -> None:
        self._outlet.write(frames.frame(HEADERS, END_HEADERS | END_STREAM, self._id, self._trailers))
        if not self._peer_ended:
            self._outlet.write(frames.reset(self._id, ErrorCodes.NO_ERROR))
        self._forget(self._id)

    def _close_handler(self) -> None:
        handler = self._handler
        self._handler = None
        self._catch_up()
        if self._reader:
            self._reader.take()
            self._reader = None
        if handler:
            close_handler(handler)
