"""Keeps Envoy's clusters in step with the pools.

Envoy learns of an endpoint before the picker can name it, and forgets it only after the picker has stopped. Told to use
one that it does not know, it would take any other of the cluster, even a revision that was rolled back.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

import msgspec

from epp.config.scrape import AppProtocol
from epp.discovery.fleet import Fleet
from epp.gateway.envoy_process import POLL_S, EnvoyProcess
from epp.proxies.envoy_config import from_file, load_assignment, pool_cluster
from epp.proxies.messages import Json, typed
from routing.model.address import join_address

CLUSTERS_FILE = "clusters.json"
APPLY_TIMEOUT_S = 5.0
KEPT_FOR_S = 2 * APPLY_TIMEOUT_S  # An endpoint that has left goes with the first change after this.

log = logging.getLogger(__name__)


class _Member(NamedTuple):
    cluster: str
    protocol: AppProtocol
    address: str


class Clusters:
    def __init__(self, envoy: EnvoyProcess) -> None:
        self._envoy = envoy
        self._kept_until_s: dict[_Member, float] = {}
        self._members: dict[str, set[str]] = {}

    async def update(self, fleet: Fleet) -> None:
        members, protocols = defaultdict[str, set[str]](set), {}
        for member in self._with_the_departed(fleet):
            members[member.cluster].add(member.address)
            protocols[member.cluster] = member.protocol
        for name, addresses in members.items():
            if addresses != self._members.get(name):
                resource = typed("config.endpoint.v3.ClusterLoadAssignment", **load_assignment(name, sorted(addresses)))
                await self._envoy.write(f"{name}.json", {"resources": [resource]})
        if members.keys() != self._members.keys() or not members:
            await self._envoy.write(CLUSTERS_FILE, {"resources": [self._cluster(*each) for each in protocols.items()]})
        if members != self._members:
            await self._applied(members)
        self._members = members

    def _with_the_departed(self, fleet: Fleet) -> Iterable[_Member]:
        now_s = time.monotonic()
        kept = {m: min(until_s, now_s + KEPT_FOR_S) for m, until_s in self._kept_until_s.items() if now_s < until_s}
        for listed in fleet.pools.values():
            pool = listed.config
            kept |= {_Member(pool.envoy_cluster, pool.app_protocol, e.address): inf for e in listed.endpoints}
        self._kept_until_s = kept
        return kept

    def _cluster(self, name: str, protocol: AppProtocol) -> Json:
        source = {"eds_config": from_file(self._envoy.folder / f"{name}.json")}
        return typed("config.cluster.v3.Cluster", **pool_cluster(name, protocol, type="EDS", eds_cluster_config=source))

    async def _applied(self, members: dict[str, set[str]]) -> None:
        """An Envoy that has not started yet will read the files when it does."""
        try:
            async with asyncio.timeout(APPLY_TIMEOUT_S):
                while page := await self._envoy.ask("/clusters?format=json"):
                    if members.items() <= _members_in(page).items():
                        return
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            log.error("Envoy has not taken the new endpoints after %g s. Its own messages say why", APPLY_TIMEOUT_S)


def _members_in(page: str) -> dict[str, set[str]]:
    members = {}
    for cluster in msgspec.json.decode(page).get("cluster_statuses", ()):
        sockets = [host["address"].get("socket_address") for host in cluster.get("host_statuses", ())]
        members[cluster["name"]] = {join_address(s["address"], s["port_value"]) for s in sockets if s}
    return members
