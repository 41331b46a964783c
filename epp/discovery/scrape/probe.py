"""Scrapes one endpoint over a keep-alive connection."""

import ssl
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import inf
from pathlib import Path

from epp.common.errors import ConfigError
from epp.config.model import PoolConfig
from epp.config.scrape import Scrape
from epp.engines.metrics import ScrapeError, read_load, without_stale_series
from epp.upstream import client
from epp.upstream.credentials import Credentials
from epp.upstream.server import Server
from routing.model.address import join_address, split_address
from routing.model.load import Load


class NotConnected(ScrapeError):
    """No connection was made. After any other ScrapeError, the endpoint is known to be listening."""


class PortClosed(NotConnected):
    """The endpoint's own serving port refused the connection."""


class NoMetrics(ScrapeError):
    """A server with TLS or a key has no such page, as no hosted provider or other gateway has."""


class Probe:
    def __init__(
        self,
        pool: PoolConfig,
        server: Server,
        timeout_s: float = client.TIMEOUT_S,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        settings = pool.metrics
        self._settings = settings
        self._timeout_s = timeout_s
        self._clock = clock
        self._is_serving_port = settings.port in (None, server.port)
        self._may_be_hosted = self._is_serving_port and server.is_secured
        self._no_metrics: str | None = None
        self._next_look_s = -inf
        own_tls = None
        if not self._is_serving_port:  # Another program may listen there, so it gets no key.
            address = join_address(split_address(server.address)[0], settings.port or server.port)
            server = Server(address, "http", server.host, "", "http", Credentials())
        if not server.has_tls and settings.scheme == "https":
            server = replace(server, scheme="https", protocol="http")
            own_tls = partial(tls_context, settings)
        else:
            server = replace(server, protocol=settings.app_protocol or server.protocol)
        self.url = server.url(settings.path)
        self._connection = client.Connection(server, own_tls, partial(without_stale_series, custom=settings.names))

    async def read(self) -> Load:
        if self._no_metrics and self._clock() < self._next_look_s:
            raise NoMetrics(self._no_metrics)
        answer = await self._fetch()
        try:
            if answer.status != 200:
                raise ScrapeError(f"the answer was {answer.status}. Check that the engine has metrics turned on")
            load = read_load(answer.body, self._settings.names)
        except ScrapeError as cause:
            if not self._may_be_hosted or answer.status >= 500:
                raise
            self._no_metrics = str(cause)
            self._next_look_s = self._clock() + client.HOSTED_GAP_S
            raise NoMetrics(self._no_metrics) from None
        self._may_be_hosted = False
        return load

    async def close(self) -> None:
        await self._connection.close()

    async def _fetch(self) -> client.Answer:
        try:
            return await self._connection.ask(self._settings.path, timeout_s=self._timeout_s)
        except client.NotConnected as cause:
            is_closed = self._is_serving_port and isinstance(cause, client.ConnectionRefused)
            raise (PortClosed if is_closed else NotConnected)(str(cause)) from None
        except client.RequestFailed as cause:
            raise ScrapeError(str(cause)) from None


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
