"""A pool's endpoints, grouped by role and by side of a split."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from routing.config.pool import Split, Traffic
from routing.config.roles import LabelRule, admitted
from routing.model.endpoint import Endpoint, EndpointSpec
from routing.model.views import EndpointView
from routing.scheduling.group import Group


class Turnover(NamedTuple):
    left: list[Endpoint]
    joined: list[Endpoint]


class Members:
    def __init__(self) -> None:
        self.by_address: dict[str, Endpoint] = {}
        self.last_joined_at_s = float("-inf")
        self.split: Split | None = None
        self.answering = Group([])  # All but those that only prefill or encode, or that the selector leaves out.
        self.sides: dict[str | None, Group] = {}  # Of those.
        self.in_service: list[Endpoint] = []  # Those that answer requests, on a side with weight.
        self.prefillers = Group([])
        self.encoders = Group([])

    def __contains__(self, endpoint: EndpointView) -> bool:
        return self.by_address.get(endpoint.address) is endpoint

    def replace(self, specs: Mapping[str, EndpointSpec], now_s: float) -> Turnover:
        """Call `regroup` next."""
        left = []
        for endpoint in list(self.by_address.values()):
            spec = specs.get(endpoint.address)
            if spec and spec.incarnation == endpoint.spec.incarnation:
                endpoint.spec = spec
            else:
                left.append(self.by_address.pop(endpoint.address))
        # With nobody to take the load meanwhile, there is no warm-up.
        joined_at_s = now_s if self.by_address else float("-inf")
        joined = [Endpoint(spec, joined_at_s) for address, spec in specs.items() if address not in self.by_address]
        for endpoint in joined:
            self.by_address[endpoint.address] = endpoint
            self.last_joined_at_s = joined_at_s
        return Turnover(left, joined)

    def regroup(self, traffic: Traffic, split: Split | None) -> None:
        self.split = split
        answering = _selected(self.by_address.values(), traffic.answering)
        self.answering = _kept(self.answering, answering)
        by_side: dict[str | None, list[Endpoint]] = {}
        for endpoint in answering if split else ():
            by_side.setdefault(self.side_of(endpoint), []).append(endpoint)
        self.sides = {side: _kept(self.sides.get(side), endpoints) for side, endpoints in by_side.items()}
        self.in_service = [e for e in answering if not split or split.weights.get(self.side_of(e) or "")]
        prefillers = _selected(self.by_address.values(), traffic.prefill.selector) if traffic.prefill else []
        self.prefillers = _kept(self.prefillers, prefillers)
        encoders = _selected(self.by_address.values(), traffic.encode.selector) if traffic.encode else []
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
