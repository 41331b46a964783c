"""Publishes a simulated engine's KV events as vLLM does: the same frames, maps, sequence numbers and replay."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import msgspec
import zmq
import zmq.asyncio

from loadtest.harness.ports import free_port
from routing.kv_cache.events.changes import Change, Cleared, Medium, Removed
from routing.model.address import join_address

REPLAY_BATCHES = 10_000
_END_OF_REPLAY = b"\xff" * 8


class KvPublisher:
    def __init__(self, host: str, rank: int = 0) -> None:
        self.rank = rank
        self.port = free_port()
        self.replay_port = free_port()
        self.connect_to: str | None = None  # A subscriber's address. Without one, it binds its own port.
        self.topic = ""
        self.subscriptions = 0  # Since it started. ZeroMQ drops what is published before the first.
        self.drops_batches = False  # They can still be replayed.
        self._host = host
        self._pending: list[Change] = []
        self._sent: deque[tuple[int, bytes]] = deque(maxlen=REPLAY_BATCHES)
        self._socket: zmq.asyncio.Socket | None = None

    @property
    def batches(self) -> int:
        """Since it started, with those that it dropped."""
        return self._sent[-1][0] + 1 if self._sent else 0

    @property
    def source(self) -> dict[str, str]:
        """Its entry in the answer to /kv_event_sources."""
        return {
            "endpoint": f"tcp://{self.connect_to or join_address(self._host, self.port)}",
            "replay_endpoint": f"tcp://{join_address(self._host, self.replay_port)}",
            "topic": self.topic,
        }

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Entering again counts from 0, as a new process does."""
        context = zmq.asyncio.Context()
        socket = self._socket = context.socket(zmq.XPUB)
        socket.xpub_verbose = True
        (socket.connect if self.connect_to else socket.bind)(self.source["endpoint"])
        replay = context.socket(zmq.ROUTER)
        replay.bind(self.source["replay_endpoint"])
        tasks = [asyncio.create_task(work) for work in (self._count_subscriptions(socket), self._replay(replay))]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self._socket = None
            self._sent.clear()
            self.subscriptions = 0
            context.destroy(linger=0)

    def add(self, change: Change) -> None:
        """The changes of one turn of the event loop make a batch."""
        self._pending.append(change)
        if len(self._pending) == 1:
            asyncio.get_running_loop().call_soon(self._publish)

    def _publish(self) -> None:
        payload = encoded(self._pending, self.rank)
        self._pending = []
        if self._socket:
            sequence = self.batches
            self._sent.append((sequence, payload))
            if not self.drops_batches:
                self._socket.send_multipart([self.topic.encode(), sequence.to_bytes(8, "big"), payload])

    async def _count_subscriptions(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            message = await socket.recv()
            self.subscriptions += message.startswith(b"\x01")

    async def _replay(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            client, _, first = await socket.recv_multipart()
            for sequence, payload in list(self._sent):
                if sequence >= int.from_bytes(first, "big"):
                    await socket.send_multipart(
                        [client, b"", self.topic.encode(), sequence.to_bytes(8, "big"), payload]
                    )
            await socket.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])


def encoded(changes: list[Change], rank: int = 0) -> bytes:
    return msgspec.msgpack.encode([time.time(), [event for change in changes for event in _events(change)], rank])


def _events(change: Change) -> Iterator[dict[str, object]]:
    if isinstance(change, Cleared):
        yield {"type": "AllBlocksCleared"}
    elif isinstance(change, Removed):
        for block in reversed(change.hashes):
            yield {"type": "BlockRemoved", "block_hashes": [block], "medium": change.medium.name, "group_idx": 0}
    else:
        on_gpu = change.medium is Medium.GPU
        yield {
            "type": "BlockStored",
            "block_hashes": change.hashes,
            "parent_block_hash": change.parent if on_gpu else None,
            # The engine model has no tokens, so these only take up their room.
            "token_ids": list(range(1000, 1000 + len(change.hashes) * change.block_tokens)) if on_gpu else [],
            "block_size": change.block_tokens if on_gpu else 0,
            "lora_id": None,
            "medium": change.medium.name,
            "lora_name": None,
            "group_idx": 0,
            "session_id": change.session if on_gpu else None,
        }
