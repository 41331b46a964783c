"""Flow control and the rest of HTTP/2, seen through a client that writes its own frames."""

import asyncio
import gzip
import struct
from functools import partial

import pytest
from h2.errors import ErrorCodes
from hyperframe import frame as frames

from epp.config.model import BodyLimits
from epp.dataplane.extproc.upload import BodyBudget
from epp.dataplane.transport.calls import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES, STREAM_WINDOW_BYTES, PortUsage, Status
from epp.dataplane.transport.health import EXT_PROC
from epp.dataplane.transport.http2 import connection, messages
from loadtest.fuzz.raw_client import Echo, framed
from tests.support.extproc import Reply, chat_body, request_body, request_headers
from tests.support.observed import eventually

GZIP = {"grpc-encoding": "gzip"}


async def echoes(client, stream_id, message=b"still here"):
    seen = client.streams[stream_id]
    before = len(seen.data)
    await client.send(stream_id, framed(message))
    await client.until(lambda: len(seen.data) >= before + len(framed(message)) or seen.ended)
    return seen.data[before:] == framed(message)


async def ended(client, stream_id):
    await client.until(lambda: client.streams[stream_id].ended)
    return client.streams[stream_id]


async def echoing(rig, limits=None, **settings):
    await rig.start(Echo, limits)
    return await rig.raw(**settings)


