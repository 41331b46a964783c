"""The way in to routing: finds a request's pool, checks its tenant's rights and quota, and hands it over."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from msgspec.structs import replace

from routing.admission.quotas import Quotas
from routing.affinity.stored_responses import StoredResponses
from routing.config.pool import Tenant
from routing.model.observers import AttemptObserver, RequestObserver
from routing.model.outcome import Reason, Refusal
from routing.model.request import Request, Ticket
from routing.policies.interface import PolicyFactory
from routing.policies.registry import BUILT_IN_POLICIES
from routing.queue.submission import Submission
from routing.scheduling.fallbacks import Fallbacks
from routing.scheduling.pool import Pending, Pool, PoolSnapshot
from routing.scheduling.rescues import Rescues
from routing.scheduling.reservation import Reservation
from routing.scheduling.suspects import Suspects


class Router:
    """`wake_at` asks the caller to run `tick` at that time or sooner. Only the earliest wish needs keeping.

    `find_policy` gives the policy for a value of `traffic.algorithm`. Budgets follow the calendar by `unix_time`.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        rng: Random,
        wake_at: Callable[[float], None],
        find_policy: Callable[[str], PolicyFactory] = BUILT_IN_POLICIES.__getitem__,
        unix_time: Callable[[], float] | None = None,
    ) -> None:
        self.clock = clock
        self.pools: dict[str, Pool] = {}
        self.quotas = Quotas(clock, unix_time or clock)
        self.responses = StoredResponses()
        self.fallbacks = Fallbacks(self.pools, self.responses)
        self.rescues = Rescues(clock, wake_at)
        self.observers: list[RequestObserver] = []
        self.body_fields: frozenset[str] = frozenset()  # Those that hold callers' keys.
        self._new_pool = partial(
            Pool,
            clock=clock,
            rng=rng,
            wake_at=wake_at,
            find_policy=find_policy,
            observers=self.observers,
            responses=self.responses,
            other_pools=self.fallbacks,
        )
        self._attempt_observers: list[AttemptObserver] = []
        self._pool_of_model: dict[str, Pool] = {}
        self._catch_all: Pool | None = None
        self._suspects = Suspects(self.pools, clock, wake_at, self._admit, self.cancel)
        self._draining = False
        self._drained_names: frozenset[str] = frozenset()
        self._removed_pools: list[Pool] = []

    def observe_attempts(self, observer: AttemptObserver) -> None:
        self._attempt_observers.append(observer)
        for pool in self.pools.values():
            pool.report_attempts_to(self._attempt_observers)

    def update(
        self,
        snapshots: Sequence[PoolSnapshot],
        tenants: Sequence[Tenant] = (),
        on_swapped: Callable[[], None] = lambda: None,
    ) -> None:
        """Swaps in the whole configuration. A pool that keeps its name keeps what it has learned.

        `on_swapped` runs once the pools have their endpoints, and before any request is sent to one.
        """
        earlier = dict(self.pools)
        self.pools.clear()
        for snapshot in snapshots:
            if not (pool := earlier.pop(snapshot.settings.name, None)):
                pool = self._new_pool(snapshot.settings)
                pool.report_attempts_to(self._attempt_observers)
                pool.set_drained(self._drained_names)
            self.pools[pool.name] = pool
            pool.update(snapshot)
        on_swapped()
        if self._draining:
            self.drain()
        self.quotas.configure(tenants)
        self._index_pools()
        for pool in earlier.values():
            self._hand_over_from(pool)
        self._removed_pools = [pool for pool in (*self._removed_pools, *earlier.values()) if pool.bookings.count]

    def set_drained(self, names: frozenset[str]) -> None:
        """Endpoints that are known by any of these get no new requests, in whichever pool they are or come to be."""
        if names != self._drained_names:
            self._drained_names = names
            for pool in self.pools.values():
                pool.set_drained(names)

    def pools_in_use(self) -> list[Pool]:
        """With those that were removed and still have requests."""
        return [*self.pools.values(), *(pool for pool in self._removed_pools if pool.bookings.count)]

    def submit(self, request: Request, on_decided: Callable[[Reservation | Refusal], None]) -> Pending:
        """`on_decided` is called once, perhaps before this returns, unless the submission is cancelled first."""
        now_s = self.clock()
        if hidden := self.responses.refusal(request):
            return self._refused(Ticket.unread(request, now_s), hidden, on_decided)
        if not (pool := self.pool_for(request)):
            return self._refused(Ticket.unread(request, now_s), self._unroutable(request), on_decided)
        charge = self.quotas.admit(request)
        if isinstance(charge, Refusal):
            return self._refused(Ticket.unread(request, now_s, pool.name), charge, on_decided)
        ticket = pool.ticket_for(request, now_s)
        if request.previous_response_id:
            ticket = self.fallbacks.following_response(ticket)
            pool = self.pools[str(ticket.pool)]
        submission: Pending = Submission(ticket, charge, on_decided)
        pool.queue.admit(submission)
        return submission

    def may_fall_back(self, ticket: Ticket) -> bool:
        pool = self.pools.get(str(ticket.pool))
        return bool(pool and pool.may_fall_back(ticket) and self.fallbacks.has_next(ticket))

    def resubmit(self, submission: Pending, on_decided: Callable[[Reservation | Refusal], None]) -> None:
        """For what `Fallbacks` or `Rescues` took back, once the proxy is ready to send it again."""
        submission.on_decided = on_decided
        self._suspects.admit_once_cleared(submission)

    def refusal_of_body(self, request: Request) -> Refusal | None:
        """What an API key's request would get whatever its body says, so that the body need not be read."""
        return self.quotas.refusal(request) if request.authenticated else None

    def turn_away(self, request: Request, refusal: Refusal) -> None:
        """Records a request that was refused before it could be submitted."""
        self._refused(Ticket.unread(request, self.clock()), refusal, None)

    def cancel(self, submission: Pending, refusal: Refusal | None = None) -> None:
        """With no refusal, the client left. Harmless once the request is decided."""
        if submission.on_decided:
            if pool := self.pools.get(str(submission.ticket.pool)):
                pool.queue.discard(submission)
            submission.end_unserved(refusal, self.clock(), self.observers)

    def pool_for(self, request: Request) -> Pool | None:
        if request.model:
            return self._pool_of_model.get(request.model) or self._adapter_pool(request.model) or self._catch_all
        if stored := self.responses.find(request.previous_response_id):
            holders = (pool for pool in self.pools.values() if pool.members.at(stored.address))  # It may be renamed.
            if pool := self.pools.get(stored.pool) or next(holders, None):
                return pool
        return self._catch_all or (next(iter(self.pools.values())) if len(self.pools) == 1 else None)

    def tick(self) -> None:
        self.rescues.tick()
        self._suspects.tick()
        for pool in self.pools.values():
            pool.queue.tick()

    def drain(self, keeps_proxy: bool = False) -> None:
        """The picker is stopping: from now on nothing waits. With `keeps_proxy`, its proxy asks no other picker."""
        self._draining = True
        self.rescues.are_on = keeps_proxy  # Any other would bring the request back to our successor.
        for pool in self.pools.values():
            pool.queue.drain()

    def _index_pools(self) -> None:
        pools = list(self.pools.values())
        self._catch_all = next((pool for pool in pools if not pool.settings.models), None)
        self._pool_of_model = {model: pool for pool in reversed(pools) for model in pool.rewrites.rules if model}
        self._pool_of_model |= {model: pool for pool in reversed(pools) for model in pool.settings.models}
        traffic = [pool.settings.traffic for pool in pools]
        keys = [key for rules in traffic for key in (rules.consistent_hash, rules.split and rules.split.key) if key]
        self.body_fields = frozenset(key.body_field for key in keys if key.body_field)

    def _hand_over_from(self, removed: Pool) -> None:
        """Requests that waited in a pool that was removed or renamed go to whichever pool now has their model."""
        for submission in list(removed.queue):
            removed.queue.discard(submission)
            ticket = submission.ticket
            if pool := self.pool_for(ticket.request):
                submission.ticket = replace(pool.ticket_for(ticket.request, ticket.arrived_at_s), passed=ticket.passed)
                pool.queue.admit(submission)
            else:
                self._refuse_as_removed(submission)
        removed.update(PoolSnapshot(removed.settings, ()))

    def _admit(self, submission: Pending) -> None:
        if pool := self.pools.get(str(submission.ticket.pool)):
            pool.queue.admit(submission)
        else:
            self._refuse_as_removed(submission)

    def _refuse_as_removed(self, submission: Pending) -> None:
        refusal = Refusal(Reason.NO_ENDPOINTS, f"Pool {submission.ticket.pool} was removed.", retry_after_s=1)
        submission.end_unserved(refusal, self.clock(), self.observers)

    def _refused(
        self, ticket: Ticket, refusal: Refusal, on_decided: Callable[[Reservation | Refusal], None] | None
    ) -> Pending:
        submission: Pending = Submission(ticket, None, on_decided)
        submission.end_unserved(refusal, ticket.arrived_at_s, self.observers)
        return submission

    def _adapter_pool(self, model: str) -> Pool | None:
        for pool in self.pools.values():
            if model in pool.adapters:
                return pool
        return None

    def _unroutable(self, request: Request) -> Refusal:
        if not self.pools:
            return Refusal(Reason.NO_ENDPOINTS, "The picker has not listed its pools yet.", retry_after_s=1)
        if not request.model:
            return Refusal(Reason.INVALID_BODY, "The request names no model, so no pool can be chosen.")
        return Refusal(Reason.UNKNOWN_MODEL, f"The model {request.model[:200]!r} does not exist.")
