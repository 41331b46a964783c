"""A pool's endpoints: the condition of each, and the trouble that it makes."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from epp.common.turns import in_turns
from epp.discovery.scrape.scraper import Scraper
from epp.kv_events.reader import KvEventsReader
from epp.telemetry.admin.troubles import Trouble
from epp.telemetry.admin.words import listed
from epp.upstream.access import AccessProblems
from routing.model.endpoint import Endpoint
from routing.scheduling.pool import Pool

MAX_ENDPOINTS = 200  # Shown of one pool.
_WELL = ("healthy", "warming up")
_IMPAIRED = ("busy", "no metrics", "KV cache full")  # It may still serve. With any other health it cannot.


class Condition(Struct, frozen=True, gc=False):
    endpoint: Endpoint
    health: str
    out_of_service: str | None
    scrape_problem: str | None
    access_problem: str | None
    kv_events_problem: str | None

    @property
    def can_serve(self) -> bool:
        return self.health in _WELL or self.health in _IMPAIRED

    @property
    def is_troubled(self) -> bool:
        """One that is out of service may have been stopped on purpose."""
        return self.health not in _WELL and not self.out_of_service


@dataclass(frozen=True)
class Endpoints:
    scraper: Scraper
    kv_events: KvEventsReader
    access: AccessProblems

    async def conditions(self, pool: Pool) -> list[Condition]:
        pool.health.review()
        unweighted = set(pool.members.undrained).difference(pool.members.in_service)
        endpoints = [*pool.endpoints.values(), *pool.members.departed()]
        return [self._condition(pool, endpoint, endpoint in unweighted) async for endpoint in in_turns(endpoints)]

    def _condition(self, pool: Pool, endpoint: Endpoint, is_unweighted: bool) -> Condition:
        now_s = pool.clock()
        access = self.access.of(endpoint) if endpoint.health.reachable else None
        out_of_service = _out_of_service(pool, endpoint) or ("no weight" if is_unweighted else None)
        health = (access and access.health) or _health(endpoint, self.scraper.scrapes(endpoint), now_s)
        if health == "healthy" and not out_of_service and now_s < endpoint.joined_at_s + pool.settings.warm_up:
            health = "warming up"
        return Condition(
            endpoint=endpoint,
            health=health,
            out_of_service=out_of_service,
            scrape_problem=self.scraper.problem_of(endpoint),
            access_problem=access.detail if access else None,
            kv_events_problem=self.kv_events.problem_of(endpoint),
        )


def shown(conditions: Sequence[Condition]) -> list[Condition]:
    """Those in trouble, then those out of service, then the rest, each by name. Of too many, the idlest are cut."""

    def urgency(each: Condition) -> int:
        return 2 if each.is_troubled else 1 if each.out_of_service else 0

    kept = heapq.nlargest(MAX_ENDPOINTS, conditions, key=lambda each: (urgency(each), len(each.endpoint.attempts)))
    return sorted(kept, key=lambda each: (-urgency(each), len(each.endpoint.name), each.endpoint.name))


def row(pool: Pool, condition: Condition, picks: int) -> dict[str, Any]:
    endpoint = condition.endpoint
    load = endpoint.fresh_load(pool.clock()) if endpoint.health.reachable else None
    split = pool.members.split
    offload = pool.cache.of[endpoint].offload if endpoint in pool.members else None
    bytes_per_token = pool.cache.bytes_per_token
    return {
        "name": endpoint.name,
        "address": endpoint.address,
        "rank": endpoint.rank,
        "side": split and endpoint.spec.labels.get(split.label),
        "health": condition.health,
        "can_serve": condition.can_serve,
        "out_of_service": condition.out_of_service,
        "scrape_problem": condition.scrape_problem,
        "access_problem": condition.access_problem,
        "picks": picks,
        "in_flight": len(endpoint.attempts),
        "running": load and load.running_requests,
        "queued": load and load.queued_requests,
        "kv_cache_used": load and load.kv_cache_used_fraction,
        "cache_is_known": pool.cache.events.is_heard(endpoint),
        "kv_events_problem": condition.kv_events_problem,
        "offload_tokens": offload and round(offload.capacity_bytes * offload.capacity_scale / bytes_per_token),
        "cache_hits": load and load.hit_rate,
    }


def serving_count(pool: Pool, conditions: Sequence[Condition]) -> int:
    in_service = set(pool.members.in_service)
    return sum(each.can_serve for each in conditions if each.endpoint in in_service)


def endpoint_troubles(pool: Pool, conditions: Sequence[Condition], serving: int) -> Iterator[Trouble]:
    if not serving:
        yield _outage(pool, conditions)
    by_health = defaultdict[str, list[Condition]](list)
    for each in conditions:
        if each.is_troubled:
            by_health[each.health].append(each)
    for health, alike in by_health.items():
        cause = alike[0].access_problem or alike[0].scrape_problem
        text = f"{health[0].upper()}{health[1:]}: {_names(alike)}" + (f" ({cause})." if cause else ".")
        yield Trouble("warning", text, pool.name)
    if deaf := [each for each in conditions if each.kv_events_problem and each.can_serve and not each.out_of_service]:
        text = f"KV events cannot be followed on {_names(deaf)} ({deaf[0].kv_events_problem})."
        yield Trouble("notice", text, pool.name)


def _outage(pool: Pool, conditions: Sequence[Condition]) -> Trouble:
    settings = pool.settings
    counts = Counter(each.out_of_service or each.health for each in conditions)
    causes = ", ".join(f"{count:,} {state}" for state, count in counts.most_common())
    text = f"No endpoint can serve: {causes or 'the pool has none'}."
    if settings.fallback_to:
        return Trouble("warning", f"{text} Requests fall back to other pools.", pool.name)
    if settings.queue.empty_pool_timeout and not pool.members.in_service:
        return Trouble("warning" if pool.queue else "notice", f"{text} Requests wait for one.", pool.name)
    return Trouble("critical", text, pool.name)


def _names(conditions: Sequence[Condition]) -> str:
    return listed([each.endpoint.name for each in conditions])


def _out_of_service(pool: Pool, endpoint: Endpoint) -> str | None:
    if endpoint not in pool.members:
        return "removed"
    if endpoint in pool.members.drained:
        return "draining" if endpoint.attempts else "drained"
    return None


def _health(endpoint: Endpoint, is_scraped: bool, now_s: float) -> str:
    if not endpoint.health.reachable:
        return "unreachable"
    if endpoint.health.no_such_rank:
        return "no such rank"
    if endpoint.health.asleep:
        return "asleep"
    if endpoint.health.stalled:
        return "stalled"
    if endpoint.health.ejected:
        return "failing"
    if endpoint.health.kv_cache_stuck:
        return "KV cache full"
    if endpoint.health.is_busy(now_s):
        return "busy"
    if is_scraped and not endpoint.fresh_load(now_s):
        return "no metrics"
    return "healthy"
