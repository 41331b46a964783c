"""The h2 transport against grpcio, and hand-read protobuf against the real parser."""

import asyncio
import gzip
from dataclasses import dataclass
from random import Random

import uvloop
from google.protobuf.message import DecodeError
from hpack import Encoder
from hyperframe import frame as frames

from epp.config.options import Options, Transport
from epp.dataplane.extproc.chunks import (
    MAX_CHUNK_BYTES,
    RESPONSE_BODY_REPLY,
    Bytes,
    cut_out_request_body,
    is_end_of_response,
    plain_response_chunk,
    streamed_replies,
)
from epp.dataplane.extproc.ext_proc_pb2 import HttpBody, ProcessingRequest, ProcessingResponse
from epp.dataplane.transport.calls import CallError, PortUsage, Status
from epp.dataplane.transport.http2.connection import Connection
from epp.dataplane.transport.http2.listener import READ_BYTES
from epp.dataplane.transport.http2.messages import MessageReader
from epp.dataplane.transport.server import PROCESS, ExtProcServer
from loadtest.fuzz.inputs import cut, damaged
from loadtest.fuzz.raw_client import MAX_FRAME, PREFACE, Echo, RawClient, framed

_SIZES = [0, 1, 122, 125, 126, 127, 128, 300, 16_378, 16_379, 16_380, 16_381, 16_384, 62_000, 62_001, 124_000]


def chunks(rng: Random) -> None:
    body = rng.randbytes(rng.choice([*_SIZES, rng.randrange(300)]))
    last = rng.random() < 0.2
    replies = [ProcessingResponse.FromString(reply) for reply in streamed_replies(RESPONSE_BODY_REPLY, body, last)]
    pieces = [reply.response_body.response.body_mutation.streamed_response for reply in replies]
    assert b"".join(piece.body for piece in pieces) == body
    assert all(len(piece.body) <= MAX_CHUNK_BYTES for piece in pieces)
    assert [at for at, piece in enumerate(pieces, 1) if piece.end_of_stream] == [len(pieces)] * last

    request = ProcessingRequest(response_body=HttpBody(body=body, end_of_stream=last))
    if rng.random() < 0.5:
        request.metadata_context.filter_metadata["envoy.lb"]["served"] = "x" * rng.choice([0, 100, 20_000])
    message = request.SerializeToString()
    if body and not last and len(message) < 16_000:
        assert plain_response_chunk(message) == body
    assert is_end_of_response(message) == (last and not body and len(message) < 16_000)
    for variant in message, damaged(message[:8], rng) + message[8:], damaged(message, rng), message + message:
        is_end = is_end_of_response(variant)
        if (chunk := b"" if is_end else plain_response_chunk(variant)) is not None:
            try:
                parsed = ProcessingRequest.FromString(variant)
            except DecodeError:  # Allowed only for damage inside the metadata, which nothing reads.
                end = next(at for at in range(4, 7) if variant.startswith(chunk, at)) + len(chunk)
                assert b"\x42" in variant[end : end + 3]
            else:
                assert parsed.WhichOneof("request") == "response_body"
                assert (parsed.response_body.body, parsed.response_body.end_of_stream) == (chunk, is_end)


def uploads(rng: Random) -> None:
    """A message means the same, or is as broken, with its bytes cut out."""
    body = rng.randbytes(rng.choice([*_SIZES, 2**21 - 5, 2**21]))
    request = ProcessingRequest(request_body=HttpBody(body=body, end_of_stream=rng.random() < 0.5))
    if note_bytes := rng.choice([0, 100, 20_000]):
        request.metadata_context.filter_metadata["envoy.lb"]["served"] = "x" * note_bytes
    message = request.SerializeToString()
    if len(body) >= 2**14 and note_bytes < 1000:
        _, found_body = cut_out_request_body(message)
        assert found_body == body
    for variant in message, damaged(message[:10], rng) + message[10:], message[:-9] + damaged(message[-9:], rng):
        assert _decoded(*cut_out_request_body(variant)) == _decoded(variant)


def _decoded(message: bytes, piece: Bytes = b"") -> ProcessingRequest | None:
    try:
        request = ProcessingRequest.FromString(message)
    except DecodeError:
        return None
    if piece and request.HasField("request_body"):
        request.request_body.body = request.request_body.body or bytes(piece)
    return request


def compressed(rng: Random) -> None:
    """A gzip message is refused, or inflates as the standard library has it."""
    message = rng.randbytes(rng.choice([0, 1, 300])) * rng.choice([1, 1000])
    packed = gzip.compress(message, rng.randrange(10), mtime=0)
    for variant in packed, damaged(packed, rng), packed + packed:
        reader = MessageReader(PortUsage(), "gzip")
        try:
            read = [each for piece in cut(framed(variant, True), rng) for each in reader.feed(memoryview(piece))]
        except CallError:
            assert variant != packed
        else:
            assert read == [gzip.decompress(variant)]


@dataclass
class _Call:
    pieces: list[bytes]
    replies: list[bytes]
    status: Status | None  # None: the client resets it.


