"""The picker's own requests to a model server. They follow no redirect, and use no proxy.

They use httpx's own transport, httpcore, directly: importing httpx would add to every picker's start-up and memory.
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import NamedTuple

import httpcore
from h2.exceptions import H2Error

from epp.common.errors import ConfigError
from epp.upstream.server import Server

CONNECT_TIMEOUT_S = 2.0
TIMEOUT_S = 3.0
MAX_ANSWER_BYTES = 4 * 2**20
STRETCH_BYTES = 256 * 2**10  # More than a usual metrics page, and quick to condense.
# vLLM and SGLang close a connection that has been idle for 5 s, and a request that crosses the close would fail.
KEEP_ALIVE_S = 4.7
HOSTED_GAP_S = 60.0  # Between our own requests to a provider, which may count them against a limit.
_NETWORK_ERRORS = (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException, H2Error, OSError)


class RequestFailed(Exception):
    """No whole answer came. Unless this is a NotConnected, the server is known to be listening."""


class NotConnected(RequestFailed):
    pass


class ConnectionRefused(NotConnected):
    pass


class TlsFailed(RequestFailed):
    pass


class Answer(NamedTuple):
    status: int
    body: bytes


class Connection:
    """Kept alive between requests, which go one at a time."""

    def __init__(
        self,
        server: Server,
        tls_context: Callable[[], ssl.SSLContext] | None = None,
        condense: Callable[[bytes], bytes] | None = None,
    ) -> None:
        """`tls_context` replaces the server's own.

        `condense` shortens each stretch of a long answer as it comes, and only what is left counts against the limit.
        """
        self._condense = condense
        self._server = server
        self._tls_context = tls_context or server.credentials.tls_context
        self._headers = [("host", server.authority)]
        if key := server.credentials.api_key:
            self._headers.append(("authorization", f"Bearer {key}"))
        self._pool: httpcore.AsyncConnectionPool | None = None

    async def ask(
        self, path: str, body: bytes | None = None, timeout_s: float = TIMEOUT_S, max_bytes: int = MAX_ANSWER_BYTES
    ) -> Answer:
        """A GET, or with `body` a POST of JSON. `path` is as a plain engine has it."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self._fetch(path, body, max_bytes)
        except (*_NETWORK_ERRORS, ConfigError) as cause:
            await self.close()
            raise _explained(cause, timeout_s) from None

    async def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool:
            await pool.aclose()

    async def _fetch(self, path: str, body: bytes | None, max_bytes: int) -> Answer:
        server = self._server
        if not self._pool:
            tls = await asyncio.to_thread(self._tls_context) if server.has_tls else None
            http2 = server.protocol != "http"
            # A pool for each server, since a shared one scans all its connections for every request.
            self._pool = httpcore.AsyncConnectionPool(
                tls, max_connections=1, keepalive_expiry=KEEP_ALIVE_S, http1=not http2, http2=http2
            )
        async with self._pool.stream(
            "GET" if body is None else "POST",
            f"{server.scheme}://{server.address}{server.path(path)}",
            headers=self._headers if body is None else [*self._headers, ("content-type", "application/json")],
            content=body,
            extensions={"timeout": {"connect": CONNECT_TIMEOUT_S}, "sni_hostname": server.host},
        ) as response:
            page = bytearray()
            condensed_bytes = 0
            async for piece in response.aiter_stream():
                page += piece
                if self._condense and len(page) - condensed_bytes > STRETCH_BYTES:
                    page[condensed_bytes:] = self._condense(bytes(page[condensed_bytes:]))
                    condensed_bytes = len(page)
                if len(page) > max_bytes:
                    raise RequestFailed(f"the page is larger than {max_bytes / 2**20:g} MiB")
        return Answer(response.status, bytes(page))


async def ask(
    server: Server,
    path: str,
    body: bytes | None = None,
    timeout_s: float = TIMEOUT_S,
    max_bytes: int = MAX_ANSWER_BYTES,
) -> Answer:
    """One request, on a connection of its own."""
    connection = Connection(server)
    try:
        return await connection.ask(path, body, timeout_s, max_bytes)
    finally:
        await connection.close()


def _explained(error: BaseException, timeout_s: float) -> RequestFailed:
    if isinstance(error, TimeoutError):
        return RequestFailed(f"no whole answer in {timeout_s:g} s")
    if _stems_from(error, ConnectionRefusedError):
        return ConnectionRefused("the connection was refused")
    if isinstance(error, httpcore.ProtocolError):  # Its words quote the server's bytes, which may repeat our key.
        return RequestFailed("the answer was not valid HTTP, or broke off")
    message = str(error)[:300] or type(error).__name__
    if _stems_from(error, ssl.SSLError) and not _stems_from(error, ssl.SSLWantReadError):
        return TlsFailed(message)
    if isinstance(error, httpcore.ConnectError | httpcore.ConnectTimeout):
        return NotConnected(message)
    return RequestFailed(message)


def _stems_from(error: BaseException | None, kind: type[Exception]) -> bool:
    return error is not None and (isinstance(error, kind) or _stems_from(error.__cause__ or error.__context__, kind))
