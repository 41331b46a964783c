"""The admin port: the live page, and JSON routes that other parts of the picker add."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.resources import files
from pathlib import PurePath

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from epp.common.errors import ConfigError
from epp.common.http_port import serving
from epp.config.options import LOOPBACK, Options
from epp.telemetry.admin.guard import Guard, is_loopback
from epp.telemetry.admin.troubles import Section
from routing.model.address import join_address

# Returns what msgspec can encode, or raises HTTPException with words for the operator.
Handler = Callable[[Request], Awaitable[object]]

_LOOPBACK_OF = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}

log = logging.getLogger(__name__)


class AdminServer:
    def __init__(self, options: Options) -> None:
        if options.admin_port is not None and not is_loopback(options.admin_host) and not options.admin_token:
            raise ConfigError("The admin port would listen beyond loopback, which needs a token. Set EPP_ADMIN_TOKEN.")
        self._options = options
        self._app = Starlette(routes=list(_page_routes()))
        self.port = options.admin_port
        # Each gives a line about the named pool, or None, for `epp status` and the page to show under its key.
        self.notes: dict[str, Callable[[str], str | None]] = {}
        # Each gives the value of one key of `/api/status`.
        self.sections: dict[str, Callable[[], Awaitable[Section]]] = {}

    @property
    def url(self) -> str:
        host = self._options.admin_host
        return f"http://{join_address(_LOOPBACK_OF.get(host, host), self.port or 0)}/"

    def add_note(self, key: str, note: Callable[[str], str | None]) -> None:
        self.notes[key] = note

    def add_section(self, key: str, section: Callable[[], Awaitable[Section]]) -> None:
        self.sections[key] = section

    def route(self, path: str, handler: Handler, method: str = "GET") -> None:
        async def respond(request: Request) -> Response:
            return Response(msgspec.json.encode(await handler(request)), 200, _HEADERS, "application/json")

        self._app.add_route(path, respond, [method])

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self._options.admin_port is not None:
                self.port = await self._open(stack, self._options.admin_port)
            yield

    async def _open(self, stack: AsyncExitStack, port: int) -> int | None:
        """Only an admin port that was asked for can stop the picker."""
        options = self._options
        app = Guard(self._app, options.admin_token)

        async def listen_on(port: int) -> int:
            return await stack.enter_async_context(serving(app, options.admin_host, port, "--admin-port"))

        if options.admin_port_was_asked_for:
            return await listen_on(port)
        # The picker's other ports open later, and must not find theirs taken.
        if not port or port not in (options.grpc_port, options.health_port, options.metrics_port):
            with suppress(ConfigError):
                return await listen_on(port)
        try:
            free_port = await listen_on(0)
        except ConfigError as cause:
            log.warning("There is no admin port. %s", cause)
            return None
        log.warning("Port %d is taken. To reach this picker, give commands --admin-port %d", port, free_port)
        return free_port


def _page_routes() -> Iterator[Route]:
    for file in (files("epp.telemetry.admin") / "page").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" + file.name.removesuffix("index.html")
            yield Route(path, Response(file.read_bytes(), 200, _HEADERS, media_type), methods=["GET"])
