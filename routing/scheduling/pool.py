"""One pool: its parts put together, and each request taken from its ticket to a reservation or a refusal."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

from msgspec.structs import replace

from routing.affinity.affinities import Affinities
from routing.affinity.rewrites import Rewrites
from routing.affinity.stored_responses import StoredResponses
from routing.config.pool import PoolSettings, Split
from routing.health.pool_health import PoolHealth
from routing.kv_cache.cache_model import CacheModel
from routing.kv_cache.prefix_index import PrefixIndex
from routing.latency.model import LatencyModel
from routing.model.endpoint import Attempt, Endpoint, EndpointSpec
from routing.model.load import Load
from routing.model.observers import AttemptObserver, RequestObserver, tell, tell_ended
from routing.model.outcome import Reason, Refusal
from routing.model.placement import UNPLACED, Choice, Placement
from routing.model.record import RequestRecord
from routing.model.request import FailedAttempt, Passed, Request, Ticket
from routing.policies.interface import PolicyFactory
from routing.policies.scored.policy import Scored
from routing.queue.saturation import saturation
from routing.queue.submission import Submission
from routing.queue.wait_queue import WaitQueue
from routing.scheduling.bookings import Bookings
from routing.scheduling.eligibility import Eligibility
from routing.scheduling.members import Members
from routing.scheduling.peer_pull import pull_source
from routing.scheduling.placer import Placer
from routing.scheduling.reservation import PoolParts, Reservation
from routing.scheduling.shedding import shed
from routing.scheduling.stages import Stages

Pending = Submission[Reservation]


class OtherPools(Protocol):
    """Those that a request may fall back to."""

    def would_take(self, ticket: Ticket) -> bool: ...

    def take(self, submission: Pending, passed: Passed) -> bool:
        """False if none of them can."""


@dataclass(frozen=True, slots=True)
class PoolSnapshot:
    settings: PoolSettings
    endpoints: tuple[EndpointSpec, ...]


@dataclass(slots=True)
class _PolicyView:
    """See `PoolView`."""

    settings: PoolSettings
    endpoints: Mapping[str, Endpoint]
    cache: CacheModel
    clock: Callable[[], float]
    rng: Random
    latency: LatencyModel
    _queue: WaitQueue[Reservation]

    @property
    def held_requests(self) -> int:
        return self._queue.held_by_choice


class Pool:
    """Choosing an endpoint and booking it are one step, so a burst cannot herd."""

    def __init__(
        self,
        settings: PoolSettings,
        clock: Callable[[], float],
        rng: Random,
        wake_at: Callable[[float], None],
        find_policy: Callable[[str], PolicyFactory],
        observers: Sequence[RequestObserver],
        responses: StoredResponses,
        other_pools: OtherPools,
    ) -> None:
        self.name = settings.name
        self.settings = settings
        self.clock = clock
        self.members = Members()
        self.endpoints = self.members.by_id
        self.cache = CacheModel(PrefixIndex())
        self.affinities = Affinities(rng, responses)
        self.health = PoolHealth(clock, self.cache, self.members)
        self.rewrites = Rewrites(())
        self.queue: WaitQueue[Reservation] = WaitQueue(settings, clock, wake_at, self)
        self.bookings = Bookings(clock, self.cache, self.health, self.queue.poke)
        self.running: dict[RequestRecord, None] = {}  # This replica's requests in flight.
        self.adapters: frozenset[str] = frozenset()  # LoRA adapters that its endpoints list beside its models.
        self.split_since_s = clock()  # When the weights last changed.
        self._find_policy = find_policy
        self._observers = observers
        self._other_pools = other_pools
        self._attempt_observers: Sequence[AttemptObserver] = ()
        self._snapshot: PoolSnapshot | None = None
        self._steered: Split | None = None
        self._drained_names: frozenset[str] = frozenset()
        self._keeps_billing_line = False  # As the engine that was scraped last does.
        latency = LatencyModel(self.cache, clock)
        self._view = _PolicyView(settings, self.endpoints, self.cache, clock, rng, latency, self.queue)
        self._stage_policy = Scored(self._view)
        self._policy_factory = find_policy(settings.traffic.algorithm)
        self._policy = self._policy_factory(self._view)
        self._assemble()

    @property
    def latency(self) -> LatencyModel:
        return self._view.latency

    def update(self, snapshot: PoolSnapshot) -> None:
        if snapshot == self._snapshot:
            return
        self._snapshot = snapshot
        self.settings = self._view.settings = self.queue.settings = snapshot.settings
        rewrites = Rewrites(self.settings.model_rewrites)
        if rewrites.rules != self.rewrites.rules:
            self.rewrites = rewrites
            for submission in self.queue:
                submission.ticket = self.affinities.rewritten(submission.ticket, rewrites)
        turnover = self.members.replace({spec.id: spec for spec in snapshot.endpoints}, self.clock())
        for endpoint in turnover.left:
            self.health.remove(endpoint)
            self.cache.remove(endpoint)
        for endpoint in turnover.joined:
            self.cache.add(endpoint)
        if (factory := self._find_policy(self.settings.traffic.algorithm)) is not self._policy_factory:
            self._policy_factory = factory
            self._policy = factory(self._view)
        self._assemble()
        self.set_drained(self._drained_names)

    def set_drained(self, names: frozenset[str]) -> None:
        self._drained_names = names
        self.members.drain(names, self.clock())
        self.steer(self._steered)

    def steer(self, split: Split | None) -> None:
        """Puts a rollout's weights in place of the configured split."""
        self._steered = split
        was_empty = not self.members.in_service
        in_force = split or self.settings.traffic.split
        if in_force != self.members.split:
            self.split_since_s = self.clock()
        self.members.regroup(self.settings.traffic, in_force)
        self.queue.pool_changed(was_empty)

    def report_attempts_to(self, observers: Sequence[AttemptObserver]) -> None:
        self._attempt_observers = observers
        self._assemble()

    def list_models(self, by_address: Mapping[str, Collection[str]], adapters: frozenset[str]) -> None:
        """What the endpoints that have been asked say that they serve."""
        self.health.missing_models.listed(by_address)
        self.adapters = adapters

    def ticket_for(self, request: Request, arrived_at_s: float) -> Ticket:
        if request.prompt.billing_key and self._keeps_billing_line:
            request = replace(request, prompt=request.prompt.with_billing_line())
        return self.affinities.ticket_for(request, arrived_at_s, self.settings, self.rewrites)

    def scraped(self, endpoint: Endpoint, load: Load) -> None:
        if endpoint not in self.members:
            return
        earlier = endpoint.load
        gap_s = self.clock() - endpoint.scraped_at_s if earlier else 0
        self._keeps_billing_line = load.keeps_billing_line
        endpoint.scraped(load, self.clock())
        self.health.scraped(endpoint, load, earlier, gap_s)
        self.cache.learn_from_scrape(endpoint, load)
        tell(self._learners, "scraped", endpoint)
        self.queue.poke()

    def reached(self, endpoint: Endpoint, reachable: bool) -> None:
        if endpoint in self.members:
            self.health.reached(endpoint, reachable)

    # What `Fallbacks` asks of a pool.

    def may_fall_back(self, ticket: Ticket) -> bool:
        """A quick first look. A request that has fallen back may have more of an earlier pool's list to try."""
        return bool(self.settings.fallback_to or ticket.passed)

    def is_tied_here(self, ticket: Ticket) -> bool:
        return bool(ticket.request.previous_response_id) or self.is_pinned(ticket)

    def crashed_by(self, ticket: Ticket) -> Collection[str]:
        return self.health.quarantined.addresses(ticket, self.clock())

    def is_left_standing(self, ticket: Ticket, crashed: Collection[str]) -> bool:
        """Whether servers that never got the prompt still work, so that it may be why the others went down."""
        return bool(crashed) and not self._is_failing(ticket, apart_from=crashed)

    def is_worth_trying(self, ticket: Ticket) -> bool:
        return not self._is_failing(ticket) if self.members.in_service else self.settings.queue.empty_pool_timeout > 0

    def _is_failing(self, ticket: Ticket, apart_from: Collection[str] = ()) -> bool:
        works = self._eligibility.works
        return not any(e.address not in apart_from and works(e, ticket) for e in self.members.in_service)

    # What the wait queue asks of its pool. See `Gate`.

    @property
    def endpoints_in_service(self) -> int:
        return len(self.members.in_service)

    def saturation(self) -> float:
        queue = self.settings.queue
        stages = self.members.in_service, self.members.prefillers_in_service()
        return saturation(queue, *stages, self.queue.held_by_choice, self.cache.bytes_per_token, self.clock())

    def has_slot(self, pinned: bool) -> bool:
        endpoints = self.members.answering.endpoints if pinned else self.members.in_service
        return any(map(self._eligibility.has_slot, endpoints))

    def is_pinned(self, ticket: Ticket) -> bool:
        return bool(self._placer.pinned(ticket))

    def tokens_of(self, ticket: Ticket) -> float:
        return ticket.request.prompt.size_bytes / self.cache.bytes_per_token + self.cache.reply_tokens

    def place(self, submission: Pending, may_hold: bool, waited_s: float, is_first: bool) -> Placement:
        ticket = submission.ticket
        self.health.review()
        if submission.placement is UNPLACED and (refusal := shed(self._view, ticket, self.members.in_service)):
            return Placement(refusal)
        # With nowhere else to go, a failing endpoint is still better than none.
        may_leave = self.health.troubled and self.members.in_service and self.may_fall_back(ticket)
        if may_leave and self._is_failing(ticket) and self._other_pools.would_take(ticket):
            return Placement(Refusal(Reason.NO_ENDPOINTS, f"Every endpoint of pool {self.name} is failing.", 1))
        may_hold = may_hold and ticket.request.may_be_held
        submission.placement = self._placer.place(ticket, submission.placement, may_hold, waited_s, is_first)
        return submission.placement

    def grant(self, submission: Pending, choice: Choice) -> None:
        ticket = submission.ticket
        side = submission.placement.side
        now_s = self.clock()
        endpoint = self.endpoints[choice.ranked[0].id]
        attempt = Attempt(ticket, endpoint, side, now_s)
        helpers = self._stages.helpers_for(attempt)
        if self.settings.kv_offload.peer_pull:
            computing = helpers.computing(attempt)
            computing.pull_from = pull_source(self.cache, self.members, computing.endpoint, ticket)
        self.bookings.book(attempt)
        for helper in helpers.attempts:
            self.bookings.book(helper)
        record = submission.record(now_s)
        reservation = Reservation(self._parts, record, choice, attempt, helpers, submission.charge)
        self.running[record] = None
        tell(self._observers, "started", record)
        submission.decide(reservation)

    def refuse(self, submission: Pending, refusal: Refusal) -> None:
        reason = refusal.reason
        is_pools_trouble = reason.status in (429, 503) and reason is not Reason.QUARANTINED
        may_leave = is_pools_trouble and self.may_fall_back(submission.ticket)
        if not (may_leave and self._other_pools.take(submission, self._passed_by(submission, reason))):
            submission.end_unserved(refusal, self.clock(), self._observers)

    def _passed_by(self, submission: Pending, reason: Reason) -> Passed:
        silent = [submission.taken_back.endpoint] if submission.taken_back else []
        failures = tuple(FailedAttempt(endpoint.name, self.members.side_of(endpoint), None) for endpoint in silent)
        return Passed.by(submission.ticket, reason.code, failures)

    def _ended(self, record: RequestRecord) -> None:
        del self.running[record]
        self.queue.served(record, self.cache.bytes_per_token)
        tell_ended(self._observers, record)

    def _assemble(self) -> None:
        """Makes the parts that hold nothing but the current settings and policy."""
        policy = self._policy
        self.cache.configure(self.settings, policy.capacity_scale)
        predicts = policy.uses_latency_model or self.settings.traffic.predicts_latency
        if not predicts:  # It would miss the ends of the attempts that it has.
            self._view.latency = LatencyModel(self.cache, self.clock)
        self._learners = (self._view.latency, policy) if predicts else (policy,)
        self.bookings.report_to((*self._learners, self.affinities, *self._attempt_observers))
        self._eligibility = Eligibility(self.settings, self.members, self.health, self.clock)
        self._placer = Placer(self._view, self.members, self._eligibility, self.affinities, policy)
        self._stages = Stages(self._view, self.members, self._eligibility, self._stage_policy)
        self._parts = PoolParts(
            self.clock, self.members, self.bookings, self.health, self._placer, policy, self._ended, self.running.pop
        )
