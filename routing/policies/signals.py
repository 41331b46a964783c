"""For one request, a figure for each candidate, worked out when first asked for.

A scraped figure counts what was booked since the scrape. Where there is no fresh scrape it is the worst of the fresh
ones, plus our own attempts, so a silent endpoint never wins on that account and an outage still spreads load.
"""

from collections.abc import Sequence
from functools import cached_property
from math import inf

from routing.latency.model import Forecast
from routing.model.load import Load
from routing.model.prompt import bytes_in
from routing.model.request import Ticket
from routing.model.views import EndpointView
from routing.policies.interface import PoolView


class Signals:
    def __init__(
        self, pool: PoolView, ticket: Ticket, endpoints: Sequence[EndpointView], decoder: EndpointView | None = None
    ) -> None:
        self.ticket = ticket
        self.endpoints = endpoints
        self.decoder = decoder  # The endpoint that they would prefill or encode for.
        self._cache = pool.cache
        self._latency = pool.latency
        self._bytes_per_token = pool.cache.bytes_per_token
        self._now_s = pool.clock()

    @cached_property
    def loads(self) -> list[Load | None]:
        return [endpoint.fresh_load(self._now_s) for endpoint in self.endpoints]

    @cached_property
    def queued_requests(self) -> list[float]:
        return self._counts([load.queued_requests if load else None for load in self.loads])

    @cached_property
    def running_requests(self) -> list[float]:
        return self._counts([load.running_requests if load else None for load in self.loads])

    @cached_property
    def active_requests(self) -> list[int]:
        return [len(endpoint.attempts) for endpoint in self.endpoints]

    @cached_property
    def kv_cache_use(self) -> list[float]:
        known = list(map(self._kv_cache_use, self.endpoints, self.loads))
        worst = max(filter(None, known), default=0.0)
        return [worst if use is None else use for use in known]

    @cached_property
    def pending_tokens(self) -> list[float]:
        """Uncached prompt tokens of the requests that have no first token yet."""
        return [endpoint.pending_bytes / self._bytes_per_token for endpoint in self.endpoints]

    @cached_property
    def matched_share(self) -> list[float]:
        """How much of the prompt each holds on its GPU, from 0 to 1."""
        return self.matched_share_with(0)

    @cached_property
    def uncached_tokens(self) -> list[float]:
        return self.uncached_tokens_with(0)

    def matched_share_with(self, offloaded_weight: float) -> list[float]:
        """What an endpoint holds only in a tier below its GPU counts at that weight."""
        hashed_bytes = bytes_in(len(self.ticket.blocks)) or 1
        return [held / hashed_bytes for held in self._weighted_bytes(offloaded_weight)]

    def uncached_tokens_with(self, offloaded_weight: float) -> list[float]:
        size_bytes = self.ticket.request.prompt.size_bytes
        return [max(0, size_bytes - held) / self._bytes_per_token for held in self._weighted_bytes(offloaded_weight)]

    @property
    def prompt_tokens(self) -> float:
        return self.ticket.request.prompt.size_bytes / self._bytes_per_token

    @property
    def reply_tokens(self) -> float:
        """The usual reply, within the request's own limit."""
        request = self.ticket.request
        return min(self._cache.reply_tokens, request.max_output_tokens or inf) if request.writes_text else 0

    @cached_property
    def forecasts(self) -> list[Forecast]:
        """A policy that reads these, or `tpot_s`, must set `uses_latency_model`."""
        return self._latency.forecasts(self.ticket, self.endpoints)

    @cached_property
    def tpot_s(self) -> list[float]:
        return [self._latency.tpot_s(forecast.endpoint, forecast.work) for forecast in self.forecasts]

    @cached_property
    def _held_bytes(self) -> list[int]:
        return [self._cache.held_bytes(endpoint, self.ticket.blocks) for endpoint in self.endpoints]

    @cached_property
    def _reachable_bytes(self) -> list[int]:
        return [self._cache.reachable_bytes(endpoint, self.ticket.blocks) for endpoint in self.endpoints]

    def _weighted_bytes(self, offloaded_weight: float) -> Sequence[float]:
        if not offloaded_weight:
            return self._held_bytes
        tiers = zip(self._held_bytes, self._reachable_bytes, strict=True)
        return [held + offloaded_weight * (reachable - held) for held, reachable in tiers]

    def _counts(self, scraped: list[int | None]) -> list[float]:
        known = [
            n if n is None else n + len(e.unscraped_attempts) for e, n in zip(self.endpoints, scraped, strict=True)
        ]
        worst = max(filter(None, known), default=0)
        return [worst + len(e.attempts) if n is None else n for e, n in zip(self.endpoints, known, strict=True)]

    def _kv_cache_use(self, endpoint: EndpointView, load: Load | None) -> float | None:
        if load is None or load.kv_cache_used_fraction is None:
            return None
        booked_bytes = sum(attempt.uncached_bytes for attempt in endpoint.unscraped_attempts)
        booked = booked_bytes / self._bytes_per_token / load.kv_cache_tokens if load.kv_cache_tokens else 0
        return min(1.0, load.kv_cache_used_fraction + booked)
