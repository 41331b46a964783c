"""The way in to routing: finds a request's pool, checks its tenant's quota, and hands it over."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from routing.admission.quotas import Quotas
from routing.config.pool import Tenant
from routing.model.request import Reason, Refusal, Request
from routing.model.reservation import Observer, Reservation, Ticket, tell
from routing.policies.registry import PolicyFactory
from routing.scheduling.pool import Pool, PoolSnapshot


class Router:
    """`wake_at` asks the caller to run `tick` at that time or sooner. Only the earliest wish needs keeping."""

    def __init__(
        self,
        clock: Callable[[], float],
        rng: Random,
        wake_at: Callable[[float], None],
        policy_factory: PolicyFactory | None = None,
    ) -> None:
        self.clock = clock
        self.pools: dict[str, Pool] = {}
        self.quotas = Quotas(clock)
        self.observers: list[Observer] = [self.quotas]
        self.body_fields: frozenset[str] = frozenset()  # Those that hold callers' keys.
        self._new_pool = partial(
            Pool, clock=clock, rng=rng, wake_at=wake_at, observers=self.observers, policy_factory=policy_factory
        )
        self._pool_of_model: dict[str, Pool] = {}
        self._catch_all: Pool | None = None
        self._draining = False

    def update(self, snapshots: Sequence[PoolSnapshot], tenants: Sequence[Tenant] = ()) -> None:
        """Swaps in the whole configuration. A pool that keeps its name keeps what it has learned."""
        earlier, self.pools = self.pools, {}
        for snapshot in snapshots:
            name = snapshot.settings.name
            self.pools[name] = earlier.pop(name) if name in earlier else self._new_pool(snapshot.settings)
            self.pools[name].update(snapshot)
        for pool in earlier.values():
            pool.update(PoolSnapshot(pool.settings, ()))
            pool.queue.flush(Refusal(Reason.NO_ENDPOINTS, f"Pool {pool.name} was removed."))
        if self._draining:
            self.drain()
        self.quotas.configure(tenants)
        pools = list(self.pools.values())
        self._catch_all = next((pool for pool in pools if not pool.settings.models), None)
        self._pool_of_model = {model: pool for pool in reversed(pools) for model in pool.rewrites.rules if model}
        self._pool_of_model |= {model: pool for pool in reversed(pools) for model in pool.settings.models}
        traffic = [pool.settings.traffic for pool in pools]
        keys = [key for rules in traffic for key in (rules.consistent_hash, rules.split and rules.split.key) if key]
        self.body_fields = frozenset(key.body_field for key in keys if key.body_field)

    def submit(self, request: Request, on_decided: Callable[[Reservation | Refusal], None]) -> Ticket:
        """`on_decided` is called once, perhaps before this returns, unless the ticket is cancelled first."""
        pool = self.pool_for(request)
        ticket = Ticket(request, self.clock(), on_decided, pool, request.model, priority=request.priority or 0)
        if pool is None:
            refusal = self._unroutable(request)
            tell(self.observers, lambda observer: observer.refused(ticket, refusal))
            ticket.decide(refusal)
        elif over_quota := self.quotas.admit(ticket):
            pool.refuse(ticket, over_quota)
        else:
            pool.submit(ticket)
        return ticket

    def pool_for(self, request: Request) -> Pool | None:
        if request.model:
            return self._pool_of_model.get(request.model) or self._adapter_pool(request.model) or self._catch_all
        for pool in self.pools.values():
            if request.previous_response_id in pool.responses:
                return pool
        return self._catch_all or (next(iter(self.pools.values())) if len(self.pools) == 1 else None)

    def tick(self) -> None:
        for pool in self.pools.values():
            pool.queue.tick()

    def drain(self) -> None:
        """The picker is stopping: from now on nothing waits."""
        self._draining = True
        for pool in self.pools.values():
            pool.queue.drain()

    def _adapter_pool(self, model: str) -> Pool | None:
        for pool in self.pools.values():
            if model in pool.adapters:
                return pool
        return None

    def _unroutable(self, request: Request) -> Refusal:
        if not self.pools:
            return Refusal(Reason.NO_ENDPOINTS, "The picker has not listed its pools yet.")
        if not request.model:
            return Refusal(Reason.NO_MODEL, "The request names no model, so no pool can be chosen.", None)
        return Refusal(Reason.UNKNOWN_MODEL, f"The model {request.model[:200]!r} does not exist.", None)
