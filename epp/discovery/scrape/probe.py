"""Scrapes one endpoint over a keep-alive connection. It follows no redirect, and uses no proxy.

It uses httpx's own transport, httpcore, directly: importing httpx would add to every picker's start-up and memory.
"""

import asyncio
import ssl
from functools import lru_cache
from pathlib import Path

import httpcore
from h2.exceptions import H2Error

from epp.common.errors import ConfigError
from epp.config.model import PoolConfig
from epp.config.scrape import Scrape
from epp.engines.metrics import ScrapeError, read_load
from routing.model.address import join_address
from routing.model.load import Load

CONNECT_TIMEOUT_S = 2.0
TIMEOUT_S = 3.0
MAX_PAGE_BYTES = 4 * 2**20
# vLLM and SGLang close a connection that has been idle for 5 s, and a request that crosses the close would fail.
KEEP_ALIVE_S = 4.7
NETWORK_ERRORS = (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException, H2Error, OSError)


class NotConnected(ScrapeError):
    """No connection was made. After any other ScrapeError, the endpoint is known to be listening."""


class PortClosed(NotConnected):
    """The endpoint's own serving port refused the connection."""


class Probe:
    def __init__(self, pool: PoolConfig, host: str, serving_port: int, timeout_s: float = TIMEOUT_S) -> None:
        settings = pool.metrics
        self._settings = settings
        self._timeout_s = timeout_s
        port = settings.port or serving_port
        self._is_serving_port = port == serving_port
        protocol = settings.app_protocol or (pool.app_protocol if self._is_serving_port else "http")
        self._h2c = protocol == "kubernetes.io/h2c" and settings.scheme == "http"
        self._authority = join_address(host, port)  # httpcore's own Host header would lose IPv6's brackets.
        self.url = f"{settings.scheme}://{self._authority}{settings.path}"
        self._connection: httpcore.AsyncConnectionPool | None = None

    async def read(self) -> Load:
        try:
            async with asyncio.timeout(self._timeout_s):
                return read_load(await self._fetch(), self._settings.names)
        except (*NETWORK_ERRORS, ConfigError) as cause:
            await self.close()
            raise self._explained(cause) from None

    async def close(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            await connection.aclose()

    async def _fetch(self) -> bytes:
        if not self._connection:
            tls = await asyncio.to_thread(tls_context, self._settings) if self._settings.scheme == "https" else None
            # A pool for each endpoint, since a shared one scans all its connections for every request.
            self._connection = httpcore.AsyncConnectionPool(
                tls, max_connections=1, keepalive_expiry=KEEP_ALIVE_S, http1=not self._h2c, http2=self._h2c
            )
        headers = [("host", self._authority)]
        timeouts = {"timeout": {"connect": CONNECT_TIMEOUT_S}}
        async with self._connection.stream("GET", self.url, headers=headers, extensions=timeouts) as response:
            page = bytearray()
            async for piece in response.aiter_stream():
                page += piece
                if len(page) > MAX_PAGE_BYTES:
                    raise ScrapeError(f"the page is larger than {MAX_PAGE_BYTES // 2**20} MiB")
        if response.status != 200:
            raise ScrapeError(f"the answer was {response.status}. Check that the engine has metrics turned on")
        return bytes(page)

    def _explained(self, error: BaseException) -> ScrapeError:
        if isinstance(error, TimeoutError):
            return ScrapeError(f"no whole answer in {self._timeout_s:g} s")
        if _stems_from(error, ConnectionRefusedError):
            return (PortClosed if self._is_serving_port else NotConnected)("the connection was refused")
        message = str(error)[:300] or type(error).__name__
        if isinstance(error, httpcore.ConnectError | httpcore.ConnectTimeout) and not _stems_from(error, ssl.SSLError):
            return NotConnected(message)
        return ScrapeError(message)


def _stems_from(error: BaseException | None, kind: type[Exception]) -> bool:
    return error is not None and (isinstance(error, kind) or _stems_from(error.__cause__ or error.__context__, kind))


def tls_context(settings: Scrape) -> ssl.SSLContext:
    """Shared by a pool's endpoints, until one of its files is renewed."""
    files = [Path(file) for file in (settings.ca_file, settings.cert_file, settings.key_file) if file]
    try:
        return _load_tls(settings, tuple(file.stat().st_mtime_ns for file in files))
    except OSError as cause:
        raise ConfigError(f"cannot load {', '.join(map(str, files))} for scraping: {cause.strerror}") from None


@lru_cache(maxsize=16)
def _load_tls(settings: Scrape, _versions: tuple[int, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ca_file)
    if settings.insecure_skip_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")  # Never prompt for one.
    return context
