"""Makes an endpoint of each data-parallel rank behind a port, since each has a queue and a cache of its own."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from epp.discovery.fleet import ListedPool
from routing.model.address import split_address
from routing.model.endpoint import EndpointSpec


class Process(NamedTuple):
    """What answers at one address of a pool."""

    pool: str
    address: str
    incarnation: str

    @classmethod
    def of(cls, pool: str, spec: EndpointSpec) -> "Process":
        return cls(pool, spec.address, spec.incarnation)


class Ranks:
    """The scraper finds them, and the reconciler applies them to what the sources list."""

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._found: dict[Process, tuple[int, ...]] = {}  # Only those that may be split.

    def are_wanted(self, process: Process) -> bool:
        return process in self._found

    def found(self, process: Process, ranks: tuple[int, ...]) -> None:
        """With none, the port is one endpoint."""
        if self._found.get(process, ranks) != ranks:
            self._found[process] = ranks
            self.on_change()

    def split(self, pools: Mapping[str, ListedPool]) -> dict[str, ListedPool]:
        processes = (Process.of(name, spec) for name, pool in pools.items() for spec in _may_be_split(pool))
        self._found = {process: self._found.get(process, ()) for process in processes}
        return {
            name: replace(pool, endpoints=tuple(each for spec in pool.endpoints for each in self._ranks_of(name, spec)))
            for name, pool in pools.items()
        }

    def _ranks_of(self, pool: str, spec: EndpointSpec) -> list[EndpointSpec]:
        ranks = self._found.get(Process.of(pool, spec), ())
        return [replace(spec, rank=rank, rank_index=index) for index, rank in enumerate(ranks)] or [spec]


def _may_be_split(pool: ListedPool) -> list[EndpointSpec]:
    config = pool.config
    if not (config.data_parallel and config.metrics.enabled) or config.primary_port:
        return []
    # llm-d's sidecar copies the rank's header to the prefiller and the encoders, which refuse a rank that they lack.
    if config.traffic.prefill or config.traffic.encode:
        return []
    if not config.metrics.port:
        return list(pool.endpoints)
    # A page that several ports share does not say which of them has a rank.
    ports_of = Counter(split_address(spec.address)[0] for spec in pool.endpoints)
    return [spec for spec in pool.endpoints if ports_of[split_address(spec.address)[0]] == 1]
