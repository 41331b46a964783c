"""All that one pool knows of its engines' caches, under any policy. See `CacheView`."""

from collections.abc import Iterable, Iterator
from itertools import chain

from routing.config.pool import PoolSettings
from routing.kv_cache.calibration import Calibration, Counted, corrected_scale
from routing.kv_cache.counter_matcher import CounterMatcher
from routing.kv_cache.events.followed import FollowedEngines
from routing.kv_cache.offload_tiers import OffloadTiers, held_in
from routing.kv_cache.prefix_index import EndpointCache, PrefixIndex
from routing.kv_cache.work import prefill_work
from routing.model.hit import Hit, Source
from routing.model.load import Load
from routing.model.outcome import Outcome
from routing.model.prompt import bytes_in
from routing.model.request import Ticket
from routing.model.views import AttemptView, EndpointView


class CacheModel:
    def __init__(self, index: PrefixIndex) -> None:
        self.of = index.caches
        self._index = index
        self._calibration = Calibration()
        self._tiers = OffloadTiers(index, self._calibration)
        self.events = FollowedEngines(index, self._tiers, self._calibration)
        self._matchers: dict[EndpointView, CounterMatcher] = {}
        self._expects_transfers = False

    @property
    def blocks(self) -> int:
        return len(self._index) + sum(map(len, self._tiers.indexes.values()))

    @property
    def bytes_per_token(self) -> float:
        return self._calibration.bytes_per_token

    @property
    def reply_tokens(self) -> float:
        return self._calibration.reply_tokens

    @property
    def load_work(self) -> float:
        return self._tiers.cost.work(Source.CPU)

    def tiers_below_gpu(self, endpoint: EndpointView) -> dict[Source, EndpointCache]:
        return {source: index.caches[endpoint] for source, index in self._tiers.of(endpoint)}

    def held_bytes(self, endpoint: EndpointView, blocks: list[int]) -> int:
        held, _ = self.of[endpoint].match(blocks)
        return bytes_in(held)

    def reachable_bytes(self, endpoint: EndpointView, blocks: list[int]) -> int:
        indexes = self._index, *(index for _, index in self._tiers.of(endpoint))
        return bytes_in(max(index.caches[endpoint].match(blocks)[0] for index in indexes))

    def work_on(self, endpoint: EndpointView, ticket: Ticket) -> float:
        cached_bytes = held_in(self.of[endpoint], ticket)
        loads = self._tiers.loads(endpoint, ticket, cached_bytes)
        tokens = ticket.request.prompt.size_bytes / self.bytes_per_token
        hit_tokens = (cached_bytes + sum(loads.values())) / self.bytes_per_token
        return prefill_work(tokens, hit_tokens) + self._tiers.load_work(loads)

    def best_holders(self, blocks: list[int]) -> Iterator[EndpointView]:
        return self._index.best_holders(blocks)

    def best_holders_in_any_tier(self, blocks: list[int]) -> Iterator[EndpointView]:
        """The GPU's best holder, and then each lower tier's holders and the GPU's, longest match first."""
        on_gpu = self._index.best_holders(blocks)
        if not self._tiers.indexes:
            return on_gpu
        lower = (index.best_holders(blocks) for index in self._tiers.indexes.values())
        return chain(filter(None, [next(on_gpu, None)]), *lower, on_gpu)

    def pull_source(self, endpoint: EndpointView, ticket: Ticket, peers: Iterable[EndpointView]) -> EndpointView | None:
        """The peer to load the prompt's prefix from, if that beats computing it."""
        own_bytes = min(ticket.request.prompt.size_bytes, self.reachable_bytes(endpoint, ticket.blocks))
        return self._tiers.pull_source(ticket, own_bytes, peers)

    def is_too_long(self, endpoint: EndpointView, prompt_bytes: int) -> bool:
        return self._index.is_too_long(endpoint, prompt_bytes)

    def configure(self, settings: PoolSettings, capacity_scale: float | None) -> None:
        """With `capacity_scale`, each GPU's cache is that many times its reported size, whatever its hits show."""
        self._index.fix_scale(capacity_scale)
        self._tiers.configure(settings.kv_offload)
        self._expects_transfers = settings.traffic.prefill is not None

    def add(self, endpoint: EndpointView) -> None:
        self._index.add(endpoint)
        self._matchers[endpoint] = CounterMatcher()

    def remove(self, endpoint: EndpointView) -> None:
        self.events.remove(endpoint)
        self._tiers.remove(endpoint)
        self._index.remove(endpoint)
        del self._matchers[endpoint]

    def forget(self, endpoint: EndpointView) -> None:
        """The endpoint's cache is empty."""
        self._index.forget(endpoint)
        for _, index in self._tiers.of(endpoint):
            index.forget(endpoint)
        self.events.restarted(endpoint)

    def touch(self, endpoint: EndpointView, blocks: list[int], now_s: float) -> None:
        """The endpoint holds this prompt, though no attempt of ours put it there."""
        self._index.touch(endpoint, blocks, now_s)
        for _, index in self._tiers.of(endpoint):
            index.touch(endpoint, blocks, now_s)

    def pin(self, attempt: AttemptView) -> Hit:
        """Says how much of the prompt the endpoint is expected to hold."""
        tracker = self.events.trackers.get(attempt.endpoint)
        hit = tracker.booked(attempt) if tracker else None
        cached_bytes = self._index.pin(attempt)
        hit = hit or Hit(cached_bytes)
        return self._tiers.pin(attempt, hit) if self._tiers.indexes else hit

    def unpin(self, attempt: AttemptView, outcome: Outcome, now_s: float) -> None:
        reply_bytes = int(outcome.output_tokens * self._calibration.bytes_per_token)
        self._index.unpin(attempt, outcome, reply_bytes, now_s)
        if self._tiers.indexes:
            self._tiers.unpin(attempt, outcome, reply_bytes, now_s)
        if tracker := self.events.trackers.get(attempt.endpoint):
            tracker.released(attempt, outcome, now_s)

    def learn_from_booking(self, attempt: AttemptView) -> None:
        self._matchers[attempt.endpoint].booked(attempt)

    def learn_from_first_token(self, attempt: AttemptView) -> None:
        if self._tiers.indexes:
            self._tiers.first_token(attempt)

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
            tokens = usage.input_tokens
            cache = self.of.get(attempt.endpoint)
            if cache and cache.offload:  # The usage does not say which tier was hit.
                counted = Counted(1, size_bytes, 0, tokens, None, attempt.hit.size_bytes, usage.cached_tokens)
            else:
                counted = Counted(1, size_bytes, attempt.cached_bytes, tokens, usage.cached_tokens)
            self._compare(attempt.endpoint, counted)

    def learn_from_scrape(self, endpoint: EndpointView, load: Load) -> None:
        if load.kv_cache_tokens:
            self.of[endpoint].capacity_bytes = int(load.kv_cache_tokens * self._calibration.bytes_per_token)
        self._tiers.scraped(endpoint, load, self._expects_transfers)
        if counted := self._matchers[endpoint].scraped(endpoint, load):
            self._compare(endpoint, counted)

    def _compare(self, endpoint: EndpointView, counted: Counted) -> None:
        surprise = self._calibration.compare(counted)
        if not (gpu := self.of.get(endpoint)):
            return
        _rescale(gpu, surprise.gpu_bytes)
        # A tier's model starts empty, so until it has filled, an unexpected hit says nothing of its size.
        if (tier := gpu.offload) and (surprise.all_tiers_bytes < 0 or tier.has_evicted):
            _rescale(tier, surprise.all_tiers_bytes)


def _rescale(cache: EndpointCache, surprise_bytes: float) -> None:
    if surprise_bytes and not cache.has_fixed_scale:
        cache.capacity_scale = corrected_scale(cache.capacity_scale, cache.capacity_bytes, surprise_bytes)
