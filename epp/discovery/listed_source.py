"""Endpoints that are listed, in the configuration or in a file of their own. Host names are resolved here."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from epp.config.documents import read_document
from epp.config.model import EndpointConfig, PoolConfig, listed_endpoints, parse_endpoint
from epp.config.scrape import Port
from epp.config.watched_file import WatchedFile
from routing.config.schema import Settings
from routing.model.address import is_ip, join_address
from routing.model.bounded_dict import BoundedDict
from routing.model.endpoint import EndpointSpec
from routing.scheduling.pool import PoolSnapshot

RESOLVE_EVERY_S = 10.0
REMEMBERED_NAMES = 10_000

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


async def watch_listed(pool: PoolConfig, resolver: "Resolver") -> AsyncIterator[PoolSnapshot]:
    file = await asyncio.to_thread(endpoints_file, pool.endpoints_file) if pool.endpoints_file else None
    changed = asyncio.Event()

    async def follow_file() -> None:
        if file:
            async for _ in file.changes():
                changed.set()

    follower = asyncio.create_task(follow_file())
    try:
        while True:
            changed.clear()
            endpoints = file.value if file else listed_endpoints(pool.endpoints or ())
            yield PoolSnapshot(pool, await resolver.specs(endpoints))
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), RESOLVE_EVERY_S if _host_names(endpoints) else None)
    finally:
        follower.cancel()


class Resolver:
    """Outlives a reload, so that one during a failure of DNS empties no pool."""

    def __init__(self) -> None:
        self._last_found: BoundedDict[str, list[str]] = BoundedDict(REMEMBERED_NAMES)

    async def specs(self, endpoints: list[EndpointConfig]) -> tuple[EndpointSpec, ...]:
        names = _host_names(endpoints)
        ips = dict(zip(names, await asyncio.gather(*map(self._look_up, names)), strict=True))
        specs = {}
        for endpoint in endpoints:
            host, port = parse_endpoint(endpoint.address)
            for ip in ips.get(host, [host]):
                address = join_address(ip, port)
                specs[address] = EndpointSpec(address, endpoint.labels, endpoint.name)
        return tuple(specs.values())

    async def _look_up(self, host: str) -> list[str]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as cause:
            log.warning("Cannot resolve %s, so keeping its last addresses: %s", host, cause)
            return self._last_found.get(host, [])
        # A name with both kinds of address is one server, and most servers listen on IPv4 alone.
        ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
        ips = sorted({str(entry[4][0]) for entry in ipv4 or found})
        self._last_found.remember(host, ips)
        return ips


def _host_names(endpoints: list[EndpointConfig]) -> set[str]:
    hosts = {parse_endpoint(endpoint.address)[0] for endpoint in endpoints}
    return {host for host in hosts if not is_ip(host)}
