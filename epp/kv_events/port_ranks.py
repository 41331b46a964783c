"""The number that each endpoint adds to the ports in `kvEvents`. It does not change when a neighbour leaves."""

from collections import defaultdict
from collections.abc import Collection

from routing.model.endpoint import Endpoint


class PortRanks:
    """For one pool."""

    def __init__(self) -> None:
        self._ports: dict[str, list[int]] = {}  # By host, in order. They include ports that have left.

    def update(self, endpoints: Collection[Endpoint]) -> dict[Endpoint, int]:
        listed = defaultdict[str, set[int]](set)
        for endpoint in endpoints:
            listed[endpoint.host].add(endpoint.port)
        self._ports = {host: self._with_those_gone(host, ports) for host, ports in listed.items()}
        return {endpoint: self._rank_of(endpoint) for endpoint in endpoints}

    def _with_those_gone(self, host: str, ports: set[int]) -> list[int]:
        """A host that keeps none of its ports is numbered afresh."""
        earlier = self._ports.get(host, [])
        return sorted(ports if ports.isdisjoint(earlier) else ports.union(earlier))

    def _rank_of(self, endpoint: Endpoint) -> int:
        if endpoint.rank is not None:
            return endpoint.rank
        if (in_pod := endpoint.spec.target_port_index) is not None:
            return in_pod
        return self._ports[endpoint.host].index(endpoint.port)
