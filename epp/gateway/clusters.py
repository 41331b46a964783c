"""Keeps Envoy's clusters in step with the pools.

Envoy learns of an endpoint before the picker can name it, and forgets it only after the picker has stopped. Told to use
only ones that it does not know, it would answer 503.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

from epp.config.scrape import AppProtocol
from epp.discovery.fleet import Fleet
from epp.gateway.xds import XdsServer
from epp.proxies.envoy_config import pool_cluster
from epp.proxies.messages import Json, typed
from epp.proxies.upstream_tls import to_server

APPLY_TIMEOUT_S = 5.0
KEPT_FOR_S = 2 * APPLY_TIMEOUT_S  # An endpoint that has left goes with the first change after this.

log = logging.getLogger(__name__)


class _Cluster(NamedTuple):
    name: str
    protocol: AppProtocol


class _Member(NamedTuple):
    cluster: _Cluster
    address: str


class Clusters:
    def __init__(self, xds: XdsServer, clock: Callable[[], float]) -> None:
        self._xds = xds
        self._clock = clock
        self._kept_until_s: dict[_Member, float] = {}
        self._tls: dict[_Member, Json] = {}

    async def update(self, fleet: Fleet) -> None:
        self._xds.publish("clusters", await asyncio.to_thread(self._clusters_of, fleet))
        try:
            async with asyncio.timeout(APPLY_TIMEOUT_S):
                if await self._xds.is_rejected("clusters"):
                    log.error("Envoy has rejected the new endpoints. Its own message says why")
        except TimeoutError:
            log.error("Envoy has not taken the new endpoints after %g s", APPLY_TIMEOUT_S)

    def _clusters_of(self, fleet: Fleet) -> list[Json]:
        addresses = defaultdict[_Cluster, list[str]](list)
        for member in sorted(self._current_and_recent_members(fleet)):
            addresses[member.cluster].append(member.address)
        tls = defaultdict[_Cluster, dict[str, Json]](dict)
        for member, socket in self._tls.items():
            tls[member.cluster][member.address] = socket
        clusters = [pool_cluster(each.name, each.protocol, listed, tls[each]) for each, listed in addresses.items()]
        return [typed("config.cluster.v3.Cluster", **cluster) for cluster in clusters]

    def _current_and_recent_members(self, fleet: Fleet) -> Iterable[_Member]:
        now_s = self._clock()
        kept = {m: min(until_s, now_s + KEPT_FOR_S) for m, until_s in self._kept_until_s.items() if now_s < until_s}
        for pool in fleet.pools.values():
            cluster = _Cluster(pool.config.envoy_cluster, pool.config.app_protocol)
            for server in map(pool.server, pool.endpoints):
                member = _Member(cluster, server.address)
                kept[member] = inf
                self._tls[member] = to_server(server) if server.has_tls else {}
        self._tls = {member: self._tls[member] for member in kept}
        self._kept_until_s = kept
        return kept
