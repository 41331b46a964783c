"""One pool's state, and the events that change it. Choosing an endpoint and booking it are one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from routing.admission.wait_queue import WaitQueue
from routing.config.pool import PoolSettings, Split
from routing.kv_cache.prefix_index import PrefixIndex
from routing.model.bounded_dict import BoundedDict
from routing.model.endpoint import Endpoint, EndpointSpec, Load
from routing.model.health import Verdict
from routing.model.request import Outcome, Refusal
from routing.model.reservation import Choice, Observer, Reservation, Ticket, tell
from routing.policies.registry import POLICIES, PolicyFactory
from routing.scheduling.callers import read_key
from routing.scheduling.not_found import NotFound
from routing.scheduling.placement import Placement
from routing.scheduling.prefillers import Prefillers
from routing.scheduling.rewrites import Rewrites

REMEMBERED_RESPONSES = 200_000


@dataclass(frozen=True, slots=True)
class PoolSnapshot:
    settings: PoolSettings
    endpoints: tuple[EndpointSpec, ...]


class Pool:
    def __init__(
        self,
        settings: PoolSettings,
        clock: Callable[[], float],
        rng: Random,
        wake_at: Callable[[float], None],
        observers: Sequence[Observer],
        policy_factory: PolicyFactory | None,
    ) -> None:
        self.name = settings.name
        self.settings = settings
        self.clock = clock
        self.rng = rng
        self.wake_at = wake_at
        self.endpoints: dict[str, Endpoint] = {}
        self.troubled: set[Endpoint] = set()  # Those whose health needs a look; usually none.
        self.not_found = NotFound()
        self.last_joined_at_s = float("-inf")
        self.reserved_requests = 0  # Those on endpoints that have left too.
        self.bytes_per_token = 4.0
        self.adapters: frozenset[str] = frozenset()  # LoRA adapters that its endpoints list beside its models.
        self.index = PrefixIndex()
        self.responses: BoundedDict[str, tuple[str, str]] = BoundedDict(
            REMEMBERED_RESPONSES
        )  # Id to address and model.
        self.rewrites = Rewrites(rng)
        self.placement = Placement(self)
        self.prefillers = Prefillers(self)
        self.queue = WaitQueue(self)
        self._observers = observers
        self._steered: Split | None = None
        self._fixed_policy = policy_factory  # The simulator's, in place of the configured algorithm.
        self.policy = self._policy_factory()(self)

    def update(self, snapshot: PoolSnapshot) -> None:
        earlier_factory, earlier_rules, self.settings = self._policy_factory(), self.rewrites.rules, snapshot.settings
        self.rewrites.configure(self.settings.model_rewrites)
        if self.rewrites.rules != earlier_rules:
            for ticket in self.queue:
                if self.rewrites.rule_for(ticket.request.model):  # With its rule gone, an alias would name nothing.
                    self._rewrite(ticket)
        self._replace_endpoints({spec.address: spec for spec in snapshot.endpoints})
        if (factory := self._policy_factory()) is not earlier_factory:
            self.policy = factory(self)
            for ticket in self.queue:
                ticket.notes = None
        self.prefillers.regroup()
        self.steer(self._steered)

    def steer(self, split: Split | None) -> None:
        """Puts a rollout's weights in place of the configured split."""
        self._steered, was_empty = split, not self.placement.in_service
        self.placement.regroup(split or self.settings.traffic.split)
        self.queue.pool_changed(was_empty)

    def _policy_factory(self) -> PolicyFactory:
        return self._fixed_policy or POLICIES[self.settings.traffic.algorithm]

    def _replace_endpoints(self, specs: dict[str, EndpointSpec]) -> None:
        for endpoint in list(self.endpoints.values()):
            spec = specs.get(endpoint.address)
            if spec and spec.incarnation == endpoint.spec.incarnation:
                endpoint.spec = spec
            else:
                del self.endpoints[endpoint.address]
                self.troubled.discard(endpoint)
                self.index.remove(endpoint)
        # With nobody to take the load meanwhile, there is no warm-up.
        joined_at_s = self.clock() if self.endpoints else float("-inf")
        for address, spec in specs.items():
            if address not in self.endpoints:
                self.endpoints[address] = Endpoint(spec, joined_at_s)
                self.index.add(self.endpoints[address])
                self.last_joined_at_s = joined_at_s

    def submit(self, ticket: Ticket) -> None:
        request, traffic = ticket.request, self.settings.traffic
        if request.priority is None and request.objective:
            ticket.priority = self.settings.objectives.get(request.objective, 0)
        if traffic.consistent_hash:
            ticket.hash_key = read_key(traffic.consistent_hash, ticket, self.rng)
        split_key = traffic.split and traffic.split.key and read_key(traffic.split.key, ticket, self.rng)
        ticket.caller_key = split_key or ticket.hash_key or request.session
        self._rewrite(ticket)
        self.queue.admit(ticket)

    def _rewrite(self, ticket: Ticket) -> None:
        request = ticket.request
        issued = self.responses.get(request.previous_response_id) if request.previous_response_id else None
        self.rewrites.apply(ticket, issued[1] if issued else None)
        ticket.blocks = request.prompt.blocks_for(ticket.model)

    def grant(self, ticket: Ticket, choice: Choice) -> None:
        prefill = self.prefillers.choose(ticket, choice.ranked[0])
        reservation = self.book(ticket, choice)
        if prefill:
            reservation.prefill = self.book(ticket, prefill, shadow=True, is_prefill=True)
        ticket.decide(reservation)

    def book(self, ticket: Ticket, choice: Choice, shadow: bool = False, is_prefill: bool = False) -> Reservation:
        reservation = Reservation(
            self, ticket, choice, choice.ranked[0], self.clock(), choice.ranked, shadow, is_prefill
        )
        self._take(reservation)
        self.remember_draws(ticket)
        self._tell(lambda observer: observer.booked(reservation))
        return reservation

    def remember_draws(self, ticket: Ticket) -> None:
        if ticket.side is not None:
            self.placement.draw.remember(ticket, ticket.side)
        if ticket.rewrite_name is not None:
            self.rewrites.draw.remember(ticket, ticket.model)

    def move(self, reservation: Reservation, address: str) -> None:
        """Load and cache follow the endpoint that served. A proxy takes a fallback when the first choice fails."""
        chosen = reservation.endpoint
        if served := self.endpoints.get(address):
            # A proxy that goes elsewhere of its own accord says nothing against the first choice.
            for tried in (
                reservation.offered[: reservation.offered.index(served)] if served in reservation.offered else ()
            ):
                self.judge(tried, Verdict.FAILED)
            self._give_back(reservation)
            reservation.endpoint, reservation.ticket.side = served, self.placement.side_of(served)
            self.remember_draws(reservation.ticket)
            self._take(reservation)
        self._tell(lambda observer: observer.moved(reservation, chosen))

    def judge(self, endpoint: Endpoint, verdict: Verdict) -> None:
        now_s, health = self.clock(), endpoint.health
        health.answered(verdict, now_s)
        if verdict is Verdict.ABORTED and health.cuts_alone(other.health for other in self.placement.in_service):
            health.answered(Verdict.BUSY, now_s)
        self._review(endpoint, now_s)

    def first_token(self, reservation: Reservation) -> None:
        reservation.first_token_at_s = self.clock()
        reservation.endpoint.pending_bytes -= reservation.uncached_bytes
        reservation.endpoint.unscraped_reservations.discard(reservation)
        if reservation.prefill:
            reservation.prefill.release(Outcome())
        self._tell(lambda observer: observer.first_token(reservation))
        self.queue.poke()

    def issued(self, reservation: Reservation, response_id: str) -> None:
        reservation.response_id = response_id
        self.responses.remember(response_id, (reservation.endpoint.address, reservation.ticket.model))
        self._tell(lambda observer: observer.issued(reservation))

    def release(self, reservation: Reservation, outcome: Outcome) -> None:
        reservation.outcome, reservation.released_at_s = outcome, self.clock()
        self._give_back(reservation)
        if reservation.prefill:
            reservation.prefill.release(Outcome())
        self.queue.poke()
        self._tell(lambda observer: observer.released(reservation, outcome))
        # The reservation may be kept for an explanation; the prompt's chain need not be.
        if not reservation.is_prefill:
            reservation.ticket.blocks = reservation.ticket.request.prompt.blocks = []

    def refuse(self, ticket: Ticket, refusal: Refusal) -> None:
        self._tell(lambda observer: observer.refused(ticket, refusal))
        ticket.decide(refusal)

    def cancel(self, ticket: Ticket) -> None:
        self.queue.discard(ticket)
        self._tell(lambda observer: observer.cancelled(ticket))

    def scraped(self, endpoint: Endpoint, load: Load) -> None:
        if endpoint not in self.index.caches:
            return
        if endpoint.load and load.follows_restart(endpoint.load):
            self.index.forget(endpoint)
        if load.kv_cache_tokens:
            self.index.caches[endpoint].capacity_bytes = int(load.kv_cache_tokens * self.bytes_per_token)
        endpoint.scraped(load, self.clock())
        self.reached(endpoint, True)
        self._tell(lambda observer: observer.scraped(self, endpoint))
        self.queue.poke()

    def reached(self, endpoint: Endpoint, reachable: bool) -> None:
        """Whether the endpoint's own port takes connections. A process that has stopped has lost its cache."""
        if endpoint in self.index.caches:
            if not reachable:
                self.index.forget(endpoint)
            endpoint.health.reachable = reachable
            self._review(endpoint, self.clock())

    def issuer_of(self, response_id: str) -> Endpoint | None:
        issued = self.responses.get(response_id)
        return self.endpoints.get(issued[0]) if issued else None

    def _tell(self, event: Callable[[Observer], None]) -> None:
        tell((self.policy, *self._observers), event)

    def _review(self, endpoint: Endpoint, now_s: float) -> None:
        if (endpoint.health.ejected or endpoint.health.is_busy(now_s)) and endpoint in self.index.caches:
            self.troubled.add(endpoint)
        else:
            self.troubled.discard(endpoint)

    def _take(self, reservation: Reservation) -> None:
        endpoint, ticket, now_s = reservation.endpoint, reservation.ticket, self.clock()
        endpoint.reservations[reservation] = None
        endpoint.unscraped_reservations.add(reservation)
        if not reservation.shadow and not ticket.request.bodyless:  # Neither would tell us how a probe went.
            endpoint.health.booked(now_s)
        self.reserved_requests += 1
        reservation.cached_bytes = self.index.pin(reservation)
        if reservation.first_token_at_s is None:
            endpoint.pending_bytes += reservation.uncached_bytes

    def _give_back(self, reservation: Reservation) -> None:
        endpoint = reservation.endpoint
        del endpoint.reservations[reservation]
        endpoint.unscraped_reservations.discard(reservation)
        self.reserved_requests -= 1
        reply_tokens = reservation.outcome.output_tokens if reservation.outcome else 0
        self.index.unpin(reservation, self.clock(), int(reply_tokens * self.bytes_per_token))
        if reservation.first_token_at_s is None:
            endpoint.pending_bytes -= reservation.uncached_bytes