def _call(rng: Random) -> _Call:
    sent = [rng.randbytes(rng.choice([*_SIZES, 600_000])) for _ in range(rng.randrange(5))]
    ending, status = rng.choice([([], Status.OK), ([b"end"], Status.OK), ([b"raise"], Status.INTERNAL), ([], None)])
    data = b"".join(
        framed(gzip.compress(message, 0), compressed=True) if rng.random() < 0.2 else framed(message)
        for message in sent + ending
    )
    return _Call(cut(data, rng, MAX_FRAME - 256), sent + ending * (status is Status.OK), status)


async def _converse(transport: Transport, calls: list[_Call], rng: Random) -> None:
    server = ExtProcServer(Options(grpc_port=0, health_port=None, transport=transport), Echo, lambda: True)
    await server.start()
    client = await RawClient.connect(server.port, rng.choice([0, 1, 1000, 65_535, 2**24]), rng.choice([0, 2**24]))

    async def grant() -> None:
        for stream_id in 0, *streams:
            if not client.streams[stream_id].ended:
                client.credit(stream_id, rng.choice([1, 5, 16_384, 100_000]))
        await client.settle()

    try:
        streams = {client.open(extra={"grpc-encoding": "gzip"}, piece_bytes=rng.choice([7, 999])): c for c in calls}
        unsent = {stream_id: [*call.pieces, b""] for stream_id, call in streams.items()}
        while unsent:
            stream_id = rng.choice(list(unsent))
            piece = unsent[stream_id].pop(0)
            seen = client.streams[stream_id]
            while client.room(stream_id) < len(piece) + 256 and not seen.ended:
                await grant()
            if last := not unsent[stream_id]:
                del unsent[stream_id]
            if last and streams[stream_id].status is None:
                client.reset(stream_id)
            elif not seen.ended:
                # grpcio takes no padding.
                padding = rng.choice([None, None, 0, 255]) if transport == "h2" else None
                client.data(stream_id, piece, last, padding)
        while not all(client.streams[stream_id].ended for stream_id in streams):
            await grant()
        for stream_id, call in streams.items():
            seen = client.streams[stream_id]
            expected = call.replies if call.status is not None else call.replies[: len(seen.messages)]
            assert (seen.status, seen.messages) == (call.status, expected), f"stream {stream_id} on {transport}"
        await client.settle()
        assert transport == "grpcio" or server.usage == PortUsage()
    finally:
        client.close()
        await server.drain(0)


def lane(rng: Random) -> None:
    """Interleaved calls, under random cuts and windows, end the same way on both transports."""
    calls = [_call(rng) for _ in range(rng.randint(1, 5))]
    for transport in "grpcio", "h2":
        uvloop.run(asyncio.wait_for(_converse(transport, calls, rng), 120))


class _Socket(asyncio.Transport):
    def __init__(self) -> None:
        super().__init__()
        self.closed = False

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        pass

    def write(self, data: object) -> None:
        pass

    def close(self) -> None:
        self.closed = True

    def is_closing(self) -> bool:
        return self.closed


async def _heard(reads: list[bytes]) -> list[bytes]:
    heard: list[bytes] = []

    class Listening(Echo):
        def receive(self, message: bytes) -> None:
            heard.append(message)
            super().receive(message)

    usage = PortUsage()
    socket = _Socket()
    connection = Connection({PROCESS: Listening}, usage, set(), memoryview(bytearray(READ_BYTES)))
    connection.connection_made(socket)
    for data in reads:
        if not socket.closed:
            connection.get_buffer(-1)[: len(data)] = data
            connection.buffer_updated(len(data))
    connection.connection_lost(None)
    assert usage == PortUsage()
    return heard


def broken_frames(rng: Random) -> None:
    """Damaged HTTP/2 raises nothing, leaks nothing, and reads the same wherever the socket cuts it."""
    settings = {frames.SettingsFrame.INITIAL_WINDOW_SIZE: rng.choice([0, 65_535])}
    sent: list[frames.Frame] = [frames.SettingsFrame(settings=settings)]
    encoder = Encoder()
    headers = {":method": "POST", ":path": PROCESS, "content-type": "application/grpc"}
    for stream_id in 1, 3, 5:
        block = encoder.encode(headers.items(), huffman=False)
        sent += (
            frames.HeadersFrame(stream_id, block[: len(block) // 2]),
            frames.ContinuationFrame(stream_id, block[len(block) // 2 :], flags=["END_HEADERS"]),
        )
        data = b"".join(framed(rng.choice([b"end", b"raise", b"", rng.randbytes(30)])) for _ in range(3))
        sent += [frames.DataFrame(stream_id, piece, flags=["PADDED"] * rng.randrange(2)) for piece in cut(data, rng)]
        ends = frames.RstStreamFrame(stream_id), frames.DataFrame(stream_id, flags=["END_STREAM"]), frames.GoAwayFrame()
        sent += frames.WindowUpdateFrame(stream_id, 50), frames.PingFrame(), rng.choice(ends)
    whole = b"".join(frame.serialize() for frame in sent)
    assert uvloop.run(_heard([PREFACE + whole])), "even undamaged, these frames reach no handler"
    data = PREFACE + damaged(whole, rng)
    assert uvloop.run(_heard([data])) == uvloop.run(_heard(cut(data, rng)))
