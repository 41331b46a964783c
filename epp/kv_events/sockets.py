"""ZeroMQ's side of KV events: a subscription, and the replay of missed batches. A library thread does the I/O."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

import zmq

from routing.model.address import join_address

MAX_MESSAGE_BYTES = 16 * 2**20
# For each socket. Past them the engine queues, and in the end drops, which shows as a gap.
MAX_QUEUED_MESSAGES = 32
MAX_SOCKETS = 16_384
KEEP_ALIVE_S = 10  # So that a connection to a host that has vanished is made anew.
MAX_RECONNECT_MS = 5000
LOOP_SHARE = 0.2  # Of the event loop's time, for all the events of all engines.
TURN_S = 0.002  # Requests wait for this much reading, and for the step under way.

Item = TypeVar("Item")


class Message(NamedTuple):
    topic: bytes
    sequence: int
    payload: bytes


class Pace:
    """Holds all readers together to their share of the event loop. In a flood, events fall behind and requests do not.

    Time spent inside `with pace` counts.
    """

    def __init__(self) -> None:
        self._began_s = 0.0
        self._paid_until_s = 0.0  # When the time spent so far will be no more than the share.
        self._line = asyncio.Lock()  # First come, first served, so that one engine's flood starves no other.

    def __enter__(self) -> None:
        self._began_s = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        spent_s = time.perf_counter() - self._began_s
        self._paid_until_s = max(self._paid_until_s, self._began_s) + spent_s / LOOP_SHARE

    async def turn(self) -> None:
        async with self._line:
            if (owed_s := self._paid_until_s - time.perf_counter()) > TURN_S / LOOP_SHARE:
                await asyncio.sleep(owed_s)

    async def in_turns(self, steps: Iterator[Item]) -> deque[Item]:
        """Runs the first step at once, and each of the others in a turn of its own."""
        items: deque[Item] = deque()
        while True:
            with self:
                try:
                    items.append(next(steps))
                except StopIteration:
                    return items
            await self.turn()


class Sockets:
    def __init__(self) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self.pace = Pace()

    def close(self) -> None:
        self._context.destroy(linger=0)

    async def subscribe(self, host: str, port: int, topic: str, binds: bool = False) -> AsyncGenerator[Message]:
        """Raises OSError if there can be no such socket."""
        with self._socket(zmq.SUB, host, port, binds) as socket:
            socket.subscribe(topic.encode())
            async for message in self._messages(socket):
                yield message

    async def replay(self, host: str, port: int, first_sequence: int, timeout_s: float) -> AsyncGenerator[Message]:
        """The engine ends it with the largest sequence that there is. It also ends if the engine falls silent."""
        with self._socket(zmq.DEALER, host, port, binds=False) as socket, suppress(TimeoutError):
            socket.send_multipart([b"", first_sequence.to_bytes(8, "big")], zmq.NOBLOCK)
            async for message in self._messages(socket, timeout_s):
                yield message

    @contextmanager
    def _socket(self, kind: int, host: str, port: int, binds: bool) -> Iterator[zmq.Socket[bytes]]:
        try:
            with self._context.socket(kind) as socket:
                socket.linger = 0
                socket.ipv6 = ":" in host
                socket.rcvhwm = MAX_QUEUED_MESSAGES
                socket.maxmsgsize = MAX_MESSAGE_BYTES
                socket.tcp_keepalive = 1
                socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = KEEP_ALIVE_S
                socket.reconnect_ivl_max = MAX_RECONNECT_MS
                (socket.bind if binds else socket.connect)(f"tcp://{join_address(host, port)}")
                yield socket
        except zmq.ZMQError as cause:
            raise OSError(cause.errno, cause.strerror) from None

    async def _messages(self, socket: zmq.Socket[bytes], timeout_s: float | None = None) -> AsyncGenerator[Message]:
        loop = asyncio.get_running_loop()
        while True:
            await self.pace.turn()
            try:
                with self.pace:
                    frames = socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                # The descriptor says only that something has changed since the socket was last found empty.
                changed = asyncio.Event()
                loop.add_reader(socket.FD, changed.set)
                try:
                    async with asyncio.timeout(timeout_s):
                        await changed.wait()
                finally:
                    loop.remove_reader(socket.FD)
                continue
            # A replay's frames begin with an empty one, and older engines leave the topic out of them.
            if len(frames) >= 3 and len(frames[-2]) == 8:
                yield Message(frames[-3], int.from_bytes(frames[-2], "big"), frames[-1])