async def test_a_reader_that_stalls_is_stalled_in_turn_and_loses_nothing(rig):
    client = await echoing(rig)
    slow, other, message = client.open(), client.open(), framed(bytes(1000))
    sent = 0
    # grpcio reads one message of each stream in turn, so it takes this many turns to read a whole window.
    for _ in range(2 * STREAM_WINDOW_BYTES // len(message)):
        while client.room(slow) >= len(message):
            client.data(slow, message)
            sent += 1
        assert await echoes(client, other)
        assert sent * len(message) < 3 * STREAM_WINDOW_BYTES
    await client.until(lambda: len(client.streams[slow].data) == client.window)
    assert await eventually(lambda: rig.server.usage.unsent_bytes) <= STREAM_WINDOW_BYTES
    client.credit(slow, 2**30)
    await client.send(slow, message * 2000)
    await client.until(lambda: len(client.streams[slow].data) == (sent + 2000) * len(message))
    assert client.streams[slow].data == message * (sent + 2000)


async def test_a_message_larger_than_every_window_gets_through(rig):
    client = await echoing(rig, window=2**30)
    assert await echoes(client, client.open(), bytes(connection.CONNECTION_WINDOW_BYTES + 1))


@pytest.mark.parametrize("opened_by", ["stream credit", "connection credit", "settings"])
async def test_trailers_wait_behind_replies_that_wait_for_credit(rig, opened_by):
    limits = {"window": 2**20, "connection_credit": 0} if opened_by == "connection credit" else {"window": 10}
    client = await echoing(rig, **limits)
    await client.send(stream := client.open(), framed(bytes(70_000)) + framed(b"end"))
    await client.until(lambda: len(client.streams[stream].data) == min(client.window, 65_535))
    await client.settle()
    assert not client.streams[stream].ended
    if opened_by == "settings":
        client.set_window(2**20)
    else:
        client.credit(stream if opened_by == "stream credit" else 0, 2**20)
    seen = await ended(client, stream)
    assert (seen.messages, seen.status) == ([bytes(70_000), b"end"], Status.OK)


async def test_a_window_that_settings_shrink_below_zero_must_be_paid_back(h2_rig):
    client = await echoing(h2_rig)
    stream = client.open()
    assert await echoes(client, stream, bytes(95))
    client.set_window(0)
    client.data(stream, framed(b"12345"))
    client.credit(stream, 100)
    await client.settle()
    assert len(client.streams[stream].data) == 100
    client.credit(stream, 10)
    await client.until(lambda: client.streams[stream].messages[-1] == b"12345")


async def test_padding_is_dropped_and_credited(h2_rig):
    client = await echoing(h2_rig)
    stream, count = client.open(), 2 * STREAM_WINDOW_BYTES // 255
    for _ in range(count):
        await client.until(lambda: client.room(stream) > 300)
        client.data(stream, framed(b"x"), padding=255)
    client.data(stream, b"", end=True, padding=0)
    assert (await ended(client, stream)).messages == [b"x"] * count


async def test_a_reset_frees_what_was_queued_and_half_read(rig):
    client = await echoing(rig, window=0)
    await client.send(stream := client.open(), framed(bytes(50_000)) + framed(bytes(50_000))[:-1])
    await eventually(lambda: rig.server.usage.unsent_bytes)
    client.reset(stream)
    client.data(stream, b"late")
    await eventually(lambda: rig.server.usage == PortUsage())
    client.set_window(100)
    assert await echoes(client, client.open())


async def test_pings_may_be_as_frequent_as_the_proxy_likes(rig):
    client = await echoing(rig)
    for _ in range(50):
        await client.settle()
    assert await echoes(client, client.open())
    assert not client.go_aways


async def test_open_streams_outlive_the_peers_goaway(h2_rig):
    client = await echoing(h2_rig)
    stream = client.open()
    client.write(frames.GoAwayFrame(0))
    assert await echoes(client, stream)


class InSteps:
    """Answers a message after two steps, and notes what happens in which order."""

    def __init__(self, events, stream):
        self._events = events
        self._stream = stream

    def receive(self, message):
        self._events.append(message.decode())
        self._stream.later(partial(self._prepare, message))

    def _prepare(self, message):
        self._events.append(f"prepared {message.decode()}")
        self._stream.later(partial(self._stream.send, message))

    def close(self):
        self._events.append("closed")


async def test_streams_of_one_read_take_each_step_together_and_each_keeps_its_own_order(h2_rig):
    events = []
    await h2_rig.start(partial(InSteps, events))
    client = await h2_rig.raw()
    first, second, third, fourth = (client.open() for _ in range(4))
    await client.settle()
    client.write(
        frames.DataFrame(first, framed(b"a")),
        frames.DataFrame(second, framed(b"b")),
        frames.DataFrame(third, framed(b"c") + framed(b"d"), flags=["END_STREAM"]),
        frames.DataFrame(fourth, framed(b"e")),
        frames.RstStreamFrame(fourth),
    )
    await client.settle()
    await client.until(lambda: client.streams[second].messages)
    assert events == [
        *("a", "b"),
        *("c", "prepared c", "d", "prepared d", "closed"),
        *("e", "prepared e", "closed"),
        *("prepared a", "prepared b"),
    ]
    sent = [client.streams[stream].messages for stream in (first, second, third, fourth)]
    assert sent == [[b"a"], [b"b"], [b"c", b"d"], []]


async def test_thousands_of_requests_share_a_connection_and_are_reset_at_once(rig):
    await rig.start()
    client = await rig.raw()
    request = framed(bytes(request_headers())) + framed(bytes(request_body(chat_body())))
    streams = [client.open() for _ in range(10_500 if rig.transport == "h2" else 3200)]
    for stream in streams:
        await client.send(stream, request)
    await client.until(lambda: client.streams[streams[-1]].messages)
    await eventually(lambda: rig.fleet.pool.bookings.count == len(streams))
    assert Reply(client.streams[streams[-1]].messages[0]).destination
    for stream in streams:
        client.reset(stream)
    await client.settle()
    await eventually(lambda: rig.fleet.pool.bookings.count == 0 and rig.server.usage == PortUsage())
    assert not client.go_aways


async def test_a_repeated_header_block_follows_the_hpack_table(h2_rig):
    """Once indexed, both paths are sent as the same bytes."""
    client = await echoing(h2_rig)
    for path, served in (f"/{EXT_PROC}/Process", True), ("/other.Service/Method", False):
        client.encoder.header_table_size = 0
        client.encoder.header_table_size = 4096
        for _ in range(3):
            assert await echoes(client, client.open(path)) == served


@pytest.mark.parametrize("content_type", ["application/json", "text/plain", ""])
async def test_a_client_that_is_not_grpc_gets_415(h2_rig, content_type):
    client = await echoing(h2_rig)
    assert (await ended(client, client.open(extra={"content-type": content_type}))).headers[":status"] == "415"
    assert await echoes(client, client.open(extra={"content-type": "application/grpc+proto"}))


@pytest.mark.parametrize(("flags", "reset"), [([], ErrorCodes.NO_ERROR), (["END_STREAM"], None)])
async def test_a_refused_stream_is_reset_only_if_the_peer_has_more_to_send(h2_rig, flags, reset):
    client = await echoing(h2_rig)
    client.write(frames.HeadersFrame(1, client.encoder.encode([(":path", "/")]), flags=["END_HEADERS", *flags]))
    await client.settle()
    assert (client.streams[1].headers[":status"], client.streams[1].reset) == ("415", reset)


@pytest.mark.parametrize("timeout", ["50m", "50000u", "50000000n"])
async def test_a_call_ends_at_its_deadline_though_the_caller_does_not_cancel(rig, timeout):
    client = await echoing(rig)
    patient = [client.open(extra={"grpc-timeout": long}) for long in ("1H", "50M", "5000S", "99999999H")]
    await ended(client, client.open(extra={"grpc-timeout": timeout}))
    assert all([await echoes(client, stream) for stream in patient])
    await eventually(lambda: rig.server.usage == PortUsage(streams=len(patient)))


async def test_an_unknown_encoding_is_told_which_we_take(h2_rig):
    client = await echoing(h2_rig)
    await client.send(stream := client.open(extra={"grpc-encoding": "zstd"}), framed(b"x", compressed=True))
    assert (await ended(client, stream)).headers["grpc-accept-encoding"] == "gzip"


async def test_headers_may_come_in_many_frames(rig):
    client = await echoing(rig)
    assert await echoes(client, client.open(extra={"baggage": "x" * 60_000}, piece_bytes=5000))


@pytest.mark.parametrize(
    ("data", "headers", "status"),
    [
        (struct.pack(">BI", 0, MAX_MESSAGE_BYTES + 1), None, Status.RESOURCE_EXHAUSTED),
        (framed(gzip.compress(bytes(messages.MAX_INFLATED_BYTES + 1)), True), GZIP, Status.RESOURCE_EXHAUSTED),
        (framed(gzip.compress(b"cut short")[:-4], True), GZIP, Status.INTERNAL),
        (framed(b"not gzip", True), GZIP, Status.INTERNAL),
        (framed(b"x", True), {"grpc-encoding": "zstd"}, Status.UNIMPLEMENTED),
        (b"GET / HTTP/1.1", None, Status.INTERNAL),
        (framed(bytes(300_000)), None, Status.RESOURCE_EXHAUSTED),
        (b"", {"baggage": "x" * MAX_HEADER_BYTES}, Status.RESOURCE_EXHAUSTED),
    ],
    ids=["huge", "inflates", "cut gzip", "bad gzip", "zstd", "not gRPC", "no room", "huge headers"],
)
async def test_a_stream_past_a_limit_is_refused_alone(h2_rig, data, headers, status):
    client = await echoing(h2_rig, {"max_partial_bytes": 20_000})
    good, bad = client.open(), client.open(extra=headers)
    await client.send(bad, data)
    assert (await ended(client, bad)).status == status
    assert await echoes(client, good, bytes(60_000))
    assert h2_rig.server.usage == PortUsage(streams=1)


async def test_a_stream_that_ignores_its_window_is_reset_alone(h2_rig):
    client = await echoing(h2_rig, window=100)
    good, bad = client.open(), client.open()
    while client.room(bad) >= 0:
        client.data(bad, framed(bytes(1000)))
    assert (await ended(client, bad)).reset == ErrorCodes.FLOW_CONTROL_ERROR
    assert await echoes(client, good)


async def test_a_flood_of_unused_streams_stops_new_ones_and_spares_the_open(h2_rig):
    client = await echoing(h2_rig, {"max_unused_resets_per_s": 10})
    good = client.open()
    for _ in range(30):
        client.reset(client.open())
    assert (await ended(client, client.open())).reset == ErrorCodes.REFUSED_STREAM
    assert [frame.error_code for frame in client.go_aways] == [ErrorCodes.ENHANCE_YOUR_CALM]
    assert await echoes(client, good)


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (frames.DataFrame(1, bytes(16_385)).serialize(), ErrorCodes.FRAME_SIZE_ERROR),
        (frames.DataFrame(0x7001, b"x").serialize(), ErrorCodes.PROTOCOL_ERROR),
        (b"\0\0\1\0\x08\0\0\0\1\x05", ErrorCodes.PROTOCOL_ERROR),
        (frames.HeadersFrame(3, b"\xff\xff\x01", flags=["END_HEADERS"]).serialize(), ErrorCodes.COMPRESSION_ERROR),
        (frames.HeadersFrame(3).serialize() + frames.DataFrame(1).serialize(), ErrorCodes.PROTOCOL_ERROR),
        (frames.WindowUpdateFrame(0, 2**31 - 1).serialize(), ErrorCodes.FLOW_CONTROL_ERROR),
        (b"\0\0\6\4\0\0\0\0\0" + struct.pack(">HI", 5, 1), ErrorCodes.PROTOCOL_ERROR),
    ],
    ids=["long frame", "unopened stream", "padding", "HPACK", "broken block", "window", "settings"],
)
async def test_broken_http2_closes_only_that_connection(h2_rig, frame, code):
    client, other = await echoing(h2_rig), await h2_rig.raw()
    client.open()
    client.writer.write(frame)
    await client.until(lambda: client.closed)
    assert client.go_aways[-1].error_code == code
    assert h2_rig.server.usage == PortUsage()
    assert await echoes(other, other.open())


