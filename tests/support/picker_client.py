"""Plays the proxy's part against a running picker, ours or the Go EPP, with grpcio."""

import queue
from contextlib import contextmanager

import grpc

from tests.support import extproc

_METHOD = "/envoy.service.ext_proc.v3.ExternalProcessor/Process"


@contextmanager
def exchange(channel, *messages):
    """Yields a function that sends more messages, and an iterator of replies."""
    outbox = queue.SimpleQueue()

    def say(*messages):
        for message in messages:
            outbox.put(bytes(message))

    say(*messages)
    call = channel.stream_stream(_METHOD, response_deserializer=extproc.Reply)(iter(outbox.get, None), timeout=60)
    try:
        yield say, call
    finally:
        outbox.put(None)
        for _ in call:  # The picker ends its side once it has released the request.
            pass


def plain_channel(port):
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    grpc.channel_ready_future(channel).result(timeout=60)
    return channel
