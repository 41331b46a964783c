"""Replies that end at once, while the client's connection is backed up. A pause in its Lua filter crashed it then."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, contextmanager

import pytest

from loadtest.bench import wire
from tests.support.stack import chat_body, gateway

MIB = 2**20


class InstantServer(wire.Upstream):
    """A chat is one whole stream in one write. A completion is `large_bytes` long."""

    large_bytes = 0

    def answer(self, transport, path):
        if path == b"/v1/completions":
            transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % self.large_bytes)
            transport.write(b"x" * self.large_bytes)
        else:
            super().answer(transport, path)


@pytest.fixture
async def deployment():
    server = InstantServer(streams_usage=True)
    async with AsyncExitStack() as stack:
        addresses = await server.listen(2, stack)
        started = gateway({"name": "instant", "endpoints": addresses})
        front = await asyncio.to_thread(started.__enter__)
        stack.push_async_callback(asyncio.to_thread, started.__exit__, None, None, None)
        yield front, server


def request(path):
    body = json.dumps(chat_body(stream=True)).encode()
    return b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (path, len(body), body)


@contextmanager
def client_that_never_reads(port):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", port))
        yield client


async def test_a_client_that_pipelines_and_does_not_read_leaves_the_gateway_serving(deployment):
    front, server = deployment

    def pipeline_behind_ever_larger_replies():
        for mib in range(2, 6):  # One of these just overfills the buffers.
            server.large_bytes = mib * MIB
            with client_that_never_reads(front.port) as client:
                client.sendall(request(b"/v1/completions") + request(b"/v1/chat/completions"))
                assert [front.chat(stream=True).status_code for _ in range(40)] == [200] * 40

    await asyncio.to_thread(pipeline_behind_ever_larger_replies)
