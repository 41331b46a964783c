"""A simulated model server that notes each request's bytes, its own reply, and which connections it dropped."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from math import inf
from weakref import WeakKeyDictionary

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from loadtest.model_server.faults import Fault, Metrics
from loadtest.model_server.server import ModelServer

HANGS: tuple[Fault, ...] = ("hang", "hang_after_headers", "asleep")


@dataclass(slots=True)
class Connection:
    dropped_at_s: float = inf  # By the endpoint. Over h2c, that ends every request on it.

    def drop(self) -> None:
        self.dropped_at_s = min(self.dropped_at_s, time.monotonic())


@dataclass(slots=True)
class Visit:
    """One request, as an endpoint saw it."""

    endpoint: str
    connection: Connection = field(default_factory=Connection)
    request: bytes | None = None  # None until all of it has come.
    fault: Fault | None = None
    fault_began_at_s: float = 0
    arrived_at_s: float = 0  # When all of it had come.
    introductions: int = 0  # As the endpoint's were then.
    status: int | None = None
    reply: bytearray = field(default_factory=bytearray)
    finished: bool = False


class Witness(ModelServer):
    def __init__(self, models: Sequence[str], visits: dict[str, list[Visit]]) -> None:
        """`visits` has a list for each request id that a client is waiting on."""
        super().__init__(models, flush_s=0.03)
        self.introductions = 0  # How often a picker has met it afresh, knowing nothing of its health.
        self._fault_began_at_s = 0.0
        self._visits = visits
        self._witnessed: WeakKeyDictionary[asyncio.StreamWriter, Connection] = WeakKeyDictionary()
        self._life = AsyncExitStack()

    def fail(self, fault: Fault | None, share: float = 1, *, marker: str = "", metrics: Metrics = "live") -> None:
        self._fault_began_at_s = time.monotonic()
        super().fail(fault, share, marker=marker, metrics=metrics)

    def held_for_s(self, visit: Visit) -> float:
        """How long a hang that still lasts has kept this request without a byte of its reply."""
        is_held = visit.fault in HANGS and visit.fault_began_at_s == self._fault_began_at_s and not visit.reply
        return time.monotonic() - visit.arrived_at_s if is_held else 0

    async def start(self) -> None:
        await self._life.enter_async_context(self.running())

    async def kill(self) -> None:
        for connection in self._witnessed.values():
            connection.drop()
        await self._life.aclose()

    async def _asgi(self, connection: asyncio.StreamWriter, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["visit"] = Visit(self.address, self._witnessed.setdefault(connection, Connection()))
        self._visits.get(Request(scope).headers.get("x-request-id", ""), []).append(visit)

        async def noted(message: Message) -> None:
            if connection.is_closing():
                pass  # It goes nowhere, like the 500 that Starlette sends after a reset.
            elif message["type"] == "http.response.start":
                visit.status = message["status"]
            else:
                visit.reply += message["body"]
                visit.finished = not message.get("more_body")
            await send(message)

        await super()._asgi(connection, scope, receive, noted)
        if visit.fault == "cut" and not visit.finished and connection.is_closing():
            visit.connection.drop()

    async def _read(self, request: Request) -> bytes:
        body = await super()._read(request)
        visit = request.scope["visit"]
        visit.request = body
        visit.arrived_at_s = time.monotonic()
        visit.fault = self.fault
        visit.fault_began_at_s = self._fault_began_at_s
        visit.introductions = self.introductions
        if self.fault == "reset":  # Noted now, since over h2c the handler may not outlive its connection.
            visit.connection.drop()
        return body

    async def _metrics(self, request: Request) -> Response:
        if self.fault == "garbage":
            return Response(b"vllm:num_requests_waiting{\xff\x00 NaN\n" * 8)
        return await super()._metrics(request)