async def test_a_client_that_speaks_something_else_is_explained_in_the_log(h2_rig, caplog):
    server = await h2_rig.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"GET / HTTP/1.1\r\n\r\n")
    await asyncio.wait_for(reader.read(), 60)
    writer.close()
    assert "--secure-serving" in caplog.text


async def test_a_peer_that_never_reads_its_socket_is_no_longer_read(h2_rig):
    client = await echoing(h2_rig, window=2**30)
    stream, sent = client.open(), 0
    while client.writer.transport.get_write_buffer_size() < 2**22:
        for _ in range(8):
            client.data(stream, framed(bytes(16_000)))
        sent += 8 * 16_005
        assert sent < 2**27
        await asyncio.sleep(0.001)
    await client.until(lambda: len(client.streams[stream].data) == sent)


async def test_a_peer_that_vanishes_loses_its_streams_and_a_quiet_one_keeps_them(h2_rig):
    quiet = await echoing(h2_rig, {"keepalive_s": 0.7})
    gone = await h2_rig.raw()
    kept, _ = quiet.open(), gone.open()
    answering = asyncio.create_task(quiet.until(lambda: quiet.streams[kept].data))
    gone.answers_pings = False
    await gone.until(lambda: gone.closed)
    quiet.data(kept, framed(b"x"))
    await answering
    assert h2_rig.server.usage.streams == 1


