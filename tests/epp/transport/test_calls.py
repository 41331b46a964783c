"""What both transports do for a well-behaved gRPC client."""

import asyncio
import random
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from epp.common.errors import ConfigError
from epp.dataplane.transport.calls import PortUsage
from epp.dataplane.transport.health import EXT_PROC
from epp.dataplane.transport.server import PROCESS
from loadtest.fuzz.raw_client import Echo
from tests.epp.transport.calls import ask, echoes, ends_well, generating, picked, process
from tests.support.extproc import chat_body, response_body
from tests.support.observed import eventually
from tests.support.routing import address

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
READINESS_NAMES = ["readiness", "", "inference-extension", EXT_PROC]


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
@pytest.mark.parametrize("size", [100, 400_000, 9_000_000])
async def test_a_body_comes_back_unchanged_with_its_destination(rig, size, compression):
    await rig.start()
    body = chat_body(random.Random(size).randbytes(size // 2).hex())
    call = await ask(rig.channel(), body, compression=compression)
    assert await picked(call) == (address(0), body)
    assert await ends_well(call)
    await eventually(lambda: rig.server.usage == PortUsage())


@pytest.mark.parametrize("ending", ["half-close", "cancel", "connection lost"])
async def test_a_reservation_is_released_however_its_stream_ends(rig, ending):
    await rig.start()
    call = await generating(channel := rig.channel())
    assert await echoes(call)
    assert rig.fleet.pool.bookings.count == 1
    if ending == "cancel":
        call.cancel()
    else:
        await (call.done_writing() if ending == "half-close" else channel.close())
    await eventually(lambda: rig.fleet.pool.bookings.count == rig.events.open_streams == 0)


@pytest.mark.parametrize("same_connection", [True, False])
async def test_a_waiting_request_is_picked_when_another_stream_ends(rig, same_connection):
    rig.fleet.update(limits={"maxConcurrentRequests": 1, "maxQueueSize": 5})
    await rig.start()
    first = await generating(channel := rig.channel())
    second = await ask(channel if same_connection else rig.channel())
    await eventually(lambda: len(rig.fleet.pool.queue) == 1)
    first.cancel()
    await eventually(lambda: rig.events.open_streams == 1)
    rig.fleet.advance(0)
    assert await picked(second) == (address(0), chat_body())


async def test_a_waiting_request_is_refused_by_a_timer(rig):
    rig.fleet.update(0, queue={"emptyPoolTimeout": "5s"})
    await rig.start()
    call = await ask(rig.channel())
    await eventually(lambda: len(rig.fleet.pool.queue) == 1)
    rig.fleet.advance(6)
    assert (await call.read()).status == 503
    assert await call.read() is grpc.aio.EOF
    assert await call.code() == grpc.StatusCode.OK


@pytest.mark.parametrize(
    ("message", "said"), [(b"\xff\xff", "not a ProcessingRequest"), (response_body(b"x"), "order")]
)
async def test_a_bad_message_ends_only_its_own_stream(rig, message, said):
    await rig.start()
    good, bad = await generating(channel := rig.channel()), process(channel)
    await bad.write(message)
    assert await bad.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert said in await bad.details()
    assert await echoes(good)
    assert rig.events.open_streams == 1


@pytest.mark.parametrize("fault_in", ["__init__", "receive", "close"])
async def test_a_bug_ends_only_its_own_stream_and_is_logged(rig, fault_in, caplog):
    handlers = iter([Echo, type("Buggy", (Echo,), {fault_in: lambda *_: 1 / 0})])
    await rig.start(lambda stream: next(handlers)(stream))
    method = rig.channel().stream_stream(PROCESS)
    await (good := method()).write(b"one")
    assert await good.read() == b"one"
    bad = method(iter([b"x"]))
    if fault_in != "close":
        assert await bad.code() == grpc.StatusCode.INTERNAL
    await eventually(lambda: "ZeroDivisionError" in caplog.text)
    await good.write(b"two")
    assert await good.read() == b"two"


async def test_a_stream_over_the_limit_is_refused_until_one_ends(rig):
    await rig.start(limits={"max_streams": 1})
    first = await generating(channel := rig.channel())
    assert await process(channel).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert await ends_well(first)
    assert await echoes(await generating(channel))


async def test_health_follows_readiness_on_both_ports_and_liveness_follows_nothing(rig):
    server = await rig.start()
    for port in server.port, server.health_port:
        health = health_pb2_grpc.HealthStub(rig.channel(port))
        for rig.ready, status in (False, NOT_SERVING), (True, SERVING):
            expected = {"liveness": SERVING} | dict.fromkeys(READINESS_NAMES, status)
            for name in expected:
                assert (await health.Check(health_pb2.HealthCheckRequest(service=name))).status == expected[name]
            listed = (await health.List(health_pb2.HealthListRequest())).statuses
            assert {name: listed[name].status for name in listed} | {"": status} == expected
        assert await health.Watch(health_pb2.HealthCheckRequest()).code() == grpc.StatusCode.UNIMPLEMENTED


async def test_the_plaintext_health_port_does_not_pick(rig):
    server = await rig.start()
    assert await process(rig.channel(server.health_port)).code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize(("option", "flag"), [("grpc_port", "--grpc-port"), ("health_port", "--grpc-health-port")])
async def test_a_busy_port_is_named_with_its_flag(rig, option, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"127.0.0.1:{port}: the port is in use.*{flag}"):
            await rig.start(**{option: port})


async def test_draining_lets_open_streams_finish_while_liveness_answers(rig):
    server = await rig.start()
    call = await generating(channel := rig.channel())
    draining = asyncio.create_task(server.drain(60))
    await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
    assert await process(channel).code() == grpc.StatusCode.UNAVAILABLE
    health = health_pb2_grpc.HealthStub(rig.channel(server.health_port))
    assert (await health.Check(health_pb2.HealthCheckRequest(service="liveness"))).status == SERVING
    assert await echoes(call, end=True)
    assert not draining.done()
    assert await ends_well(call)
    await asyncio.wait_for(draining, 30)


async def test_draining_cuts_what_is_open_at_its_deadline(rig):
    server = await rig.start()
    call = await generating(rig.channel())
    await server.drain(0.05)
    assert await call.code() != grpc.StatusCode.OK
    await eventually(lambda: rig.fleet.pool.bookings.count == 0)
