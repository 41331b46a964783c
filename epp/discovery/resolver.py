"""Turns endpoints as they are written into IP addresses, which is all that a proxy takes."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

from epp.config.model import EndpointConfig, parse_endpoint
from routing.bounded_dict import BoundedDict
from routing.model.address import is_ip, join_address
from routing.model.endpoint import EndpointSpec

REMEMBERED_NAMES = 10_000

log = logging.getLogger(__name__)


class Resolver:
    """Remembers each name's last addresses across reloads, so that a failure of DNS empties no pool."""

    def __init__(self, getaddrinfo: Callable[..., Sequence[Any]] = socket.getaddrinfo) -> None:
        self._getaddrinfo = getaddrinfo
        self._last_found: BoundedDict[str, list[str]] = BoundedDict(REMEMBERED_NAMES)
        self._warned_of: BoundedDict[tuple[str, str], None] = BoundedDict(REMEMBERED_NAMES)

    async def specs(self, endpoints: list[EndpointConfig]) -> tuple[EndpointSpec, ...]:
        names = host_names(endpoints)
        ips = dict(zip(names, await asyncio.gather(*map(self._look_up, names)), strict=True))
        specs: dict[str, EndpointSpec] = {}
        for endpoint in endpoints:
            url = parse_endpoint(endpoint.address)
            for ip in ips.get(url.host, [url.host]):
                address = join_address(ip, url.port)
                if address in specs:
                    self._warn_of_shared(address, endpoint.address)
                specs[address] = EndpointSpec(address, endpoint.labels, endpoint.name, url=url)
        return tuple(specs.values())

    def _warn_of_shared(self, address: str, written: str) -> None:
        if (address, written) not in self._warned_of:
            self._warned_of.remember((address, written), None)
            log.warning(
                "Several endpoints of one pool are at %s, so only the last is used there: %s. "
                "Give servers behind one address a pool each",
                address,
                written,
            )

    async def _look_up(self, host: str) -> list[str]:
        try:
            found = await asyncio.to_thread(self._getaddrinfo, host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as cause:
            log.warning("Cannot resolve %s, so keeping its last addresses: %s", host, cause)
            return self._last_found.get(host, [])
        # A name with both kinds of address is one server, and most servers listen on IPv4 alone.
        ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
        ips = sorted({str(entry[4][0]) for entry in ipv4 or found})
        self._last_found.remember(host, ips)
        return ips


def host_names(endpoints: list[EndpointConfig]) -> set[str]:
    hosts = {parse_endpoint(endpoint.address).host for endpoint in endpoints}
    return {host for host in hosts if not is_ip(host)}
