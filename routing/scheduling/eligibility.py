"""Which endpoints may take a request. One list of filters serves the first choice, its fallbacks and its prefiller."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from routing.config.pool import PoolSettings
from routing.health.pool_health import PoolHealth
from routing.model.endpoint import Endpoint
from routing.model.outcome import Reason, Refusal
from routing.model.placement import Narrowing, Wait
from routing.model.request import Request, Ticket
from routing.model.views import EndpointView
from routing.scheduling.members import Members

Keep = Callable[[list[Endpoint]], list[Endpoint]]

QUARANTINED = Refusal(
    Reason.QUARANTINED, "Servers went down as they got this prompt, so for now it goes to no other.", retry_after_s=10
)


class _Strength(IntEnum):
    MILD = 0  # Consistent hashing ignores it.
    STRONG = 1  # Those that it leaves out are still fallbacks.
    FIRM = 2  # They are not.


class _Filter(NamedTuple):
    why: str
    strength: _Strength
    keep: Keep
    if_none: Wait | Refusal | None = None  # Without it, a filter that would leave no endpoint is skipped.


class Eligibility:
    def __init__(
        self, settings: PoolSettings, members: Members, health: PoolHealth, clock: Callable[[], float]
    ) -> None:
        self._settings = settings
        self._members = members
        self._health = health
        self._clock = clock

    def narrow(
        self, ticket: Ticket, candidates: list[Endpoint], narrowed: list[Narrowing]
    ) -> list[Endpoint] | Wait | Refusal:
        """The candidates for the first choice. Each step that leaves some out is added to `narrowed`."""
        weakest = _Strength.MILD if ticket.hash_key is None else _Strength.STRONG
        for step in self._filters(ticket, may_probe=True):
            kept = step.keep(candidates) if step.strength >= weakest else candidates
            if not kept and step.if_none:
                return step.if_none
            if 0 < len(kept) < len(candidates):
                narrowed.append(Narrowing(step.why, candidates, kept))
                candidates = kept
        return candidates

    def usable(self, ticket: Ticket, candidates: list[Endpoint]) -> list[Endpoint]:
        """Those that can be a fallback or a prefiller. One that is merely busy is better than failing."""
        for step in self._filters(ticket, may_probe=False):
            if step.strength is _Strength.FIRM:
                candidates = step.keep(candidates)
        return candidates

    def can_serve(self, endpoint: Endpoint, ticket: Ticket) -> bool:
        """Whether it is worth keeping a request on this endpoint's side of a split."""
        if endpoint.address == ticket.taken_from or self._health.backlogs.is_overdue(endpoint, ticket, self._clock()):
            return False
        is_unlisted = self._health.missing_models.is_unlisted
        return self.works(endpoint, ticket) and not is_unlisted(ticket.model, endpoint.address)

    def works(self, endpoint: Endpoint, ticket: Ticket) -> bool:
        """Or is due a probe."""
        now_s = self._clock()
        return self._health.admits(endpoint, ticket, now_s) and not endpoint.health.is_refusing(now_s)

    def has_slot(self, endpoint: EndpointView) -> bool:
        limit = self._settings.limits.max_concurrent_requests
        if limit is None:
            return True
        in_flight = len(endpoint.attempts)
        for sibling in endpoint.siblings:  # The limit is the server's.
            in_flight += len(sibling.attempts)
        return in_flight < limit

    def _filters(self, ticket: Ticket, may_probe: bool) -> Iterator[_Filter]:
        """In order, those that could leave anything out. Usually there are none."""
        request = ticket.request
        settings = self._settings
        now_s = self._clock()
        if request.subset is not None:
            message = f"No endpoint that serves pool {settings.name} is in the proxy's subset."
            refusal = Refusal(Reason.NO_ENDPOINTS, message, retry_after_s=1)
            yield _Filter("outside the subset", _Strength.FIRM, _where(partial(in_subset, request)), refusal)
        if request.rank_index is not None:
            is_named = _where(lambda e: e.rank_index in (None, request.rank_index))
            yield _Filter("not the rank that the request names", _Strength.FIRM, is_named)
        health = self._health
        if crashed := health.quarantined.addresses(ticket, now_s):
            yield _Filter("in quarantine", _Strength.FIRM, _where(lambda e: e.address in crashed), QUARANTINED)
        if ticket.taken_from:
            yield _Filter("gave it no answer", _Strength.FIRM, _where(lambda e: e.address != ticket.taken_from))
        if troubled := health.troubled:
            works = _where(lambda e: health.admits(e, ticket, now_s) if may_probe else not e.health.ejected)
            yield _Filter("set aside for failing", _Strength.FIRM, works)
            yield _Filter("keeps refusing", _Strength.STRONG, _where(lambda e: not e.health.is_refusing(now_s)))
        if lacking := health.missing_models.lacking(ticket, now_s):
            yield _Filter("lacks this model", _Strength.STRONG, _where(lambda e: e.address not in lacking))
        if failed := health.to_avoid.addresses(ticket, now_s):
            yield _Filter("has just failed this prompt", _Strength.STRONG, _where(lambda e: e.address not in failed))
        if troubled:
            # Some engines count cached prefixes as use, so one that holds the prompt keeps it.
            has_room = _where(lambda e: not e.health.kv_cache_stuck or health.is_home(e, ticket))
            yield _Filter("its KV cache is full with nothing running", _Strength.STRONG, has_room)
        if settings.limits.max_concurrent_requests and not request.bodyless:
            yield _Filter("at maxConcurrentRequests", _Strength.FIRM, _where(self.has_slot), Wait.SLOT)
        if health.backlogs.full and (overdue := health.backlogs.overdue(ticket, now_s)):
            yield _Filter("its answers are overdue", _Strength.STRONG, _where(lambda e: e not in overdue))
        if troubled:
            yield _Filter("was busy or gave no answer", _Strength.MILD, _where(lambda e: not e.health.is_busy(now_s)))
        if now_s < self._members.last_joined_at_s + settings.warm_up:
            yield _Filter("warming up", _Strength.MILD, partial(_within_warm_up_share, settings.warm_up, now_s))


def in_subset(request: Request, endpoint: EndpointView) -> bool:
    return request.subset is None or endpoint.address in request.subset or endpoint.host in request.subset


def _where(test: Callable[[Endpoint], bool]) -> Keep:
    return lambda candidates: list(filter(test, candidates))


def _within_warm_up_share(warm_up_s: float, now_s: float, candidates: list[Endpoint]) -> list[Endpoint]:
    """A new endpoint's load may rise, over the warm-up, to that of the mean warm one."""
    warm = [len(e.attempts) for e in candidates if now_s - e.joined_at_s >= warm_up_s]
    if not warm:
        return candidates
    attempts_per_s = sum(warm) / len(warm) / warm_up_s

    def has_room(endpoint: Endpoint) -> bool:
        age_s = now_s - endpoint.joined_at_s
        return age_s >= warm_up_s or len(endpoint.attempts) <= age_s * attempts_per_s

    return list(filter(has_room, candidates))
