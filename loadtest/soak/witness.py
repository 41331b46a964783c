"""A simulated model server that notes each request's bytes, its own reply, and when it dropped connections."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from loadtest.model_server.faults import Fault
from loadtest.model_server.server import ModelServer


@dataclass(slots=True)
class Visit:
    """One request, as an endpoint saw it."""

    endpoint: str
    request: bytes | None = None  # None until all of it has come.
    fault: Fault | None = None
    status: int | None = None
    reply: bytearray = field(default_factory=bytearray)
    finished: bool = False


class Witness(ModelServer):
    def __init__(self, models: Sequence[str], visits: dict[str, list[Visit]]) -> None:
        """`visits` has a list for each request id that a client is waiting on."""
        super().__init__(models, flush_s=0.03)
        self.dropped_at_s: list[float] = []
        self._visits = visits
        self._life = AsyncExitStack()

    async def start(self) -> None:
        await self._life.enter_async_context(self.running())

    async def kill(self) -> None:
        self.dropped_at_s.append(time.monotonic())
        await self._life.aclose()

    async def _asgi(self, connection: asyncio.StreamWriter, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["visit"] = Visit(self.address)
        self._visits.get(Request(scope).headers.get("x-request-id", ""), []).append(visit)

        async def noted(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
            else:
                visit.reply += message["body"]
                visit.finished = not message.get("more_body")
            await send(message)

        await super()._asgi(connection, scope, receive, noted)
        if visit.fault == "cut":
            self.dropped_at_s.append(time.monotonic())

    async def _read(self, request: Request) -> bytes:
        body, visit = await super()._read(request), request.scope["visit"]
        visit.request, visit.fault = body, self.fault
        return body

    async def _metrics(self, request: Request) -> Response:
        if self.fault == "garbage":
            return Response(b"vllm:num_requests_waiting{\xff\x00 NaN\n" * 8)
        return await super()._metrics(request)
