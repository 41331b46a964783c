"""Bounds how many requests an endpoint gets while it may have hung. Finding a stall takes a second or more.

An endpoint's backlog is the requests that its engine has shown no sign of. A request leaves it when it or a later one
is answered, or when the engine makes progress and counts it. With a few in it and an answer overdue, the endpoint is
passed over until its next progress. That may be a moment later, so a false alarm costs little.
"""

from itertools import islice, takewhile
from statistics import median
from typing import NamedTuple

from routing.health.stalls import Stalls, awaits_first_token
from routing.kv_cache.views import CacheView
from routing.kv_cache.work import prefill_work, work_of
from routing.model.endpoint import Attempt, Endpoint
from routing.model.load import Load
from routing.model.request import Ticket

FULL_BACKLOG = 3
SLACK = 2  # An answer is overdue after this many times as long as usual.


class _Pace(NamedTuple):
    """Of the pool's recent answers."""

    usual_s: float  # Their median.
    s_per_work: float  # The quickest. The others spent some of their time on more than prefill.


class Backlogs:
    def __init__(self, cache: CacheView, stalls: Stalls) -> None:
        self.full: set[Endpoint] = set()
        self._cache = cache
        self._stalls = stalls
        self._of: dict[Endpoint, dict[Attempt, None]] = {}  # In booking order.
        self._pace: _Pace | None = None
        self._engines_count_tokens = False

    def booked(self, attempt: Attempt) -> None:
        endpoint = attempt.endpoint
        load = endpoint.load
        counts_tokens = load.generated_tokens_total is not None if load else self._engines_count_tokens
        # Work on a reply that is not streamed shows only in the engine's count of tokens.
        if (attempt.ticket.request.streamed or counts_tokens) and awaits_first_token(attempt):
            self._of.setdefault(endpoint, {})[attempt] = None
            self._recount(endpoint)

    def ended(self, attempt: Attempt) -> None:
        if attempt in (backlog := self._of.get(attempt.endpoint, {})):
            del backlog[attempt]
            self._recount(attempt.endpoint)

    def reached(self, attempt: Attempt) -> None:
        """The engine has got as far as this attempt, so it has those before it too."""
        if backlog := self._of.get(attempt.endpoint):
            for seen in list(takewhile(lambda each: each.booked_at_s <= attempt.booked_at_s, backlog)):
                del backlog[seen]
            self._recount(attempt.endpoint)

    def scraped(self, endpoint: Endpoint, load: Load, made_progress: bool) -> None:
        self._engines_count_tokens |= load.generated_tokens_total is not None
        counted = list(islice(endpoint.attempts, load.running_requests + load.queued_requests))
        if made_progress and counted:
            self.reached(counted[-1])

    def remove(self, endpoint: Endpoint) -> None:
        self._of.pop(endpoint, None)
        self.full.discard(endpoint)

    def forget_pace(self) -> None:
        """It is worked out again when it is next needed."""
        self._pace = None

    def overdue(self, ticket: Ticket, now_s: float) -> set[Endpoint]:
        return {endpoint for endpoint in self.full if self.is_overdue(endpoint, ticket, now_s)}

    def is_overdue(self, endpoint: Endpoint, ticket: Ticket, now_s: float) -> bool:
        """Whether the request should go elsewhere. A stalled endpoint is ejected instead, and needs its probes."""
        if endpoint not in self.full or endpoint.health.stalled or not (pace := self._current_pace()):
            return False
        oldest = next(iter(self._of[endpoint]))
        silent_s = now_s - max(oldest.booked_at_s, self._stalls.progress_at(endpoint))
        unexplained_work = (silent_s / SLACK - pace.usual_s) / pace.s_per_work
        if unexplained_work <= 0:
            return False
        # A long prefill may explain the silence. Even then, a request waits no longer than moving would cost it.
        is_explained = unexplained_work <= work_of(oldest, self._cache.bytes_per_token)
        return not is_explained or unexplained_work > self._work_of_moving(ticket, endpoint)

    def _recount(self, endpoint: Endpoint) -> None:
        waiting = len(self._of[endpoint])
        if waiting and waiting + self._stalls.abandoned_on(endpoint) >= FULL_BACKLOG:
            self.full.add(endpoint)
        else:
            self.full.discard(endpoint)

    def _current_pace(self) -> _Pace | None:
        if not self._pace and (answers := [answer for answer in self._stalls.answers if answer.seconds]):
            usual_s = median(answer.seconds for answer in answers)
            self._pace = _Pace(usual_s, min(answer.seconds / answer.work for answer in answers))
        return self._pace

    def _work_of_moving(self, ticket: Ticket, endpoint: Endpoint) -> float:
        """The prefill of what only this endpoint holds."""
        cache = self._cache
        here = cache.held_bytes(endpoint, ticket.blocks)
        elsewhere = max((cache.held_bytes(peer, ticket.blocks) for peer in cache.of if peer is not endpoint), default=0)
        return prefill_work(here / cache.bytes_per_token, elsewhere / cache.bytes_per_token) if here > elsewhere else 0
