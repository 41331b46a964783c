"""One HTTP/2 connection. Frames of streams take the lane, straight to their stream; the rest go to h2."""

import asyncio
import logging
import time
from typing import cast

from h2.errors import ErrorCodes

from epp.dataplane.transport.calls import KEEPALIVE_S, MAX_HEADER_BYTES, CallError, Held, Methods, Status, report
from epp.dataplane.transport.http2 import frames
from epp.dataplane.transport.http2.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    MAX_31_BITS,
    MAX_FRAME_BYTES,
    BrokenConnectionError,
)
from epp.dataplane.transport.http2.outlet import Outlet
from epp.dataplane.transport.http2.session import Call, Session
from epp.dataplane.transport.http2.stream import H2Stream

# Always credited back at once, so that no stalled stream holds up another. Streams' own windows bound the memory.
CONNECTION_WINDOW_BYTES = 16 * 2**20
# Envoy ends every stream with a reset, so only those of streams that never carried a byte count.
MAX_UNUSED_RESETS_PER_S = 10_000
LINGER_S = 1.0  # How long a peer gets to answer a GOAWAY before we go on without it.
_PREFACE_BYTES = 24
_DRAINING, _STILL_THERE = b"draining", b"anybody?"
_read_head = frames.HEAD.unpack_from

log = logging.getLogger(__name__)


