"""All that one pool knows of its engines' caches, under any policy. See `CacheView`."""

from collections.abc import Iterator

from routing.kv_cache.calibration import Calibration, Counted, corrected_scale
from routing.kv_cache.counter_matcher import CounterMatcher
from routing.kv_cache.prefix_index import PrefixIndex
from routing.model.load import Load
from routing.model.outcome import Outcome
from routing.model.prompt import bytes_in
from routing.model.views import AttemptView, EndpointView


class CacheModel:
    def __init__(self, index: PrefixIndex) -> None:
        self.of = index.caches
        self._index = index
        self._calibration = Calibration()
        self._matchers: dict[EndpointView, CounterMatcher] = {}
        self._fixed_scale: float | None = None

    @property
    def blocks(self) -> int:
        return len(self._index)

    @property
    def bytes_per_token(self) -> float:
        return self._calibration.bytes_per_token

    @property
    def reply_tokens(self) -> float:
        return self._calibration.reply_tokens

    def held_bytes(self, endpoint: EndpointView, blocks: list[int]) -> int:
        held, _ = self.of[endpoint].match(blocks)
        return bytes_in(held)

    def best_holders(self, blocks: list[int]) -> Iterator[EndpointView]:
        return self._index.best_holders(blocks)

    def is_too_long(self, endpoint: EndpointView, prompt_bytes: int) -> bool:
        return self._index.is_too_long(endpoint, prompt_bytes)

    def fix_scale(self, scale: float | None) -> None:
        """Takes each cache to be this many times its reported size, whatever its hits show. None: learn it."""
        self._fixed_scale = scale
        for cache in self.of.values():
            cache.capacity_scale = scale or cache.capacity_scale

    def add(self, endpoint: EndpointView) -> None:
        self._index.add(endpoint)
        self._matchers[endpoint] = CounterMatcher()
        self.of[endpoint].capacity_scale = self._fixed_scale or 1.0

    def remove(self, endpoint: EndpointView) -> None:
        self._index.remove(endpoint)
        del self._matchers[endpoint]

    def forget(self, endpoint: EndpointView) -> None:
        """The endpoint's cache is empty."""
        self._index.forget(endpoint)

    def touch(self, endpoint: EndpointView, blocks: list[int], now_s: float) -> None:
        """The endpoint holds this prompt, though no attempt of ours put it there."""
        self._index.touch(endpoint, blocks, now_s)

    def pin(self, attempt: AttemptView) -> int:
        """Says how many bytes of the prompt the endpoint is expected to hold."""
        return self._index.pin(attempt)

    def unpin(self, attempt: AttemptView, outcome: Outcome, now_s: float) -> None:
        reply_bytes = int(outcome.output_tokens * self._calibration.bytes_per_token)
        self._index.unpin(attempt, outcome, reply_bytes, now_s)

    def learn_from_booking(self, attempt: AttemptView) -> None:
        self._matchers[attempt.endpoint].booked(attempt)

    def learn_from_reply(self, attempt: AttemptView, outcome: Outcome) -> None:
        fulfilled = outcome.fulfilled
        if matcher := self._matchers.get(attempt.endpoint):
            matcher.released(attempt, fulfilled)
        if not fulfilled:
            return
        self._calibration.replied(outcome.output_tokens)
        request = attempt.ticket.request
        usage = outcome.usage
        # A stored response adds tokens that were never in the request.
        if usage.input_tokens and not request.previous_response_id:
            size_bytes = request.prompt.size_bytes
            counted = Counted(1, size_bytes, attempt.cached_bytes, usage.input_tokens, usage.cached_tokens)
            self._compare(attempt.endpoint, counted)

    def learn_from_scrape(self, endpoint: EndpointView, load: Load) -> None:
        if load.kv_cache_tokens:
            self.of[endpoint].capacity_bytes = int(load.kv_cache_tokens * self._calibration.bytes_per_token)
        if counted := self._matchers[endpoint].scraped(endpoint, load):
            self._compare(endpoint, counted)

    def _compare(self, endpoint: EndpointView, counted: Counted) -> None:
        surprise_bytes = self._calibration.compare(counted)
        if surprise_bytes and not self._fixed_scale and (cache := self.of.get(endpoint)):
            cache.capacity_scale = corrected_scale(cache.capacity_scale, cache.capacity_bytes, surprise_bytes)
