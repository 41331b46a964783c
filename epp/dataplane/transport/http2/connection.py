"""One HTTP/2 connection. A stream's frames go straight to its `H2Stream`. The h2 library gets SETTINGS and PING."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import cast

from h2.errors import ErrorCodes

from epp.dataplane.transport.calls import MAX_HEADER_BYTES, CallError, Methods, PortUsage, Status, report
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

# Replenished whatever the streams do, so that a stalled one blocks no other. Streams' own windows bound the memory.
CONNECTION_WINDOW_BYTES = 16 * 2**20
_PREFACE_BYTES = 24
_DRAIN_PING = b"draining"
_KEEPALIVE_PING = b"anybody?"
_read_head = frames.HEAD.unpack_from

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _HeaderBlock:
    """The start of a header block, whose CONTINUATION frames are still to come."""

    stream_id: int
    flags: int  # Of its HEADERS frame.
    content: bytearray


class Connection(asyncio.BufferedProtocol):
    def __init__(self, methods: Methods, usage: PortUsage, connections: set["Connection"], inbox: memoryview) -> None:
        """A port's connections all read into one `inbox`, so nothing may keep a view of it."""
        self._inbox = inbox
        self._methods = methods
        self._usage = usage
        self._limits = usage.limits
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
        self._unfinished_headers: _HeaderBlock | None = None
        self._resets = 0
        self._resets_second = 0
        self._heard = False
        self._pinged = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self._outlet = Outlet(self._transport)
        self._outlet.write(self._session.output())
        self._outlet.write(frames.window_update(0, CONNECTION_WINDOW_BYTES - frames.DEFAULT_WINDOW_BYTES))
        self._keepalive = self._loop.call_later(self._limits.keepalive_s, self._check_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        self._keepalive.cancel()
        self._connections.discard(self)
        self._drop_streams()
        self._accepting = False
        self.closed.set()
        # Break the reference cycle with uvloop's TLS layer, or its 256 KiB buffer would wait for the garbage collector.
        del self._transport, self._outlet

    def pause_writing(self) -> None:
        """Stops reading from a peer that does not read. Otherwise the answers to its pings could fill our memory."""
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
        self._heard = True
        self._outlet.flush_due = True  # This method flushes at its end, so no write needs to schedule a flush.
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
        """Graceful shutdown (RFC 9113, section 6.8): streams are accepted until a ping sent after GOAWAY returns."""
        if self._accepting:
            self._outlet.write(frames.go_away(MAX_31_BITS, ErrorCodes.NO_ERROR, "stopping"))
            self._outlet.write(frames.frame(frames.PING, 0, 0, _DRAIN_PING))
            self._loop.call_later(self._limits.linger_s, self._stop_accepting)

    def abort(self) -> None:
        self._drop_streams()
        self._transport.abort()

    def _read_frames(self, data: memoryview) -> None:
        at = 0
        size = len(data)
        streams = self._streams
        received = 0
        while (start := at + 9) <= size:
            head, flags, stream_id = _read_head(data, at)
            length = head >> 8
            if length > MAX_FRAME_BYTES:
                raise BrokenConnectionError(f"a frame is over {MAX_FRAME_BYTES} bytes", ErrorCodes.FRAME_SIZE_ERROR)
            if (end := start + length) > size:
                break
            at = end
            if head & 255 == DATA:
                received += length
                if not flags and not self._unfinished_headers and (stream := streams.get(stream_id)):
                    stream.on_data(data, start, end)
                    continue
            self._on_frame(head & 255, flags, stream_id & MAX_31_BITS, data[start:end].tobytes())
        self._uncredited += received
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
                self._unfinished_headers = _HeaderBlock(stream_id, flags, bytearray(block))
        elif kind == DATA:
            data = frames.unpadded(payload, flags)
            if stream := self._find(stream_id):
                stream.on_flagged_data(data, len(payload) - len(data), bool(flags & END_STREAM))
        elif kind == frames.RST_STREAM:
            frames.word(payload)  # Checks the length. The error code is not used.
            self._on_reset(stream_id)
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(stream_id, frames.word(payload) & MAX_31_BITS)
        elif kind in (frames.SETTINGS, frames.PING):
            self._pass_to_h2(frames.frame(kind, flags, stream_id, payload))
        elif kind == frames.PUSH_PROMISE:
            raise BrokenConnectionError("a client cannot push")
        # PRIORITY and unknown types are ignored. So is GOAWAY: open streams go on, and the peer closes after them.

    def _find(self, stream_id: int) -> H2Stream | None:
        """None for a stream that has ended, which is no error: the peer may have sent this before it knew."""
        if not stream_id & 1 or (stream_id > self._last_stream_id and self._accepting):
            raise BrokenConnectionError(f"stream {stream_id} was never opened")
        return self._streams.get(stream_id)

    def _on_continuation(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        block = self._unfinished_headers
        if kind != frames.CONTINUATION or not block or stream_id != block.stream_id:
            raise BrokenConnectionError("a header block is out of order")
        if len(block.content) <= MAX_HEADER_BYTES:
            block.content += payload
        if flags & END_HEADERS:
            self._unfinished_headers = None
            self._on_headers(stream_id, block.flags, bytes(block.content))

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
            self._usage.check_room_for_stream()
            if not call:
                raise CallError(Status.RESOURCE_EXHAUSTED, f"headers are larger than {MAX_HEADER_BYTES} bytes")
            if call.path not in self._methods:
                raise CallError(Status.UNIMPLEMENTED, f"this port does not serve {call.path[:200]!r}")
        except CallError as cause:
            return frames.refusal(stream_id, *report(cause))
        stream = H2Stream(stream_id, self._outlet, self._stream_window, self._usage, call.encoding, self._forget)
        self._streams[stream_id] = stream
        self._usage.streams += 1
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
            if second != self._resets_second:
                self._resets_second = second
                self._resets = 0
            self._resets += 1
            if self._resets > (limit := self._limits.max_unused_resets_per_s):
                self._stop_accepting(f"over {limit} unused streams were reset in a second")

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
        if _DRAIN_PING in answered_pings:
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
            self._usage.streams -= 1
            if deadline := self._deadlines.pop(stream_id, None):
                deadline.cancel()
            self._close_if_done()

    def _close_if_done(self) -> None:
        # The peer should close first. If we did, a late frame of its own would make the kernel drop our last bytes.
        if not self._accepting and not self._streams:
            self._loop.call_later(self._limits.linger_s, self._transport.close)

    def _drop_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.drop()

    def _check_alive(self) -> None:
        if self._pinged and not self._heard:
            log.warning("Closed a connection that did not answer a ping within %s s", self._limits.keepalive_s)
            self.abort()
            return
        self._pinged = not self._heard
        self._heard = False
        if self._pinged:
            self._outlet.write(frames.frame(frames.PING, 0, 0, _KEEPALIVE_PING))
        self._keepalive = self._loop.call_later(self._limits.keepalive_s, self._check_alive)