class Connection(asyncio.BufferedProtocol):
    def __init__(self, methods: Methods, held: Held, connections: set["Connection"], inbox: memoryview) -> None:
        """A port's connections all read into one `inbox`, so nothing may keep a view of it."""
        self._inbox = inbox
        self._methods = methods
        self._held = held
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._session = Session()
        self._streams: dict[int, H2Stream] = {}
        self._deadlines: dict[int, asyncio.TimerHandle] = {}
        self._stream_window = frames.DEFAULT_WINDOW_BYTES
        self._last_stream_id = 0
        self._accepting = True
        self._preface_left = _PREFACE_BYTES
        self._unread = b""  # The start of a frame.
        self._uncredited = 0
        self._unfinished_headers: tuple[int, int, bytearray] | None = None
        self._resets = self._resets_second = 0
        self._heard = self._pinged = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self._outlet = Outlet(self._transport)
        self._outlet.write(self._session.output())
        self._outlet.write(frames.window_update(0, CONNECTION_WINDOW_BYTES - frames.DEFAULT_WINDOW_BYTES))
        self._keepalive = self._loop.call_later(KEEPALIVE_S, self._check_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        self._keepalive.cancel()
        self._connections.discard(self)
        self._drop_streams()
        self._accepting = False
        self.closed.set()
        # uvloop's TLS layer keeps our methods for good. In a cycle, its 256 KiB would wait for the collector.
        del self._transport, self._outlet

    def pause_writing(self) -> None:
        """A peer that does not read its socket is not read either, or its pings alone could fill our memory."""
        self._outlet.paused = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._outlet.paused = False
        self._outlet.flush_soon()
        self._transport.resume_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        self._inbox[: len(self._unread)] = self._unread
        return self._inbox[len(self._unread) :]

    def buffer_updated(self, nbytes: int) -> None:
        self._heard = self._outlet.flush_due = True
        data = self._inbox[: len(self._unread) + nbytes]
        try:
            if self._preface_left:
                preface, data = data[: self._preface_left], data[self._preface_left :]
                self._preface_left -= len(preface)
                self._session.receive_preface(bytes(preface))
            self._read_frames(data)
        except BrokenConnectionError as cause:
            log.warning("Closed a connection that broke HTTP/2: %s", cause)
            self._drop_streams()
            self._outlet.write(frames.go_away(self._last_stream_id, cause.code, str(cause)))
            self._outlet.flush()
            self._transport.close()
        else:
            self._outlet.flush()

    def drain(self) -> None:
        """Asks for no new streams. Those already on their way are served: a ping's round trip shows when all are in."""
        if self._accepting:
            self._outlet.write(frames.go_away(MAX_31_BITS, ErrorCodes.NO_ERROR, "stopping"))
            self._outlet.write(frames.frame(frames.PING, 0, 0, _DRAINING))
            self._loop.call_later(LINGER_S, self._stop_accepting)

    def abort(self) -> None:
        self._drop_streams()
        self._transport.abort()

    def _read_frames(self, data: memoryview) -> None:
        at, size, streams = 0, len(data), self._streams
        while at + 9 <= size:
            head, flags, stream_id = _read_head(data, at)
            kind, length = head & 255, head >> 8
            if length > MAX_FRAME_BYTES:
                raise BrokenConnectionError(f"a frame is over {MAX_FRAME_BYTES} bytes", ErrorCodes.FRAME_SIZE_ERROR)
            start = at + 9
            if start + length > size:
                break
            at = start + length
            if kind == DATA:
                self._uncredited += length
                if not flags and not self._unfinished_headers and (stream := streams.get(stream_id)):
                    stream.on_data(data, start, at)
                    continue
            self._on_frame(kind, flags, stream_id & MAX_31_BITS, data[start:at].tobytes())
        self._unread = data[at:].tobytes()
        if self._uncredited >= CONNECTION_WINDOW_BYTES // 4:
            self._outlet.write(frames.window_update(0, self._uncredited))
            self._uncredited = 0

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if self._unfinished_headers or kind == frames.CONTINUATION:
            self._on_continuation(kind, flags, stream_id, payload)
        elif kind == frames.HEADERS:
            block = frames.unpadded(payload, flags)[5 if flags & frames.HAS_PRIORITY else 0 :]
            if flags & END_HEADERS:
                self._on_headers(stream_id, flags, block)
            else:
                self._unfinished_headers = stream_id, flags, bytearray(block)
        elif kind == DATA:
            data = frames.unpadded(payload, flags)
            if stream := self._find(stream_id):
                stream.on_flagged_data(data, len(payload) - len(data), bool(flags & END_STREAM))
        elif kind == frames.RST_STREAM:
            frames.word(payload)
            self._on_reset(stream_id)
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(stream_id, frames.word(payload) & MAX_31_BITS)
        elif kind in (frames.SETTINGS, frames.PING):
            self._pass_to_h2(frames.frame(kind, flags, stream_id, payload))
        elif kind == frames.PUSH_PROMISE:
            raise BrokenConnectionError("a client cannot push")
        # PRIORITY and unknown types are ignored. So is GOAWAY: open streams go on, and the peer closes after them.

    def _find(self, stream_id: int) -> H2Stream | None:
        """None for a stream that has ended: the peer's frames may have crossed ours."""
        if not stream_id & 1 or (stream_id > self._last_stream_id and self._accepting):
            raise BrokenConnectionError(f"stream {stream_id} was never opened")
        return self._streams.get(stream_id)

    def _on_continuation(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind != frames.CONTINUATION or not self._unfinished_headers or stream_id != self._unfinished_headers[0]:
            raise BrokenConnectionError("a header block is out of order")
        _, first_flags, block = self._unfinished_headers
        if len(block) <= MAX_HEADER_BYTES:
            block += payload
        if flags & END_HEADERS:
            self._unfinished_headers = None
            self._on_headers(stream_id, first_flags, bytes(block))

    def _on_headers(self, stream_id: int, flags: int, block: bytes) -> None:
        if not stream_id & 1:
            raise BrokenConnectionError(f"a client cannot open stream {stream_id}")
        is_new = stream_id > self._last_stream_id
        if self._accepting:
            call = self._session.read_call(block)
            if is_new:
                self._last_stream_id = stream_id
                if refusal := self._open(stream_id, call):
                    self._outlet.write(refusal)
                    if not flags & END_STREAM:  # Otherwise it is closed, and nothing more may be sent on it.
                        self._outlet.write(frames.reset(stream_id, ErrorCodes.NO_ERROR))
            if not call:
                self._stop_accepting(f"headers are larger than {MAX_HEADER_BYTES} bytes")
        elif is_new:
            self._outlet.write(frames.reset(stream_id, ErrorCodes.REFUSED_STREAM))
        if flags & END_STREAM and (stream := self._streams.get(stream_id)):
            stream.on_flagged_data(b"", 0, last=True)

    def _open(self, stream_id: int, call: Call | None) -> bytes | None:
        """Gives the refusal, if there is one."""
        if call and not call.is_grpc:  # Any other client would take gRPC's 200 for success.
            return frames.refusal(stream_id, Status.INVALID_ARGUMENT, "this port speaks only gRPC", 415)
        try:
            self._held.check_room_for_stream()
            if not call:
                raise CallError(Status.RESOURCE_EXHAUSTED, f"headers are larger than {MAX_HEADER_BYTES} bytes")
            if call.path not in self._methods:
                raise CallError(Status.UNIMPLEMENTED, f"this port does not serve {call.path[:200]!r}")
        except CallError as cause:
            return frames.refusal(stream_id, *report(cause))
        stream = H2Stream(stream_id, self._outlet, self._stream_window, self._held, call.encoding, self._forget)
        self._streams[stream_id] = stream
        self._held.streams += 1
        if call.timeout_s is not None:
            self._deadlines[stream_id] = self._loop.call_later(call.timeout_s, stream.reset, ErrorCodes.CANCEL)
        stream.start(self._methods[call.path])
        return None

    def _on_reset(self, stream_id: int) -> None:
        if not (stream := self._find(stream_id)):
            return
        stream.drop()
        if stream.unused:
            second = int(time.monotonic())
            self._resets, self._resets_second = self._resets + 1 if second == self._resets_second else 1, second
            if self._resets > MAX_UNUSED_RESETS_PER_S:
                self._stop_accepting(f"over {MAX_UNUSED_RESETS_PER_S} unused streams were reset in a second")

    def _on_window_update(self, stream_id: int, credit_bytes: int) -> None:
        if not stream_id:
            if not 0 < credit_bytes <= MAX_31_BITS - self._outlet.window:
                raise BrokenConnectionError("the connection's window is out of range", ErrorCodes.FLOW_CONTROL_ERROR)
            self._outlet.window += credit_bytes
        elif stream := self._find(stream_id):
            if credit_bytes:
                stream.on_credit(credit_bytes)
            else:
                stream.reset(ErrorCodes.PROTOCOL_ERROR)

    def _pass_to_h2(self, frame: bytes) -> None:
        answered_pings = self._session.receive(frame)
        self._outlet.write(self._session.output())
        if change := self._session.peer_stream_window - self._stream_window:
            self._stream_window += change
            for stream in list(self._streams.values()):
                stream.on_credit(change)
        if _DRAINING in answered_pings:
            self._stop_accepting()

    def _stop_accepting(self, complaint: str = "") -> None:
        """Open streams run to their end, even if the peer is at fault."""
        if self._accepting:
            self._accepting = False
            if complaint:
                log.warning("Taking no more streams on a connection: %s", complaint)
            code = ErrorCodes.ENHANCE_YOUR_CALM if complaint else ErrorCodes.NO_ERROR
            self._outlet.write(frames.go_away(self._last_stream_id, code, complaint))
            self._close_if_done()

    def _forget(self, stream_id: int) -> None:
        if self._streams.pop(stream_id, None):
            self._held.streams -= 1
            if deadline := self._deadlines.pop(stream_id, None):
                deadline.cancel()
            self._close_if_done()

    def _close_if_done(self) -> None:
        # The peer should close first. If we did, a late frame of its own would make the kernel drop our last bytes.
        if not self._accepting and not self._streams:
            self._loop.call_later(LINGER_S, self._transport.close)

    def _drop_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.drop()

    def _check_alive(self) -> None:
        if self._pinged and not self._heard:
            log.warning("Closed a connection that did not answer a ping within %s s", KEEPALIVE_S)
            self.abort()
            return
        self._pinged, self._heard = not self._heard, False
        if self._pinged:
            self._outlet.write(frames.frame(frames.PING, 0, 0, _STILL_THERE))
        self._keepalive = self._loop.call_later(KEEPALIVE_S, self._check_alive)