async def test_draining_serves_streams_that_were_on_their_way_and_refuses_later_ones(h2_rig):
    client = await echoing(h2_rig, {"linger_s": 60})
    draining = asyncio.create_task(h2_rig.server.drain(60))
    await client.until(lambda: client.go_aways)
    on_its_way = client.open()
    await client.until(lambda: len(client.go_aways) == 2)
    assert [frame.last_stream_id for frame in client.go_aways] == [2**31 - 1, on_its_way]
    assert (await ended(client, client.open())).reset == ErrorCodes.REFUSED_STREAM
    assert await echoes(client, on_its_way, b"end")
    client.close()
    await draining


async def test_an_idle_peer_that_ignores_goaway_does_not_hold_up_the_drain(h2_rig):
    await echoing(h2_rig, {"linger_s": 0.05})
    await asyncio.wait_for(h2_rig.server.drain(600), 30)


async def test_bodies_that_the_proxy_has_not_read_count_against_the_buffer_limit(rig):
    limits = BodyLimits(max_buffered_bytes=10**6)
    rig.budget = BodyBudget(limits, rig.fleet.router.clock, lambda: rig.server.usage.unsent_bytes)
    await rig.start()
    client, statuses = await rig.raw(), []
    request = framed(bytes(request_headers())) + framed(bytes(request_body(chat_body("x" * 450_000))))
    for _ in range(3):
        await client.send(stream := client.open(), request)
        await client.until(lambda seen=client.streams[stream]: seen.messages)
        statuses.append(Reply(client.streams[stream].messages[0]).status)
    assert statuses == [None, None, 503]
