"""Endpoints that are listed, in the configuration or in a file of their own. Host names are resolved here."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from epp.config import EndpointConfig, PoolConfig, listed_endpoints, parse_endpoint
from epp.documents import read_document
from epp.scrape.settings import Port
from epp.watched_file import WatchedFile
from routing.address import join_address
from routing.endpoint import EndpointSpec
from routing.pool import PoolSnapshot
from routing.schema import Settings

RESOLVE_EVERY_S = 10.0

log = logging.getLogger(__name__)


class _FileEntry(Settings, frozen=True):
    """As in the configuration, or as the Go EPP's file discovery has it, with the port apart."""

    address: str
    port: Port | None = None
    labels: dict[str, str] = {}
    name: str = ""
    namespace: str = ""

    def endpoint(self) -> EndpointConfig:
        address = join_address(self.address.strip("[]"), self.port) if self.port else self.address
        return EndpointConfig(address, self.labels, self.name)


class _EndpointsFile(Settings, frozen=True):
    endpoints: tuple[str | _FileEntry, ...] = ()


def parse_endpoints_file(source: str, content: bytes) -> list[EndpointConfig]:
    document = read_document(content, source)
    entries = document.convert(_EndpointsFile).endpoints
    try:
        return listed_endpoints(tuple(entry if isinstance(entry, str) else entry.endpoint() for entry in entries))
    except ValueError as cause:
        raise document.error(str(cause), ("endpoints",)) from None


def endpoints_file(path: str) -> WatchedFile[list[EndpointConfig]]:
    return WatchedFile(Path(path), partial(parse_endpoints_file, path))


async def watch_listed(pool: PoolConfig) -> AsyncIterator[PoolSnapshot]:
    file = await asyncio.to_thread(endpoints_file, pool.endpoints_file) if pool.endpoints_file else None
    changed, resolved = asyncio.Event(), _Resolver()

    async def follow_file() -> None:
        if file:
            async for _ in file.changes():
                changed.set()

    follower = asyncio.create_task(follow_file())
    try:
        while True:
            changed.clear()
            yield PoolSnapshot(
                pool, await resolved.specs(file.value if file else listed_endpoints(pool.endpoints or ()))
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), RESOLVE_EVERY_S if resolved.has_names else None)
    finally:
        follower.cancel()


class _Resolver:
    def __init__(self) -> None:
        self._known: dict[str, list[str]] = {}

    @property
    def has_names(self) -> bool:
        return bool(self._known)

    async def specs(self, endpoints: list[EndpointConfig]) -> tuple[EndpointSpec, ...]:
        parsed = [parse_endpoint(endpoint.address) for endpoint in endpoints]
        names = list({host for host, _ in parsed if not is_ip(host)})
        self._known = dict(zip(names, await asyncio.gather(*map(self._look_up, names)), strict=True))
        specs = {
            join_address(ip, port): EndpointSpec(join_address(ip, port), endpoint.labels, endpoint.name)
            for endpoint, (host, port) in zip(endpoints, parsed, strict=True)
            for ip in self._known.get(host, [host])
        }
        return tuple(specs.values())

    async def _look_up(self, host: str) -> list[str]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as cause:
            log.warning("Cannot resolve %s, so keeping its last addresses: %s", host, cause)
            return self._known.get(host, [])
        # A name with both kinds of address is one server, and most servers listen on IPv4 alone.
        ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
        return sorted({str(entry[4][0]) for entry in ipv4 or found})


def is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
