"""An HTTP/1.1 client and model server that do almost nothing, so that the machine is left to what is measured."""

import asyncio
import json
import re
import time
from contextlib import AsyncExitStack
from typing import cast

from epp.config.options import LOOPBACK
from loadtest.model_server.server import DEFAULT_MODEL

API_KEY = "bench-key"
_CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_LAST_CHUNK = b"0\r\n\r\n"
_REPLY = {"id": "chatcmpl-" + "0" * 32, "created": 1798872715, "model": DEFAULT_MODEL}
_DELTA = {"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None, "token_ids": None}
_MESSAGE = {"index": 0, "message": {"role": "assistant", "content": "token " * 60}, "finish_reason": "stop"}


def _whole(body: object, content_type: str = "application/json", status: str = "200 OK") -> bytes:
    text = body if isinstance(body, str) else json.dumps(body, separators=(",", ":"))
    return f"HTTP/1.1 {status}\r\ncontent-type: {content_type}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()


def _event(data: str) -> bytes:
    return f"{len(data) + 8:x}\r\ndata: {data}\n\n\r\n".encode()


def _metrics_page() -> str:
    """As long as vLLM's, most of which is histograms. The cache is large enough that no policy has cause to hold."""
    labels = f'engine="0",model_name="{DEFAULT_MODEL}"'
    lines = ['vllm:cache_config_info{block_size="16",num_gpu_blocks="1000000"} 1.0']
    lines += [
        f"vllm:{name}{{{labels}}} 0.0"
        for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
    ]
    lines = [f"# TYPE {line.partition('{')[0]} gauge\n{line}" for line in lines]
    for histogram in range(36):
        lines.append(f"# TYPE vllm:request_measure_{histogram}_seconds histogram")
        lines += [f'vllm:request_measure_{histogram}_seconds_bucket{{{labels},le="{le}.0"}} {le}.0' for le in range(23)]
    return "\n".join(lines) + "\n"


_TOKEN = _event(json.dumps({**_REPLY, "object": "chat.completion.chunk", "choices": [_DELTA]}, separators=(",", ":")))
_STREAM_START = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_STREAM_END = _event("[DONE]") + _LAST_CHUNK
_COUNTS = {"prompt_tokens": 100_000, "total_tokens": 100_060, "completion_tokens": 60}
_USAGE = _event(json.dumps({**_REPLY, "choices": [], "usage": _COUNTS}, separators=(",", ":")))
_COMPLETION = _whole({**_REPLY, "object": "chat.completion", "choices": [_MESSAGE], "usage": {"completion_tokens": 60}})
_PAGES = {
    b"/metrics": _whole(_metrics_page(), "text/plain; version=0.0.4"),
    b"/health": _whole({}),
    b"/version": _whole({"version": "0.32.0"}),
    b"/v1/models": _whole({"object": "list", "data": [{"id": DEFAULT_MODEL, "object": "model", "owned_by": "vllm"}]}),
}
_NOT_FOUND = _whole({}, status="404 Not Found")


class Upstream:
    """Answers at once. With `tokens`, it streams that many instead, one to every open stream each `step_s`.

    With `streams_usage`, every reply is a stream that ends with its usage. One that is given at once has one token.
    """

    def __init__(self, streams_usage: bool = False) -> None:
        self._ending = _USAGE + _STREAM_END if streams_usage else _STREAM_END
        self._at_once = _STREAM_START + _TOKEN + self._ending if streams_usage else _COMPLETION
        self.tokens = 0
        self.step_s = 0.025
        self.tokens_sent = 0
        self.streams: dict[asyncio.Transport, int] = {}

    async def listen(self, endpoints: int, stack: AsyncExitStack) -> list[str]:
        loop, addresses = asyncio.get_running_loop(), []
        for _ in range(endpoints):
            server = await loop.create_server(lambda: _Serving(self), LOOPBACK, 0, backlog=4096)
            stack.callback(server.close)
            addresses.append(f"{LOOPBACK}:{server.sockets[0].getsockname()[1]}")
        stack.callback(asyncio.create_task(self._step()).cancel)
        return addresses

    def answer(self, transport: asyncio.Transport, path: bytes) -> None:
        if path != b"/v1/chat/completions":
            transport.write(_PAGES.get(path, _NOT_FOUND))
        elif self.tokens:
            transport.write(_STREAM_START)
            self.streams[transport] = self.tokens
        else:
            transport.write(self._at_once)

    async def _step(self) -> None:
        while True:
            await asyncio.sleep(self.step_s)
            self.tokens_sent += len(self.streams)
            for transport, left in list(self.streams.items()):
                self.streams[transport] = left - 1
                if not transport.is_closing():
                    transport.write(_TOKEN if left > 1 else _TOKEN + self._ending)
                if left == 1 or transport.is_closing():
                    del self.streams[transport]


class _Messages(asyncio.Protocol):
    """Finds where each message ends, and keeps only its head. Nothing here is pipelined."""

    transport: asyncio.Transport
    _head = _tail = b""
    _left: int | None = None  # None while in the head, and negative in a chunked body.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._left is None:
            self._head, found, data = (self._head + data).partition(b"\r\n\r\n")
            if not found:
                return
            length = _CONTENT_LENGTH.search(self._head)
            self._left = int(length[1]) if length else -1 if b"chunked" in self._head else 0
        if data:
            self.body_received()
        if self._left < 0:
            self._tail = (self._tail + data[-5:])[-5:]
        else:
            self._left -= len(data)
        if self._left == 0 or self._tail == _LAST_CHUNK:
            head, self._head, self._tail, self._left = self._head, b"", b"", None
            self.message_received(head)

    def body_received(self) -> None: ...

    def message_received(self, head: bytes) -> None: ...


class _Serving(_Messages):
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    def message_received(self, head: bytes) -> None:
        self._upstream.answer(self.transport, head.split(b" ", 2)[1])


class RequestFailed(Exception):
    pass


class Client(_Messages):
    """One connection."""

    _done: "asyncio.Future[None] | None" = None
    first_byte_at_s = last_byte_at_s = longest_gap_s = 0.0

    @classmethod
    async def connect(cls, port: int) -> "Client":
        return (await asyncio.get_running_loop().create_connection(cls, LOOPBACK, port))[1]

    async def post(self, body: bytes) -> None:
        self._done, self.first_byte_at_s = asyncio.get_running_loop().create_future(), 0.0
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\naccept: */*\r\nuser-agent: epp-bench\r\n"
            b"authorization: Bearer %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        ) % (API_KEY.encode(), len(body))
        self.transport.writelines([head, body])
        await self._done

    def body_received(self) -> None:
        now_s = time.perf_counter()
        if not self.first_byte_at_s:
            self.first_byte_at_s = now_s
        elif now_s - self.last_byte_at_s > self.longest_gap_s:
            self.longest_gap_s = now_s - self.last_byte_at_s
        self.last_byte_at_s = now_s

    def message_received(self, head: bytes) -> None:
        if not head.startswith(b"HTTP/1.1 200"):
            self._fail(head.partition(b"\r\n")[0].decode("latin-1"))
        elif self._done and not self._done.done():
            self._done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the connection closed")

    def _fail(self, cause: str) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(RequestFailed(cause))
