"""A gRPC client that writes its own frames, gives credit only when told to, and checks the server's flow control."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from hpack import Decoder, Encoder
from hyperframe import frame as frames

from epp.dataplane.stream import Stream
from epp.dataplane.transport.server import PROCESS

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DEFAULT_WINDOW = 65_535
MAX_FRAME = 16_384
CONNECTION = 0  # The stream id of frames that concern the whole connection.
PATIENCE_S = 60


def framed(message: bytes, compressed: bool = False) -> bytes:
    return bytes([compressed]) + len(message).to_bytes(4) + message


@dataclass
class Echo:
    """A handler that sends each message back. It finishes on `end` and has a bug on `raise`."""

    stream: Stream

    def receive(self, message: bytes) -> None:
        if message == b"raise":
            raise ZeroDivisionError
        self.stream.send(message)
        if message == b"end":
            self.stream.finish()

    def close(self) -> None:
        pass


@dataclass
class Seen:
    """One stream, or the connection itself."""

    data: bytearray = field(default_factory=bytearray)
    headers: dict[str, str] = field(default_factory=dict)
    reset: int | None = None
    ended: bool = False
    abandoned: bool = False  # We reset it, so frames that were on their way may still come.
    # Flow control in each direction: WINDOW_UPDATE bytes less DATA bytes. The initial window is not included.
    credit_given: int = 0
    credit_got: int = 0

    @property
    def status(self) -> int | None:
        return int(self.headers["grpc-status"]) if "grpc-status" in self.headers else None

    @property
    def messages(self) -> list[bytes]:
        found = []
        at = 0
        while (end := at + 5 + int.from_bytes(self.data[at + 1 : at + 5])) <= len(self.data):
            found.append(bytes(self.data[at + 5 : end]))
            at = end
        return found


class RawClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, window: int) -> None:
        self._reader = reader
        self.writer = writer
        self._decoder = Decoder()
        self.encoder = Encoder()
        self._next_id = 1
        self._pings_sent = 0
        self._pings_answered = 0
        self._server_window = DEFAULT_WINDOW
        self.window = window
        self.streams: defaultdict[int, Seen] = defaultdict(Seen)
        self.go_aways: list[frames.GoAwayFrame] = []
        self.answers_pings = True
        self.closed = False

    @classmethod
    async def connect(
        cls, port: int, window: int = DEFAULT_WINDOW, connection_credit: int = 2**30, tls: ssl.SSLContext | None = None
    ) -> Self:
        client = cls(*await asyncio.open_connection("127.0.0.1", port, ssl=tls), window)
        client.writer.write(PREFACE)
        client.set_window(window)
        if connection_credit:
            client.credit(0, connection_credit)
        await client.settle()
        return client

    def write(self, *outgoing: frames.Frame) -> None:
        if not self.writer.is_closing():
            self.writer.write(b"".join(frame.serialize() for frame in outgoing))

    def set_window(self, window: int) -> None:
        self.window = window
        self.write(frames.SettingsFrame(settings={frames.SettingsFrame.INITIAL_WINDOW_SIZE: window}))

    def open(self, path: str = PROCESS, extra: dict[str, str] | None = None, piece_bytes: int = MAX_FRAME) -> int:
        stream_id = self._next_id
        self._next_id = self._next_id + 2
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "picker", "te": "trailers"}
        headers |= {"content-type": "application/grpc", **(extra or {})}
        block = self.encoder.encode(headers.items(), huffman=False)
        for at in range(0, len(block), piece_bytes):
            kind = frames.ContinuationFrame if at else frames.HeadersFrame
            flags = ["END_HEADERS"] * (at + piece_bytes >= len(block))
            self.write(kind(stream_id, block[at : at + piece_bytes], flags=flags))
        return stream_id

    def data(self, stream_id: int, data: bytes, end: bool = False, padding: int | None = None) -> None:
        """One frame, whether or not there is credit for it."""
        flags = ["END_STREAM"] * end + ["PADDED"] * (padding is not None)
        self.write(frames.DataFrame(stream_id, data, flags=flags, pad_length=padding or 0))
        for seen in self.streams[CONNECTION], self.streams[stream_id]:
            seen.credit_got -= len(data) + (0 if padding is None else padding + 1)

    def room(self, stream_id: int) -> int:
        on_connection = DEFAULT_WINDOW + self.streams[CONNECTION].credit_got
        return min(on_connection, self._server_window + self.streams[stream_id].credit_got)

    async def send(self, stream_id: int, data: bytes) -> None:
        """As fast as the server's credit allows."""
        seen = self.streams[stream_id]
        at = 0
        while at < len(data) and not seen.ended:
            await self.until(lambda: self.room(stream_id) > 0 or seen.ended)
            piece = data[at : at + max(0, min(MAX_FRAME, self.room(stream_id)))]
            self.data(stream_id, piece)
            at += len(piece)

    def credit(self, stream_id: int, size: int) -> None:
        self.streams[stream_id].credit_given += size
        self.write(frames.WindowUpdateFrame(stream_id, size))

    def reset(self, stream_id: int) -> None:
        self.streams[stream_id].ended = True
        self.streams[stream_id].abandoned = True
        self.write(frames.RstStreamFrame(stream_id, error_code=8))

    async def settle(self) -> None:
        """Waits until the server has read all that was sent."""
        self._pings_sent += 1
        self.write(frames.PingFrame(0, self._pings_sent.to_bytes(8)))
        await self.until(lambda: self._pings_answered == self._pings_sent or self.closed)

    async def until(self, condition: Callable[[], object]) -> None:
        async with asyncio.timeout(PATIENCE_S):
            while not condition():
                if self.closed:
                    raise ConnectionError(f"the server closed the connection: {self.go_aways}")
                try:
                    frame, length = frames.Frame.parse_frame_header(memoryview(await self._reader.readexactly(9)))
                    frame.parse_body(memoryview(await self._reader.readexactly(length)))
                except (asyncio.IncompleteReadError, ConnectionError):
                    self.closed = True
                else:
                    self._on_frame(frame)

    def close(self) -> None:
        self.writer.transport.abort()

    def _on_frame(self, frame: frames.Frame) -> None:
        seen = self.streams[frame.stream_id]
        if isinstance(frame, frames.DataFrame):
            assert seen.headers, "DATA came before the headers"
            assert seen.abandoned or not seen.ended, "DATA came after the end"
            seen.data += frame.data
            for account, initial in (seen, self.window), (self.streams[CONNECTION], DEFAULT_WINDOW):
                account.credit_given -= len(frame.data)
                assert initial + account.credit_given >= 0, "the server overran a window"
            assert len(frame.data) <= MAX_FRAME
        elif isinstance(frame, frames.HeadersFrame):
            seen.headers |= {str(name): str(value) for name, value in self._decoder.decode(frame.data)}
            seen.ended |= "END_STREAM" in frame.flags
        elif isinstance(frame, frames.RstStreamFrame):
            seen.reset = frame.error_code
            seen.ended = True
        elif isinstance(frame, frames.WindowUpdateFrame):
            seen.credit_got += frame.window_increment
        elif isinstance(frame, frames.GoAwayFrame):
            self.go_aways.append(frame)
        elif isinstance(frame, frames.SettingsFrame) and "ACK" not in frame.flags:
            self._server_window = frame.settings.get(frame.INITIAL_WINDOW_SIZE, self._server_window)
            self.write(frames.SettingsFrame(flags=["ACK"]))
        elif isinstance(frame, frames.PingFrame):
            if "ACK" in frame.flags:
                self._pings_answered = int.from_bytes(frame.opaque_data)
            elif self.answers_pings:
                self.write(frames.PingFrame(0, frame.opaque_data, flags=["ACK"]))
