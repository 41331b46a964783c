"""Bounds how many requests an endpoint gets while it may have hung. Finding a stall takes a second or more.

An endpoint's backlog is the requests that its engine has shown no sign of. A request leaves it when it or a later one
is answered, or when the engine makes progress and counts it. With a few in it and an answer overdue, the endpoint is
passed over until its next progress. That may be a moment later, so a false alarm costs little.

Until then a hang cannot be told from a burst. So of an endpoint's unanswered requests only a few are at risk. The rest
are watched, and taken back if it proves to have hung. See `routing.scheduling.rescues`.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice, takewhile
from statistics import median
from typing import NamedTuple

from routing.health.stalls import SHORTEST_STALL_S, Stalls, awaits_first_token
from routing.kv_cache.views import CacheView
from routing.kv_cache.work import prefill_work, work_of
from routing.model.endpoint import Attempt, Endpoint
from routing.model.load import Load
from routing.model.request import Ticket

FULL_BACKLOG = 3
SLACK = 2  # An answer is overdue after this many times as long as usual.
SLOW_INTAKE_BYTES_PER_S = 2**20  # Large bodies are mostly media, which a server decodes before its engine counts them.


class _Pace(NamedTuple):
    """Of the pool's recent answers."""

    usual_s: float  # Their median.
    s_per_work: float  # The quickest. The others spent some of their time on more than prefill.


@dataclass(slots=True)
class _Backlog:
    waiting: dict[Attempt, None] = field(default_factory=dict)  # In booking order.
    at_risk: set[Attempt] = field(default_factory=set)  # Until they are answered, even if the engine has them.
    # When each of the last few was booked whose client gave up. They count until the engine gets as far.
    abandoned_s: deque[float] = field(default_factory=lambda: deque(maxlen=FULL_BACKLOG))
    advanced_at_s: float = float("-inf")
    scrape_gap_s: float = 0.0

    @property
    def size(self) -> int:
        return len(self.waiting) + len(self.abandoned_s)

    @property
    def waiting_bytes(self) -> int:
        """Of the first few, any of which would advance it."""
        return sum(attempt.ticket.request.body_bytes for attempt in islice(self.waiting, FULL_BACKLOG + 1))


class Backlogs:
    def __init__(self, cache: CacheView, stalls: Stalls) -> None:
        self.full: set[Endpoint] = set()
        self._cache = cache
        self._stalls = stalls
        self._of: defaultdict[Endpoint, _Backlog] = defaultdict(_Backlog)
        self._pace: _Pace | None = None
        self._engines_count_tokens = False

    def booked(self, attempt: Attempt) -> None:
        endpoint = attempt.endpoint
        load = endpoint.load
        counts_tokens = load.generated_tokens_total is not None if load else self._engines_count_tokens
        # Work on a reply that is not streamed shows only in the engine's count of tokens.
        if (attempt.ticket.request.streamed or counts_tokens) and awaits_first_token(attempt):
            backlog = self._of[endpoint]
            backlog.waiting[attempt] = None
            if len(backlog.at_risk) + len(backlog.abandoned_s) < FULL_BACKLOG:
                backlog.at_risk.add(attempt)
            if backlog.size >= FULL_BACKLOG:
                self.full.add(endpoint)

    def abandoned(self, attempt: Attempt) -> None:
        """Before `ended`."""
        backlog = self._of.get(attempt.endpoint)
        if backlog and (attempt in backlog.waiting or attempt in backlog.at_risk):
            backlog.abandoned_s.append(attempt.booked_at_s)

    def ended(self, attempt: Attempt) -> None:
        if backlog := self._of.get(attempt.endpoint):
            backlog.at_risk.discard(attempt)
            if attempt in backlog.waiting:
                del backlog.waiting[attempt]
                self._recount(attempt.endpoint, backlog)

    def answered(self, attempt: Attempt, now_s: float) -> None:
        if backlog := self._of.get(attempt.endpoint):
            backlog.at_risk.discard(attempt)
            self._reached(attempt, backlog, now_s)

    def scraped(self, endpoint: Endpoint, load: Load, made_progress: bool, gap_s: float) -> None:
        """`gap_s` is the time since the scrape before."""
        self._engines_count_tokens |= load.generated_tokens_total is not None
        backlog = self._of[endpoint]
        backlog.scrape_gap_s = gap_s
        counted = list(islice(endpoint.attempts, load.running_requests + load.queued_requests))
        if made_progress and counted:
            self._reached(counted[-1], backlog, endpoint.scraped_at_s)

    def needs_watching(self, attempt: Attempt) -> bool:
        """For one that has just been booked."""
        backlog = self._of.get(attempt.endpoint)
        return backlog is not None and attempt not in backlog.at_risk and attempt in backlog.waiting

    def stands_still(self, endpoint: Endpoint, now_s: float) -> bool:
        """A quick first look, for `is_stuck`."""
        if not (backlog := self._of.get(endpoint)) or now_s - backlog.advanced_at_s < SHORTEST_STALL_S:
            return False
        return endpoint.health.stalled or endpoint.health.asleep or backlog.size > FULL_BACKLOG

    def is_stuck(self, attempt: Attempt, now_s: float) -> bool:
        """Whether its endpoint has stood still for longer than a pause, a scrape or a prefill explains."""
        endpoint = attempt.endpoint
        if not self.stands_still(endpoint, now_s) or not (pace := self._current_pace()):
            return False
        backlog = self._of[endpoint]
        has_stopped = endpoint.health.stalled or endpoint.health.asleep
        if not (has_stopped or attempt in backlog.waiting):
            return False
        oldest = next(iter(backlog.waiting), attempt)
        answer_s = pace.usual_s + pace.s_per_work * work_of(oldest, self._cache.bytes_per_token)
        if not has_stopped:
            answer_s += backlog.waiting_bytes / SLOW_INTAKE_BYTES_PER_S
        still_s = now_s - max(attempt.booked_at_s, backlog.advanced_at_s)
        return still_s > max(SHORTEST_STALL_S, SLACK * backlog.scrape_gap_s, SLACK * answer_s)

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
        oldest = next(iter(self._of[endpoint].waiting))
        silent_s = now_s - max(oldest.booked_at_s, self._stalls.progress_at(endpoint))
        unexplained_work = (silent_s / SLACK - pace.usual_s) / pace.s_per_work
        if unexplained_work <= 0:
            return False
        # A long prefill may explain the silence. Even then, a request waits no longer than moving would cost it.
        is_explained = unexplained_work <= work_of(oldest, self._cache.bytes_per_token)
        return not is_explained or unexplained_work > self._work_of_moving(ticket, endpoint)

    def _reached(self, attempt: Attempt, backlog: _Backlog, now_s: float) -> None:
        """The engine has got as far as this attempt, so it has those before it too."""
        for seen in list(takewhile(lambda each: each.booked_at_s <= attempt.booked_at_s, backlog.waiting)):
            del backlog.waiting[seen]
            backlog.advanced_at_s = now_s
        if backlog.abandoned_s:
            later_s = (booked_at_s for booked_at_s in backlog.abandoned_s if booked_at_s > attempt.booked_at_s)
            backlog.abandoned_s = deque(later_s, FULL_BACKLOG)
        self._recount(attempt.endpoint, backlog)

    def _recount(self, endpoint: Endpoint, backlog: _Backlog) -> None:
        if not backlog.waiting or backlog.size < FULL_BACKLOG:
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
