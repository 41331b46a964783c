"""Matches the prompts sent to an endpoint with the rise in its cache's counters from one scrape to the next.

vLLM counts a prompt when it leaves the queue, and SGLang when its request finishes.
"""

from collections import deque

from msgspec import Struct

from routing.kv_cache.calibration import Counted
from routing.model.load import Load
from routing.model.views import AttemptView, EndpointView

MAX_UNCOUNTED_PROMPTS = 1024
_NO_COUNTERS = Load(0, 0)


class _Sent(Struct, frozen=True, gc=False):
    size_bytes: int
    cached_bytes: int
    reach_bytes: int


class CounterMatcher:
    def __init__(self) -> None:
        self._uncounted: deque[_Sent] = deque(maxlen=MAX_UNCOUNTED_PROMPTS)
        self._earlier = _NO_COUNTERS
        self._counts_at_finish = False

    def booked(self, attempt: AttemptView) -> None:
        if not self._counts_at_finish:
            self._expect(attempt)

    def released(self, attempt: AttemptView, fulfilled: bool) -> None:
        if fulfilled and self._counts_at_finish:
            self._expect(attempt)
        elif not fulfilled and (self._counts_at_finish or attempt.first_token_at_s is None):
            self._earlier = _NO_COUNTERS  # The engine may not have counted it, so the next scrape proves nothing.

    def scraped(self, endpoint: EndpointView, load: Load) -> Counted | None:
        earlier = self._earlier
        self._earlier = load
        self._counts_at_finish = load.counts_at_finish
        tokens = _rise(earlier.cache_queried_tokens_total, load.cache_queried_tokens_total)
        if tokens == 0 and endpoint.attempts:
            return None
        overflowed = len(self._uncounted) == MAX_UNCOUNTED_PROMPTS
        # A prompt that is still being tokenized, or waits for a step to end, is in neither of the engine's gauges.
        not_started = max(load.queued_requests, len(endpoint.attempts) - load.running_requests)
        counted = len(self._uncounted) - (0 if load.counts_at_finish else not_started)
        prompts = [self._uncounted.popleft() for _ in range(counted)]
        if not tokens or overflowed or endpoint.foreign_requests:
            return None
        hit_tokens = _rise(earlier.cache_hit_tokens_total, load.cache_hit_tokens_total)
        loaded_tokens = _rise(earlier.external_hit_tokens_total, load.external_hit_tokens_total)
        return Counted(
            prompts=len(prompts),
            size_bytes=sum(prompt.size_bytes for prompt in prompts),
            expected_hit_bytes=sum(prompt.cached_bytes for prompt in prompts),
            tokens=tokens,
            hit_tokens=hit_tokens,
            expected_reach_bytes=sum(prompt.reach_bytes for prompt in prompts),
            reach_tokens=None if hit_tokens is None or loaded_tokens is None else hit_tokens + loaded_tokens,
        )

    def _expect(self, attempt: AttemptView) -> None:
        size_bytes = attempt.ticket.request.prompt.size_bytes
        self._uncounted.append(_Sent(size_bytes, attempt.cached_bytes, attempt.hit.size_bytes))


def _rise(earlier: float | None, later: float | None) -> float | None:
    return None if earlier is None or later is None or later < earlier else later - earlier
