"""A pool's endpoints, grouped by role and by side of a split."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from routing.config.pool import Split, Traffic
from routing.config.roles import LabelRule, admitted
from routing.model.endpoint import Endpoint, EndpointSpec, with_rank
from routing.model.views import EndpointView
from routing.scheduling.group import Group


class Turnover(NamedTuple):
    left: list[Endpoint]
    joined: list[Endpoint]


class Members:
    def __init__(self) -> None:
        self.by_id: dict[str, Endpoint] = {}
        self._by_address: dict[str, list[Endpoint]] = {}
        self.last_joined_at_s = float("-inf")
        self.split: Split | None = None
        self.answering = Group([])  # All but those that only prefill or encode, or that the selector leaves out.
        self.sides: dict[str | None, Group] = {}  # Of those.
        self.in_service: list[Endpoint] = []  # Those that answer requests, on a side with weight.
        self.addresses_in_service = 0
        self.prefillers = Group([])
        self.encoders = Group([])
        self.drained: set[Endpoint] = set()  # They may be in `answering`, and are in none of the groups after it.
        self.undrained: list[Endpoint] = []  # Of `answering`.
        self._departed: list[Endpoint] = []

    def __contains__(self, endpoint: EndpointView) -> bool:
        return self.by_id.get(endpoint.id) is endpoint

    def at(self, address: str, rank: int | None = None) -> Sequence[Endpoint]:
        """That rank if the address has it, or else all that are there."""
        if rank is not None and (endpoint := self.by_id.get(with_rank(address, rank))):
            return [endpoint]
        return self._by_address.get(address, ())

    def nearest(self, address: str, rank: int | None = None) -> Endpoint | None:
        """Where to count a request that someone else sent there. An engine gives it to its least loaded rank."""
        return min(self.at(address, rank), key=lambda endpoint: len(endpoint.attempts), default=None)

    def replace(self, specs: Mapping[str, EndpointSpec], now_s: float) -> Turnover:
        """`specs` are by id. Call `regroup` next."""
        left = []
        for endpoint in list(self.by_id.values()):
            spec = specs.get(endpoint.id)
            if spec and (spec.incarnation, spec.rank_index) == (endpoint.spec.incarnation, endpoint.rank_index):
                endpoint.spec = spec
            else:
                left.append(self.by_id.pop(endpoint.id))
        # With nobody to take the load meanwhile, there is no warm-up.
        joined_at_s = now_s if self.by_id else float("-inf")
        # A server whose ranks have only now been found is as warm as it was.
        since_s = {(endpoint.address, endpoint.spec.incarnation): endpoint.joined_at_s for endpoint in left}
        joined = [
            Endpoint(spec, since_s.get((spec.address, spec.incarnation), joined_at_s))
            for spec in specs.values()
            if spec.id not in self.by_id
        ]
        self.by_id |= {endpoint.id: endpoint for endpoint in joined}
        self.last_joined_at_s = max((endpoint.joined_at_s for endpoint in self.by_id.values()), default=float("-inf"))
        self._by_address = {}
        for endpoint in self.by_id.values():
            self._by_address.setdefault(endpoint.address, []).append(endpoint)
        for endpoint in self.by_id.values():
            endpoint.siblings = [other for other in self._by_address[endpoint.address] if other is not endpoint]
        self._departed = [endpoint for endpoint in (*self._departed, *left) if endpoint.attempts]
        return Turnover(left, joined)

    def departed(self) -> list[Endpoint]:
        """Those that have left, and still have requests."""
        return [endpoint for endpoint in self._departed if endpoint.attempts]

    def drain(self, names: frozenset[str], now_s: float) -> None:
        """Call `regroup` next."""
        drained = {e for e in self.by_id.values() if not names.isdisjoint(e.spec.known_as)} if names else set()
        for endpoint in filter(self.__contains__, self.drained - drained):
            endpoint.joined_at_s = self.last_joined_at_s = now_s  # Its server has likely restarted, so it warms up.
        self.drained = drained

    def regroup(self, traffic: Traffic, split: Split | None) -> None:
        self.split = split
        answering = _selected(self.by_id.values(), traffic.answering)
        self.answering = _kept(self.answering, answering)
        self.undrained = [endpoint for endpoint in answering if endpoint not in self.drained]
        available = [endpoint for endpoint in self.by_id.values() if endpoint not in self.drained]
        by_side: dict[str | None, list[Endpoint]] = {}
        for endpoint in self.undrained if split else ():
            by_side.setdefault(self.side_of(endpoint), []).append(endpoint)
        self.sides = {side: _kept(self.sides.get(side), endpoints) for side, endpoints in by_side.items()}
        self.in_service = [e for e in self.undrained if not split or split.weights.get(self.side_of(e) or "")]
        self.addresses_in_service = len({endpoint.address for endpoint in self.in_service})
        prefillers = _selected(available, traffic.prefill.selector) if traffic.prefill else []
        self.prefillers = _kept(self.prefillers, prefillers)
        encoders = _selected(available, traffic.encode.selector) if traffic.encode else []
        self.encoders = _kept(self.encoders, encoders)

    def side_of(self, endpoint: EndpointView) -> str | None:
        return endpoint.labels.get(self.split.label, "") if self.split else None

    def fit_for(self, side: str | None, stage: Group) -> list[Endpoint]:
        """Those of a stage on that side or on none. What another revision computes may not fit this one's engine."""
        if not (split := self.split):
            return stage.endpoints
        return [e for e in stage.endpoints if e.labels.get(split.label) in (side, None)]

    def prefillers_in_service(self) -> list[Endpoint]:
        """Those on a side with weight, or on none."""
        if not (split := self.split):
            return self.prefillers.endpoints
        sides = {None, *(side for side, weight in split.weights.items() if weight)}
        return [e for e in self.prefillers.endpoints if e.labels.get(split.label) in sides]


def _selected(endpoints: Iterable[Endpoint], selector: tuple[LabelRule, ...]) -> list[Endpoint]:
    return [endpoint for endpoint in endpoints if admitted(endpoint.labels, selector)]


def _kept(earlier: Group | None, endpoints: list[Endpoint]) -> Group:
    """A group that has not changed is kept, with the hash rings that it has built."""
    return earlier if earlier and earlier.endpoints == endpoints else Group(endpoints)
