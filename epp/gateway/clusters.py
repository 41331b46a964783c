"""Keeps Envoy's clusters the same as the pools, so that it knows an endpoint before the picker can name it."""

import asyncio
import logging
from collections.abc import Mapping

import msgspec

from epp.fleet import config_of
from epp.gateway.envoy_config import Json, from_file, load_assignment, pool_cluster, typed
from epp.gateway.envoy_process import POLL_S, EnvoyProcess
from routing.address import join_address
from routing.pool import PoolSnapshot

CLUSTERS_FILE = "clusters.json"
APPLY_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


class Clusters:
    def __init__(self, envoy: EnvoyProcess) -> None:
        self._envoy = envoy
        self._clusters: list[Json] | None = None
        self._members: dict[str, set[str]] = {}

    async def update(self, snapshots: Mapping[str, PoolSnapshot]) -> None:
        clusters, members = [], {}
        for name, snapshot in snapshots.items():
            protocol = config_of(snapshot).app_protocol
            # A file for each protocol, so that a pool can change its protocol and its endpoints in one step.
            label = f"{name}-{protocol.rpartition('/')[2]}"
            members[label] = {endpoint.address for endpoint in snapshot.endpoints}
            if members[label] != self._members.get(label):
                assignment = load_assignment(name, sorted(members[label]))
                resource = typed("config.endpoint.v3.ClusterLoadAssignment", **assignment)
                await self._envoy.write(f"{label}.json", {"resources": [resource]})
            source = {"eds_config": from_file(self._envoy.folder / f"{label}.json")}
            cluster = pool_cluster(name, protocol, type="EDS", eds_cluster_config=source, alt_stat_name=label)
            clusters.append(typed("config.cluster.v3.Cluster", **cluster))
        if clusters != self._clusters:
            await self._envoy.write(CLUSTERS_FILE, {"resources": clusters})
        if members != self._members:
            await self._applied(members)
        self._clusters, self._members = clusters, members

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
        sockets = [host["address"]["socket_address"] for host in cluster.get("host_statuses", ())]
        members[cluster["observability_name"]] = {join_address(s["address"], s["port_value"]) for s in sockets}
    return members
