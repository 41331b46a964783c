"""Corrects the picker's picture of the caches from what engines report, in usage or in their counters."""

from collections import deque
from typing import TYPE_CHECKING

from routing.model.endpoint import Endpoint, Load
from routing.model.prompt import LARGE_BLOCK_BYTES, could_be_same_text
from routing.model.request import Usage
from routing.model.reservation import Reservation

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

MEMORY_TOKENS = 500_000
FIRST_GUESS_TOKENS = 20_000  # How much the starting value of bytes per token counts for.
MIN_PROMPT_BYTES = 2048  # In shorter prompts the chat template outweighs the text.
TOLERANCE = 0.15  # Of a prompt. Text varies this much in bytes per token.
MIN_STRETCH = 0.25
MAX_STRETCH = 16.0
UNCOUNTED_PROMPTS = 1024


class Calibration:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._tokens = float(FIRST_GUESS_TOKENS)
        self._bytes = self._tokens * pool.bytes_per_token
        self.reply_tokens = 300.0

    def replied(self, reservation: Reservation, usage: Usage, output_tokens: int) -> None:
        self.reply_tokens += (min(output_tokens, 10 * self.reply_tokens + 100) - self.reply_tokens) / 100
        request = reservation.ticket.request
        # A stored response adds tokens that were never in the request.
        if usage.input_tokens and not request.previous_response_id:
            prompts = [(request.prompt.size_bytes, reservation.cached_bytes)]
            self.compare(reservation.endpoint, prompts, usage.input_tokens, usage.cached_tokens)

    def compare(self, endpoint: Endpoint, prompts: list[tuple[int, int]], tokens: float, hits: float | None) -> None:
        """`prompts` has each one's size and the bytes thought cached. The engine counted `tokens` and `hits`."""
        pool = self._pool
        size_bytes, expected_bytes = map(sum, zip((0, 0), *prompts, strict=True))
        if size_bytes < MIN_PROMPT_BYTES * len(prompts) or not could_be_same_text(size_bytes, tokens):
            return
        counted_the_same = abs(tokens * pool.bytes_per_token - size_bytes) < TOLERANCE * size_bytes
        kept = MEMORY_TOKENS / (MEMORY_TOKENS + size_bytes / pool.bytes_per_token)
        self._tokens, self._bytes = self._tokens * kept + tokens, self._bytes * kept + size_bytes
        pool.bytes_per_token = self._bytes / self._tokens
        if hits is None or not counted_the_same or not (cache := pool.index.caches.get(endpoint)):
            return
        surprise_bytes = min(1, hits / tokens) * size_bytes - expected_bytes
        # Engines also hit on their own earlier reply, and on blocks smaller than ours.
        unseen_bytes = len(prompts) * (LARGE_BLOCK_BYTES + 2 * self.reply_tokens * pool.bytes_per_token)
        if not -TOLERANCE * size_bytes < surprise_bytes < TOLERANCE * size_bytes + unseen_bytes:
            stretch = cache.stretch + surprise_bytes / max(1, cache.capacity_bytes) / 2
            cache.stretch = min(MAX_STRETCH, max(MIN_STRETCH, stretch))


class Tally:
    """Matches the prompts sent to an endpoint with the rise in its counters from one scrape to the next.

    vLLM counts a prompt when it leaves the queue, and SGLang when its request finishes.
    """

    def __init__(self) -> None:
        self._uncounted: deque[tuple[int, int]] = deque(maxlen=UNCOUNTED_PROMPTS)
        self._earlier = Load(0, 0)
        self._counts_at_finish = False

    def lose_count(self) -> None:
        """A prompt may not have been counted, so the next scrape proves nothing."""
        self._earlier = Load(0, 0)

    def booked(self, reservation: Reservation) -> None:
        if not self._counts_at_finish:
            self._uncounted.append((reservation.ticket.request.prompt.size_bytes, reservation.cached_bytes))

    def released(self, reservation: Reservation, succeeded: bool) -> None:
        if succeeded and self._counts_at_finish:
            self._uncounted.append((reservation.ticket.request.prompt.size_bytes, reservation.cached_bytes))
        elif not succeeded and (self._counts_at_finish or reservation.first_token_at_s is None):
            self.lose_count()

    def scraped(self, endpoint: Endpoint, load: Load, calibration: Calibration) -> None:
        earlier, overflowed = self._earlier, len(self._uncounted) == UNCOUNTED_PROMPTS
        tokens = _rise(earlier.cache_queried_tokens_total, load.cache_queried_tokens_total)
        self._earlier, self._counts_at_finish = load, load.counts_at_finish
        if tokens == 0 and endpoint.reservations:
            return
        still_queued = 0 if load.counts_at_finish else load.queued_requests
        prompts = [self._uncounted.popleft() for _ in range(len(self._uncounted) - still_queued)]
        if tokens and not overflowed and not endpoint.foreign_requests:
            hits = _rise(earlier.cache_hit_tokens_total, load.cache_hit_tokens_total)
            calibration.compare(endpoint, prompts, tokens, hits)


def _rise(earlier: float | None, later: float | None) -> float | None:
    return None if earlier is None or later is None or later < earlier else later - earlier
