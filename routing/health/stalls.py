"""Finds endpoints that take requests and make no progress on them.

Progress is a first token, an answer, or a rise in the engine's counters. An endpoint has stalled when it has had none
for much longer than another endpoint has meanwhile needed for as much prefill. So a long prefill, or a fleet that is
all slow, stalls nobody.
"""

from collections import deque
from dataclasses import dataclass

from msgspec import Struct

from routing.kv_cache.views import CacheView
from routing.kv_cache.work import work_of
from routing.model.load import Load
from routing.model.views import AttemptView, EndpointView

SHORTEST_STALL_S = 1.0  # Healthy engines pause too, say to collect garbage.
SLACK = 4  # How many times slower than a peer a healthy endpoint may be.
REMEMBERED_ANSWERS = 32
# Where work on a reply would not show, only clients that give up say that an answer was due.
ABANDONED_TO_JUDGE = 2


class Answer(Struct, frozen=True, gc=False):
    endpoint: EndpointView
    at_s: float
    work: float
    seconds: float


@dataclass(slots=True)
class _Abandoned:
    """The attempts that clients have given up on since an endpoint's last progress."""

    first_booked_at_s: float
    count: int = 0
    work: float = 0.0
    waited_s: float = 0.0  # With overlaps counted once.
    last_at_s: float = float("-inf")


class Stalls:
    def __init__(self, cache: CacheView) -> None:
        self._cache = cache
        self.answers: deque[Answer] = deque(maxlen=REMEMBERED_ANSWERS)
        self._progress_at_s: dict[EndpointView, float] = {}
        self._abandoned: dict[EndpointView, _Abandoned] = {}

    def progressed(self, endpoint: EndpointView, now_s: float) -> None:
        self._progress_at_s[endpoint] = now_s
        self._abandoned.pop(endpoint, None)

    def answered(self, attempt: AttemptView, now_s: float) -> None:
        """With a first token or a whole reply."""
        work = work_of(attempt, self._cache.bytes_per_token)
        self.answers.append(Answer(attempt.endpoint, now_s, work, now_s - attempt.booked_at_s))

    def abandoned(self, attempt: AttemptView, now_s: float) -> None:
        abandoned = self._abandoned.setdefault(attempt.endpoint, _Abandoned(attempt.booked_at_s))
        abandoned.count += 1
        abandoned.work += work_of(attempt, self._cache.bytes_per_token)
        abandoned.waited_s += now_s - max(attempt.booked_at_s, abandoned.last_at_s, self.progress_at(attempt.endpoint))
        abandoned.last_at_s = now_s

    def remove(self, endpoint: EndpointView) -> None:
        self._progress_at_s.pop(endpoint, None)
        self._abandoned.pop(endpoint, None)

    def progress_at(self, endpoint: EndpointView) -> float:
        return self._progress_at_s.get(endpoint, float("-inf"))

    def never_began(self, attempt: AttemptView, now_s: float) -> bool:
        """Whether the endpoint has evidently not computed the attempt's prompt."""
        would_show = attempt.ticket.request.streamed or _counts_tokens(attempt.endpoint, now_s)
        return bool(would_show and self.answers and self.progress_at(attempt.endpoint) <= attempt.booked_at_s)

    def is_overdue(self, endpoint: EndpointView, now_s: float) -> bool | None:
        """None if it has been silent, but no peer's answer shows that to be too long."""
        abandoned = self._abandoned.get(endpoint)
        progress_at_s = self.progress_at(endpoint)
        if not (endpoint.attempts or abandoned) or now_s - progress_at_s < SHORTEST_STALL_S:
            return False
        waiting = [attempt for attempt in endpoint.attempts if awaits_first_token(attempt)]
        if not waiting and not abandoned:
            return False
        abandoned = abandoned or _Abandoned(waiting[0].booked_at_s)
        silent_s = abandoned.waited_s
        if waiting:
            silent_s += now_s - max(waiting[0].booked_at_s, abandoned.last_at_s, progress_at_s)
        if abandoned.count < ABANDONED_TO_JUDGE and not _only_streams_wait(endpoint, waiting):
            if not _counts_tokens(endpoint, now_s):
                return False
            silent_s -= max(0, (now_s if waiting else abandoned.last_at_s) - endpoint.scraped_at_s)
        if silent_s < SHORTEST_STALL_S:
            return False
        work = abandoned.work + sum(work_of(attempt, self._cache.bytes_per_token) for attempt in waiting)
        since_s = max(progress_at_s, abandoned.first_booked_at_s)
        allowed_s = self._allowed_s(endpoint, work, since_s)
        return True if allowed_s is not None and silent_s > allowed_s else None

    def first_token_due_s(self, attempt: AttemptView) -> float | None:
        """How soon an endpoint with nothing else to do must answer, by the pace of its peers."""
        return self._allowed_s(attempt.endpoint, work_of(attempt, self._cache.bytes_per_token), float("-inf"))

    def _allowed_s(self, endpoint: EndpointView, work: float, since_s: float) -> float | None:
        """Each answer bounds the time for `work`: no more for less work, and at most in proportion for more."""
        bounds_s = [
            answer.seconds * max(1, work / answer.work)
            for answer in self.answers
            if answer.endpoint is not endpoint and answer.at_s > since_s
        ]
        return max(SHORTEST_STALL_S, SLACK * min(bounds_s)) if bounds_s else None


def shows_progress(load: Load, earlier: Load) -> bool:
    """A restart counts too. Midway through a long prefill, only the use of the KV cache rises."""
    return (
        load.generated_tokens_total != earlier.generated_tokens_total
        or load.prompt_tokens_total != earlier.prompt_tokens_total
        or load.process_started_at != earlier.process_started_at
        or (load.kv_cache_used_fraction or 0) > (earlier.kv_cache_used_fraction or 0)
    )


def awaits_first_token(attempt: AttemptView) -> bool:
    """Of a request with no prompt, such as one for an image, we cannot tell how long it should take."""
    return attempt.first_token_at_s is None and not attempt.is_prefill and attempt.ticket.request.prompt.size_bytes > 0


def _only_streams_wait(endpoint: EndpointView, waiting: list[AttemptView]) -> bool:
    """Then any work would show as a first token. Replies under way are not followed token by token."""
    has_other_work = endpoint.foreign_requests or len(waiting) < len(endpoint.attempts)
    return bool(waiting) and not has_other_work and all(attempt.ticket.request.streamed for attempt in waiting)


def _counts_tokens(endpoint: EndpointView, now_s: float) -> bool:
    load = endpoint.fresh_load(now_s)
    return load is not None and load.generated_tokens_total is not None
