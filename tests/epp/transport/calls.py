"""Ext-proc calls through grpcio and betterproto."""

import grpc

from epp.dataplane.transport.server import PROCESS
from tests.support.extproc import Reply, chat_body, request_body, request_headers, response_body, response_headers


def process(channel, **options):
    return channel.stream_stream(PROCESS, bytes, Reply)(timeout=60, **options)


async def ask(channel, body=None, **options):
    call = process(channel, **options)
    await call.write(request_headers())
    await call.write(request_body(body or chat_body()))
    return call


async def picked(call):
    """The destination, and the body that goes there."""
    replies = [await call.read()]
    while not replies[-1].end:
        replies.append(await call.read())
    return replies[0].destination, b"".join(reply.body for reply in replies[1:])


async def generating(channel):
    """A call whose response has begun."""
    call = await ask(channel)
    await picked(call)
    await call.write(response_headers())
    assert (await call.read()).kind == "response_headers"
    return call


async def echoes(call, chunk=b"data: {}\n\n", end=False):
    await call.write(response_body(chunk, end))
    return (await call.read()).body == chunk


async def ends_well(call):
    await call.done_writing()
    return await call.read() is grpc.aio.EOF and await call.code() == grpc.StatusCode.OK
